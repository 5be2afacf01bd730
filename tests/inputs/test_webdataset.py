import bz2
import gzip
import io
import json
import lzma
import pickle
import random
import tarfile

import fsspec
import pytest
import zstandard

import streamshard as ss
from tests.cli.running import report
from tests.full import slow
from tests.inputs.converting import samples, shard_count
from tests.inputs.media import converted, damaged
from tests.internals.inputs import cutting, shrink


def tar_of(members, format=tarfile.PAX_FORMAT):
    """A member whose content is text is a link."""
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=format) as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            if isinstance(content, str):
                info.type, info.linkname, content = tarfile.LNKTYPE, content, b""
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getvalue()


def members_of(rows):
    return [(f"{row['__key__']}.{name}", value) for row in rows for name, value in row.items() if name != "__key__"]


def rows_of(count, folder=""):
    rng = random.Random(0)
    return [
        {"__key__": f"{folder}{n}", "jpg": rng.randbytes(rng.randrange(2000)), "cls": b"%d\n" % n} for n in range(count)
    ]


def saved(folder, content, name="a.tar"):
    (folder / name).write_bytes(content)
    return folder / name


@pytest.mark.parametrize(("name", "count"), [("sample.tgz", 90), ("compressed.tar", 3)])
def test_published_tars_give_what_tarfile_reads(shared_data, tmp_path, name, count):
    path, expected = shared_data / "formats/webdataset" / name, {}
    with tarfile.open(path) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            key, extension = member.name.split(".", 1)
            expected.setdefault(key, {"__key__": key})[extension] = archive.extractfile(member).read()
    assert len(expected) == count
    assert converted(path, tmp_path) == list(expected.values())


@pytest.mark.parametrize("pack", [bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress])
def test_a_tar_is_recognised_by_its_content_in_any_compression(tmp_path, pack):
    rows = rows_of(5)
    assert samples(saved(tmp_path, pack(tar_of(members_of(rows))), "shard-0")) == rows


def test_neighbours_with_one_key_are_a_sample_and_other_members_are_left_out(tmp_path):
    names = ["v1.0/a.JPG", "v1.0/._a.seg.png", "LICENSE", "__meta__/x.json", "v1.0/a.seg.png", "b.jpg", "v1.0/a.jpg"]
    assert converted(saved(tmp_path, tar_of((name, name.encode()) for name in names)), tmp_path / "out") == [
        {"__key__": "v1.0/a", "jpg": b"v1.0/a.JPG", "seg.png": b"v1.0/a.seg.png"},
        {"__key__": "b", "jpg": b"b.jpg", "seg.png": None},
        {"__key__": "v1.0/a", "jpg": b"v1.0/a.jpg", "seg.png": None},
    ]


def test_type_makes_labels_and_captions_of_files_and_a_pickle_stays_bytes(tmp_path):
    path = saved(tmp_path, tar_of([("a.cls", b"7\n"), ("a.txt", "é\n".encode()), ("a.pyd", pickle.dumps([1]))]))
    assert converted(path, tmp_path / "out", type={"cls": "int64", "txt": "string"}, index="cls", drop="__key__") == [
        {"cls": 7, "txt": "é\n", "pyd": pickle.dumps([1])}
    ]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
@pytest.mark.parametrize("slice_bytes", [700, 5000, 30_000])
def test_parts_of_one_tar_hold_each_sample_once_even_with_long_names(tmp_path, format, slice_bytes):
    rows = rows_of(60, folder="é" * 60 + "/")
    path = saved(tmp_path, tar_of(members_of(rows), format))
    assert shard_count(path, slice_bytes=slice_bytes) > 3
    assert samples(path, slice_bytes=slice_bytes, chunk_bytes=9000) == rows


def test_tars_within_a_tar_are_never_read_as_its_samples(tmp_path):
    plain = rows_of(20)
    nested = [{**row, "jpg": tar_of(members_of(rows_of(30)))} for row in rows_of(3)]
    assert samples(saved(tmp_path, tar_of(members_of(nested))), slice_bytes=20_000) == nested
    with pytest.raises(ss.InputError, match="holds other tars"):
        samples(saved(tmp_path, tar_of(members_of(plain + nested))), slice_bytes=20_000)


def test_tars_that_were_joined_lose_nothing(tmp_path):
    rows = rows_of(40)
    path = saved(tmp_path, tar_of(members_of(rows[:20])) + tar_of(members_of(rows[20:])))
    assert samples(path) == samples(path, slice_bytes=4000) == rows


def test_a_tar_cut_anywhere_before_its_end_marker_is_an_error(tmp_path):
    content = tar_of(members_of(rows_of(4)))
    for size in range(0, len(content.rstrip(b"\0")) + 1000, 128):
        for keep in ((), "__key__"):
            with pytest.raises(ss.InputError, match=r"a\.tar.*(cut short|damaged)"):
                samples(saved(tmp_path, content[:size]), keep=keep)
    with pytest.raises(ss.InputError, match="cut short"):
        samples(saved(tmp_path, gzip.compress(content)[:-4]))
    with pytest.raises(ss.InputError, match="damaged"):
        samples(saved(tmp_path, content[:1000] + bytes(3 << 20)))


@pytest.mark.parametrize(
    ("bad", "reason"),
    [([("b.jpg", b""), ("b.JPG", b"")], "twice"), ([("b.jpg", "a.jpg")], "link"), ([("b\udcff.jpg", b"")], "UTF-8")],
)
def test_a_bad_sample_is_named_and_can_be_skipped(tmp_path, bad, reason):
    path = saved(tmp_path, tar_of([("a.jpg", b"1"), *bad, ("c.jpg", b"3")]))
    with pytest.raises(ss.InputError, match=rf'a\.tar byte 1024: the sample "b.*{reason}'):
        converted(path, tmp_path / "out")
    assert [row["jpg"] for row in converted(path, tmp_path / "out", on_error="skip")] == [b"1", b"3"]
    assert reason in json.loads((tmp_path / "out/skipped.jsonl").read_text())["reason"]


def test_a_remote_tar_is_read_in_parts(s3, tmp_path):
    rows = rows_of(100)
    fsspec.filesystem("s3", **s3.options).pipe(f"{s3.url}/a.tar", tar_of(members_of(rows)))
    with cutting(slice_bytes=100_000):
        assert converted(s3.url, tmp_path, storage_options=s3.options) == rows
    assert report("info", tmp_path)["shards"] > 2


def test_a_remote_tar_is_fetched_in_few_requests(served, tmp_path):
    rng = random.Random(0)
    rows = [{"__key__": str(n), "jpg": rng.randbytes(n * 2000), "cls": b"%d" % n} for n in range(80)]
    saved(served.folder, tar_of(members_of(rows)))
    assert converted(f"{served.url}/a.tar", tmp_path, format="webdataset") == rows
    assert served.proxy.counts()["requests"] < 25


def test_a_tar_in_a_bucket_takes_one_request_for_each_reading(proxied, proxy, tmp_path):
    rows = [{"__key__": str(n), "cls": b"%d" % n} for n in range(8)]
    fsspec.filesystem("s3", **proxied.options).pipe_file(f"{proxied.url}/a.tar", tar_of(members_of(rows)))
    proxy.set()
    assert converted(f"{proxied.url}/a.tar", tmp_path, format="webdataset", storage_options=proxied.options) == rows
    readings = [request for request in proxy.counts()["log"] if "bytes=" in request and "/a.tar" in request]
    assert len(readings) == 2  # For the types of the first samples, and for the conversion.


def test_a_large_tar_is_cut_to_be_scanned_in_place(tmp_path):
    rng = random.Random(0)
    rows = [{"__key__": str(n), "jpg": rng.randbytes(3000), "cls": b"%d" % n} for n in range(80)]
    saved(tmp_path, tar_of(members_of(rows)))
    with cutting(slice_bytes=8000, chunk_bytes=8000):
        ss.convert(tmp_path / "a.tar", tmp_path / "index", in_place=True, workers=0)
    assert list(ss.open(tmp_path / "index")) == rows


def with_checksums(content):
    """So that damage gets past the checksum, to the fields behind it."""
    data = bytearray(content)
    for at in range(0, len(data) - 511, 512):
        if data.startswith(b"ustar", at + 257):
            data[at + 148 : at + 156] = b"%06o\0 " % (sum(data[at : at + 148] + data[at + 156 : at + 512]) + 256)
    return bytes(data)


@slow
def test_damaged_tars_end_only_in_input_errors(tmp_path):
    rng, refused = random.Random(4), 0
    members = [(f"{'é' * 60 * (n % 2)}/{n // 2}.{n}", b"x" * n) for n in range(6)]
    tars = [tar_of(members, format).rstrip(b"\0") + bytes(1024) for format in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)]
    for _ in range(600):
        content = with_checksums(damaged(rng.choice(tars), rng))
        try:
            samples(saved(tmp_path, content), slice_bytes=rng.choice([1000, 10**6]))
        except ss.InputError:
            refused += 1
    assert 100 < refused < 600


@pytest.mark.parametrize(
    ("names", "count", "reason"),
    [
        ([f"take.{n}.wav" for n in range(3)], 1, r"take\.0\.wav and take\.1\.wav.*take_0\.wav"),
        (["ann.yes.wav", "ann.no.wav", "bob.maybe.wav"], 2, "first dot"),
        (["a.jpg", "b.jpg", "a.cls", "b.cls"], 4, r"a\.jpg and a\.cls lie apart.*--sort=name"),
        ([f"{kind}/{n}.{kind}" for kind in ("jpg", "txt") for n in range(10)], 20, "samples of their own"),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_names_that_group_badly_are_refused_until_the_format_is_named(tmp_path, names, count, reason, pack):
    paths = [saved(tmp_path, pack(tar_of((name, b"x") for name in names)), f"{n}.tar") for n in range(2)]
    with pytest.raises(ss.InputError, match=f"{reason}.*--format webdataset"):
        converted(paths, tmp_path / "out")
    assert len(converted(paths, tmp_path / "out", format="webdataset", keep="__key__")) == 2 * count


def test_a_long_tar_with_its_labels_at_the_end_is_refused(tmp_path, monkeypatch):
    shrink(monkeypatch, tar_survey_bytes=200_000)
    path = saved(tmp_path, tar_of((f"{n}.{kind}", b"x") for kind in ("jpg", "cls") for n in range(300)))
    with pytest.raises(ss.InputError, match="--sort=name"):
        converted(path, tmp_path / "out")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "fields", [["jpg", "cls"], ["jpg", "seg.png"], ["left.jpg", "right.jpg"], ["0.jpg", "1.jpg", "json"], ["txt"]]
)
def test_ordinary_names_need_no_flag(tmp_path, fields):
    content = tar_of((f"{n}.{field}", b"x") for n in random.Random(0).sample(range(30), 30) for field in fields)
    assert len(converted(saved(tmp_path, content * 2), tmp_path / "out")) == 60
