import bz2
import gzip
import hashlib
import io
import itertools
import json
import random
import struct
import sys
from decimal import Decimal

import fsspec
import numpy as np
import pyarrow as pa
import pytest
import xxhash
import zstandard
from PIL import Image

import streamshard as ss
from tests.full import slow
from tests.inputs.converting import chunk_sizes, samples
from tests.inputs.media import converted, damaged

PACKERS = {
    "br": lambda data: pa.compress(data, "brotli", asbytes=True),
    "bz2": bz2.compress,
    "gz": gzip.compress,
    "snappy": lambda data: pa.compress(data, "snappy", asbytes=True),
    "zstd:7": zstandard.compress,
}


def numbers(*values):
    return struct.pack(f"<{len(values)}I", *values)


def write(folder, columns, rows, compression=None, hashes=()):
    """`columns` maps names to encodings and sizes, and each row is a list of encoded cells."""
    encodings, sizes = map(list, zip(*columns.values(), strict=True))
    entry = {"column_names": list(columns), "column_encodings": encodings, "column_sizes": sizes, "format": "mds"}
    config = json.dumps(entry).encode()
    records = [
        numbers(*(len(cell) for cell, size in zip(row, sizes, strict=True) if not size)) + b"".join(row) for row in rows
    ]
    offsets = itertools.accumulate(map(len, records), initial=8 + 4 * len(rows) + len(config))
    raw = numbers(len(rows), *offsets) + config + b"".join(records)

    def about(name, data):
        digests = {one: getattr(xxhash if "xxh" in one else hashlib, one)(data).hexdigest() for one in hashes}
        return {"basename": name, "bytes": len(data), "hashes": digests}

    name, stored = "shard.00000.mds", raw
    entry.update(samples=len(rows), compression=compression, raw_data=about(name, raw), zip_data=None)
    if compression:
        name, stored = f"{name}.{compression.split(':')[0]}", PACKERS[compression](raw)
        entry["zip_data"] = about(name, stored)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(stored)
    (folder / "index.json").write_text(json.dumps({"shards": [entry], "version": 2}))
    return folder / name


def words(folder, texts, **how):
    return write(folder, {"word": ("str", None)}, [[text] for text in texts], **how)


def read_plainly(folder):
    decode = {
        "str": bytes.decode,
        "int32": lambda cell: int.from_bytes(cell, "little"),
        "ndarray:float64": lambda cell: np.frombuffer(cell[2:]).reshape(cell[1]),
    }
    for shard in json.loads((folder / "index.json").read_text())["shards"]:
        data = (folder / shard["raw_data"]["basename"]).read_bytes()
        for offset in struct.unpack_from(f"<{shard['samples']}I", data, 4):
            take = io.BytesIO(data[offset:]).read
            sizes = [size or int.from_bytes(take(4), "little") for size in shard["column_sizes"]]
            columns = zip(shard["column_names"], shard["column_encodings"], sizes, strict=True)
            yield {name: decode[encoding](take(size)) for name, encoding, size in columns}


@pytest.mark.parametrize(("name", "count"), [("naive", 5), ("x", 100), ("pet", 100)])
def test_published_folders_give_what_a_plain_reading_does(shared_data, tmp_path, name, count):
    expected = list(read_plainly(shared_data / "formats/mds" / name))
    assert len(expected) == count
    np.testing.assert_equal(converted(shared_data / "formats/mds" / name, tmp_path), expected)


def raw_image(image):
    return numbers(*image.size, len(image.mode)) + image.mode.encode() + image.tobytes()


GRID, LONG = np.arange(6, dtype="int16").reshape(2, 3), np.arange(300, dtype="uint16")
IMAGES = {mode: Image.frombytes(mode, (9, 2), bytes(range(72))) for mode in ("1", "L", "RGB", "CMYK", "I;16", "I")}
SCALARS = [np.dtype(code).type(100) for code in ("u1", "u2", "u4", "u8", "i1", "i2", "i4", "f2", "f4")]
# An encoding, its fixed size, a cell and its value.
CASES = [
    *((value.dtype.name, value.itemsize, value.tobytes(), value) for value in SCALARS),
    ("int", 8, struct.pack("<q", -(2**60)), -(2**60)),
    ("float64", 8, struct.pack("<d", 0.1), 0.1),
    ("str", None, "é".encode(), "é"),
    *((encoding, None, b"\xff\0", b"\xff\0") for encoding in ("bytes", "png", "jpeg", "jpeg:90")),
    ("json", None, b'{"a": [1, null], "b": "007"}', {"a": [1, None], "b": "007"}),
    ("str_int", None, b"%d" % 10**30, 10**30),
    ("str_float", None, b"1e-07", 1e-7),
    ("str_decimal", None, b"1.10", Decimal("1.10")),
    ("ndarray", None, bytes([17, 2 << 2, 2, 3]) + GRID.tobytes(), GRID),
    ("ndarray:uint16", None, bytes([1 << 2 | 1, 44, 1]) + LONG.tobytes(), LONG),
    ("ndarray:int16:2,3", 12, GRID.tobytes(), GRID),
    ("list[png]", None, numbers(0, 2, 1, 2) + b"abc", [b"a", b"bc"]),
    ("jpeg_array", None, numbers(2, 1, 2) + b"abc", [b"a", b"bc"]),
    *(("pil", None, raw_image(image), np.asarray(image)) for image in IMAGES.values()),
]


def write_cases(folder, cases, **how):
    columns = {f"c{n}": case[:2] for n, case in enumerate(cases)}
    return write(folder, columns, [[case[2] for case in cases]] * 3, **how)


def test_every_encoding_reads_back_with_its_type(tmp_path):
    write_cases(tmp_path / "in", CASES)
    rows = converted(tmp_path / "in", tmp_path / "out")
    assert len(rows) == 3
    for (encoding, *_, want), got in zip(CASES, rows[2].values(), strict=True):
        assert getattr(got, "dtype", type(got)) == getattr(want, "dtype", type(want)), encoding
        assert np.array_equal(got, want), encoding


def test_arrays_of_one_column_may_differ_in_dtype_rank_and_size(tmp_path):
    cells = [
        bytes([16, 5, 44, 1]) + LONG.tobytes(),
        bytes([17, 8, 2, 3]) + GRID.tobytes(),
        bytes([16, 4, 1, 7, 0]),
        bytes([8, 4, 2, 5, 6]),
    ]
    write(tmp_path / "in", {"x": ("ndarray", None)}, [[cell] for cell in cells])
    got = [row["x"].tolist() for row in converted(tmp_path / "in", tmp_path / "out")]
    assert got == [LONG.tolist(), GRID.tolist(), [7], [5, 6]]


@pytest.mark.parametrize("compression", [None, *PACKERS])
@pytest.mark.parametrize("name", ["sha1", "xxh3_64"])
def test_shards_are_decompressed_and_each_hash_is_checked(tmp_path, compression, name):
    words(tmp_path, [b"a", b"bc"], compression=compression, hashes=[name])
    assert samples(tmp_path) == [{"word": "a"}, {"word": "bc"}]
    text = (tmp_path / "index.json").read_text()
    for copy in ["raw_data", "zip_data"][: 1 + bool(compression)]:
        (tmp_path / "index.json").write_text(text.replace(json.loads(text)["shards"][0][copy]["hashes"][name], "00"))
        with pytest.raises(ss.InputError, match=rf"shard\.00000.*{name} hash"):
            samples(tmp_path)


def test_hashes_that_cannot_be_checked_name_the_extra(tmp_path, monkeypatch):
    words(tmp_path, [b"a"], hashes=["xxh64"])
    monkeypatch.setitem(sys.modules, "xxhash", None)
    with pytest.raises(ss.SettingsError, match=r"streamshard\[mds\]"):
        samples(tmp_path)


def test_a_count_that_looks_like_gzip_is_read_in_chunks(tmp_path):
    texts = [str(n) for n in range(0x8B1F)]
    words(tmp_path, map(str.encode, texts), hashes=["md5"])
    assert [sample["word"] for sample in samples(tmp_path, chunk_bytes=30_000)] == texts
    assert len(chunk_sizes(tmp_path, chunk_bytes=30_000)) > 6


def test_the_top_index_decides_and_without_one_the_subfolders_do(tmp_path):
    for name in "ba":
        words(tmp_path / "in" / name, [name.encode()])
    assert converted(tmp_path / "in", tmp_path / "out") == [{"word": "a"}, {"word": "b"}]
    (tmp_path / "in/index.json").write_text((tmp_path / "in/b/index.json").read_text().replace("shard.", "b/shard."))
    assert converted(tmp_path / "in", tmp_path / "out") == [{"word": "b"}]


@pytest.mark.parametrize("way", ["../", "x/../../", "{}/"])
def test_a_shard_name_cannot_leave_the_folder(tmp_path, way):
    shard = words(tmp_path / "in", [b"a"])
    shard.rename(tmp_path / shard.name)
    index = tmp_path / "in/index.json"
    index.write_text(index.read_text().replace("shard.", f"{way.format(tmp_path)}shard."))
    with pytest.raises(ss.InputError, match="outside its folder"):
        converted(tmp_path / "in", tmp_path / "out")


def test_a_short_or_missing_shard_or_index_is_an_error(tmp_path):
    shard = words(tmp_path / "in", [b"a"])
    for harm, reason in [
        (lambda: shard.write_bytes(b"1"), "1 bytes where"),
        (shard.unlink, "is missing"),
        (lambda: (tmp_path / "in/index.json").rename(shard), r"no index\.json"),
    ]:
        harm()
        with pytest.raises(ss.InputError, match=reason):
            converted(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("transform", [None, dict])
def test_a_pickled_column_is_refused_unless_dropped_and_never_loaded(tmp_path, transform):
    makes_a_folder = f"cos\nmkdir\n(V{tmp_path / 'loaded'}\ntR.".encode()
    write(tmp_path / "in", {"p": ("pkl", None), "word": ("str", None)}, [[makes_a_folder, b"a"]])
    with pytest.raises(ss.InputError, match=r"pickled.*--drop p"):
        converted(tmp_path / "in", tmp_path / "out", sample_transform=transform)
    assert converted(tmp_path / "in", tmp_path / "out", sample_transform=transform, drop="p") == [{"word": "a"}]
    assert not (tmp_path / "loaded").exists()


def test_a_bad_sample_is_named_and_can_be_skipped_or_settled_by_type(tmp_path):
    write(tmp_path / "in", {"j": ("json", None)}, [[b"1"], [b"2"], [b'"x"'], [b"{"], [b"5"]])
    with pytest.raises(ss.InputError, match=r"shard\.00000\.mds sample 3: .*--type j="):
        converted(tmp_path / "in", tmp_path / "out")
    assert [row["j"] for row in converted(tmp_path / "in", tmp_path / "out", on_error="skip")] == [1, 2, 5]
    assert converted(tmp_path / "in", tmp_path / "out", type={"j": "string"})[2] == {"j": '"x"'}


def test_a_remote_folder_converts(tmp_path, s3):
    words(tmp_path / "in", [b"a", b"b"], compression="zstd:7", hashes=["sha256"])
    fsspec.filesystem("s3", **s3.options).put(str(tmp_path / "in"), s3.url, recursive=True)
    assert converted(s3.url, tmp_path / "out", storage_options=s3.options) == [{"word": "a"}, {"word": "b"}]


@slow
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_damaged_folders_end_only_in_input_errors(tmp_path):
    rng, refused = random.Random(4), 0
    for number in range(900):
        folder, cases = tmp_path / str(number), rng.sample(CASES, 2)
        if number % 3 == 0:
            cases = [(name, size, cell if size else damaged(cell[:40], rng)) for name, size, cell, _ in cases]
        shard = write_cases(folder, cases, compression=rng.choice([None] * 5 + list(PACKERS)))
        if path := [None, shard, folder / "index.json"][number % 3]:
            path.write_bytes(damaged(path.read_bytes(), rng))
        try:
            samples(folder)
        except ss.InputError:
            refused += 1
    assert 400 < refused < 900


def test_a_transform_sees_a_json_column_as_it_was_written(tmp_path):
    values = [{"level": 3}, {"level": 2.5, "more": [1, "a"]}]
    rows = [[json.dumps(value).encode(), b"{oops"] for value in values]
    write(tmp_path / "in", {"v": ("json", None), "junk": ("json", None)}, rows)

    def spell(sample):
        return {"text": json.dumps(sample["v"]), "has": sample["v"]["more"] is not None}

    found = converted(tmp_path / "in", tmp_path / "out", sample_transform=spell)
    assert found == [{"text": json.dumps(value), "has": "more" in value} for value in values]
    with pytest.raises(ss.InputError, match='sample 1: "junk" cannot be read as json'):
        converted(tmp_path / "in", tmp_path / "out", sample_transform=lambda sample: {"junk": sample["junk"]})
