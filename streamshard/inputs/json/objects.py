"""A table from the texts of JSON objects, one for each sample.

Python's parser defines the result. Arrow's is many times faster, and is used for each chunk where it can be shown to
give the same values.
"""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from streamshard.errors import InputError
from streamshard.format.nested import Path
from streamshard.format.schema import MAX_DEPTH
from streamshard.inputs import declared, records
from streamshard.inputs.declared_values import Spelled
from streamshard.inputs.parts import Chunk, Request

# Arrow's parser recurses on the C stack. A line with fewer opening brackets than this cannot exhaust it.
_HARMLESS_BRACKETS = 512
_CACHED_BYTES = 256 << 10  # A piece that stays in the processor's cache.

# Each key is a column with a cell for every line, so keys that are really data (ids, words) take quadratic memory.
MAX_KEYS = 10_000
_TRIAL_LINES = 2048
_MAX_CELLS = 50_000_000

_STRING = re.compile(rb'"[^"\\]*(?:\\.[^"\\]*)*"?')
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


@dataclass(frozen=True)
class Texts:
    """Consecutive records of a file, as valid UTF-8. `advise` says what to do about a text that is no JSON object."""

    texts: pa.StringArray
    file: str
    line_of: Callable[[int], int]
    unit: str
    done: int
    advise: Callable[[str], str]


def to_chunk(run: Texts, request: Request) -> Chunk:
    table = pa.table({}) if request.skipping() or not len(run.texts) else _parse_with_arrow(run.texts)
    if table is not None:
        fields = table.column_names
        table = table.select([field for field in fields if request.wants(field)])
        if not declared.needs_values(table, request.options.types):
            return Chunk(table, run.file, run.line_of, run.unit, fields, run.done)
    table, rows, fields = _parse_with_python(run, request)
    return Chunk(table, run.file, lambda row: run.line_of(rows[row]), run.unit, fields, run.done)


def _parse_with_arrow(texts: pa.StringArray) -> pa.Table | None:
    """A row for each line, or None if a line is bad or a value might have been changed."""
    # Arrow ignores line ends. But "}" then "{" cannot occur inside a value, so if all lines are braced, each holds
    # whole objects, and if the count is right too, exactly one.
    if not _braced(texts):
        texts = pc.ascii_trim(texts, " \t")
        if not _braced(texts):
            return None
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(texts)], texts), "\n")[0].as_buffer()
    if _dangerously_deep(joined, texts):
        return None
    try:
        if _keys_keep_coming(joined, texts):
            return None
        table = _read_json(joined, None)
        guessed = pa.struct(table.schema)
        if table.num_rows != len(texts) or _type_depth(guessed) > MAX_DEPTH or _type_keys(guessed) > MAX_KEYS:
            return None
        # Arrow takes a string that looks like a date for a timestamp, and cannot be told not to.
        if (plain := _without_timestamps(guessed)) != guessed:
            table = _read_json(joined, pa.schema(plain))
        table.validate(full=True)
    except pa.ArrowException:
        return None
    return None if any(_may_be_rounded(array) for column in table.columns for array in column.chunks) else table


def _braced(texts: pa.StringArray) -> bool:
    return bool(pc.all(pc.and_(pc.starts_with(texts, "{"), pc.ends_with(texts, "}"))).as_py())


def _read_json(data: pa.Buffer, schema: pa.Schema | None) -> pa.Table:
    return pyarrow.json.read_json(
        pa.BufferReader(data),
        read_options=pyarrow.json.ReadOptions(use_threads=False, block_size=data.size + 1),
        parse_options=pyarrow.json.ParseOptions(explicit_schema=schema),
    )


def _keys_keep_coming(joined: pa.Buffer, texts: pa.StringArray) -> bool:
    """Whether the table would be huge if keys came at the rate of the first lines. A short trial clears most files."""
    if len(texts) <= _TRIAL_LINES:
        return False
    for lines in (_TRIAL_LINES // 16, _TRIAL_LINES):
        trial = joined.slice(0, pc.sum(pc.binary_length(texts[:lines])).as_py() + lines)
        keys = _type_keys(pa.struct(_read_json(trial, None).schema))
        if keys <= lines // 8 or keys * len(texts) ** 2 // lines <= _MAX_CELLS:
            return False
    return True


def _dangerously_deep(joined: pa.Buffer, texts: pa.StringArray) -> bool:
    sizes = pc.binary_length(texts).to_numpy()
    if sizes.max() < _HARMLESS_BRACKETS:
        return False
    # "[" and "{" differ in one bit.
    data = np.frombuffer(joined, np.uint8)
    starts = range(0, len(data), _CACHED_BYTES)
    brackets = np.concatenate([np.flatnonzero(data[n : n + _CACHED_BYTES] | 0x20 == ord("{")) + n for n in starts])
    counts = np.diff(np.searchsorted(brackets, np.cumsum(sizes + 1)), prepend=0)
    suspects = np.flatnonzero(counts >= _HARMLESS_BRACKETS)
    return any(_line_depth(texts[row].as_buffer().to_pybytes()) > MAX_DEPTH for row in suspects)


def _line_depth(line: bytes) -> int:
    folded = np.frombuffer(_STRING.sub(b"", line), np.uint8) | 0x20
    brackets = folded[(folded == ord("{")) | (folded == ord("}"))]
    return int(np.cumsum(np.where(brackets == ord("{"), 1, -1)).max(initial=0))


def _type_depth(type: pa.DataType) -> int:
    depth, level = 0, [type]
    while level := [each for each in level if pa.types.is_nested(each)]:
        depth += 1
        level = [each.field(position).type for each in level for position in range(each.num_fields)]
    return depth


def _type_keys(type: pa.DataType) -> int:
    keys, level = 0, [type]
    while level := [each for each in level if pa.types.is_nested(each)]:
        keys += sum(each.num_fields for each in level if pa.types.is_struct(each))
        level = [each.field(position).type for each in level for position in range(each.num_fields)]
    return keys


def _without_timestamps(type: pa.DataType) -> pa.DataType:
    if pa.types.is_struct(type):
        return pa.struct([field.with_type(_without_timestamps(field.type)) for field in type])
    if pa.types.is_list(type):
        return pa.list_(_without_timestamps(type.value_type))
    return pa.string() if pa.types.is_timestamp(type) else type


def _may_be_rounded(array: pa.Array) -> bool:
    """Arrow makes floats of integers that are beyond int64 or beside a float. Below 2**53 that loses nothing."""
    if pa.types.is_struct(array.type):
        return any(_may_be_rounded(child) for child in array.flatten())
    if pa.types.is_list(array.type):
        return _may_be_rounded(array.values)
    return bool(pa.types.is_floating(array.type) and (pc.max(pc.abs(array)).as_py() or 0) >= 2**53)


def _parse_with_python(run: Texts, request: Request) -> tuple[pa.Table, Sequence[int], list[str]]:
    """The table, the texts that are in it, and the fields that were met."""
    file, types = run.file, request.options.types
    decoder = _SPELLING_DECODER if declared.keeps_spelling(types) else _DECODER
    # The keys inside a field that has a declared type do not become fields.
    opaque = {tuple(name.split(".")) for name in types} | {(name,) for name in types}
    samples, rows = [], []
    fields: dict[str, None] = {}
    keys: set[Path] = set()
    for row, text in enumerate(run.texts.to_pylist()):
        try:
            sample = parse(text, run.advise, decoder)
        except InputError as error:
            below = error.line - 1 if error.line and run.unit == "line" else 0
            request.reject(error.at(file, run.line_of(row) + below, run.unit), text.encode())
            continue
        fields.update(dict.fromkeys(sample))
        samples.append({field: value for field, value in sample.items() if request.wants(field)})
        rows.append(row)
        for field, value in samples[-1].items():
            _gather_keys(value, (field,), keys, opaque)
            if len(keys) > MAX_KEYS:
                reason = (
                    f"{json.dumps(field)} brings the count of different keys past {MAX_KEYS:,}, and each key is a "
                    f"field. Keep it as text with --type {field}=json, or leave it out with --drop or --keep."
                )
                raise InputError(reason, file=file, line=run.line_of(row), field=field, unit=run.unit)

    def reject(place: int, error: InputError) -> None:
        located = error.at(file, run.line_of(rows[place]), run.unit, records.advice(error))
        request.reject(located, run.texts[rows[place]].as_py().encode())

    table, kept = records.to_table(samples, request, reject)
    return table, [rows[place] for place in kept], list(fields)


def _gather_keys(value: Any, path: Path, keys: set[Path], opaque: set[Path]) -> None:
    keys.add(path)
    if path in opaque:
        return
    if isinstance(value, dict):
        for key, item in value.items():
            _gather_keys(item, (*path, key), keys, opaque)
    elif isinstance(value, list) and not {dict, list}.isdisjoint(map(type, value)):
        for item in value:
            _gather_keys(item, path, keys, opaque)


def parse(text: str, advise: Callable[[str], str], decoder: json.JSONDecoder | None = None) -> dict[str, Any]:
    """One object. The line of an `InputError`, if it has one, counts within the text."""
    if text.count("[") + text.count("{") > MAX_DEPTH and _line_depth(text.encode()) > MAX_DEPTH:
        raise InputError(f"values are nested more than {MAX_DEPTH} deep. Flatten them, or store them as a string.")
    try:
        sample = (decoder or _DECODER).decode(text)
    except InputError:
        raise
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        column = "" if not text or (error.lineno == 1 and "\n" in text) else f" at column {error.colno}"
        problem = f"{error.msg.removesuffix(' at')}{column}, near {near!r}"
        advice = _cause(text, error.pos) or advise(text)
        raise InputError(f"this is not valid JSON ({problem}). {advice}", line=error.lineno) from None
    except ValueError:
        raise InputError("an integer has too many digits to store. Put it in quotes.") from None
    if not isinstance(sample, dict):
        raise InputError(f"the record is {text.strip()[:40]!r}, not a JSON object. {advise(text)}")
    if _SURROGATE.search(text):
        for field, value in sample.items():
            try:
                json.dumps([field, value], ensure_ascii=False).encode()
            except UnicodeEncodeError as error:
                half = f"\\u{ord(error.object[error.start]):x}"
                reason = f"{json.dumps(field)} holds {half}, half of a character that was cut in two. Remove it."
                raise InputError(reason, field=field) from None
    return sample


def _cause(text: str, place: int) -> str | None:
    """The usual ways in which what people type is not JSON."""
    before, after = text[:place].rstrip()[-1:], text[place:].lstrip()[:100]
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one."
    if after.startswith("```"):
        return "Remove the Markdown fence around the data."
    # Python's parser points at the comma from version 3.13, and before that at the bracket.
    if re.match(r",\s*([]}]|$)", after) or (before == "," and after.startswith(("]", "}"))):
        return "Remove the comma that nothing follows."
    if after.startswith(("'", "None", "True", "False")):
        return "It looks like Python's print of a dict. Write it with json.dumps."
    if before == "}" and after.startswith("{"):
        return "Objects need a comma between them in an array, and a line each in JSON Lines or else --format json."
    return None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise InputError(f"{json.dumps(key)} appears twice in one object. Remove one of them.", field=key)
            seen.add(key)
    return result


def _float(text: str) -> float:
    value = float(text)
    if math.isinf(value):
        raise InputError(f"{text[:40]} is too large for a 64-bit float. Put it in quotes.")
    return value


def _spelled_float(text: str) -> float:
    value = _float(text)
    if repr(value) == text:
        return value
    spelled = Spelled(value)
    spelled.text = text
    return spelled


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_float)
_SPELLING_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_spelled_float)
