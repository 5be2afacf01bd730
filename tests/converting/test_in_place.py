"""Datasets whose large fields stay in the input files."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from unittest import mock

import aiobotocore.session
import fsspec
import pytest
import torch

import streamshard as ss
from tests.cli.running import fingerprint_of, output, report
from tests.converting.raw_files import SMALL, content, snapshot, write_files, write_tar, write_tars
from tests.full import slow
from tests.integrations.conftest import require
from tests.media_files import picture
from tests.specified import blocks_of, input_folders_of, manifest_of, records_of, shards_of
from tests.storage.remote import counters


def write_table(folder):
    names = sorted(str(path.relative_to(folder)) for path in write_files(folder).rglob("*.bin"))
    rows = [{"n": n, "one": name, "some": names[: n % 3][::-1]} for n, name in enumerate(names)]
    (folder / "list.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "list.jsonl"


KINDS = {
    "tars": (write_tars, {"type": "cls=int64", "index": "cls"}),
    "folder": (write_files, {"format": "files"}),
    "table": (write_table, {"file": ["one", "some"]}),
}


def ids_of(batches):
    return [batch["_id"].tolist() for batch in batches]


@pytest.mark.parametrize("transform", [None, lambda sample: [sample, sample | {"again": 1}] * (len(str(sample)) % 3)])
@pytest.mark.parametrize("kind", KINDS)
def test_samples_equal_those_of_a_full_conversion(tmp_path, kind, transform):
    write, options = KINDS[kind]
    raw = write(tmp_path / "raw")
    ss.convert(raw, tmp_path / "copy", transform, **options, **SMALL)
    ss.convert(raw, tmp_path / "index", transform, in_place=True, **options, **SMALL)
    copy, index = ss.open(tmp_path / "copy"), ss.open(tmp_path / "index")
    assert len(blocks_of(tmp_path / "index")) > 2
    assert list(index) == list(copy)
    assert (index.schema, index.classes, index.lengths.tolist()) == (copy.schema, copy.classes, copy.lengths.tolist())
    assert report("info", tmp_path / "index")["bytes"] < report("info", tmp_path / "copy")["bytes"] / 4
    assert "is whole" in output("verify", tmp_path / "index")


def test_an_index_of_photos_is_under_a_hundredth_of_them(tmp_path):
    write_tar(tmp_path / "a.tar", range(100), size=30_000)
    done = ss.convert(tmp_path / "a.tar", tmp_path / "index", in_place=True, workers=0)
    assert sum(len(data) for data, _ in snapshot(tmp_path / "index").values()) < done.input_bytes / 100


def test_views_and_small_fields_need_no_inputs(tmp_path, tars):
    source = ss.open(tmp_path / "index")
    assert list(source.where("cls", "==", 1).select("npy")) == [{"npy": one["npy"]} for one in tars[1::3]]
    assert [one["jpg"] for one in source.truncate(5, "jpg")] == [one["jpg"][:5] for one in tars]
    shutil.rmtree(tmp_path / "raw")
    assert [one["cls"] for one in ss.open(tmp_path / "index").select("cls")] == [n % 3 for n in range(70)]
    assert json.loads(output("info", tmp_path / "index", "--json"))["in_place"]["fields"] == ["jpg", "npy"]
    assert "in place" in output("info", tmp_path / "index")


def test_a_reader_process_delivers_every_sample_and_resumes_after_a_move(tmp_path, tars, readers):
    def loader(**where):
        return ss.Loader(ss.Dataset(ss.open(tmp_path / "index", **where), batch_size=8, seed=1, with_ids=True))

    first = loader()
    batches = []
    for batch in first:
        batches.append(batch)
        if len(batches) == 3:
            state = first.state_dict()
    seen = {int(id): bytes(jpg) for batch in batches for id, jpg in zip(batch["_id"], batch["jpg"], strict=True)}
    assert seen == {number: one["jpg"] for number, one in enumerate(tars)}
    (tmp_path / "raw").rename(tmp_path / "moved")
    second = loader(inputs=tmp_path / "moved")
    second.load_state_dict(state)
    assert ids_of(second) == ids_of(batches[3:])


@slow
def test_pictures_are_decoded_in_a_reader_process(tmp_path, readers):
    colours = [(20 * n, 255 - 20 * n, 7) for n in range(12)]
    (tmp_path / "raw").mkdir()
    for number, colour in enumerate(colours):
        (tmp_path / "raw" / f"{number:02}.png").write_bytes(picture(20 + number, 30, "PNG", colour=colour))
    ss.convert(tmp_path / "raw", tmp_path / "index", in_place=True, workers=0)
    dataset = ss.Dataset(tmp_path / "index", batch_size=12, with_ids=True, decode={"data": ss.decode.Image(8)})
    (batch,) = ss.Loader(dataset)
    expected = torch.tensor(colours, dtype=torch.uint8)[batch["_id"], :, None, None]
    assert torch.equal(batch["data"], expected.expand(12, 3, 8, 8))


def test_appends_from_another_folder_and_of_copies_and_added_fields(tmp_path, tars):
    index = tmp_path / "index"
    write_tar(tmp_path / "later" / "a b.tar", range(70, 80))
    write_tar(tmp_path / "copied.tar", range(80, 90))
    ss.convert(tmp_path / "later", index, in_place=True, append=True, type="cls=int64", **SMALL)
    ss.convert(tmp_path / "copied.tar", index, append=True, type="cls=int64", **SMALL)
    (tmp_path / "copied.tar").unlink()
    ss.add_fields(index, lambda sample: {"size": len(sample["jpg"])}, workers=0)
    expected = [{"jpg": content(n), "size": len(content(n))} for n in range(90)]
    assert list(ss.open(index).select("jpg", "size")) == expected
    (tmp_path / "all").mkdir()
    for name in ("raw", "later"):
        (tmp_path / name).rename(tmp_path / "all" / name)
    assert list(ss.open(index, inputs=tmp_path / "all").select("jpg", "size")) == expected
    assert "is whole" in output("verify", index, "--inputs", tmp_path / "all")
    (tmp_path / "r.yaml").write_text("sources:\n  a: {url: index, inputs: all}\nphases:\n- steps: 2\n  weights: {a: 1}")
    batch = next(iter(ss.Dataset(ss.Recipe.load(tmp_path / "r.yaml"), batch_size=4)))
    assert [len(jpg) for jpg in batch["jpg"]] == batch["size"].tolist()


def test_a_limit_and_a_skipped_record_keep_the_places_in_line(tmp_path):
    def refuse_some(sample):
        return 1 / (sample["cls"] != b"1") and sample

    raw = write_tars(tmp_path / "raw")
    ss.convert(raw, tmp_path / "first", in_place=True, limit=45, **SMALL)
    ss.convert(raw, tmp_path / "good", refuse_some, in_place=True, on_error="skip", **SMALL)
    assert [one["jpg"] for one in ss.open(tmp_path / "first")] == list(map(content, range(45)))
    assert [one["jpg"] for one in ss.open(tmp_path / "good")] == [content(n) for n in range(70) if n % 3 != 1]


def test_inputs_that_only_this_process_knows_are_read_on_threads(tmp_path, readers):
    write_tar(tmp_path / "a.tar", range(9))
    url = f"memory://{tmp_path.name}/a.tar"
    fsspec.filesystem("memory").put_file(str(tmp_path / "a.tar"), url)
    ss.convert(url, tmp_path / "index", in_place=True, workers=0)
    (batch,) = ss.Loader(ss.Dataset(tmp_path / "index", batch_size=9, shuffle=False))
    assert list(map(bytes, batch["jpg"])) == list(map(content, range(9)))


def test_merge_export_and_a_copy(tmp_path, tars):
    ss.merge([tmp_path / "index"] * 2, tmp_path / "far" / "merged")
    assert list(ss.open(tmp_path / "far" / "merged")) == tars * 2
    output("export", tmp_path / "index", "-o", tmp_path / "all.parquet")
    ss.convert(tmp_path / "index", tmp_path / "copy", workers=0)
    ss.convert(tmp_path / "all.parquet", tmp_path / "exported", workers=0)
    shutil.rmtree(tmp_path / "raw")
    assert list(ss.open(tmp_path / "copy")) == list(ss.open(tmp_path / "exported")) == tars


def test_a_stopped_scan_goes_on_with_other_workers(tmp_path, tars):
    def stop(state):
        if state.samples > 40:
            raise KeyboardInterrupt

    options = {"in_place": True, "type": "cls=int64", "index": "cls", **SMALL}
    with pytest.raises(KeyboardInterrupt):
        ss.convert(tmp_path / "raw", tmp_path / "again", progress=stop, **options)
    assert ss.convert(tmp_path / "raw", tmp_path / "again", **options | {"workers": 1}).reused == 40
    assert fingerprint_of(tmp_path / "again") == fingerprint_of(tmp_path / "index")


def test_the_cache_serves_inputs_and_tells_files_of_one_name_apart(tmp_path, served):
    for name, first in (("x", 0), ("y", 50)):
        write_tar(served.folder / name / "a.tar", range(first, first + 20))
        ss.convert(f"{served.url}/{name}/a.tar", tmp_path / name, in_place=True, **SMALL)
        assert ss.open(tmp_path / name, cache_dir=tmp_path / "cache")[0]["jpg"] == content(first)
    shutil.rmtree(served.folder)
    assert ss.open(tmp_path / "x", cache_dir=tmp_path / "cache")[0]["jpg"] == content(0)


def test_on_s3_neighbours_share_a_request_and_no_secret_is_stored(s3, tmp_path):
    write_tar(tmp_path / "a.tar", range(60), size=20_000)
    fsspec.filesystem("s3", **s3.options).put_file(str(tmp_path / "a.tar"), f"{s3.url}/raw/a.tar")
    for index in (f"{s3.url}/index", tmp_path / "index"):
        ss.convert(f"{s3.url}/raw", index, in_place=True, workers=0, storage_options=s3.options)
        source = pickle.loads(pickle.dumps(ss.open(index, storage_options=s3.options)))
        assert [one["jpg"] for one in source.take(range(60))] == [content(n, 20_000) for n in range(60)]
        assert counters(source)["requests"] <= 6
        files = [file for shard in shards_of(index, s3.options) for file in shard.groups]
        in_place = sum(record.raw_size for file in files if file.inputs for record in records_of(file))
        assert counters(source)["bytes_fetched"] < 1.1 * in_place
    assert input_folders_of(tmp_path / "index") == {f"{s3.url}/raw"}
    assert not any(b"testing" in data for data, _ in snapshot(tmp_path / "index").values())


def test_threads_that_begin_to_read_at_once_share_one_session(s3, tmp_path, monkeypatch):
    write_tar(tmp_path / "a.tar", range(16), size=20_000)
    fsspec.filesystem("s3", **s3.options).put_file(str(tmp_path / "a.tar"), f"{s3.url}/raw/a.tar")
    ss.convert(
        f"{s3.url}/raw", f"{s3.url}/index", in_place=True, workers=0, storage_options=s3.options, block_size=1024
    )
    source = pickle.loads(pickle.dumps(ss.open(f"{s3.url}/index", storage_options=s3.options)))
    monkeypatch.setenv("AWS_SDK_UA_APP_ID", "reader")  # With other settings it connects anew, as a new process does.
    with mock.patch("aiobotocore.session.AioSession", wraps=aiobotocore.session.AioSession) as session:
        assert [one["jpg"] for one in source.take(range(0, 16, 2))] == [content(n, 20_000) for n in range(0, 16, 2)]
    assert session.call_count == 1


def test_a_block_in_place_grows_to_32_samples(tmp_path):
    write_tar(tmp_path / "a.tar", range(96), size=8_000)
    ss.convert(tmp_path / "a.tar", tmp_path / "index", in_place=True, workers=0)
    assert len(blocks_of(tmp_path / "index")) == 3


def test_a_block_from_a_server_mostly_costs_one_request(tmp_path, served):
    write_tar(served.folder / "a.tar", range(30), size=50_000)
    ss.convert(served.folder / "a.tar", served.folder / "index", in_place=True, workers=0)
    source = ss.open(f"{served.url}/index")
    assert [source[n]["jpg"] for n in range(30)] == [content(n, 50_000) for n in range(30)]
    assert counters(source)["requests"] == 3 + len(blocks_of(served.folder / "index")) > 6


@slow
def test_a_scan_on_ray_gives_the_same_dataset(tmp_path, tars):
    require("ray")
    flags = ["-o", tmp_path / "ray", "--in-place", "--engine", "ray", "--type", "cls=int64"]
    words = [sys.executable, "-m", "streamshard", "convert", tmp_path / "raw", *flags]
    subprocess.run(words, env=os.environ | {"RAY_ADDRESS": "local"}, check=True, timeout=200)
    assert list(ss.open(tmp_path / "ray")) == tars


def test_a_dataset_is_uploaded_together_with_its_inputs(tmp_path, tars, hub, served):
    shutil.copytree(tmp_path, hub.folder, dirs_exist_ok=True)
    assert list(ss.open(f"{hub.url}/index", storage_options=hub.options)) == tars
    assert list(ss.open(f"{served.url}/index")) == tars


def test_only_a_dataset_in_place_needs_the_feature(tmp_path, tars):
    ss.convert(tmp_path / "raw", tmp_path / "copy", apart="jpg", workers=0)
    assert "in place" not in manifest_of(tmp_path / "copy").features
    assert "in place" in manifest_of(tmp_path / "index").features
