"""The index.json of an MDS folder, checked and turned into a slice for each shard."""

from __future__ import annotations

import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from streamshard.errors import InputError
from streamshard.inputs.files import MAX_WHOLE_BYTES, File, head, read_whole
from streamshard.inputs.interface import Contents, Listing, Slice
from streamshard.inputs.options import Options

INDEX = "index.json"
CODECS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "snappy": "snappy", "zstd": "zstd"}
_SHARD_NAMES = (".mds", *(f".mds.{extension}" for extension in CODECS))

Hashes = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class MdsColumn:
    name: str
    encoding: str
    size: int | None  # None where each sample gives its own


@dataclass(frozen=True)
class MdsShard:
    """A shard's entry in the index. `size` and `hashes` describe it unpacked, and `stored_hashes` compressed."""

    columns: tuple[MdsColumn, ...]
    samples: int
    size: int
    hashes: Hashes
    codec: str | None
    stored_hashes: Hashes


def claims(listing: Listing) -> bool:
    """Whether the folder is MDS. An index without its shards counts, so that it is not taken for JSON samples."""
    if any(path.endswith(_SHARD_NAMES) for path in listing):
        return True
    return INDEX in listing and bool(re.search(rb'"shards":\s*\[\s*(\]|\{\s*"column_)', head(listing[INDEX])))


def split(listing: Listing, slice_bytes: int, options: Options) -> Contents:
    """A slice for each shard in the top index, or, where parallel writers left none, in the subfolders' indexes."""
    folders = {path.removesuffix(INDEX) for path in listing if posixpath.basename(path) == INDEX}
    for path, file in listing.items():
        if (not folders or path.endswith(_SHARD_NAMES)) and folders.isdisjoint(_folders_above(path)):
            reason = f"there is no {INDEX} for it. Convert the whole MDS folder, once its writer has finished."
            raise InputError(reason, file=file.name)
    tops = sorted(folder for folder in folders if folders.isdisjoint(_folders_above(folder + INDEX)[:-1]))
    return Contents([slice for folder in tops for slice in _slices_in(listing, folder)])


def _folders_above(path: str) -> list[str]:
    """Each folder on the way to a path, from the top one, which is ""."""
    return ["", *(path[: slash.end()] for slash in re.finditer("/", path))]


def _slices_in(listing: Listing, folder: str) -> list[Slice]:
    """A slice for each shard that the index.json in this folder lists."""
    index = listing[folder + INDEX]
    try:
        if index.size > MAX_WHOLE_BYTES:
            raise ValueError("it is too large")
        content = json.loads(read_whole([index])[0])
        if _get(content, "version", int) != 2:
            raise ValueError(f"its version is {content['version']}, not 2")
        return [_slice_of(entry, listing, folder, index) for entry in _get(content, "shards", list)]
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        reason = f"it is damaged or is not an MDS index ({error}). Fetch or write it again, or check --format."
        raise InputError(reason, file=index.name) from error


def _slice_of(entry: Any, listing: Listing, folder: str, index: File) -> Slice:
    """The slice for one entry of the index, in whichever of its plain and compressed files is there."""
    if _get(entry, "format", str) != "mds":
        raise InputError(f"its shards are {entry['format']!r}, not MDS. Convert them with a glob.", file=index.name)
    raw = _get(entry, "raw_data", dict)
    copies: list[tuple[Any, str | None]] = [(raw, None)]
    if entry.get("zip_data") is not None:
        compression = _get(entry, "compression", str).partition(":")[0]
        if compression not in CODECS:
            raise ValueError(f"it names the unknown compression {compression!r}")
        copies.append((entry["zip_data"], CODECS[compression]))
    for about, codec in copies:
        name = posixpath.normpath(_get(about, "basename", str))
        if name.startswith("/") or name.split("/")[0] == "..":
            reason = f"it names the shard {name!r}, which is outside its folder. Move the shard in, and rename it here."
            raise InputError(reason, file=index.name)
        # Only files of the listing can be read, whatever the index says.
        file = listing.get(folder + name)
        if file and file.size == _get(about, "bytes", int):
            samples, size = _get(entry, "samples", int), _get(raw, "bytes", int)
            shard = MdsShard(columns_of(entry), samples, size, _hashes(raw), codec, _hashes(about) if codec else ())
            return Slice(file, 0, samples, file.size, shard)
        if file and about is copies[-1][0]:
            reason = f"it has {file.size:,} bytes where {INDEX} gives {about['bytes']:,}. Fetch or write it again."
            raise InputError(reason, file=file.name)
    raise InputError(f"its shard {name!r} is missing. Fetch it, and convert the whole folder.", file=index.name)


def columns_of(entry: Any) -> tuple[MdsColumn, ...]:
    """The columns that an entry of the index describes. Raises ValueError if it is damaged."""
    names, encodings, sizes = (_get(entry, f"column_{key}", list) for key in ("names", "encodings", "sizes"))
    if not all(type(text) is str and text.encode(errors="ignore").decode() == text for text in names + encodings):
        raise ValueError("a column's name or encoding is not text")
    if not all(size is None or (type(size) is int and 0 < size < 2**32) for size in sizes):
        raise ValueError("a column's size is not a size")
    if not 0 < len(set(names)) == len(names) == len(encodings) == len(sizes):
        raise ValueError("its lists of columns do not agree")
    return tuple(map(MdsColumn, names, encodings, sizes))


def _hashes(about: Any) -> Hashes:
    """The pairs of algorithm and digest in an index's entry for a file."""
    hashes = _get(about, "hashes", dict) if "hashes" in about else {}
    return tuple((name, _get(hashes, name, str)) for name in hashes)


def _get(mapping: Any, key: str, kind: type) -> Any:
    """The value of a key in the index's JSON. Raises `ValueError` unless it has this type."""
    value = mapping.get(key) if isinstance(mapping, dict) else None
    if type(value) is not kind or (type(value) is int and not 0 <= value < 2**32):
        raise ValueError(f"{key!r} is missing or wrong")
    return value
