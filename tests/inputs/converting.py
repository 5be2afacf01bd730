"""Converting through the public interface, and damaging files to see how that ends."""

import base64
import contextlib
import json
import random
import tempfile
import uuid
from pathlib import Path

import fsspec
import numpy as np

import streamshard as ss
from tests.cli.running import report
from tests.internals.inputs import cutting


def converted(inputs, folder, **options):
    """The dataset that the inputs become."""
    url = Path(tempfile.mkdtemp(dir=folder)) / "dataset"
    ss.convert(inputs, url, **{"workers": 0, **options})
    return ss.open(url)


@contextlib.contextmanager
def _scratch():
    """A URL for a dataset in memory, which is removed afterwards."""
    url = f"memory://{uuid.uuid4().hex}"
    try:
        yield url
    finally:
        with contextlib.suppress(FileNotFoundError):
            fsspec.filesystem("memory").rm(url, recursive=True)


def _convert(inputs, url, slice_bytes=None, chunk_bytes=None, **options):
    with cutting(slice_bytes, chunk_bytes):
        return ss.convert(inputs, url, workers=0, **options)


def _skipped(url):
    memory = fsspec.filesystem("memory")
    name = f"{url}/skipped.jsonl"
    return list(map(json.loads, memory.cat(name).splitlines())) if memory.exists(name) else []


def samples(inputs, **options):
    """The samples that the inputs give, as plain values.

    Here and below, the options are those of `ss.convert`, and `slice_bytes` and `chunk_bytes` to cut a small file up.
    """
    with _scratch() as url:
        _convert(inputs, url, **options)
        return plain(ss.open(url))


def skipping(inputs, **options):
    """The good samples, and the line and the bytes of each record that is skipped."""
    with _scratch() as url:
        _convert(inputs, url, on_error="skip", max_skipped=1, **options)
        return plain(ss.open(url)), [(entry["line"], _bytes_of(entry)) for entry in _skipped(url)]


def _bytes_of(entry):
    return entry["record"].encode() if "record" in entry else base64.b64decode(entry.get("record_base64", ""))


def _refuse(sample):
    raise ValueError("refused to learn its place")


def _places(inputs, **options):
    """An entry with the file and line of each good record. Only errors tell these, so a transform refuses them all."""
    with _scratch() as url:
        try:
            _convert(inputs, url, sample_transform=_refuse, on_error="skip", **options)
        except ss.InputError as error:
            if "were skipped" not in str(error):
                raise
        return [entry for entry in _skipped(url) if "refused to learn its place" in entry["reason"]]


def lines_of(inputs, **options):
    """The line, or the row, by which an error would name each good record."""
    return [entry["line"] for entry in _places(inputs, **options)]


def files_read(inputs, **options):
    """The name of the file that each good record comes from."""
    return [entry["file"] for entry in _places(inputs, **options)]


def numbered(inputs, **options):
    """Each sample with its line."""
    return list(zip(lines_of(inputs, **options), samples(inputs, **options), strict=True))


def shard_count(inputs, **options):
    """How many shards the inputs give. Slices that workers can convert side by side have a shard each."""
    with _scratch() as url:
        _convert(inputs, url, **options)
        return report("info", url)["shards"]


def chunk_sizes(inputs, **options):
    """How many samples are converted at a time, as the reports of progress show."""
    counts = [0]
    with _scratch() as url:
        _convert(inputs, url, progress=lambda so_far: counts.append(so_far.samples), **options)
    return [int(size) for size in np.diff(counts) if size]


def plain(value):
    """With lists for arrays, to compare with another reader's values."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple | ss.Source) else value


def damaged(data, count, alphabet=bytes(range(256))):
    """Copies with a few bytes changed, removed or added, or cut short."""
    chance = random.Random(len(data))
    for _ in range(count):
        copy = bytearray(data)
        for _ in range(chance.randint(1, 3)):
            place, byte = chance.randrange(len(copy) + 1), bytes([chance.choice(alphabet)])
            width, new = chance.choices([(1, byte), (1, b""), (0, byte), (len(copy), b"")], [12, 1, 1, 1])[0]
            copy[place : place + width] = new
        yield bytes(copy)


def refusals(path, read, count, **damage):
    """How many damaged copies of the file `read` refuses. Any error but `InputError` is let through."""
    survived = 0
    for data in damaged(path.read_bytes(), count, **damage):
        path.write_bytes(data)
        with contextlib.suppress(ss.InputError):
            read(path)
            survived += 1
    return count - survived
