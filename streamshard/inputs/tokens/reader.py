"""Token files as samples: each document is one, with the field "tokens"."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import Ints, array_of, join_list, offsets_of
from streamshard.format.summary import Summary
from streamshard.inputs.files import File, head
from streamshard.inputs.files.remote_file import read_ahead
from streamshard.inputs.in_place import tokens as in_place
from streamshard.inputs.in_place.interface import Placed, places_in
from streamshard.inputs.interface import BadRow, Chunk, Format, Item, Slice, even_slices
from streamshard.inputs.numpy.arrays import to_table
from streamshard.inputs.options import Options
from streamshard.inputs.tokens import indexes, layout, partners
from streamshard.inputs.tokens.indexes import AGAIN, values
from streamshard.inputs.tokens.layout import Flat, Indexed

MAX_TOKENS = 1 << 25  # of one document
_LOOK_AHEAD = 1 << 16  # The tokens that are read at first to finish a slice's last document.


@dataclass(frozen=True)
class _Fault:
    """What is wrong with a whole file. It is a slice of its own, so that --on-error decides what happens."""

    file: str
    reason: str


def split(file: File, slice_bytes: int, options: Options, megatron: bool = False) -> list[Slice]:
    """Cuts a file into ranges of documents, or of tokens where it has no index. A compressed one stays whole."""
    try:
        found = layout.of(file, options, megatron)
    except InputError as error:
        return [Slice(file, 0, 0, 0, _Fault(error.file or file.name, error.reason))]
    total = found.documents if isinstance(found, Indexed) else found.tokens
    count = min(total, 1 if partners.is_compressed(file) else max(1, -(-file.size // slice_bytes)))
    slices = even_slices(file, total, count, found)
    # The fault comes first, so that a terabyte is not converted before it is told.
    return [Slice(file, 0, 0, 0, _Fault(file.name, found.cut)), *slices] if found.cut else slices


def survey(slices: Sequence[Slice], options: Options) -> list[Slice]:
    """Refuses an id to split on that no file has, since each file would become one document."""
    firsts = [slice for slice in slices if isinstance(slice.detail, Flat) and slice.start == 0]
    if firsts and options.text_by != "file" and not any(map(_has_boundary, firsts)):
        raise SettingsError(
            f"No document of {firsts[0].file.name} ends, since none of its tokens is {firsts[0].detail.split_on}. "
            "Check --split-on and --dtype. If each file is one document, pass --text-by file."
        )
    return list(slices)


def _has_boundary(slice: Slice) -> bool:
    """Whether the file has the id to split on. A file that is too long for one document is left to `read`."""
    flat: Flat = slice.detail
    with partners.content(slice.file) as raw:
        for start in range(0, flat.tokens, _LOOK_AHEAD):
            ids = values(raw, slice.file, flat.dtype, start, min(start + _LOOK_AHEAD, flat.tokens), flat.offset)
            if start > MAX_TOKENS or flat.split_on in ids:
                return True
    return False


def read(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a slice of a token file, with a sample for each document."""
    if isinstance(slice.detail, _Fault):
        yield BadRow(InputError(slice.detail.reason, file=slice.detail.file), {"path": slice.file.name})
        return
    step = max(1, min(options.chunk_bytes // np.dtype(slice.detail.dtype).itemsize, MAX_TOKENS))
    read_documents = _flat if isinstance(slice.detail, Flat) else _indexed
    with partners.content(slice.file) as raw:
        yield from read_documents(raw, slice, options, step)


def _flat(raw: Any, slice: Slice, options: Options, step: int) -> Iterator[Item]:
    """The documents that begin in the slice, of which the last may end beyond it."""
    flat: Flat = slice.detail
    width = np.dtype(flat.dtype).itemsize
    after = int(not flat.leads)
    ahead = _LOOK_AHEAD
    tokens = functools.partial(values, raw, slice.file, flat.dtype, offset=flat.offset)
    begun = [] if slice.start else [0]  # The start of the unfinished document, if that is this slice's to store.
    stop = max(slice.start - after, 0)
    if not options.limit:
        read_ahead(raw, flat.offset + stop * width, flat.offset + (slice.stop + ahead) * width)
    while stop < flat.tokens and (begun[0] if begun else stop) < slice.stop:
        start, stop = stop, min(stop + step, slice.stop + ahead, flat.tokens)
        ahead *= 2 if stop > slice.stop else 1
        new = tokens(start, stop)
        found = np.flatnonzero(flat.split_on is not None and new == flat.split_on) + start + after
        if begun and (found[0] if len(found) else stop) - begun[0] > MAX_TOKENS:
            advice = "Check --split-on and --dtype, or pass --on-error skip."
            yield _bad_row(slice.file, _too_long(advice), flat.offset + begun[0] * width, "byte")
            begun = []
        last = [stop] if stop == flat.tokens and not flat.cut else []
        edges = np.concatenate([np.array(begun, np.int64), found, np.array(last, np.int64)])
        edges = edges[np.diff(edges, prepend=-1) > 0]
        edges = edges[: np.searchsorted(edges, slice.stop) + 1]
        begun = edges[-1:].tolist()
        if len(edges) > 1:
            ids = new[max(edges[0] - start, 0) : edges[-1] - start]
            ids = np.concatenate([tokens(edges[0], start), ids]) if edges[0] < start else ids
            places = flat.offset + edges * width
            yield _chunk(slice, options, {"tokens": ids}, np.diff(edges), places, "byte", stop, int(places[0]))


def _indexed(raw: Any, slice: Slice, options: Options, step: int) -> Iterator[Item]:
    """Yields the chunks of a slice's documents, whose bounds the file's index gives."""
    found: Indexed = slice.detail
    width = np.dtype(found.dtype).itemsize
    with contextlib.ExitStack() as stack:
        entries = stack.enter_context(partners.content(found.index.file))
        loss = found.loss and stack.enter_context(partners.content(found.loss))
        for first in range(slice.start, slice.stop, indexes.ENTRIES_AT_ONCE):
            stop = min(first + indexes.ENTRIES_AT_ONCE, slice.stop)
            numbers, starts, ends, bad_rows = _documents(entries, slice, first, stop)
            yield from bad_rows
            if len(numbers) and not options.limit:
                read_ahead(raw, int(starts[0]) * width, int(ends[-1]) * width)
            breaks = np.flatnonzero((starts[1:] != ends[:-1]) | (np.diff(starts // step) != 0)) + 1
            for low, high in itertools.pairwise([0, *breaks, len(numbers)] if len(numbers) else []):
                span = int(starts[low]), int(ends[high - 1])
                fields = {"tokens": values(raw, slice.file, found.dtype, *span)}
                if found.loss:
                    fields["loss_mask"] = values(loss, found.loss, "u1", *span) != 0
                lengths, places = ends[low:high] - starts[low:high], numbers[low:high] + 1
                first_byte = span[0] * width
                yield _chunk(slice, options, fields, lengths, places, "document", int(places[-1]), first_byte)


def _documents(entries: Any, slice: Slice, first: int, stop: int) -> tuple[Ints, Ints, Ints, list[BadRow]]:
    """The number, start and end of each good document from `first` to `stop`, and the bad documents."""
    found: Indexed = slice.detail
    low, high = max(first - 1, 0), min(stop + 1, found.index.documents)
    edges, lengths = found.index.edges(entries, low, high)
    starts, ends = edges[:-1], edges[1:]
    # Of two edges that are out of order either may be wrong, so the documents on both sides are in doubt too.
    backward = np.pad(ends < starts, 1)
    wrong = backward[:-2] | backward[1:-1] | backward[2:]
    wrong |= (ends - starts != lengths) | (starts < 0) | (ends > found.tokens)
    numbers, bad = np.arange(low, high), wrong | (lengths > MAX_TOKENS)
    own = (numbers >= first) & (numbers < stop)
    disagreement = f"the index disagrees with itself or with {slice.file.name} at or beside this document. {AGAIN}"
    bad_rows = []
    for row in np.flatnonzero(bad & own).tolist():
        reason = disagreement if wrong[row] else _too_long("Cut it into pieces, or pass --on-error skip.")
        bad_rows.append(_bad_row(found.index.file if wrong[row] else slice.file, reason, low + row + 1, "document"))
    return numbers[own & ~bad], starts[own & ~bad], ends[own & ~bad], bad_rows


def _too_long(advice: str) -> str:
    """The reason to give for a document with too many tokens."""
    return f"the document has more than {MAX_TOKENS:,} tokens. {advice}"


def _bad_row(file: File, reason: str, place: int, unit: str) -> BadRow:
    """The bad row for a document at this place in a file."""
    # The tokens stay where they are, so their place is record enough.
    return BadRow(InputError(reason).at(file.name, place, unit), {"path": file.name, unit: place})


def _for_table(ids: NDArray[Any], options: Options) -> tuple[NDArray[Any], Summary | None]:
    """A file's tokens as a chunk holds them, and its `wide_types`.

    Integers are int64 in the dataset, as a tokenizer's are. Storing would narrow them again, so they are widened here
    only for a transform or --type. Otherwise they become unsigned, which is the type that storing would choose.
    """
    ids = ids.astype(ids.dtype.newbyteorder("="), copy=False)
    if ids.dtype.kind == "f" or not options.wants("tokens"):
        return ids, None
    if options.as_values or options.types or ids.itemsize == 8 or (ids.dtype.kind == "i" and (ids < 0).any()):
        return ids.astype(np.int64, copy=False), None
    return ids.view(f"u{ids.itemsize}"), Summary(type=pa.struct({"tokens": pa.list_(pa.int64())}))


def _chunk(
    slice: Slice,
    options: Options,
    fields: Mapping[str, NDArray[Any]],
    lengths: Ints,
    places: Ints,
    unit: str,
    at: int,
    first_byte: int,
) -> Chunk:
    """A chunk of the documents from `first_byte` on, after which reading has come to `at` in the slice's range."""
    ids, wide_types = _for_table(fields["tokens"], options)
    fields = {**fields, "tokens": ids}
    columns = {name: join_list(lengths, array_of(flat)) for name, flat in fields.items() if options.wants(name)}
    done = slice.size * (min(at, slice.stop) - slice.start) // (slice.stop - slice.start)
    table = to_table(columns, len(lengths))
    placed = _placed(slice, table, lengths, first_byte) if options.in_place else None
    return Chunk(table, slice.file.name, places.item, unit, list(fields), done, placed=placed, wide_types=wide_types)


def _placed(slice: Slice, table: pa.Table, lengths: Ints, first_byte: int) -> Placed:
    """Where these documents' tokens lie in the file, for a conversion in place."""
    source = in_place.TokenFile(slice.file, np.dtype(slice.detail.dtype).str)
    starts = first_byte + offsets_of(lengths)[:-1] * np.dtype(source.dtype).itemsize
    staying = table.select([name for name in table.column_names if name == in_place.FIELD])
    return Placed(in_place.KIND, staying, places_in(source, starts))


MEGATRON = Format(
    "megatron",
    (),
    functools.partial(split, megatron=True),
    read,
    lambda start: start[:9] == partners.MEGATRON_MARK,
    in_place=True,
)
TOKENS = Format(
    "tokens",
    (),
    split,
    read,
    lambda start: start[:8] in layout.LLM_C,
    agree=survey,
    flags=("--dtype", "--split-on", "--text-by"),
    in_place=True,
)


def format_of(file: File) -> Format | None:
    """The format of a file whose name or partner shows that it holds tokens. Its own bytes could be anything."""
    ending = partners.ending(file)
    if ending == ".bin" and partners.is_megatron_index(partners.beside(file, ".idx")):
        return MEGATRON
    if ending == ".bin" and not partners.is_compressed(file):
        try:
            head(file)
        except InputError:
            return MEGATRON  # Its first ids only spell a compression's mark, and its index is missing.
    return TOKENS if ending.startswith(".ds") else None
