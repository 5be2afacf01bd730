"""One field of many samples, with its numbers in their narrow stored type."""

from __future__ import annotations

import functools
import itertools
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.batching.allocation import empty
from streamshard.batching.fields import Field, batch_dtype
from streamshard.errors import CorruptDataError
from streamshard.format.conformance import has_shape
from streamshard.format.nested import Ints, is_tensor, offsets_of, pick, round_up, take
from streamshard.format.numbers import as_numbers
from streamshard.format.schema import cast
from streamshard.format.values import as_bfloat16, to_values

Batch = dict[str, Any]
Place = tuple[int, int | None]  # Which holder of some `Samples` has a field, and where if that is a matrix.
Valid = NDArray[np.bool_] | None
_PLAIN = (np.dtype(np.int64), np.dtype(np.float64), np.dtype(bool))
_NUMBERS_AHEAD = 64


@dataclass(frozen=True, eq=False)
class Dense:
    """Numbers of one shape, with a row for each sample. `valid` is false for a null, or None if there are none."""

    array: NDArray[Any]
    valid: Valid

    def take(self, rows: Ints) -> Dense:
        return Dense(self.array.take(rows, 0), _take(self.valid, rows))

    def values(self, field: Field, rows: Ints) -> list[Any]:
        """These rows as samples hold them: an array or a number each, in the field's type, or None for a null."""
        array = self.array[rows].astype(field.dtype, copy=False)
        if field.shape or is_tensor(field.type):
            return _finish([array[row, ...] for row in range(len(rows))], field, _take(self.valid, rows))
        return _finish(array.tolist() if field.dtype in _PLAIN else list(array), field, _take(self.valid, rows))


@dataclass(frozen=True, eq=False)
class Ragged:
    """Numbers whose shape varies. Sample `i` is `flat[offsets[i] : offsets[i + 1]]`, and zeros follow the last."""

    flat: NDArray[Any]
    offsets: Ints
    shapes: Ints
    valid: Valid

    def as_bytes(self) -> pa.Array:
        """The samples as byte strings, which Arrow takes with one memcpy each."""
        buffers = [None, pa.py_buffer(self.offsets * self.flat.itemsize), pa.py_buffer(self.flat.view(np.uint8))]
        return pa.Array.from_buffers(pa.large_binary(), len(self.shapes), buffers)

    def take(self, rows: Ints) -> Ragged:
        taken = take(self.as_bytes(), rows)
        offsets = offsets_of(self.offsets[rows + 1] - self.offsets[rows])
        flat = np.frombuffer(taken.buffers()[2], self.flat.dtype, offsets[-1])
        return Ragged(flat, offsets, self.shapes[rows], _take(self.valid, rows))

    def with_room(self, count: int) -> NDArray[Any]:
        """The values, followed by at least this many zeros."""
        spare = len(self.flat) - int(self.offsets[-1])
        return self.flat if spare >= count else np.append(self.flat, np.zeros(count - spare, bool))

    def arrays(self, rows: Ints) -> list[NDArray[Any]]:
        """A view of each of these rows, in its own shape and the narrow stored type."""
        places = zip(
            self.offsets[rows].tolist(), self.offsets[rows + 1].tolist(), self.shapes[rows].tolist(), strict=True
        )
        return [self.flat[start:end].reshape(shape) for start, end, shape in places]

    def values(self, field: Field, rows: Ints) -> list[Any]:
        """These rows as samples hold them: an array each, in the field's type, or None for a null."""
        return _finish([array.astype(field.dtype) for array in self.arrays(rows)], field, _take(self.valid, rows))


@dataclass(frozen=True, eq=False)
class Objects:
    """Text and nested values, which stay in Arrow until a batch needs them."""

    array: Any

    def take(self, rows: Ints) -> Objects:
        return Objects(take(self.array, rows))

    def values(self, field: Field, rows: Ints) -> list[Any]:
        """These rows as Python values."""
        return to_values(take(self.array, rows))

    def unmade(self, rows: Ints) -> Unmade:
        """These rows in a form that pickles as one Arrow array, and unpickles as a list of Python values."""
        return Unmade(to_values, take(self.array, rows))


class Unmade:
    """Unpickles as `make(*arguments)`. A few arrays cross between processes faster than the many objects in them."""

    def __init__(self, make: Callable[..., Any], *arguments: Any) -> None:
        self._call = make, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class InBlocks(Objects, ABC):
    """Large values, as a numpy array of views into their blocks, so that each is copied once: into its batch."""

    def take(self, rows: Ints) -> InBlocks:
        return type(self)(self.array.take(rows))

    def detached(self) -> InBlocks:
        """Copies of the values, which keep no block in memory."""
        return type(self)(np.fromiter(map(self._copy, self.array), object, len(self.array)))

    @staticmethod
    @abstractmethod
    def _copy(view: Any) -> Any: ...


def detached(column: Column) -> Column:
    """A column that was taken from a block, in a form that keeps no more of the block in memory."""
    return column.detached() if isinstance(column, InBlocks) else column


class LargeArrays(InBlocks):
    """Arrays of one shape. Those from different blocks may differ in their narrow type."""

    @staticmethod
    def of(dense: Dense) -> LargeArrays:
        return LargeArrays(np.fromiter(dense.array, object, len(dense.array)))

    @staticmethod
    def _copy(view: Any) -> Any:
        return view.copy()

    def values(self, field: Field, rows: Ints) -> list[Any]:
        return _finish([view.astype(field.dtype) for view in self.array.take(rows)], field, None)

    def stacked(self, field: Field, rows: Ints) -> NDArray[Any]:
        """These samples as a batch's array."""
        assert field.dtype is not None
        return stack_arrays(list(self.array.take(rows)), batch_dtype(field.dtype, field.parsed, 0), 0)


class Blobs(InBlocks):
    """Bytes, or None for a null."""

    @staticmethod
    def of(array: pa.Array) -> Blobs:
        """Views of the values of an Arrow binary array."""
        _, offsets, data = array.buffers()
        blobs = Blobs.between(np.frombuffer(offsets, np.int32, len(array) + 1, 4 * array.offset), data or b"")
        if array.null_count:
            blobs.array[array.is_null().to_numpy(zero_copy_only=False)] = None
        return blobs

    @staticmethod
    def between(offsets: NDArray[Any], data: Any) -> Blobs:
        """Views of the data, one from each offset to the next."""
        spans = itertools.starmap(slice, itertools.pairwise(offsets.tolist()))
        return Blobs(np.fromiter(map(pa.py_buffer(data).__getitem__, spans), object, len(offsets) - 1))

    @staticmethod
    def _copy(view: Any) -> Any:
        return None if view is None else pa.py_buffer(view.to_pybytes())

    def values(self, field: Field, rows: Ints) -> list[Any]:
        return [None if view is None else view.to_pybytes() for view in self.array.take(rows)]

    def buffers(self, rows: Ints) -> list[pickle.PickleBuffer | None]:
        """These rows as buffers that pickle can send without a copy, or None for a null."""
        return [None if view is None else pickle.PickleBuffer(view) for view in self.array.take(rows)]

    def views(self, rows: Ints) -> list[memoryview | None]:
        """These rows as views into their blocks, or None for a null."""
        return [None if view is None else memoryview(view) for view in self.array.take(rows)]


class Listed(Objects):
    """Python objects in a list, as a `sample_transform` returned them."""

    def take(self, rows: Ints) -> Listed:
        return replace(self, array=self._at(rows))

    def values(self, field: Field, rows: Ints) -> list[Any]:
        return self._at(rows)

    def _at(self, rows: Ints) -> list[Any]:
        return [self.array[row] for row in rows.tolist()]


@dataclass(frozen=True, eq=False)
class ListedArrays(Listed):
    """A numpy array for each sample, or None for a null. Each is copied only once, into its batch.

    Their field has the type of the batch, and the shape that a null gets. `multiples` are what each axis rounds up to.
    """

    multiples: Ints | int = 1

    @property
    def valid(self) -> NDArray[np.bool_]:
        return np.array([array is not None for array in self.array])

    def shapes(self, field: Field, rows: Ints) -> Ints:
        """[rows, axes], with the shape of each of these samples."""
        return np.array([field.shape if array is None else array.shape for array in self._at(rows)], np.int64)

    def stacked(self, field: Field, pad: float, rows: Ints) -> NDArray[Any]:
        """These samples as a batch's padded array. A null is all padding."""
        assert field.dtype is not None
        shape: Any = field.shape
        arrays = [np.full(shape, pad, field.dtype) if array is None else array for array in self._at(rows)]
        return stack_arrays(arrays, field.dtype, pad, self.multiples)

    def joined(self, field: Field, rows: Ints) -> NDArray[Any]:
        """These samples end to end along their first axis. The further axes of an empty one do not count."""
        present = [array for array in self._at(rows) if array is not None]
        inner: Any = field.shape[1:]
        filled = [array for array in present if len(array)] or present[:1] or [np.zeros((0, *inner))]
        return np.concatenate(filled, dtype=field.dtype, casting="unsafe")


Column = Dense | Ragged | Objects


@dataclass(frozen=True, eq=False)
class Samples:
    """Some samples in memory.

    Attributes:
        fields: The fields of a sample.
        holders: Their values. Most fields have a holder of their own, but single numbers of one type share a matrix.
        places: Where each field is among the holders.
    """

    fields: Sequence[Field]
    holders: Sequence[Column]
    places: Sequence[Place]

    @functools.cached_property
    def columns(self) -> list[Column]:
        """A column for each field."""
        return [_column(self.holders[holder], position) for holder, position in self.places]

    def take(self, rows: Ints) -> Samples:
        return Samples(self.fields, [holder.take(rows) for holder in self.holders], self.places)

    def dicts(self, rows: Ints) -> list[dict[str, Any]]:
        """The samples in these rows, each as a dict."""
        values = []
        matrices = {}
        for field, (holder, position) in zip(self.fields, self.places, strict=True):
            if position is None:
                values.append(self.holders[holder].values(field, rows))
                continue
            if holder not in matrices:
                matrices[holder] = _matrix_values(self.holders[holder], field, rows)
            values.append(matrices[holder][position])
        return list(self._as_dicts(values, rows))

    def dicts_one_by_one(self, rows: Ints) -> Iterator[dict[str, Any]]:
        """What `dicts` gives for each row alone. Only single numbers are made ahead of need."""

        def values(field: Field, column: Column) -> Iterator[Any]:
            count = _NUMBERS_AHEAD if field.dtype is not None and not field.shape else 1
            chunks = (column.values(field, rows[start : start + count]) for start in range(0, len(rows), count))
            return itertools.chain.from_iterable(chunks)

        return self._as_dicts(map(values, self.fields, self.columns), rows)

    def _as_dicts(self, values: Iterable[Iterable[Any]], rows: Ints) -> Iterator[dict[str, Any]]:
        """Turns a sequence of values for each field into a dict for each row."""
        names = [field.name for field in self.fields]
        return (dict(zip(names, row, strict=False)) for row in zip(*values, rows, strict=True))


def _matrix_values(matrix: Column, model: Field, rows: Ints) -> list[list[Any]]:
    """The values of each field in a matrix, all of which have the type of the `model`."""
    assert isinstance(matrix, Dense)
    array = matrix.array[rows].T.astype(model.dtype, copy=False)
    values: list[list[Any]] = array.tolist() if model.dtype in _PLAIN else list(map(list, array))
    if matrix.valid is not None:
        for position, row in np.argwhere(~matrix.valid[rows].T).tolist():
            values[position][row] = None
    return values


def _column(holder: Column, position: int | None) -> Column:
    """A field's column: the holder itself, or the column at `position` if the holder is a matrix."""
    if position is None:
        return holder
    assert isinstance(holder, Dense)
    return Dense(holder.array[:, position], None if holder.valid is None else holder.valid[:, position])


def read_column(rows: pa.Array, field: Field) -> Column:
    """One field of a decoded block, whose own types may be narrower and which may lack the field."""
    array = pick(rows, field.path)
    if field.dtype is None:
        array = cast(array, field.type)
        return Blobs.of(array) if field.large else Objects(array)
    numbers = as_numbers(array)
    if numbers is None or not has_shape(numbers, field.shape, field.nullable):
        raise CorruptDataError(f'the values of "{field.name}" do not have the shape that the manifest gives')
    valid = numbers.valid
    if field.nullable and valid is None:
        valid = np.ones(len(array), bool)
    # A copy of a small column lets go of the block that it points into.
    flat = numbers.flat if field.shape else numbers.flat.copy()
    if not field.ragged:
        shape: Any = field.shape
        if numbers.valid is None:
            return Dense(flat.reshape(len(array), *shape), valid)
        dense = np.zeros((len(array), *shape), flat.dtype)
        dense[numbers.valid] = flat.reshape(len(numbers.shapes), *shape)
        return Dense(dense, valid)
    shapes = numbers.shapes
    if shapes.shape != (len(array), len(field.shape)):
        shapes = np.tile([0, *(size or 0 for size in field.shape[1:])], (len(array), 1))
        shapes[slice(None) if numbers.valid is None else numbers.valid, : numbers.shapes.shape[1]] = numbers.shapes
    return Ragged(flat, offsets_of(shapes.prod(1)), shapes, valid)


def stack_arrays(
    arrays: Sequence[NDArray[Any]], dtype: np.dtype[Any], pad: float, multiples: Ints | int = 1
) -> NDArray[Any]:
    """One array with a row for each of these. Each axis is padded to its largest size, rounded up to its multiple."""
    shapes = {array.shape for array in arrays}
    largest = np.array(list(shapes), np.int64).max(0)
    shape = tuple(round_up(largest, multiples).tolist())
    batch = empty((len(arrays), *shape), dtype)
    if shapes != {shape}:
        np.copyto(batch, pad, "unsafe")
    for row, array in enumerate(arrays):
        if array.ndim == 1:  # Tokens take this shorter way.
            batch[row, : len(array)] = array
        elif array.shape == shape:
            batch[row] = array
        else:
            place: Any = row, *map(slice, array.shape)
            batch[place] = array
    return batch


def _take(valid: Valid, rows: Ints) -> Valid:
    return None if valid is None else valid[rows]


def _finish(values: list[Any], field: Field, valid: Valid) -> list[Any]:
    """The values as a sample has them: None for a null, and a tensor for bfloat16."""
    if field.bfloat16:
        values = list(map(as_bfloat16, values))
    return values if valid is None else [value if ok else None for value, ok in zip(values, valid, strict=True)]
