"""Reads a dataset as docs/format.md says, with zstandard, pyarrow and the protobuf messages alone."""

import hashlib
import io
import struct
import zlib

import pyarrow as pa
import pytest
import zstandard

import streamshard as ss
from streamshard._proto import format_pb2
from tests.cli.running import fingerprint_of
from tests.datasets import long_tailed, tokens_of, write_tokens

LENGTHS = long_tailed(500).tolist()


@pytest.fixture
def folder(tmp_path):
    write_tokens(tmp_path, LENGTHS, block_size=3000, shard_size=20_000)
    return tmp_path


def read_manifest(folder):
    data = (folder / "manifest.pb").read_bytes()
    assert data[:8] == b"SSHRDMAN"
    assert struct.unpack("<I", data[-4:]) == (zlib.crc32(data[:-4]),)
    return format_pb2.Manifest.FromString(data[8:-4])


def read_block(frame, raw_size, checksum):
    assert zstandard.frame_content_size(frame) == raw_size
    assert struct.unpack("<I", frame[-4:]) == (checksum,)
    return pa.ipc.open_stream(zstandard.decompress(frame)).read_all()


def test_the_page_is_enough_to_read_a_dataset(folder):
    manifest = read_manifest(folder)
    assert (manifest.version, list(manifest.features), manifest.indexing.length) == (1, ["order 2"], "tokens")
    schema = pa.ipc.read_schema(pa.py_buffer(manifest.summary.schema))
    samples, lengths, labels, records = [], [], [], []
    for shard in manifest.shards:
        data = (folder / shard.name).read_bytes()
        assert (shard.name, shard.size) == (f"shard-{hashlib.sha256(data).hexdigest()[:32]}.zst", len(data))
        offset, at = 0, shard.lengths_offset
        for count, size, raw_size, checksum, length_sum in struct.iter_unpack("<IIIIQ", shard.blocks):
            table = read_block(data[offset : offset + size], raw_size, checksum)
            assert table.schema.field("tokens").type == pa.list_(pa.uint16())
            samples += table.cast(schema).to_pylist()
            width, end = shard.length_width, at + count * shard.length_width
            assert struct.unpack_from("<I", data, end) == (zlib.crc32(data[at:end], checksum),)
            lengths += [int.from_bytes(data[i : i + width], "little") for i in range(at, end, width)]
            assert sum(lengths[-count:]) == length_sum
            records.append((count, raw_size, checksum, length_sum))
            offset, at = offset + size, end + 4
        assert struct.unpack_from("<II", data, offset) == (0x184D2A53, len(data) - offset - 8)
        (column,) = shard.columns
        frame = data[column.offset : column.offset + column.size]
        labels += read_block(frame, column.raw_size, column.checksum)["value"].to_pylist()
        size, crc, magic = struct.unpack("<II8s", data[-16:])
        assert (zlib.crc32(data[-16 - size : -16]), magic) == (crc, b"SSHRDIDX")
        assert format_pb2.ShardIndex.FromString(data[-16 - size : -16]).shard.blocks == shard.blocks
    assert len(manifest.shards) > 1
    assert samples == [{"id": i, "label": i // 50, "tokens": tokens_of(i, n).tolist()} for i, n in enumerate(LENGTHS)]
    assert (lengths, labels) == (LENGTHS, [sample["label"] for sample in samples])
    columns = zip("IIIQ", zip(*records, strict=True), strict=True)
    digest = hashlib.sha256(b"tokens\x000.0\x00" + b"".join(struct.pack(f"<{len(v)}{code}", *v) for code, v in columns))
    assert fingerprint_of(folder) == digest.hexdigest()[:32]


def test_a_shard_is_a_zstd_file_of_arrow_streams(folder):
    ids = []
    for shard in read_manifest(folder).shards:
        with (folder / shard.name).open("rb") as file:
            raw = io.BytesIO(zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True).read())
        while raw.tell() < len(raw.getvalue()):
            ids += pa.ipc.open_stream(raw).read_all()["id"].to_pylist()
    assert ids == list(range(500))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda manifest: setattr(manifest, "version", 2), "Upgrade"),
        (lambda manifest: manifest.features.append("encryption"), "encryption.*Upgrade"),
        (lambda manifest: setattr(manifest.shards[0], "name", "../other.zst"), "not a shard's name"),
    ],
)
def test_a_manifest_that_must_not_be_followed_is_refused(folder, change, message):
    manifest = read_manifest(folder)
    change(manifest)
    data = b"SSHRDMAN" + manifest.SerializeToString()
    (folder / "manifest.pb").write_bytes(data + struct.pack("<I", zlib.crc32(data)))
    with pytest.raises(ss.StreamshardError, match=message):
        ss.open(folder)
