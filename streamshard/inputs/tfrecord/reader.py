"""TFRecord: records that each follow their length, with a checksum on both."""

from __future__ import annotations

import contextlib
import functools
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import google_crc32c
import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format.summary import Summary
from streamshard.inputs import bad_records
from streamshard.inputs.files import File, OpenFile, opened
from streamshard.inputs.files.opening import is_remote
from streamshard.inputs.interface import Format, Item, Slice
from streamshard.inputs.options import Options
from streamshard.inputs.protobuf import reader as protobuf
from streamshard.inputs.protobuf.chunking import MAX_RECORD_BYTES, batches, chunks, matching
from streamshard.inputs.protobuf.columns import TooWide
from streamshard.inputs.protobuf.schema import route, width
from streamshard.inputs.tfrecord import examples as tfrecord_examples

SURVEY_BYTES = 32 << 20
_LEAST_SURVEY_BYTES = 32 << 10
_READ_BYTES = 256 << 10
_MOST_FETCHED_BYTES = 4 << 20
_HEADER = struct.Struct("<QI")
_AGAIN = "Fetch or write the file again"


class _Damaged(bytes):
    """A record that fails its checksum."""


def _checksum(data: bytes) -> int:
    """TFRecord's masked CRC-32C of these bytes."""
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.lru_cache(4096)
def _size(header: bytes) -> int | None:
    """The length of the record that follows this header, or None if the header is short or fails its checksum."""
    if len(header) < _HEADER.size:
        return None
    size, checksum = _HEADER.unpack(header)
    return size if checksum == _checksum(header[:8]) else None


def recognises(start: bytes) -> bool:
    """Whether a file begins with a TFRecord header, plain or under zlib."""
    return _size(start[: _HEADER.size]) is not None or _is_zlib(start)


def _is_zlib(start: bytes) -> bool:
    """Whether these bytes unpack with zlib to a TFRecord header. zlib's own two bytes of magic prove too little."""
    try:
        inflater = zlib.decompressobj()
        header = inflater.decompress(start, _HEADER.size)
    except zlib.error:
        return False
    return _size(header) is not None or (inflater.eof and not header)


def _pieces(file: File, stream: OpenFile) -> Iterator[bytes]:
    """Yields the file's content in pieces, decompressed if it is gzip or zlib."""
    # A first length can look like gzip's magic.
    plain = _size(stream.raw.read(_HEADER.size)) is not None
    stream.raw.seek(0)
    read = stream.raw.read if plain else stream.read
    piece = read(_READ_BYTES)
    inflater = zlib.decompressobj() if not plain and _is_zlib(piece) else None
    while piece and not inflater:
        yield piece
        # Each read of a remote file is a request, so they grow once more than the start is wanted.
        piece = read(min(2 * len(piece), _MOST_FETCHED_BYTES) if plain and is_remote(file.url) else _READ_BYTES)
    try:
        while inflater and not inflater.eof:
            if not (content := inflater.decompress(piece, _READ_BYTES)) and not piece:
                raise zlib.error("it ends early")
            yield content
            piece = inflater.unconsumed_tail or read(_READ_BYTES)
        if inflater and (piece or inflater.unused_data):
            raise zlib.error("bytes follow its end")
    except zlib.error as error:
        raise InputError(f"the zlib data is damaged or cut short ({error}). {_AGAIN}.", file=file.name) from None


def _records(file: File, stream: OpenFile) -> Iterator[bytes]:
    """Yields each record's bytes, or a `_Damaged` for one that fails its checksum."""

    def error(reason: str) -> InputError:
        return InputError(reason, file=file.name, line=count + 1, unit="record")

    held: list[bytes] = []
    count = 0
    have = 0
    needed = _HEADER.size
    for piece in _pieces(file, stream):
        held.append(piece)
        have += len(piece)
        if have < needed:
            continue
        data = b"".join(held)
        at = 0
        needed = _HEADER.size
        while (start := at + _HEADER.size) <= have:
            size = _size(data[at:start])
            if size is None:
                raise error(f"its length fails its checksum, so this is damaged or is not TFRecord. {_AGAIN}.")
            if size > MAX_RECORD_BYTES:
                raise error(f"it is larger than {MAX_RECORD_BYTES >> 20} MiB. Write smaller records.")
            if (end := start + size + 4) > have:
                needed = end - at
                break
            record = data[start : end - 4]
            yield record if _checksum(record) == int.from_bytes(data[end - 4 : end], "little") else _Damaged(record)
            count, at = count + 1, end
        held, have = [data[at:]], have - at
    if have:
        raise error(f"it is cut short. {_AGAIN}.")


def _check(batch: Sequence[bytes]) -> None:
    """Raises `InputError`, with the row, for the first record that has failed its checksum."""
    if _Damaged in (kinds := list(map(type, batch))):
        raise InputError(f"it fails its checksum. {_AGAIN}, or pass --on-error skip.", row=kinds.index(_Damaged))


def split(file: File, slice_bytes: int, options: Options) -> list[Slice]:
    """The whole file as one slice."""
    if options.records is not None:
        raise SettingsError(f"{file.name} is TFRecord, in which each record is a sample. Leave --records out.")
    return [Slice.whole(file, frozenset())]


def agree(slices: Sequence[Slice], options: Options) -> list[Slice]:
    """Gives each slice the names of the features that are lists, going by the first records of all the files.

    An Example holds every feature as a list, and the choice must be the same in each chunk of each file.
    """
    lists: set[str] = set()
    if options.proto is None:
        for slice in slices:
            _survey(slice.file, max(SURVEY_BYTES // len(slices), _LEAST_SURVEY_BYTES), lists)
    detail = frozenset(lists)
    return [replace(slice, detail=detail) for slice in slices]


def _survey(file: File, size: int, lists: set[str]) -> None:
    """Adds to `lists` the features that do not always hold one value in the file's first records."""
    patience = 100  # bad records

    def attempt(start: int, stop: int) -> None:
        _check(batch[start:stop])
        lists.update(tfrecord_examples.not_single(batch[start:stop]))

    # What is wrong is reported in its turn, by the reading proper.
    with opened(file) as stream, contextlib.suppress(InputError, TooWide):
        for batch in batches(_records(file, stream), min(size, 4 << 20)):
            for _ in bad_records.sift(len(batch), attempt):
                patience -= 1
                if not patience:
                    return
            size -= sum(map(len, batch)) + len(batch)
            if size <= 0:
                return


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a TFRecord file, whose records are Examples or messages of `--proto`."""
    kind = route(options.descriptors, options.message, None)[0] if options.proto else None

    def is_list(known: pa.StructType, name: str, around: int) -> bool:
        stored = known.field(name).type if known.get_field_index(name) >= 0 else pa.null()
        return name in slice.detail or max(_depth(stored), _depth(options.types.get(name, pa.null()))) > around

    def decode(batch: Sequence[bytes], earlier: Summary) -> tuple[pa.Array, Iterable[str]]:
        _check(batch)
        if kind:
            return protobuf.decode(batch, kind, options)
        return tfrecord_examples.to_rows(batch, options.wants, functools.partial(is_list, earlier.type))

    with opened(slice.file) as stream:
        messages = _records(slice.file, stream)
        messages = matching(messages, kind, slice.file.name) if kind else messages
        yield from chunks(messages, decode, slice, stream, options, width(kind) if kind else 1)


def _depth(kind: pa.DataType) -> int:
    """How many levels of lists a type has."""
    return 1 + _depth(kind.value_type) if pa.types.is_list(kind) else 0


FORMAT = Format(
    "tfrecord", (".tfrecord", ".tfrecords", ".tfrec"), split, read, recognises, agree=agree, flags=("--proto",)
)
