"""Documents that stay in a file of tokens. Those that follow one another in the file are one span."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard._proto import format_pb2
from streamshard.format.nested import join_list, join_struct, numbers_of, offsets_of, split_list
from streamshard.format.places import InputSpan, crc32c
from streamshard.format.schema import narrow
from streamshard.inputs.files import File
from streamshard.inputs.in_place.interface import InPlaceKind, by_holder, not_in_place

FIELD = "tokens"
_DTYPES = frozenset(np.dtype(order + code).str for order in "<>" for code in "bBhHiIqQfd")


class TokenFile(NamedTuple):
    """A file, and the NumPy type of its tokens. A document's position in it is the byte at which it begins."""

    file: File
    dtype: str


def _describe(places: NDArray[np.void], rows: pa.Array) -> tuple[list[InputSpan], bytes]:
    """A span for each range of documents that adjoin in a file, and their serialized `TokenLayout`."""
    if [field.name for field in rows.type] != [FIELD]:
        reason = f'only "{FIELD}" can stay in it, and the dataset leaves others'
        raise not_in_place(places["holder"][0].file.name, reason)
    lengths, items = split_list(rows.field(FIELD))
    ids = numbers_of(items)
    offsets = offsets_of(lengths)
    layout = format_pb2.TokenLayout(lengths=lengths.astype("<u4").tobytes())
    spans = []
    first = 0
    for source, starts in by_holder(places):
        edges = offsets[first : first + len(starts) + 1]
        shifts = starts - edges[:-1] * np.dtype(source.dtype).itemsize
        for low, high in itertools.pairwise([0, *np.flatnonzero(np.diff(shifts)) + 1, len(starts)]):
            data = ids[edges[low] : edges[high]].astype(source.dtype, copy=False).view(np.uint8).data
            if data:
                spans.append(InputSpan(source.file.url, source.file.size, int(starts[low]), (len(data),), crc32c(data)))
                layout.dtypes.append(source.dtype)
        first += len(starts)
    return spans, layout.SerializeToString()


def _values(layout: bytes, spans: Sequence[InputSpan], data: Sequence[memoryview], count: int) -> pa.Array:
    """A block's documents, from the bytes of its spans."""
    described = format_pb2.TokenLayout.FromString(layout)
    lengths = np.frombuffer(described.lengths, "<u4")
    arrays = [_ids(own, dtype) for own, dtype in zip(data, described.dtypes, strict=True)]
    ids = arrays[0] if len(arrays) == 1 else np.concatenate([np.zeros(0, np.uint8), *arrays])
    if len(lengths) != count or lengths.sum() != len(ids):
        raise ValueError("the documents' lengths do not fit their tokens")
    # The buffer counts ids in their narrowest type.
    items = narrow(pa.array(ids)) if ids.itemsize > 2 else pa.array(ids)
    return join_struct({FIELD: join_list(lengths, items)}, count)


def _ids(data: memoryview, dtype: str) -> NDArray[Any]:
    """The ids in a type that may stand for that of a full conversion, and without a copy where the file's may."""
    if dtype not in _DTYPES:
        raise ValueError("its tokens have an unknown type")
    ids = np.frombuffer(data, dtype)
    native = ids.dtype.newbyteorder("=")
    return np.require(ids, np.int64 if native == np.uint64 else native, "A")


KIND = InPlaceKind("tokens", _describe, _values)
