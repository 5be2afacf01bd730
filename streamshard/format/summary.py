"""What is known about some samples without reading them: their types, shapes and statistics."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard._proto import format_pb2 as pb
from streamshard.format import moments
from streamshard.format.nested import Path, children_of, find, is_number, is_record, is_tensor, leaves
from streamshard.format.numbers import as_numbers, innermost
from streamshard.format.schema import loses_digits, out_of_range, units_too_fine, widen


@dataclass(frozen=True)
class FieldSummary:
    present: int = 0
    smallest: tuple[int, ...] = ()
    largest: tuple[int, ...] = ()
    irregular: bool = False
    binary_floats: bool = False
    stats: moments.Stats | None = None


@dataclass(frozen=True)
class Summary:
    samples: int = 0
    type: pa.DataType = field(default_factory=lambda: pa.struct([]))
    fields: Mapping[Path, FieldSummary] = field(default_factory=dict)
    long_integers: frozenset[Path] = frozenset()

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(list(self.type))


def summarize_types(rows: pa.Array) -> Summary:
    """The part of a summary that says whether more samples fit with these."""
    long_integers = frozenset(path for path, leaf in leaves(rows) if _too_long_for_floats(leaf))
    # A time is an integer too. Its path is followed by each unit that it must never widen to.
    long_times = {(*path, unit) for path, leaf in leaves(rows) for unit in units_too_fine(leaf)}
    return Summary(0, rows.type, {}, long_integers | long_times)


def summarize(rows: pa.Array, parsed: bool = False, declared: Sequence[str] = ()) -> Summary:
    """The summary of a struct array of samples.

    `parsed` says that its floats came from text, and so have no width of their own, except in the `declared` fields.
    """
    exact = {find(rows.type, name) for name in declared}
    fields = {path: _summarize_field(array, parsed and path not in exact) for path, array in _numeric_fields(rows, ())}
    return Summary(len(rows), rows.type, fields, summarize_types(rows).long_integers)


def _too_long_for_floats(leaf: pa.Array) -> bool:
    """Whether the array has an integer beyond 2^53, which would lose digits as a float."""
    if not pa.types.is_integer(leaf.type) or leaf.type.bit_width < 64:
        return False
    return any(abs(bound.as_py() or 0) > 2**53 for bound in pc.min_max(leaf).values())


def _numeric_fields(array: pa.Array, path: Path) -> Iterator[tuple[Path, pa.Array]]:
    """The path and values of each field, also inside dicts, that holds numbers, arrays of them or only nulls."""
    if is_record(array.type):
        for name, child in children_of(array).items():
            yield from _numeric_fields(child, (*path, name))
    elif is_number(leaf := innermost(array.type)) or pa.types.is_null(leaf):
        yield path, array


def _summarize_field(array: pa.Array, parsed: bool) -> FieldSummary:
    """A numeric field's count, shapes and statistics. `parsed` says that its floats came from text."""
    present = len(array) - array.null_count
    if not present:
        return FieldSummary()
    binary_floats = not parsed and pa.types.is_floating(innermost(array.type))
    numbers = as_numbers(array)
    if numbers is None:
        return FieldSummary(present, irregular=True, binary_floats=binary_floats)
    smallest, largest = tuple(numbers.shapes.min(0).tolist()), tuple(numbers.shapes.max(0).tolist())
    stats = moments.measure(numbers.flat, fixed_tail(smallest, largest))
    return FieldSummary(present, smallest, largest, False, binary_floats, stats)


def fixed_tail(smallest: tuple[int, ...], largest: tuple[int, ...]) -> tuple[int, ...]:
    """The sizes of the axes after the last that varies."""
    varying = [axis for axis, (low, high) in enumerate(zip(smallest, largest, strict=True)) if low != high]
    return largest[max(varying, default=-1) + 1 :]


def merge(first: Summary, second: Summary) -> Summary:
    """The summary of both. Raises `InputError` if their types conflict."""
    kind = widen(first.type, second.type)
    long_integers = first.long_integers | second.long_integers
    if long_integers:
        for path, leaf in leaves(pa.nulls(0, kind)):
            if path in long_integers and pa.types.is_floating(leaf.type):
                raise loses_digits(path)
            if (*path, getattr(leaf.type, "unit", None)) in long_integers:
                raise out_of_range(path, leaf.type)
    fields = dict(first.fields)
    for path, other in second.fields.items():
        fields[path] = _merge_fields(fields.get(path, FieldSummary()), other)
    return Summary(first.samples + second.samples, kind, fields, long_integers)


def _merge_fields(first: FieldSummary, second: FieldSummary) -> FieldSummary:
    if not first.present or not second.present:
        return first if first.present else second
    present = first.present + second.present
    binary_floats = first.binary_floats or second.binary_floats
    short, long = sorted((first, second), key=lambda summary: len(summary.largest))
    # Lists that are all empty say nothing about the axes inside them.
    ranks_agree = len(short.largest) == len(long.largest) or short.largest[-1:] == (0,)
    if first.irregular or second.irregular or not ranks_agree:
        return FieldSummary(present, irregular=True, binary_floats=binary_floats)
    inner = slice(len(short.largest), None)
    smallest = (*itertools.starmap(min, zip(short.smallest, long.smallest, strict=False)), *long.smallest[inner])
    largest = (*itertools.starmap(max, zip(short.largest, long.largest, strict=False)), *long.largest[inner])
    stats = moments.merge(first.stats, second.stats)
    tail = fixed_tail(smallest, largest)
    if stats and stats.mean.ndim > len(tail):  # Empty arrays have no statistics, but can make an axis vary.
        stats = moments.pooled(stats, tail)
    return FieldSummary(present, smallest, largest, False, binary_floats, stats)


def stacks(kind: pa.DataType, summary: FieldSummary | None) -> bool:
    """Whether a field is delivered as one array: it is numeric, and only a tensor may vary past its first axis."""
    if summary is None or summary.irregular or not is_number(innermost(kind)):
        return False
    return is_tensor(kind) or summary.smallest[1:] == summary.largest[1:]


def to_message(summary: Summary) -> pb.Summary:
    message = pb.Summary(samples=summary.samples, schema=summary.schema.serialize().to_pybytes())
    message.long_integers.extend(pb.Path(names=path) for path in sorted(summary.long_integers))
    for path, one in summary.fields.items():
        entry = message.fields.add(path=pb.Path(names=path), present=one.present, smallest=one.smallest)
        entry.largest.extend(one.largest)
        entry.irregular = one.irregular
        entry.binary_floats = one.binary_floats
        if one.stats is not None:
            entry.moments.CopyFrom(
                pb.Moments(shape=one.stats.mean.shape, **{n: getattr(one.stats, n).ravel().tolist() for n in _MOMENTS})
            )
    return message


def from_message(message: pb.Summary) -> Summary:
    fields = {}
    for entry in message.fields:
        stats = None
        if entry.HasField("moments"):
            shape = tuple(entry.moments.shape)
            stats = moments.Stats(*(np.array(getattr(entry.moments, name)).reshape(shape) for name in _MOMENTS))
        shapes = tuple(entry.smallest), tuple(entry.largest)
        fields[tuple(entry.path.names)] = FieldSummary(
            entry.present, *shapes, entry.irregular, entry.binary_floats, stats
        )
    kind = pa.struct(list(pa.ipc.read_schema(pa.py_buffer(message.schema))))
    return Summary(message.samples, kind, fields, frozenset(tuple(path.names) for path in message.long_integers))


_MOMENTS = ("count", "mean", "squares", "min", "max")
