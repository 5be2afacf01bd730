"""Flipped bits and truncation give the right data or our own error. Each sweep runs in a process with a memory cap."""

import os
import random
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zstandard

import streamshard as ss
from tests.format.forging import damage_in, framed, put_block, sealed
from tests.full import cases, slow
from tests.specified import blocks_of


def write(folder, count, **options):
    with ss.Writer(folder, index="label", **options) as writer:
        for n in range(count):
            sample = {"tokens": list(range(n % 5 + 1)), "label": n % 3, "text": f"é{n}", "grid": np.full((n % 2, 2), n)}
            writer.write(sample)


def read(folder, **options):
    source = ss.open(folder, **options)
    return repr((source.lengths, len(source.where("label", "==", 1)), list(source)))


def variants(data, flips, cuts):
    """At least one flip in every byte, if there are that many."""
    draw, flips, cuts = random.Random(len(data)), cases(flips), cases(cuts)
    places = [8 * byte + draw.randrange(8) for byte in draw.sample(range(len(data)), min(flips, len(data)))]
    for bit in places + draw.sample(range(8 * len(data)), min(8 * len(data), flips - len(places))):
        changed = bytearray(data)
        changed[bit // 8] ^= 1 << bit % 8
        yield bytes(changed)
    for size in draw.sample(range(len(data)), min(cuts, len(data))):
        yield data[:size]


def attempt(work, *arguments, errors=ss.CorruptDataError):
    try:
        return work(*arguments)
    except errors:
        return None


def shard(folder):
    write(folder, 12, block_size=50)
    right, (path,) = read(folder), folder.glob("shard-*")
    assert len(blocks_of(folder)) > 1
    assert not damage_in(folder)
    for data in variants(path.read_bytes(), 2000, 200):
        path.write_bytes(data)
        yield attempt(read, folder) in (right, None) and damage_in(folder)


def manifest(folder):
    write(folder, 12)
    path = folder / "manifest.pb"
    for data in variants(path.read_bytes(), 2000, 300):
        path.write_bytes(data)
        yield attempt(ss.open, folder) is None


def cache(folder):
    """The dataset itself is whole, so not even our own error will do."""
    url, options = "memory://data", {"cache_dir": folder, "cache_size": "1MB"}
    write(url, 12)
    right = read(url, **options)
    entries = sorted(path for path in folder.glob("*/*") if path.name != "ledger")
    for path in entries:
        for data in variants(path.read_bytes(), 4500 // len(entries), 200 // len(entries)):
            path.write_bytes(data)
            yield read(url, **options) == right


def cursor(folder):
    write(folder, 12)
    state = None
    for batch_size in (1, 3, 2):
        loader = ss.Loader(ss.Dataset(folder, batch_size=batch_size))
        if state:
            loader.load_state_dict(state)
        next(iter(loader))
        state = loader.state_dict()

    def load(text):
        loader.load_state_dict({**state, "cursor": text})
        return loader.state_dict()

    assert load(state["cursor"]) == state
    for data in variants(state["cursor"].encode(), 2000, 200):
        yield attempt(load, data.decode("latin-1"), errors=ss.CursorMismatchError) is None


def resealed_manifest(folder):
    """With the checksum mended there is no right data to expect, but still no error may be another library's."""
    write(folder, 4)
    path = folder / "manifest.pb"
    for data in variants(path.read_bytes()[:-4], 600, 40):
        path.write_bytes(sealed(data))
        whole = damage_in(folder) == []
        yield attempt(read, folder, errors=ss.StreamshardError) or not whole


def resealed_block(folder):
    write(folder, 4)
    first = blocks_of(folder)[0]
    frame = (folder / first.shard).read_bytes()[: first.size]
    for raw in variants(zstandard.decompress(frame), 600, 40):
        put_block(folder, framed(raw), [1, 2, 3, 4], [[0, 1, 2, 0]])
        yield attempt(read, folder) or damage_in(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the memory cap")
@pytest.mark.parametrize(
    "sweep", [shard, manifest, pytest.param(cache, marks=slow), cursor, resealed_manifest, resealed_block]
)
def test_damage_gives_the_right_data_or_our_own_error(tmp_path, sweep):
    command = [sys.executable, "-m", __name__, sweep.__name__, tmp_path]
    environment = {**os.environ, "MALLOC_ARENA_MAX": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    result = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) > cases(500)


if __name__ == "__main__":
    for number, held in enumerate(globals()[sys.argv[1]](Path(sys.argv[2]))):
        assert held, f"variant {number}"
        if not number:
            # By now every library is loaded.
            cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + (256 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    print(number + 1)
