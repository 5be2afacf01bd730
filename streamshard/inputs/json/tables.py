"""A table from the texts of JSON objects, one for each sample.

Python's parser defines the result. Arrow's is many times faster, and is used for each chunk where it can be shown to
give the same values.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from streamshard.errors import InputError
from streamshard.format.nested import Ints, join_list, numbers_of, take
from streamshard.format.schema import MAX_DEPTH
from streamshard.format.summary import Summary
from streamshard.inputs import bad_records, byte_ranges, declared, key_paths
from streamshard.inputs.interface import BadRow, Chunk, LazyChunk
from streamshard.inputs.json import parser as json_parser
from streamshard.inputs.json import punctuation
from streamshard.inputs.key_paths import MAX_CELLS, MAX_KEYS
from streamshard.inputs.options import Options
from streamshard.inputs.unreadable import Unreadable

# Arrow's parser recurses on the C stack. A line with fewer opening brackets than this cannot exhaust it.
_HARMLESS_BRACKETS = 512
_CACHED_BYTES = 256 << 10  # A piece that stays in the processor's cache.

_TRIAL_LINES = 2048
MAX_VALUES = 1 << 23  # of one record. Parsed, each takes up to a hundred bytes.
_MAX_EMPTY_RECORDS = 1 << 20  # in a row
_SAVED_BYTES = 1000  # of a record that is refused for its size
# A list of objects that say who speaks, as in OpenAI's layout or in ShareGPT's.
BARE_CHAT = r'(?s)^\s*\[\s*\{.*?"(?:role|from)"\s*:'


@dataclass(frozen=True)
class Texts:
    """Consecutive records of a file, as valid UTF-8. `advise` says what to do about a text that is no JSON object."""

    texts: pa.StringArray
    file: str
    line_of: Callable[[int], int]
    unit: str
    done: int
    advise: Callable[[str], str]
    damaged: Mapping[int, BadRow]  # the rows that were not valid text, each with its bytes

    def locate(self, error: InputError, row: int, advice: str = "") -> InputError:
        """The error with the place of this row in the file."""
        return error.at(self.file, self.line_of(row), self.unit, advice)


def as_text(raw: pa.BinaryArray, damaged: Collection[int]) -> pa.StringArray:
    """The records as text. An invalid byte becomes a lone surrogate's escape, so that the parser finds its field."""
    if not damaged:
        return raw.view(pa.string())
    texts = raw.to_pylist()
    for row in damaged:
        text = texts[row].decode(errors="surrogateescape")
        # After a backslash, the escape would pass for ordinary text.
        texts[row] = b"?" if re.search(r"\\[\udc80-\udcff]", text) else text.encode(errors="backslashreplace")
    return pa.array(texts, pa.string())


def to_chunk(block: Texts, options: Options) -> LazyChunk:
    """The records as a table, or under `options.as_values` as a list of `ParsedObject`."""
    return LazyChunk(functools.partial(_decode, block, options))


def _decode(block: Texts, options: Options, earlier: Summary) -> Iterator[BadRow | Chunk]:
    """Parses records into bad rows and one chunk: with Arrow where that is exact, and otherwise with Python."""
    block, too_large = _within_limits(block)
    yield from too_large
    block = _with_named_chats(block)
    if not len(block.texts):
        yield _chunk(block, pa.table({}), [], [])
        return
    table = None if options.as_values or block.damaged else _parse_with_arrow(block.texts)
    if table is not None:
        wanted = table.select([field for field in table.column_names if options.wants(field)])
        if not declared.needs_values(wanted, options.types):
            yield _chunk(block, wanted, range(len(block.texts)), table.column_names)
            return
    yield from _parse_with_python(block, options, earlier)


def _chunk(
    block: Texts, table: pa.Table | list[json_parser.ParsedObject], rows: Sequence[int], fields: list[str]
) -> Chunk:
    """A chunk of the table that was parsed from these `rows` of the records."""
    return Chunk(table, block.file, lambda row: block.line_of(rows[row]), block.unit, fields, block.done, objects=True)


def _within_limits(block: Texts) -> tuple[Texts, list[BadRow]]:
    """The records that are small enough to parse, and the others."""
    if len(block.texts) > _MAX_EMPTY_RECORDS and pc.all(pc.equal(block.texts, "{}")).as_py():
        error = InputError(f"more than {_MAX_EMPTY_RECORDS:,} records in a row are empty objects. Remove them.")
        raise block.locate(error, 0)
    long = np.flatnonzero(numbers_of(pc.binary_length(block.texts)) > MAX_VALUES).tolist()
    bad = [row for row in long if _has_too_many_values(block.texts[row].as_buffer())]
    if not bad:
        return block, []
    bad_rows = []
    for row in bad:
        error = InputError(f"the record has more than {MAX_VALUES:,} values. Split it, or pass --on-error skip.")
        start = block.texts[row].as_buffer()[:_SAVED_BYTES].to_pybytes()
        bad_rows.append(BadRow(block.locate(error, row), start))
    kept = np.delete(np.arange(len(block.texts)), bad)
    damaged = {int(kept.searchsorted(row)): fault for row, fault in block.damaged.items() if row not in bad}
    rest = replace(
        block, texts=take(block.texts, kept), line_of=lambda row: block.line_of(int(kept[row])), damaged=damaged
    )
    return rest, bad_rows


def _has_too_many_values(text: pa.Buffer) -> bool:
    """Counts without parsing: a comma or an opening bracket comes before each value."""
    count = 0
    for marks in punctuation.of_text(memoryview(text)):
        count += int(np.count_nonzero(~marks.closes))
        if count > MAX_VALUES:
            return True
    return False


def _with_named_chats(block: Texts) -> Texts:
    """Each bare list of turns as an object, whose field "messages" holds them."""
    if not len(block.texts) or pc.all(pc.starts_with(block.texts, "{")).as_py():
        return block
    is_chat = pc.match_substring_regex(block.texts, BARE_CHAT)
    named = pc.binary_join_element_wise('{"messages": ', block.texts, "}", "")
    return replace(block, texts=pc.if_else(is_chat, named, block.texts))


def _parse_with_arrow(texts: pa.StringArray) -> pa.Table | None:
    """A row for each line, or None if a line is bad or a value might have been changed."""
    # Arrow ignores line ends. But "}" then "{" cannot occur inside a value, so if all lines are braced, each holds
    # whole objects, and if the count is right too, exactly one.
    if not _braced(texts):
        texts = pc.ascii_trim(texts, " \t")
        if not _braced(texts):
            return None
    one_list = join_list(np.array([len(texts)]), texts.view(pa.binary()))
    joined = pc.binary_join(one_list, byte_ranges.whole(b"\n"))[0].as_buffer()
    if _dangerously_deep(joined, texts):
        return None
    try:
        if _has_too_many_keys(joined, texts):
            return None
        table = _read_json(joined, None)
        guessed = pa.struct(table.schema)
        depth, keys = _depth_and_keys(guessed)
        if table.num_rows != len(texts) or depth > MAX_DEPTH or keys > MAX_KEYS:
            return None
        # Arrow takes a string that looks like a date for a timestamp, and cannot be told not to.
        if (plain := _without_timestamps(guessed)) != guessed:
            table = _read_json(joined, pa.schema(plain))
        table.validate(full=True)
    except pa.ArrowException:
        return None
    if any(_may_be_rounded(array) for column in table.columns for array in column.chunks):
        return None
    return table


def _braced(texts: pa.StringArray) -> bool:
    """Whether every text starts with { and ends with }."""
    return bool(pc.all(pc.and_(pc.starts_with(texts, "{"), pc.ends_with(texts, "}"))).as_py())


def _read_json(data: pa.Buffer, schema: pa.Schema | None) -> pa.Table:
    """Parses JSON Lines with Arrow, as one block on this thread."""
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        read_options=pyarrow.json.ReadOptions(use_threads=False, block_size=data.size + 1),
        parse_options=pyarrow.json.ParseOptions(explicit_schema=schema),
    )


def _has_too_many_keys(joined: pa.Buffer, texts: pa.StringArray) -> bool:
    """Whether the table would be huge if new keys kept coming at the rate of the first lines."""
    if len(texts) <= _TRIAL_LINES:
        return False
    for lines in (_TRIAL_LINES // 16, _TRIAL_LINES):  # The short trial clears most files.
        size = pc.sum(pc.binary_length(texts[:lines])).as_py() + lines
        trial = joined.slice(0, size)
        _, keys = _depth_and_keys(pa.struct(_read_json(trial, None).schema))
        expected_cells = keys * len(texts) ** 2 // lines
        if keys <= lines // 8 or expected_cells <= MAX_CELLS:
            return False
    return True


def _dangerously_deep(joined: pa.Buffer, texts: pa.StringArray) -> bool:
    """Whether any record is nested too deeply to be given to Arrow's parser."""
    sizes = numbers_of(pc.binary_length(texts))
    if sizes.max() < _HARMLESS_BRACKETS:
        return False
    # Noting where each bracket is would take too much memory for a very long record.
    counts = sizes if sizes.max() > MAX_VALUES else _bracket_counts(joined, sizes)
    suspects = np.flatnonzero(counts >= _HARMLESS_BRACKETS)
    return any(json_parser.depth_of(texts[row].as_buffer().to_pybytes()) > MAX_DEPTH for row in suspects)


def _bracket_counts(joined: pa.Buffer, sizes: Ints) -> Ints:
    """How many opening brackets and braces each of the joined lines has."""
    data = np.frombuffer(joined, np.uint8)
    places = []
    for start in range(0, len(data), _CACHED_BYTES):
        piece = data[start : start + _CACHED_BYTES]
        is_opening = (piece | 0x20) == ord("{")  # "[" and "{" differ in one bit.
        places.append(start + np.flatnonzero(is_opening))
    line_ends = np.cumsum(sizes + 1)
    totals = np.searchsorted(np.concatenate(places), line_ends)
    return np.diff(totals, prepend=0)


def _depth_and_keys(type: pa.DataType) -> tuple[int, int]:
    """How deeply a type is nested, and how many keys its structs have in all."""
    depth = 0
    keys = 0
    level = [type]
    while level := [each for each in level if pa.types.is_nested(each)]:
        depth += 1
        keys += sum(each.num_fields for each in level if pa.types.is_struct(each))
        level = [each.field(position).type for each in level for position in range(each.num_fields)]
    return depth, keys


def _without_timestamps(type: pa.DataType) -> pa.DataType:
    """The type with text in place of each timestamp, which Arrow guesses from strings."""
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_without_timestamps(field.type)) for field in type])
    if pa.types.is_list(type):
        return pa.list_(_without_timestamps(type.value_type))
    return pa.string() if pa.types.is_timestamp(type) else type


def _may_be_rounded(array: pa.Array) -> bool:
    """Whether a float may be an integer that Arrow rounded. It does that to large ones, but never below 2**53."""
    if pa.types.is_struct(array.type):
        return any(_may_be_rounded(child) for child in array.flatten())
    if pa.types.is_list(array.type):
        return _may_be_rounded(array.values)
    return bool(pa.types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) >= 2**53)


def _records(block: Texts, options: Options) -> Iterator[tuple[int, json_parser.ParsedObject | BadRow]]:
    """Parses each text, and yields its row with its object or its fault. A fault counts only in a wanted field."""
    spelling = declared.keeps_spelling(options.types)
    for row, text in enumerate(block.texts.to_pylist()):
        damage = block.damaged.get(row)
        try:
            record = json_parser.parse_record(text, block.advise, spelling)
            if damage:
                record.data = cast(bytes, damage.record)
                record.faults = dict.fromkeys(record.faults, damage.error)
                record.update(dict.fromkeys(record.faults, Unreadable(damage.error)))
            if not options.as_values:
                for field, fault in record.faults.items():
                    if options.wants(field):
                        raise fault
        except InputError as error:
            below = error.line - 1 if error.line and block.unit == "line" else 0
            located = error.at(block.file, block.line_of(row) + below, block.unit)
            yield row, damage or BadRow(located, text.encode())
        else:
            yield row, record


def _parse_with_python(block: Texts, options: Options, earlier: Summary) -> Iterator[BadRow | Chunk]:
    """Parses records with the json module, and yields the bad rows and then a chunk of the others."""
    records = []
    rows = []
    for row, record in _records(block, options):
        if isinstance(record, BadRow):
            yield record
            continue
        records.append(record)
        rows.append(row)
        if options.as_values and len(rows) == options.row_limit:
            break
    fields = list(dict.fromkeys(itertools.chain.from_iterable(records)))
    if options.as_values:
        yield _chunk(block, records, rows, fields)
        return
    samples = [{field: value for field, value in record.items() if options.wants(field)} for record in records]
    try:
        key_paths.count_keys(samples, options.types, set())
    except InputError as error:
        raise block.locate(error, rows[error.row or 0]) from None
    builder = bad_records.TableBuilder(earlier, options.types)
    for place, fault in builder.add_values(samples):
        located = block.locate(fault, rows[place], bad_records.advice(fault, objects=True))
        yield BadRow(located, records[place].data)
    yield _chunk(block, builder.table(), [rows[place] for place in builder.kept], fields)
