"""The files of field groups: as docs/format.md specifies them, with flipped bits, and in manifests that lie."""

import hashlib
import shutil
import struct

import numpy as np
import pyarrow as pa
import pytest

import streamshard as ss
from tests.cli.running import fingerprint_of
from tests.datasets import bytes_read_by, write_samples
from tests.format.forging import RECORD, damage_in, edit_manifest
from tests.format.test_bit_rot import attempt, variants
from tests.format.test_specification import read_block, read_manifest
from tests.full import slow
from tests.specified import shards_of

SCORES = [None, 0.5, 1.5, 2.5, None, 4.5]
SAMPLES = [{"n": n, "text": f"{n}" * 20} for n in range(6)]


@pytest.fixture
def folder(tmp_path):
    write_samples(tmp_path, SAMPLES, apart="text", length="text", block_size=20)
    ss.add_fields(tmp_path, {"score": SCORES}, index="score", workers=0)
    ss.add_fields(tmp_path, index="n", workers=0)
    return tmp_path


def test_the_page_is_enough_to_read_the_groups(folder):
    manifest = read_manifest(folder)
    assert "field groups" in manifest.features
    groups = [(list(one.fields), list(one.index), one.added) for one in manifest.groups]
    assert groups == [(["text"], [], False), (["score"], ["score"], True), ([], ["n"], True)]
    (first,), fields, columns, records = manifest.shards, {}, [], []
    for file in (first, *first.groups):
        data, offset = (folder / file.name).read_bytes(), 0
        records.append(list(zip(*struct.iter_unpack("<IIIIQ", file.blocks), strict=True)))
        for count, size, raw_size, checksum, _ in struct.iter_unpack("<IIIIQ", file.blocks):
            table, offset = read_block(data[offset : offset + size], raw_size, checksum), offset + size
            assert table.num_rows == count
            for name, values in table.to_pydict().items():
                fields.setdefault(name, []).extend(values)
        for one in file.columns:
            table = read_block(data[one.offset : one.offset + one.size], one.raw_size, one.checksum)
            columns.append(table["value"].to_pylist())
    assert fields == pa.Table.from_pylist(SAMPLES).to_pydict() | {"score": SCORES}
    assert columns == [SCORES, list(range(6))]
    (counts, _, raw_sizes, checksums, sums), apart = records[:2]
    assert len(counts) > 1
    parts = zip("IIIQII", (counts, raw_sizes, checksums, sums, apart[2], apart[3]), strict=True)
    digest = hashlib.sha256(b"text\x000.0\x00" + b"".join(struct.pack(f"<{len(v)}{code}", *v) for code, v in parts))
    assert fingerprint_of(folder) == digest.hexdigest()[:32]


def record(name, change):
    def edit(message):
        file = message.shards[0].groups[1]
        blocks = np.frombuffer(file.blocks, RECORD).copy()
        blocks[name] = change(blocks[name])
        file.blocks = blocks.tobytes()

    return edit


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: m.features.remove("field groups"),
        lambda m: m.groups.pop(),
        lambda m: m.shards[0].groups.pop(),
        lambda m: m.shards[0].groups[0].groups.add(),
        lambda m: m.groups[1].fields.append("text"),
        lambda m: m.groups[1].fields.append("absent"),
        lambda m: m.groups[1].index.append("text"),
        lambda m: m.groups[2].index.__setitem__(0, "score"),
        lambda m: m.groups[2].index.__setitem__(0, "absent"),
        lambda m: setattr(m.groups[1], "added", False),
        lambda m: setattr(m.shards[0].groups[0], "name", "../other.zst"),
        lambda m: setattr(m.shards[0].groups[1].columns[0], "raw_size", 2**31),
        record("count", lambda counts: counts + 1),
        record("raw_size", lambda _: 2**31),
        record("size", lambda sizes: sizes + 1),
        record("length_sum", lambda _: 2**63),
    ],
)
def test_a_manifest_with_impossible_groups_is_refused_as_it_is_opened(folder, edit):
    edit_manifest(folder, edit)
    with pytest.raises(ss.CorruptDataError, match=r"manifest\.pb: the manifest is not valid"):
        ss.open(folder)


def test_a_block_with_the_fields_of_another_group_is_damaged(folder):
    def swap(message):
        message.groups[0].fields[0], message.groups[1].fields[0] = "score", "text"

    edit_manifest(folder, swap)
    with pytest.raises(ss.CorruptDataError, match="types"):
        ss.open(folder).select("score")[1]


def test_verify_compares_an_added_index_with_its_field(tmp_path):
    folder, other = tmp_path / "data", tmp_path / "other"
    for url, last in ((folder, 5), (other, 6)):
        write_samples(url, [{"n": n} for n in (0, 1, 2, 3, 4, last)])
        ss.add_fields(url, index="n", workers=0)
    (index,) = read_manifest(other).shards[0].groups
    shutil.copy(other / index.name, folder)
    edit_manifest(folder, lambda message: message.shards[0].groups[0].CopyFrom(index))
    assert 'values of "n" in the index' in damage_in(folder)[0]


@pytest.mark.parametrize("flips", [40, pytest.param(500, marks=slow)])
@pytest.mark.parametrize("group", range(3))
def test_flipped_bits_in_a_groups_file_are_never_silent(folder, group, flips):
    def read():
        source = ss.open(folder)
        return list(source), list(source.where("score", ">", 1).where("n", "<", 5))

    right, path = read(), folder / shards_of(folder)[0].groups[group].name
    for data in variants(path.read_bytes(), flips, flips // 10):
        path.write_bytes(data)
        assert attempt(read) in (right, None)
        assert damage_in(folder)


def test_selecting_small_fields_fetches_little_more_than_their_group(tmp_path):
    samples = [{"label": n, "blob": np.random.default_rng(n).bytes(16_000)} for n in range(200)]
    write_samples(tmp_path, samples, apart="blob")
    labels, seen = ss.open(f"counted://{tmp_path}").select("label"), []
    fetched = bytes_read_by(lambda: seen.extend(ss.Dataset(labels, batch_size=20)))
    assert sorted(n for batch in seen for n in batch["label"].tolist()) == list(range(200))
    assert 0 < fetched <= 1.05 * sum(one.size for one in shards_of(tmp_path))
