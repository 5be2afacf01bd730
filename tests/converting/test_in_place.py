"""Datasets whose large fields stay in the input files."""

import gzip
import io
import json
import os
import pickle
import random
import shlex
import shutil
import subprocess
import sys
import tarfile
from unittest import mock

import aiobotocore.session
import fsspec
import pytest

import streamshard as ss
from tests.cli.running import failure, fingerprint_of, output, report, run
from tests.datasets import flip_bit
from tests.format.forging import edit_manifest, edit_span
from tests.full import slow
from tests.integrations.conftest import require
from tests.media_files import picture
from tests.specified import blocks_of, input_folders_of, manifest_of, records_of, shards_of
from tests.storage.remote import counters

SMALL = {"block_size": 8192, "shard_size": 100_000, "workers": 0}


def content(number, size=2000):
    rng = random.Random(number)
    return rng.randbytes(size + rng.randrange(size))


def write_tar(path, numbers, size=2000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for number in numbers:
            members = {"cls": b"%d" % (number % 3), "jpg": content(number, size), "npy": content(-number - 1, size)}
            if number % 7 == 3:
                members["npy"] = b""
            if number % 5 == 4:
                del members["npy"]
            for extension, data in members.items():
                info = tarfile.TarInfo(f"{number:05}.{extension}")
                info.size = len(data)
                tar.addfile(info, io.BytesIO(data))


def write_tars(folder):
    write_tar(folder / "a b.tar", range(40))
    write_tar(folder / "more" / "c.tar", range(40, 70))
    return folder


def write_files(folder):
    for number in range(30):
        path = folder / "abc"[number % 3] / f"{number}.bin"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content(number) if number != 11 else b"")
    return folder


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


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def ids_of(batches):
    return [batch["_id"].tolist() for batch in batches]


@pytest.fixture
def tars(tmp_path):
    """A dataset in place at `index`, beside its tars in `raw`, and its samples."""
    raw = write_tars(tmp_path / "raw")
    ss.convert(raw, tmp_path / "index", in_place=True, type="cls=int64", index="cls", **SMALL)
    return list(ss.open(tmp_path / "index"))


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


def flip(path):
    flip_bit(path, path.read_bytes().index(content(45)) + 9)


CHANGES = {
    "flipped": flip,
    "cut": lambda path: os.truncate(path, 20_000),
    "replaced": lambda path: write_tar(path, range(100, 140)),
    "removed": os.remove,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_changed_input_is_an_error_that_names_it(tmp_path, tars, served, change, is_remote):
    CHANGES[change](tmp_path / "raw" / "more" / "c.tar")
    shutil.copytree(tmp_path, served.folder, dirs_exist_ok=True)
    url = f"{served.url}/index" if is_remote else tmp_path / "index"
    assert ss.open(url)[0] == tars[0]
    with pytest.raises(ss.StreamshardError, match=r"raw/more/c\.tar.*inputs="):
        ss.open(url)[45]
    verified = run("verify", url)
    assert verified.exit_code == 1
    assert "raw/more/c.tar" in verified.stdout + verified.stderr


@pytest.mark.parametrize("change", ["flipped", "cut"])
def test_skipping_leaves_out_only_changed_samples(tmp_path, tars, change):
    CHANGES[change](tmp_path / "raw" / "more" / "c.tar")
    with pytest.warns(UserWarning, match=r"c\.tar"):
        batches = list(ss.Dataset(tmp_path / "index", batch_size=70, with_ids=True, on_corrupt="skip"))
    seen = {int(id): bytes(jpg) for batch in batches for id, jpg in zip(batch["_id"], batch["jpg"], strict=True)}
    assert 45 not in seen
    assert set(range(40)) <= set(seen)
    assert all(jpg == content(number) for number, jpg in seen.items())


@pytest.mark.parametrize("folder", ["raw", "raw/index", "."])
def test_nothing_of_the_users_is_changed(tmp_path, folder):
    raw = write_tars(tmp_path / "all" / "raw")
    before = snapshot(raw)
    index = tmp_path / "all" / folder
    for block_size in (8192, 30_000):
        ss.convert(raw, index, in_place=True, overwrite=True, block_size=block_size, workers=0)
    assert len(list(ss.open(index, cache_dir=raw / ".cache", cache_size=200_000))) == 70
    uncleaned = set(snapshot(index))
    output("clean", index, "--unfinished")
    assert set(snapshot(index)) < uncleaned
    assert [one["jpg"] for one in ss.open(index)] == list(map(content, range(70)))
    assert before.items() <= snapshot(raw).items()


@pytest.mark.parametrize("name", ["skipped.jsonl", f"shard-{'0' * 32}.zst"])
def test_an_input_with_the_name_of_an_output_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(content(0))
    for given in (tmp_path, tmp_path / name):
        with pytest.raises(ss.SettingsError, match="another folder"):
            ss.convert(given, tmp_path, in_place=True, format="files", workers=0)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", ["skipped.jsonl", "manifest.pb"])
def test_a_file_beside_the_inputs_is_not_taken_for_an_output(tmp_path, name):
    write_tar(tmp_path / "a.tar", range(3))
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    for given in (tmp_path, tmp_path / "*.tar"):
        with pytest.raises(ss.SettingsError, match="another folder"):
            ss.convert(given, tmp_path, in_place=True, overwrite=True, format="webdataset", workers=0)
    assert snapshot(tmp_path) == before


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


def test_a_login_is_not_stored(tmp_path, served):
    write_tar(served.folder / "a.tar", range(5))
    ss.convert(served.url.replace("://", "://me:hunter2@") + "/a.tar", tmp_path / "index", in_place=True, workers=0)
    assert input_folders_of(tmp_path / "index") == {served.url}


def test_a_dataset_is_uploaded_together_with_its_inputs(tmp_path, tars, hub, served):
    shutil.copytree(tmp_path, hub.folder, dirs_exist_ok=True)
    assert list(ss.open(f"{hub.url}/index", storage_options=hub.options)) == tars
    assert list(ss.open(f"{served.url}/index")) == tars


def name_folder(index, folder):

    def edit(manifest):
        for shard in manifest.shards:
            shard.groups[0].inputs = str(folder)

    edit_manifest(index, edit)


@pytest.mark.parametrize("way", ["up", "absolute", "link", "hidden", "server", "home", "from a server"])
def test_a_strangers_dataset_reads_only_beside_itself_unless_asked(tmp_path, tars, served, monkeypatch, way):
    index = shutil.copytree(
        tmp_path / "index", served.folder / "index" if "from" in way else tmp_path / "got" / "index"
    )
    (tmp_path / "got").mkdir(exist_ok=True)
    (tmp_path / "got" / "link").symlink_to(tmp_path / "raw")
    for name in (".hidden", "private"):
        shutil.copytree(tmp_path / "raw", tmp_path / "got" / name)
    if way == "home":
        monkeypatch.setenv("HOME", str(tmp_path / "got"))
    ways = {"up": "../../raw", "link": "../link", "hidden": "../.hidden", "server": served.url, "home": "../private"}
    name_folder(index, ways.get(way, tmp_path / "raw"))
    url = f"{served.url}/index" if "from" in way else index
    with pytest.raises(ss.SettingsError, match="inputs="):
        ss.open(url)[0]
    with pytest.raises(ss.SettingsError, match="inputs="):
        ss.merge([url], tmp_path / "merged")
    assert list(ss.open(url, inputs=tmp_path / "raw")) == tars


def test_whoever_converted_a_far_folder_may_read_it(tmp_path, monkeypatch):
    printed = output("convert", write_tars(tmp_path / "raw"), "-o", tmp_path / "a" / "b", "--in-place", "--workers", 0)
    assert f"inputs='{tmp_path / 'raw'}'" in printed
    assert ss.open(tmp_path / "a" / "b")[0]["jpg"] == content(0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    with pytest.raises(ss.SettingsError, match="inputs="):
        ss.open(tmp_path / "a" / "b")[0]


@pytest.mark.parametrize("name", ["../private/a.tar", "ABSOLUTE", "file://ABSOLUTE", ".a.tar", "out/a.tar", "out.tar"])
def test_no_name_or_link_leads_out_of_the_inputs(tmp_path, name):
    private = tmp_path / "private" / "a.tar"
    for path in (private, tmp_path / "raw" / "a.tar", tmp_path / "raw" / ".a.tar"):
        write_tar(path, range(3))
    ss.convert(tmp_path / "raw" / "a.tar", tmp_path / "index", in_place=True, workers=0)
    edit_span(tmp_path / "index", file=name.replace("ABSOLUTE", str(private)))
    (tmp_path / "raw" / "out").symlink_to(private.parent)
    (tmp_path / "raw" / "out.tar").symlink_to(private)
    with pytest.raises(ss.StreamshardError, match="inputs' folder"):
        ss.open(tmp_path / "index", inputs=tmp_path / "raw")[0]


@pytest.mark.parametrize("start", [1 << 50, 2**64 - 2**30])
def test_a_place_far_beyond_the_end_of_an_input_is_damage(tmp_path, start):
    write_tar(tmp_path / "a.tar", range(3))
    ss.convert(tmp_path / "a.tar", tmp_path / "index", in_place=True, workers=0)
    edit_span(tmp_path / "index", start=start, file_size=2**64 - 1)
    with pytest.raises(ss.CorruptDataError):
        ss.open(tmp_path / "index")[0]


def test_links_among_the_inputs_are_followed_when_converting(tmp_path):
    write_tar(tmp_path / "blobs" / "0f", range(3))
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot" / "a.tar").symlink_to("../blobs/0f")
    ss.convert(tmp_path / "snapshot", tmp_path / "index", in_place=True, workers=0)
    assert ss.open(tmp_path / "index")[2]["jpg"] == content(2)


def test_a_datasets_options_go_to_no_other_server(tmp_path, tars, served, proxy):
    shutil.copytree(tmp_path / "index", served.folder / "index")
    options = {"headers": {"Authorization": "Bearer secret"}}
    for server, inputs, is_sent in ((served.proxy, f"{served.url}/raw", True), (proxy, f"{proxy.endpoint}/raw", False)):
        server.set(kinds=["denied"], match="/raw/.*Bearer secret")
        with pytest.raises(ss.StreamshardError):  # Neither server has the inputs.
            ss.open(f"{served.url}/index", storage_options=options, inputs=inputs)[0]
        assert any("/raw/" in request for request in server.counts()["log"])
        assert bool(server.counts()["faults"]) == is_sent


@pytest.mark.parametrize("mark", ["#", "?"])
def test_another_server_cannot_pass_for_a_login(tmp_path, tars, served, proxy, mark):
    shutil.copytree(tmp_path / "raw", served.folder / "raw")
    index = shutil.copytree(tmp_path / "index", served.folder / "index")
    name_folder(index, f"{proxy.endpoint}{mark}@{served.url.removeprefix('http://')}/raw")
    options = {"headers": {"Authorization": "Bearer secret"}}
    assert list(ss.open(f"{served.url}/index", storage_options=options)) == tars
    assert not proxy.counts()["requests"]


def test_no_folder_is_read_through_a_chained_url_unless_asked(tmp_path, tars):
    archive = shutil.make_archive(tmp_path / "zipped", "zip", tmp_path, "index")
    name_folder(tmp_path / "index", "../raw::memory")
    for url in (f"zip://index::{archive}", tmp_path / "index"):
        with pytest.raises(ss.SettingsError, match="inputs="):
            ss.open(url)[0]
        assert list(ss.open(url, inputs=tmp_path / "raw")) == tars


def test_an_index_on_disk_passes_its_options_to_the_inputs_server(s3, served, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", served.proxy.endpoint)  # Where a request without the options would go.
    write_tar(tmp_path / "a.tar", range(5))
    fsspec.filesystem("s3", **s3.options).put_file(str(tmp_path / "a.tar"), f"{s3.url}/a.tar")
    index = tmp_path / "index"
    flags = "--in-place", "--workers", 0, "--storage-options", json.dumps(s3.options)
    assert "your storage_options" in output("convert", f"{s3.url}/a.tar", "-o", index, *flags)
    ss.add_fields(index, lambda sample: {"size": len(sample["jpg"])}, workers=0, storage_options=s3.options)
    ss.convert(index, tmp_path / "copy", workers=0, storage_options=s3.options)
    assert [one["size"] for one in ss.open(tmp_path / "copy")] == [len(content(n)) for n in range(5)]


def test_an_append_succeeds_though_the_earlier_inputs_need_consent(tmp_path, monkeypatch):
    index = tmp_path / "a" / "b"
    ss.convert(write_tars(tmp_path / "raw"), index, in_place=True, workers=0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))
    write_tar(tmp_path / "later" / "a.tar", range(70, 75))
    output("convert", tmp_path / "later", "-o", index, "--in-place", "--append", "--workers", 0)
    assert [one["jpg"] for one in ss.open(index, inputs=tmp_path)] == list(map(content, range(75)))


@pytest.mark.parametrize("later, reason", [("later", "is gone"), (".later", "is hidden")])
def test_inputs_that_no_one_folder_would_hold_are_not_joined(tmp_path, tars, later, reason):
    index = tmp_path / "index"
    write_tar(tmp_path / later / "a.tar", range(70, 75))
    ss.convert(tmp_path / later, tmp_path / "other", in_place=True, type="cls=int64", index="cls", workers=0)
    raw = (tmp_path / "raw").rename(tmp_path / "moved")
    with pytest.raises(ss.SettingsError, match=reason):
        ss.convert(tmp_path / later, index, in_place=True, append=True, type="cls=int64", workers=0)
    with pytest.raises(ss.SettingsError, match=reason):
        ss.merge([tmp_path / "other", index], tmp_path / "merged")
    assert list(ss.open(index, inputs=raw)) == tars


def test_a_copy_merges_with_a_dataset_in_place_as_the_refusal_says(tmp_path, tars):
    datasets = [tmp_path / "index", tmp_path / "copy"]
    options = {"type": "cls=int64", "index": "cls", "workers": 0, "overwrite": True}
    ss.convert(tmp_path / "raw", tmp_path / "copy", **options)
    with pytest.raises(ss.SettingsError, match="same --apart"):
        ss.merge(datasets, tmp_path / "merged")
    ss.convert(tmp_path / "raw", tmp_path / "copy", apart=["jpg", "npy"], **options)
    ss.merge(datasets, tmp_path / "merged")
    assert list(ss.open(tmp_path / "merged")) == tars * 2


def test_verify_names_every_changed_file_of_a_block(tmp_path):
    raw = write_files(tmp_path / "raw")
    ss.convert(raw, tmp_path / "index", in_place=True, format="files", workers=0)
    (raw / "a" / "0.bin").unlink()
    flip_bit(raw / "a" / "3.bin", 9)
    lines = run("verify", tmp_path / "index").stdout.splitlines()
    assert [line.partition(" at byte")[0] for line in lines] == [str(raw / "a" / name) for name in ("0.bin", "3.bin")]


def test_a_dataset_as_the_input_is_refused_as_one(tmp_path, tars):
    with pytest.raises(ss.SettingsError, match=r"it is a dataset.* without --in-place"):
        ss.convert(tmp_path / "index", tmp_path / "other", in_place=True, workers=0)


def test_a_copy_into_the_inputs_folder_is_refused_for_that(tmp_path):
    raw = write_tars(tmp_path / "raw")
    for inputs in (raw, raw / "*.tar"):
        with pytest.raises(ss.InputError, match="Give --output another folder"):
            ss.convert(inputs, raw, workers=0)


def test_what_cannot_stay_is_refused_with_what_works(tmp_path):
    raw = tmp_path / "raw" / "a.tar"
    write_tar(raw, range(50))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(raw.read_bytes()))
    (tmp_path / "a.jsonl").write_text('{"path": "raw/a.tar"}\n')
    (tmp_path / "raw" / "up.jsonl").write_text(json.dumps({"path": "../a.jpg"}) + "\n")
    (tmp_path / "a.jpg").write_bytes(picture(8, 8))
    for inputs, options, reason in [
        (tmp_path / "a.tar.gz", {}, "gzip"),
        (tmp_path / "a.jsonl", {}, "jsonl"),
        ([{"a": b"a"}], {}, "Python"),
        (raw, {"sample_transform": lambda one: one | {"jpg": one["jpg"][one["__key__"] == "00045" :]}}, "changes"),
        (raw, {"sample_transform": lambda one: {"image": one["jpg"]}}, "under that name"),
        (raw, {"apart": "__key__"}, "__key__"),
        (raw, {"keep": "__key__"}, "none of the fields"),
        (tmp_path / "raw" / "up.jsonl", {"file": "path"}, "--root"),
    ]:
        with pytest.raises(ss.SettingsError, match=f"{reason}.* without --in-place"):
            ss.convert(inputs, tmp_path / "index", in_place=True, resume=False, workers=0, **options)
        assert not (tmp_path / "index" / "manifest.pb").exists()
    ss.convert(raw, tmp_path / "index", workers=0)
    with pytest.raises(ss.SettingsError, match="without --in-place"):
        ss.convert(raw, tmp_path / "index", in_place=True, append=True, workers=0)


def test_a_transform_that_takes_the_field_from_later_samples_is_refused(tmp_path):
    def without_later(sample):
        return sample if sample["__key__"] < "00040" else {"__key__": sample["__key__"]}

    with pytest.raises(ss.SettingsError, match="changes it"):
        ss.convert(write_tars(tmp_path / "raw"), tmp_path / "index", without_later, in_place=True, workers=0)


def test_the_command_that_a_refusal_gives_works(tmp_path):
    write_tar(tmp_path / "a.tar", range(5))
    (tmp_path / "a b.tgz").write_bytes(gzip.compress((tmp_path / "a.tar").read_bytes()))
    flags = "--in-place", "--keep", "jpg", "--keep", "cls", "--overwrite", "--workers", 0
    refusal = failure("convert", tmp_path / "a b.tgz", "-o", tmp_path / "index", *flags)
    output(*shlex.split(refusal.partition("That is: streamshard")[2]))
    assert ss.open(tmp_path / "index")[1] == {"cls": b"1", "jpg": content(1)}


def test_only_a_dataset_in_place_needs_the_feature(tmp_path, tars):
    ss.convert(tmp_path / "raw", tmp_path / "copy", apart="jpg", workers=0)
    assert "in place" not in manifest_of(tmp_path / "copy").features
    assert "in place" in manifest_of(tmp_path / "index").features
