"""A newcomer's first minutes: a first look, the command for raw files, and the lines that read the result."""

import gzip
import io
import json
import shlex
import tarfile
import warnings

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

import streamshard as ss
from tests.cli.running import output
from tests.full import slow
from tests.media_files import folder_of, movie, picture, rising_tone


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def tar_of(numbers, content=None):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as tar:
        for number in numbers:
            data = content or b"%d" % number
            member = tarfile.TarInfo(f"{number:05}.jpg")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def saved(save, value):
    save(buffer := io.BytesIO(), value)
    return buffer.getvalue()


def as_parquet(buffer, numbers):
    pq.write_table(pa.table({"n": numbers}), buffer, row_group_size=4)


def as_arrow(buffer, numbers):
    with pa.ipc.new_file(buffer, pa.schema({"n": pa.int64()})) as writer:
        writer.write_table(pa.table({"n": numbers}))


CONTENTS = {
    "jsonl": lambda numbers: json_lines({"n": n} for n in numbers),
    "jsonl.gz": lambda numbers: gzip.compress(json_lines({"n": n} for n in numbers)),
    "json": lambda numbers: json.dumps([{"n": n} for n in numbers]).encode(),
    "csv": lambda numbers: ("id,text\n" + "".join(f'{n},"a\nb"\n' for n in numbers)).encode(),
    "txt": lambda numbers: "".join(f"line {n}\n" for n in numbers).encode(),
    "tar": tar_of,
    "parquet": lambda numbers: saved(as_parquet, numbers),
    "arrow": lambda numbers: saved(as_arrow, numbers),
    "npz": lambda numbers: saved(lambda file, n: np.savez(file, n=np.array(n)), numbers),
}


def converted(inputs, url, **options):
    ss.convert(inputs, url, workers=0, **options)
    return list(ss.open(url))


@pytest.mark.parametrize("suffix", CONTENTS)
def test_a_limit_gives_the_first_samples_of_the_whole_conversion(tmp_path, suffix):
    files = {f"{n}.{suffix}": CONTENTS[suffix](list(range(10 * n, 10 * n + 10))) for n in range(4)}
    raw = folder_of(tmp_path / "raw", files)
    whole = converted(raw, tmp_path / "whole")
    for limit in (3, 10, 25, 99):
        assert converted(raw, tmp_path / str(limit), limit=limit) == whole[:limit]


def test_a_limit_cuts_samples_from_python_datasets_and_tables_of_paths(tmp_path):
    endless = ({"n": n} for n in range(10**12))
    assert converted(endless, tmp_path / "a", limit=3) == [{"n": 0}, {"n": 1}, {"n": 2}]
    assert [one["n"] for one in converted([tmp_path / "a"] * 3, tmp_path / "b", limit=4)] == [0, 1, 2, 0]
    raw = folder_of(tmp_path / "raw", {"x": b"x", "t.jsonl": json_lines({"p": name} for name in ("x", "x", "gone"))})
    assert [one["data"] for one in converted(raw / "t.jsonl", tmp_path / "c", limit=2, file="p")] == [b"x", b"x"]
    with pytest.raises(ss.SettingsError, match="limit"):
        ss.convert(raw, tmp_path / "d", limit=0)


def test_bad_records_count_and_those_past_the_limit_do_not_matter(tmp_path):
    raw = folder_of(tmp_path / "raw", {"a.jsonl": b'{"n": 0}\n{"n": 1}\n{"n"\n{"n": 3}\n{"n": "x"}\n', "b.zip": b"PK"})
    assert converted(raw, tmp_path / "two", limit=2) == [{"n": 0}, {"n": 1}]
    with pytest.raises(ss.InputError, match="line 3"):
        ss.convert(raw, tmp_path / "three", limit=3)
    done = ss.convert(raw, tmp_path / "four", limit=4, on_error="skip")
    assert (done.samples, done.skipped) == (3, 1)


@pytest.mark.parametrize("pattern", ["", "/*/*.jpg", "/**/*.jpg", "/*/*.{jpg,png}"])
def test_a_limit_lists_only_the_first_folders(tmp_path, pattern):
    image = picture(8, 8)
    raw = folder_of(tmp_path / "raw", {f"{label}/{n:02}.jpg": image for label in "abc" for n in range(70)})
    (raw / "c" / "broken.jpg").symlink_to("nothing")  # A listing refuses it.
    samples = converted(f"{raw}{pattern}", tmp_path / "out", limit=72)
    assert [one["label"] for one in samples] == [0] * 70 + [1] * 2


@pytest.mark.parametrize("pattern", ["", "/*.jsonl", "/**"])
def test_a_limit_looks_only_at_the_start_of_a_flat_folder(tmp_path, pattern):
    backups = {f"0-{n}.jsonl.bak": b"" for n in range(990 * (not pattern))}
    files = {f"{n:04}.jsonl": json_lines([{"n": n}]) for n in range(20)} | {"0010/a.jsonl": json_lines([{"n": -1}])}
    raw = folder_of(tmp_path / "raw", backups | files | {f"1-{n}.jsonl": b"" for n in range(1100 * bool(pattern))})
    if pattern == "/*.jsonl":
        (raw / "z.jsonl").symlink_to("nothing")  # A whole listing refuses it.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = converted(f"{raw}{pattern}", tmp_path / "out", limit=13)
    assert [one["n"] for one in samples] == ([*range(13)] if pattern == "/*.jsonl" else [*range(11), -1, 11])


@slow
def test_a_limit_asks_a_bucket_for_one_page(tmp_path, s3, proxy):
    bucket = fsspec.filesystem("s3", **s3.options)
    bucket.pipe({f"{s3.url}/{n:04}.jsonl": json_lines([{"n": n}] * 5) for n in range(1010)})
    options = s3.options | {"endpoint_url": proxy.endpoint}
    for pattern in ("", "/*.jsonl", "/**/*.jsonl"):
        samples = converted(s3.url + pattern, tmp_path / "out", limit=7, storage_options=options, overwrite=True)
        assert [one["n"] for one in samples] == [0] * 5 + [1] * 2
    assert not any("continuation-token" in request for request in proxy.counts()["log"])


def test_a_limit_gives_the_labels_of_the_whole_conversion(tmp_path):
    image = picture(8, 8)
    raw = folder_of(tmp_path / "raw", {f"{top}/{n}.jpg": image for top in ("apple", "apple pie") for n in range(70)})
    assert converted(raw, tmp_path / "look", limit=3) == converted(raw, tmp_path / "whole")[:3]


def test_a_limit_finds_the_index_that_sorts_after_many_files(tmp_path):
    files = {f"data-{n:04}.arrow": CONTENTS["arrow"]([n]) for n in range(1001)}
    state = json.dumps({"_data_files": [{"filename": "data-1000.arrow"}]}).encode()
    raw = folder_of(tmp_path / "raw", files | {"state.json": state, "dataset_info.json": b"{}"})
    assert converted(raw, tmp_path / "look", limit=1) == [{"n": 1000}]


def test_a_limit_tells_a_class_with_subfolders_from_a_split(tmp_path):
    image = picture(8, 8)
    files = {f"{top}/{inner}/{n}.jpg": image for top in "ab" for inner in "wxyz" for n in range(40)}
    raw = folder_of(tmp_path / "raw", files)
    assert converted(raw, tmp_path / "look", limit=3) == converted(raw, tmp_path / "whole")[:3]
    (raw / "a").rename(raw / "train")
    (raw / "b").rename(raw / "val")
    (raw / "val" / "broken.jpg").symlink_to("nothing")
    with pytest.raises(ss.InputError, match="do not look like classes"):
        ss.convert(raw, tmp_path / "splits", limit=3)


def test_a_first_look_never_passes_for_whole_data(tmp_path):
    raw = folder_of(tmp_path / "raw", {"a.jsonl": json_lines([{"n": 1}] * 5)})
    look, whole = tmp_path / "look", tmp_path / "whole"
    assert "replace --limit with --overwrite" in output("convert", raw, "-o", look, "--limit", "2")
    assert "--limit 2" in output("info", look)
    ss.convert(raw, whole)
    for resume in (None, True):
        with pytest.raises(ss.ExistsError, match="only a first look"):
            ss.convert(raw, look, resume=resume)
    for join in (
        lambda: ss.convert(raw, look, append=True),
        lambda: ss.convert(raw, whole, append=True, limit=2),
        lambda: ss.merge([whole, look], tmp_path / "both"),
    ):
        with pytest.raises(ss.SettingsError, match="first look"):
            join()
    assert len(converted(raw, look, overwrite=True)) == len(ss.open(whole)) == 5
    assert "--limit" not in output("info", look)


@pytest.mark.parametrize("suffix", ["csv", "tar", "jsonl"])
def test_a_limit_reads_only_the_start_of_a_huge_file(tmp_path, suffix):
    start = tar_of(range(30), b"x" * 200_000) if suffix == "tar" else CONTENTS[suffix](range(600_000))
    with open(tmp_path / f"huge.{suffix}", "wb") as file:
        file.write(start)
        file.truncate(1 << 40)
    done = ss.convert(file.name, tmp_path / "out", limit=5)
    assert done.samples == 5
    assert done.input_bytes < 4 << 20


def test_a_first_look_and_a_whole_conversion_share_no_work(tmp_path):
    files = {f"{n}.jsonl": json_lines([{"n": n}] * 10) for n in range(4)}
    raw = folder_of(tmp_path / "raw", files | {"4.jsonl": b'{"n": 4}\n{"n"\n' + json_lines([{"n": 4}] * 9)})
    with pytest.raises(ss.InputError):
        ss.convert(raw, tmp_path / "out", workers=0)
    look = ss.convert(raw, tmp_path / "out", limit=15)
    assert (look.samples, look.reused) == (15, 0)
    (raw / "4.jsonl").write_bytes(json_lines([{"n": 4}] * 10))
    with pytest.raises(ss.ExistsError):
        ss.convert(raw, tmp_path / "out")
    whole = ss.convert(raw, tmp_path / "out", overwrite=True)
    assert (whole.samples, whole.reused) == (50, 40)


@pytest.mark.parametrize("name", ["it's $(raw)", "it's $(raw)/*.jsonl", "it's $(raw)/a.jsonl", "-x"])
def test_raw_files_are_answered_with_a_command_that_works(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    folder_of(tmp_path / name.partition("/")[0], {"a.jsonl": json_lines([{"n": 1}])})
    with pytest.raises(ss.NotFoundError, match="raw data in the format jsonl") as refusal:
        ss.Dataset(name, batch_size=2)
    program, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    assert program == "streamshard"
    output(*arguments)
    assert list(ss.open(arguments[-1])) == [{"n": 1}]


def table_of(texts, write=pq.write_table, **options):
    return saved(lambda file, table: write(table, file, **options), pa.table({"text": texts}))


TOO_MANY = 2**20 + 1
RAW = {
    "a.tar": (lambda: tar_of([1]), True),
    "a.tar.gz": (lambda: gzip.compress(tar_of([1])), False),
    "a.csv": (lambda: CONTENTS["csv"]([1]), False),
    "cat/a.jpg": (lambda: picture(8, 8), True),
    "texts.parquet": (lambda: table_of(["a"]), True),
    "numbers.parquet": (lambda: CONTENTS["parquet"]([1]), False),
    "one group.parquet": (lambda: table_of(["a"] * TOO_MANY, row_group_size=TOO_MANY), False),
    "texts.arrow": (lambda: table_of(["a"], feather.write_feather), True),
    "one batch.arrow": (lambda: table_of(["a"] * TOO_MANY, feather.write_feather, chunksize=TOO_MANY), False),
}


@pytest.mark.parametrize("name", RAW)
def test_the_command_reads_in_place_what_can_be(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    content, in_place = RAW[name]
    with pytest.raises(ss.NotFoundError, match="streamshard convert") as refusal:
        ss.open(folder_of(tmp_path / "raw", {name: content()}))
    _, *arguments = shlex.split(str(refusal.value).splitlines()[-1])
    assert ("--in-place" in arguments) == in_place
    exec(output(*arguments).partition("To read it:\n")[2], {})


@pytest.mark.parametrize(
    ("names", "change"), [(["a.bin"], "--split-on"), (["train.jsonl", "test.jsonl"], "several splits")]
)
def test_a_command_that_would_be_refused_says_what_it_needs(tmp_path, names, change):
    with pytest.raises(ss.NotFoundError, match=f"needs a change first.*{change}"):
        ss.open(folder_of(tmp_path / "raw", dict.fromkeys(names, b"\7\0" * 9)))


def test_a_dataset_without_its_manifest_is_not_called_raw(tmp_path):
    ss.convert([{"n": 1}], tmp_path / "out")
    (tmp_path / "out" / "manifest.pb").unlink()
    with pytest.raises(ss.NotFoundError, match="There is no dataset"):
        ss.open(tmp_path / "out")


ODD = "a\"b'); 1/0 #\n\x1b😀"
KINDS = {
    "text": (lambda: {"a.jsonl": json_lines([{"text": "hello"}] * 3)}, ["--tokenizer", "bytes"], "input_ids"),
    "masked": (lambda: {"a.jsonl": json_lines([{"tokens": [1, 2], "loss_mask": [0, 1]}])}, [], "input_ids"),
    "table": (lambda: {"a.jsonl": json_lines([{"x": 1.5, "y": [1], ODD: "a"}, {"x": None, "z": {"a": 1}}])}, [], "'x'"),
    "images": (lambda: {"a/1.jpg": picture(9, 8), "b/1.png": picture(8, 9, "PNG")}, [], "Image(224)"),
    "audio": (lambda: {"a/1.wav": rising_tone()}, [], "Audio(16_000)"),
    "video": (lambda: {"a/1.mp4": movie(10)}, [], "Video("),
    "odd names": (
        lambda: {"a.parquet": saved(lambda f, t: pq.write_table(t, f), pa.table({ODD: [picture(8, 8)]}))},
        [],
        "Image(224)",
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_printed_lines_run(tmp_path, capsys, kind):
    files, flags, expected = KINDS[kind]
    printed = output("convert", folder_of(tmp_path / "raw", files()), "-o", tmp_path / ODD, *flags)
    program = printed.partition("To read it:\n")[2]
    exec(program, {})
    keys = capsys.readouterr().out
    assert keys.startswith("[")
    assert expected in program + keys


@pytest.mark.parametrize("kind", ["tars", "images"])
def test_a_limit_works_in_place(tmp_path, kind):
    image = picture(64, 64)
    tars = {f"{n}.tar": tar_of(range(10 * n, 10 * n + 10), image) for n in range(3)}
    raw = folder_of(tmp_path / "raw", tars if kind == "tars" else {f"a/{n}.jpg": image for n in range(30)})
    assert converted(raw, tmp_path / "look", limit=13, in_place=True) == converted(raw, tmp_path / "whole")[:13]
