"""The limit: reading, checking and decompressing streamshard's blocks on one core, and nothing else."""

import time
from pathlib import Path

import pyarrow as pa

from streamshard.format import manifest


def limit_rate(folder: str) -> float:
    """Samples a second. zstd checks each frame's checksum as it decompresses."""
    contents, codec = manifest.decode(Path(folder, manifest.NAME).read_bytes(), folder), pa.Codec("zstd")
    began = time.perf_counter()
    for shard in contents.shards:
        with Path(folder, shard.name).open("rb", buffering=0) as file:
            for size, raw_size in shard.blocks[["size", "raw_size"]].tolist():
                codec.decompress(file.read(size), raw_size)
    return contents.samples / (time.perf_counter() - began)
