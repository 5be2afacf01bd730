"""What the index holds for each sample: its lengths, and the fields that views use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from streamshard.errors import InputError, SettingsError, StreamshardError
from streamshard.format.nested import (
    Ints,
    children_of,
    find,
    is_tensor,
    join_list,
    numbers_of,
    pick,
    row_sizes,
    split_list,
    type_at,
)
from streamshard.format.numbers import innermost
from streamshard.format.schema import describe

MAX_LENGTH = 2**40


@dataclass(frozen=True)
class Indexing:
    """Which fields give a sample's lengths, and which `fields` the index holds.

    Those that are `presumed` were not asked for, so a sample that lacks one is no bad record.
    """

    length: str | None = None
    length_scale: float | None = None
    fields: tuple[str, ...] = ()
    further_lengths: tuple[str, ...] = ()
    unscaled: tuple[str, ...] = ()  # Among several lengths, those that `length_scale` does not multiply.
    presumed: tuple[str, ...] = field(default=(), compare=False)

    @property
    def columns(self) -> list[tuple[str, bool]]:
        """The name of each column of a shard's index, and whether it holds a length or else the field's own values."""
        return [(name, False) for name in self.fields] + [(name, True) for name in self.further_lengths]

    def scale_of(self, name: str | None) -> float | None:
        """The factor that multiplies this length field, or None if it is not scaled."""
        return None if name in self.unscaled else self.length_scale


class NotIndexable(StreamshardError):
    """A field that was presumed to fit the index does not."""


def default_length(rows: pa.Array) -> str | None:
    """`tokens`, else `duration_ms`, else the largest field of varying length in these samples."""
    children = children_of(rows)
    for name in ("tokens", "duration_ms"):
        if name in children and (_sizes(children[name]) is not None or types.is_integer(children[name].type)):
            return name
    weights = {}
    for name, array in children.items():
        if (sizes := _sizes(array)) is None:
            continue
        if not types.is_nested(array.type) or len(sizes) == 1 or sizes.min() != sizes.max():
            weights[name] = int(row_sizes(array).sum())
    return max(weights, key=weights.__getitem__, default=None)


def with_scale_assigned(indexing: Indexing, kind: pa.DataType) -> Indexing:
    """Gives the scale to the lengths that hold floats in samples of this type, or else to the only number among them.

    That is settled once for a dataset, because later samples may spell 3.0 seconds as 3.
    """
    if indexing.length_scale is None or not indexing.further_lengths:
        return indexing
    names = (indexing.length or "", *indexing.further_lengths)
    kinds = {name: type_at(kind, find(kind, name) or (name,)) for name in names}
    kinds = {name: innermost(one) if is_tensor(one) else one for name, one in kinds.items()}
    floats = [name for name, one in kinds.items() if types.is_floating(one) or types.is_decimal(one)]
    integers = [name for name, one in kinds.items() if types.is_integer(one)]
    if any(map(types.is_null, kinds.values())):
        integers = []  # The missing field may be the one that was meant, and gets its own error.
    elif not floats and len(integers) != 1:
        raise SettingsError(
            f"length_scale (--length-scale) multiplies the lengths that hold floats, and in the first samples none of "
            f"{', '.join(names)} does. Leave it out, or store one as floats, such as with --type NAME=float64."
        )
    return replace(indexing, unscaled=tuple(sorted(kinds.keys() - (floats or integers))))


def lengths(rows: pa.Array, indexing: Indexing, required: bool, name: str | None = None) -> Ints:
    """Each sample's first length, or the one of this name. Unless `required`, a sample without the field has 0."""
    name = indexing.length if name is None else name
    scale = indexing.scale_of(name)
    if name is None:
        return np.ones(len(rows), np.int64)
    array = _field(rows, name, "length", required)
    if types.is_null(array.type):
        return np.zeros(len(rows), np.int64)
    if (sizes := _sizes(array)) is not None:
        if required and scale not in (None, 1) and not indexing.further_lengths:
            raise SettingsError(
                f'length_scale (--length-scale) multiplies a number, but the length of "{name}" is its size. '
                "Leave it out, or name a field that holds the length as a number."
            )
        return sizes
    if not (types.is_integer(array.type) or types.is_floating(array.type) or types.is_decimal(array.type)):
        raise InputError(
            f'the length field "{name}" holds {describe(array.type)}, which have no length.', field=name, row=0
        )
    values = np.nan_to_num(array.cast(pa.float64(), safe=False).fill_null(0).to_numpy(), nan=-1)
    if scale is None and not types.is_integer(array.type):
        advice = "Pass length_scale (--length-scale), such as 1000 to count seconds in milliseconds."
        if name in indexing.unscaled:
            advice = f"The first samples had none, so it is not scaled. Store floats: --type {name}=float64."
        raise InputError(
            f'the length field "{name}" holds floats. {advice}', field=name, row=int(np.argmax(values % 1 != 0))
        )
    _refuse(name, (values < 0) | (values > MAX_LENGTH / (scale or 1)), "is not between 0 and 2^40")
    scaled = values * (scale or 1)
    # 1.1 seconds must be 1,100 ms, although the nearest float is a little more.
    error = 1e-7 if array.type == pa.float32() else 1e-15
    return np.asarray(np.ceil(scaled * (1 - error)), np.int64)


def columns(rows: pa.Array, indexing: Indexing) -> list[pa.Array]:
    """The values of each index field, and then each further length."""
    for name in indexing.presumed:
        array = _field(rows, name, "presumed", required=False)
        if array.null_count or types.is_nested(array.type):
            raise NotIndexable(f'"{name}" is not a single value in every sample.')
    arrays = values(rows, indexing.fields, required=True)
    return arrays + [pa.array(lengths(rows, indexing, True, name)) for name in indexing.further_lengths]


def values(rows: pa.Array, names: Sequence[str], required: bool) -> list[pa.Array]:
    """The values of these index fields. Unless they are `required`, they may be null."""
    arrays = [_field(rows, name, "index", required) for name in names]
    for name, array in zip(names, arrays, strict=True):
        if types.is_nested(array.type):
            reason = f'the index field "{name}" holds {describe(array.type)}. Only numbers and text can be indexed.'
            raise InputError(reason, field=name, row=0)
    return arrays


def _field(rows: pa.Array, name: str, role: str, required: bool) -> pa.Array:
    """The values of a length or index field, as `role` calls it in errors. If `required`, a null is refused."""
    path = find(rows.type, name)
    array = pick(rows, path) if path else pa.nulls(len(rows))
    if required and array.null_count:
        row = pc.index(array.is_null(), True).as_py()
        others = [key for key, child in children_of(rows[row : row + 1]).items() if not child.null_count]
        # A null and an absent field look alike in a table.
        reason = f'the {role} field "{name}" is missing or null, but every sample needs it.'
        reason += f" The sample has: {', '.join(others)}." if others else ""
        raise InputError(reason, field=name, row=row)
    if is_tensor(array.type) and _sizes(array) is None:
        # Arrays without axes, such as torch.tensor(3), count as numbers.
        numbers = pc.list_element(array.flatten()[1], 0)
        return numbers if required or role == "index" or types.is_integer(numbers.type) else pa.nulls(len(rows))
    return array


def _sizes(array: pa.Array) -> Ints | None:
    """The size of the first axis, where the values have one."""
    if types.is_string(array.type) or types.is_binary(array.type):
        measure = pc.utf8_length if types.is_string(array.type) else pc.binary_length
        sizes = measure(array)
        return numbers_of(sizes.fill_null(0) if sizes.null_count else sizes).astype(np.int64)
    if types.is_list(array.type):
        return split_list(array)[0]
    if not is_tensor(array.type):
        return None
    ranks, sizes = split_list(array.flatten()[0])
    firsts = split_list(pc.list_slice(join_list(ranks, sizes), 0, 1))[1]
    result = np.zeros(len(array), np.int64)
    result[ranks > 0] = firsts.to_numpy()
    return result if ranks.any() else None


def _refuse(name: str, bad: NDArray[Any], problem: str) -> None:
    """Raises `InputError` for the first row whose length is `bad`, if there is one."""
    if bad.any():
        raise InputError(f'the length in "{name}" {problem}.', field=name, row=int(bad.argmax()))
