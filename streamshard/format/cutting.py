"""Cutting a field of every sample in a block to a greatest length, in Arrow."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.format.nested import (
    Ints,
    Path,
    is_record,
    is_tensor,
    join_list,
    join_struct,
    null_mask,
    offsets_of,
    spans,
    split_list,
    take,
)

_LONGEST = 2**31 - 1  # No text or bytes in an Arrow array are longer.


def cut(array: pa.Array, path: Path, most: int, keeps_end: bool) -> pa.Array:
    """Cuts the text, bytes or first axis at this path. Where the path leads through a list, that list is cut."""
    if is_record(array.type):
        children = {field.name: array.field(number) for number, field in enumerate(array.type)}
        if path[0] in children:
            children[path[0]] = cut(children[path[0]], path[1:], most, keeps_end)
        return join_struct(children, len(array), null_mask(array))
    if is_tensor(array.type):
        return _cut_tensors(array, most, keeps_end)
    if pa.types.is_list(array.type):
        return _kept_items(array, np.minimum(split_list(array)[0], most), keeps_end)
    span = (-most, _LONGEST) if keeps_end else (0, most)
    if pa.types.is_string(array.type):
        return pc.utf8_slice_codeunits(array, *span)
    return pc.binary_slice(array, *span) if pa.types.is_binary(array.type) else array


def _cut_tensors(array: pa.Array, most: int, keeps_end: bool) -> pa.Array:
    """Cuts each tensor's first axis to at most `most` entries, from its start or with `keeps_end` its end."""
    shapes, values = array.flatten()
    (ranks, sizes) = split_list(shapes)
    counts = split_list(values)[0]
    sizes = sizes.to_numpy().copy()
    rows = np.flatnonzero(ranks)
    firsts = offsets_of(ranks)[rows]
    lengths = sizes[firsts].astype(np.int64)
    sizes[firsts] = kept = np.minimum(lengths, most)
    counts[rows] = counts[rows] // np.maximum(lengths, 1) * kept
    children = join_list(ranks, pa.array(sizes)), _kept_items(values, counts, keeps_end)
    return pa.StructArray.from_arrays(children, [field.name for field in array.type], mask=null_mask(array))


def _kept_items(lists: pa.Array, counts: Ints, keeps_end: bool) -> pa.Array:
    """Each list with only its first `counts` items, or with `keeps_end` its last."""
    lengths, items = split_list(lists)
    offsets = offsets_of(lengths)
    starts = offsets[1:] - counts if keeps_end else offsets[:-1]
    return join_list(counts, take(items, spans(starts, counts)), null_mask(lists))
