"""TensorFlow's Example and SequenceExample as Arrow columns.

A SequenceExample's context has the field number of an Example's features, so one reading serves both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.nested import Ints, join_list, join_struct, spans
from streamshard.format.schema import TypeConflict, concat, field_error
from streamshard.inputs.protobuf import wire
from streamshard.inputs.protobuf.columns import MAX_COLUMNS, TooWide
from streamshard.inputs.protobuf.wire import NONE, SIZED, Spans

_BYTES = 1
_FLOATS = 2
_INTEGERS = 3


def to_rows(
    messages: Sequence[bytes], wants: Callable[[str], bool], is_list: Callable[[str, int], bool]
) -> tuple[pa.Array, list[str]]:
    """A struct for each record, and the names of all features. `is_list` gets a name and the lists around it."""
    data, whole = wire.joined(messages)
    columns, met = {}, list[str]()
    for name, places, steps, features, count in _features(data, whole, wants, met):
        if name in columns:
            raise field_error((name,), "is both a context feature and a feature list. Rename one, or --drop it.")
        column = _column(data, features, count, name, is_list(name, steps is not None), steps is not None)
        columns[name] = wire.spread(column if steps is None else join_list(steps, column), places, len(messages))
    return join_struct(columns, len(messages)), met


def not_single(messages: Sequence[bytes]) -> set[str]:
    """The features that somewhere hold no value, or more than one."""
    data, whole = wire.joined(messages)
    return {
        name
        for name, _, _, features, count in _features(data, whole, bool, [])
        if any((lengths != 1).any() for _, lengths, _ in _lists(data, features))
    }


def _features(
    data: bytes, records: Spans, wants: Callable[[str], bool], met: list[str]
) -> Iterator[tuple[str, Ints, Ints | None, Spans, int]]:
    """Yields each wanted feature, and adds every name to `met`.

    A feature is given as its name, the records that have it, the count of steps in each if it is a feature list, the
    ranges of its Feature messages, and how many those are.
    """
    for number, maps in sorted(_scan(data, records, (1, 2)).items()):
        entries = _scan(data, maps, (1,)).get(1, NONE)
        halves = _scan(data, entries.apart(), (1, 2))
        keys, values = halves.get(1, NONE), halves.get(2, NONE)
        keys = keys[keys.is_last()]
        try:
            names = wire.spread(wire.binary(data, keys).cast(pa.string()), keys.row, len(entries)).fill_null("")
        except pa.ArrowInvalid:
            raise _not_an_example() from None
        encoded = names.dictionary_encode()
        codes, known = encoded.indices.to_numpy(), encoded.dictionary.to_pylist()
        met += known
        if len(wanted := list(filter(wants, known))) > MAX_COLUMNS:
            raise TooWide(wanted[MAX_COLUMNS])
        order = np.argsort(codes, kind="stable")
        by_name = np.split(order, np.cumsum(np.bincount(codes))[:-1])
        counts = wire.totals(values, len(entries))
        firsts = np.cumsum(counts) - counts
        for name, named in sorted(zip(known, by_name, strict=False)):
            if wants(name):
                named = named[entries[named].is_last()]
                own = values[spans(firsts[named], counts[named])].under(np.repeat(np.arange(len(named)), counts[named]))
                if number == 1:
                    yield name, entries.row[named], None, own, len(named)
                else:
                    steps = _scan(data, own, (1,)).get(1, NONE)
                    yield name, entries.row[named], wire.totals(steps, len(named)), steps.apart(), len(steps)


def _lists(data: bytes, features: Spans) -> Iterator[tuple[Ints, Ints, pa.Array]]:
    """For each kind of list among the Features: which hold one, how long each is, and all their values."""
    for kind, lists in wire.one_of(_scan(data, features, (_BYTES, _FLOATS, _INTEGERS))).items():
        if not len(lists):
            continue
        places, row = np.unique(lists.row, return_inverse=True)
        unpacked = {_BYTES: SIZED, _FLOATS: wire.FIXED32, _INTEGERS: wire.VARINT}[kind]
        items = _scan(data, lists.under(row), (1,), unpacked).get(1, NONE)
        if kind == _BYTES:
            yield places, wire.totals(items, len(places)), wire.binary(data, items)
        else:
            counts, numbers = wire.numbers(data, items, unpacked)
            values = pa.array(numbers.view(np.float32 if kind == _FLOATS else np.int64))
            yield places, wire.totals(items, len(places), counts), values


def _column(data: bytes, features: Spans, count: int, name: str, as_list: bool, in_steps: bool) -> pa.Array:
    """One feature's column over `count` rows. Unless it is read `as_list`, several values in a row are refused."""
    pieces, filled = [], []
    for places, lengths, values in _lists(data, features):
        if not as_list and (lengths > 1).any():
            item = {pa.binary(): "bytes", pa.float32(): "float32"}.get(values.type, "int64")
            kind = f"list<list<{item}>>" if in_steps else f"list<{item}>"
            problem = f"holds several values, but one in all the first records. Pass --type '{name}={kind}'."
            raise field_error((name,), problem)
        pieces.append(join_list(lengths, values) if as_list else values)
        filled.append(places if as_list else places[lengths == 1])
    if not pieces:
        return pa.nulls(count)
    try:
        column = concat(pieces)
    except TypeConflict:
        raise field_error((name,), "holds values of kinds that cannot share a field.", TypeConflict) from None
    places = np.concatenate(filled)
    return wire.spread(column.take(np.argsort(places)) if len(pieces) > 1 else column, np.sort(places), count)


def _scan(data: bytes, messages: Spans, numbers: tuple[int, ...], other_wire: int = SIZED) -> dict[int, Spans]:
    """`wire.scan` for messages that may have only these fields. Any other shows that they are not Examples."""
    found = wire.scan(data, messages)
    for number, values in found.items():
        if number not in numbers or ((values.wire != SIZED) & (values.wire != other_wire)).any():
            raise _not_an_example()
    return found


def _not_an_example() -> InputError:
    """The error for a record that is neither an Example nor a SequenceExample."""
    return InputError("it is neither an Example nor a SequenceExample. For another type, pass --proto and --message.")
