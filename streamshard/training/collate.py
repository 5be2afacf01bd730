"""Turning the samples that a `sample_transform` returned into columns, which are then batched as stored ones are."""

from __future__ import annotations

import functools
import itertools
import numbers
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from streamshard.batching.columns import Batch, Column, Dense, Listed, ListedArrays, Samples
from streamshard.batching.fields import TOKEN_FIELDS, Field, batch_dtype, is_labels
from streamshard.batching.gathers import Picks
from streamshard.batching.images import check_channels
from streamshard.batching.jagged import check_jagged_arrays, not_arrays
from streamshard.batching.keys import LENGTHS, VALID, suffixes_of
from streamshard.batching.loaded_steps import LoadedSteps
from streamshard.batching.options import Packing, Padding, check_offsets_are_free
from streamshard.batching.packed import added_keys, cut_samples
from streamshard.errors import SettingsError
from streamshard.format.values import without_torch
from streamshard.training.rounding import Given, multiples_of

# The types of single numbers that are batched a column at a time. Some uint64 change their type, by their values.
_SCALARS = {bool, int, float, *(np.dtype(code).type for code in "?bhilBHIefd")}


@dataclass(frozen=True)
class _Form:
    """How one field is batched: as a list if it has no `dtype`, and otherwise as a tensor with the keys `suffixes`."""

    dtype: np.dtype[Any] | None = None
    shape: tuple[int, ...] = ()  # Of a sample that is None.
    suffixes: frozenset[str] = frozenset()
    bfloat16: bool = False
    packed: bool = False  # Whether it lies along packed rows.
    unpadded_dtype: np.dtype[Any] | None = None

    def __str__(self) -> str:
        if self.dtype is None:
            return "a list of objects"
        return f"{len(self.shape)}-axis {self.dtype} values{' and None' if VALID in self.suffixes else ''}"

    def holds(self, other: _Form) -> bool:
        """Whether values of the other form can take this one with nothing lost."""
        if self.dtype is None or other.dtype is None:
            return self.dtype is None
        same_axes = len(self.shape) == len(other.shape) and self.packed == other.packed
        return same_axes and other.suffixes <= self.suffixes and np.can_cast(other.dtype, self.dtype)


@dataclass(frozen=True)
class _ReturnedField(Field):
    """A field that a transform returned. Its `form` decides its keys, since no manifest says which axes vary."""

    form: _Form = _Form()

    @property
    def suffixes(self) -> tuple[str, ...]:
        return tuple(self.form.suffixes)

    @property
    def unpadded_dtype(self) -> np.dtype[Any] | None:
        return self.form.unpadded_dtype


_Columns = list[tuple[_ReturnedField, Column]]


@dataclass(frozen=True)
class _Scalars:
    """A field's values in a batch, if all but the Nones are single numbers of one type."""

    present: NDArray[Any]
    valid: NDArray[np.bool_]

    @staticmethod
    def of(values: list[Any]) -> _Scalars | None:
        """The values as one array and a mask of those that are not None, or None if they are no such numbers."""
        types = set(map(type, values))
        kinds = types - {NoneType}
        if len(kinds) != 1 or not kinds <= _SCALARS:
            return None
        valid = np.array([value is not None for value in values]) if NoneType in types else np.ones(len(values), bool)
        present = itertools.compress(values, valid) if NoneType in types else values
        try:
            return _Scalars(np.fromiter(present, kinds.pop()), valid)
        except OverflowError:
            return None

    @property
    def examples(self) -> list[NDArray[Any] | None]:
        """One of the numbers, and a None if there is any."""
        number = self.present[0, ...]
        return [number] if len(self.present) == len(self.valid) else [number, None]

    def column(self, nullable: bool) -> Dense:
        """The numbers as a column, which says which are None if any is, or if the field is `nullable`."""
        if len(self.present) == len(self.valid) and not nullable:
            return Dense(self.present, None)
        numbers = np.zeros(len(self.valid), self.present.dtype)
        numbers[self.valid] = self.present
        return Dense(numbers, self.valid)


class Collator:
    """Makes the batches of an iteration, and gives them all the keys and types of the first."""

    def __init__(self) -> None:
        self.begin_iteration()

    def begin_iteration(self) -> None:
        """Forgets the keys and types of the last iteration's batches, so that the next batch sets them anew."""
        self._names: list[str] | None = None
        self._forms: dict[str, _Form] = {}

    def __call__(self, step: LoadedSteps, samples: Sequence[Any]) -> Batch:
        """The batch of one step, from what the transform made of its samples. It is numpy, but for bfloat16."""
        stored = {field.name: field for field in step.samples.fields}
        self._check_names(samples, stored, step)
        columns: _Columns = []
        options = step.options
        if packing := options.packing:
            assert step.pieces
            samples, pieces = cut_samples(samples, step.lengths(packing.names[0]), step.pieces, packing, stored)
            columns += [self._packed_column(name, pieces[name], stored.get(name), options.pad) for name in pieces]
            names = tuple(dict.fromkeys([packing.names[0], *pieces]))
            options = replace(options, packing=Packing(packing.width, names))
        columns += self._columns(samples, stored, step)
        fields = [field for field, _ in columns]
        places = [(number, None) for number in range(len(columns))]
        transformed = replace(
            step,
            samples=Samples(fields, [column for _, column in columns], places),
            picks=Picks(np.arange(len(samples)), step.picks.offsets),
            options=options,
            known_sequences=None if packing else self._sequence_labels(samples, step),
        )
        batch: Batch = next(transformed.batches())
        # numpy has no bfloat16, so these were batched as float32.
        narrow = [field.name for field in fields if field.form.bfloat16]
        return batch | {name: torch.from_numpy(batch[name]).bfloat16() for name in narrow}

    def _sequence_labels(self, samples: Sequence[Any], step: LoadedSteps) -> list[str]:
        """The labels that filler must not teach: those that are sequences, and so no class or vector of classes."""
        if "_filler" not in step.marks:
            return []
        padding = step.options.pad.with_labels({name: form.unpadded_dtype for name, form in self._forms.items()})
        labels = [name for name in padding.labels if self._forms[name].shape]
        stored = step.sequence_labels(labels)

        def shapes(name: str) -> list[tuple[int, ...]]:
            return [tuple(np.shape(sample[name])) for sample in samples]

        def is_sequence(name: str) -> bool:
            if name in stored or any(shapes(name) == shapes(one) for one in TOKEN_FIELDS if one in samples[0]):
                return True
            # A vector of classes holds only zeros and ones.
            values = (without_torch(sample[name]) for sample in samples if sample[name] is not None)
            return LENGTHS in self._forms[name].suffixes and any(np.greater(value, 1).any() for value in values)

        return list(filter(is_sequence, labels))

    def _check_names(self, samples: Sequence[Any], stored: Mapping[str, Field], step: LoadedSteps) -> None:
        """Raises unless each sample is a dict with the fields of the iteration's first."""
        for sample in samples:
            if type(sample) is dict and list(sample) == self._names:
                continue
            if not isinstance(sample, Mapping):
                advice = 'To leave it out, pass on_error="skip"' if sample is None else "To batch it, pass collate="
                raise SettingsError(f"sample_transform must return a dict, not {type(sample).__name__}. {advice}.")
            if self._names is None:
                step.options.pad.check_names([*stored, *sample])
                self._names = list(sample)
                packing = step.options.packing
                if taken := [name for name in (added_keys(packing) if packing else ()) if name in sample]:
                    raise SettingsError(
                        f'Packed batches need the key "{taken[0]}", which sample_transform also returns. Rename yours, '
                        "or leave it out."
                    )
                check_offsets_are_free(step.options.pad, sample)
            if set(sample) != set(self._names):
                raise SettingsError(
                    f"sample_transform returned the fields {self._names} and then {list(sample)}. "
                    "Return the same fields for every sample."
                )

    def _packed_column(
        self, name: str, pieces: list[Any], stored: Field | None, padding: Padding
    ) -> tuple[_ReturnedField, Column]:
        """The column of a field that lies along the packed rows, from each sample's piece of it."""
        arrays = [_signed(name, np.asarray(without_torch(piece))) for piece in pieces]
        filled = [array for array in arrays if len(array)] or arrays
        found = np.result_type(*{array.dtype for array in filled})
        pad = padding.with_labels({name: found})[name]
        dtype = batch_dtype(found, stored is not None and stored.parsed, pad)
        form = _Form(
            dtype, _emptied(filled[0].shape), bfloat16=_is_bfloat16(pieces[0]), packed=True, unpadded_dtype=found
        )
        settled = self._settle(name, form)
        return _field(name, form if settled.dtype is None else settled), ListedArrays(arrays)

    def _columns(self, samples: Sequence[Any], stored: Mapping[str, Field], step: LoadedSteps) -> _Columns:
        """Each field of the samples with its column."""
        padding = step.options.pad
        jagged = padding.jagged
        listed = {name: list(map(operator.itemgetter(name), samples)) for name in samples[0]}
        scalars = {name: found for name, values in listed.items() if (found := _Scalars.of(values))}
        numeric = {name: _as_arrays(name, listed[name], stored.get(name)) for name in listed if name not in scalars}
        multiples = {}
        if step.options.multiple > 1:
            multiples = multiples_of({name: arrays for name, arrays in numeric.items() if arrays}, step)
        columns: _Columns = []
        for name, values in listed.items():
            # Single numbers of one type all have the same form, so one stands for the rest.
            arrays = scalars[name].examples if name in scalars else numeric[name]
            if not (padding.names(name) or name in jagged):
                _check_images(name, values)
            bfloat16 = name not in scalars and any(map(_is_bfloat16, values))
            form = _Form() if arrays is None else _form_of(name, arrays, bfloat16, stored.get(name), padding)
            if name in self._forms and all(value is None or _is_empty_list(value) for value in values):
                # Such values say nothing of their type.
                form = replace(self._forms[name], suffixes=frozenset([VALID] if None in values else []))
                multiples.pop(name, None)
                arrays = [None if value is None else np.zeros(_emptied(form.shape)) for value in values]
            # A key that the transform gives itself is kept.
            if own := {suffix for suffix in form.suffixes if name + suffix in listed}:
                form = replace(form, suffixes=form.suffixes - own)
            form = self._settle(name, form)
            if name in jagged:
                _check_jagged(name, arrays, form)
            column: Column
            if arrays is None or form.dtype is None:
                column = Listed(values)
            elif name in scalars:
                column = scalars[name].column(VALID in form.suffixes)
            else:
                column = ListedArrays(arrays, multiples.get(name, 1))
            columns.append((_field(name, form), column))
        return columns

    def _settle(self, name: str, form: _Form) -> _Form:
        """The form that the field had in the first batch of the iteration. Raises if this one does not fit in it."""
        first = self._forms.setdefault(name, form)
        if form == first:
            return first
        if not first.holds(form):
            raise SettingsError(
                f'sample_transform gave "{name}" as {first} in one batch and as {form} in another, so the batches '
                "would differ in their keys or types. Return it as a numpy array or tensor with one dtype and number "
                "of axes, such as np.array(boxes, np.float32).reshape(-1, 4), and never as None; or inside a dict, "
                "which is always batched as a list."
            )
        return replace(first, shape=form.shape)


@functools.lru_cache(4096)
def _field(name: str, form: _Form) -> _ReturnedField:
    """The description by which batching handles a returned field of this name and form."""
    return _ReturnedField(name, (), pa.null(), form.dtype, form.shape, VALID in form.suffixes, form=form)


def _is_bfloat16(value: Any) -> bool:
    return getattr(value, "dtype", None) is torch.bfloat16


def _check_jagged(name: str, arrays: Given | None, form: _Form) -> None:
    """Raises unless a field's values are arrays that can lie end to end."""
    if arrays is None or form.dtype is None or not form.shape:
        raise not_arrays(name)
    check_jagged_arrays(name, arrays)


def _check_images(name: str, values: list[Any]) -> None:
    """Raises if a field's arrays look like images whose numbers of channels differ."""
    first = next((value for value in values if value is not None), None)
    if isinstance(first, np.ndarray | torch.Tensor) and first.ndim >= 2 and not str(first.dtype).endswith("bool"):
        check_channels(name, {tuple(value.shape) for value in values if hasattr(value, "shape")})


def _signed(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Labels of uint64 as int64, which also holds the ignored label."""
    fits = array.dtype == np.uint64 and is_labels(name) and array.max(initial=0) < 2**63
    return array.astype(np.int64) if fits else array


def _is_empty_list(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not value


def _emptied(shape: Sequence[int]) -> tuple[int, ...]:
    """The shape with a first axis of length 0."""
    return 0, *shape[1:]


def _as_arrays(name: str, values: list[Any], stored: Field | None) -> list[NDArray[Any] | None] | None:
    """An array for each value but None, if all are numeric and have one number of axes."""
    known = stored.dtype if stored else None
    arrays: dict[int, NDArray[Any]] = {}
    for row, value in enumerate(values):
        if type(value) is np.ndarray:
            arrays[row] = value
            continue
        if isinstance(value, list | tuple):
            if stored and known is None and str(stored.type).startswith("list"):
                return None
        elif value is not None and not isinstance(value, torch.Tensor | np.ndarray | np.generic | numbers.Number):
            return None
        if value is not None and not _is_empty_list(value):
            try:
                arrays[row] = np.asarray(without_torch(value))
            except ValueError:
                return None
    # An empty list has no type or axes of its own, so it takes those of the other samples.
    model = next(iter(arrays.values()), np.zeros(0, np.int64 if known is None else known))
    for row in (row for row, value in enumerate(values) if _is_empty_list(value)):
        arrays[row] = np.zeros(_emptied(model.shape), model.dtype)
    if not all(array.dtype.kind in "biufc" and array.ndim == model.ndim for array in arrays.values()):
        return None
    if is_labels(name):
        arrays = {row: _signed(name, array) for row, array in arrays.items()}
    return list(map(arrays.get, range(len(values)))) if arrays or known is not None else None


def _form_of(
    name: str, given: list[NDArray[Any] | None], bfloat16: bool, stored: Field | None, padding: Padding
) -> _Form:
    """How these arrays of one field are batched, judged by this batch and by what is stored under its name."""
    arrays = [array for array in given if array is not None]
    nullable = len(arrays) < len(given) or (stored is not None and stored.nullable)
    if not arrays:
        assert stored is not None
        arrays = [np.zeros([size or 0 for size in stored.shape], stored.dtype)]
        bfloat16 = stored.bfloat16
    shape = arrays[0].shape
    # Which axes vary is known only for a stored field that keeps its shape. Any other array gets the keys of one that
    # varies, so that the keys do not depend on the batch.
    alike = stored is not None and stored.dtype is not None and len(stored.shape) == len(shape)
    known = stored.shape if stored and alike else (None,) * len(shape)
    varies = [any(array.shape[axis] != size for array in arrays) for axis, size in enumerate(known)]
    suffixes = suffixes_of(varies, nullable)
    dtypes = {array.dtype for array in arrays if array.size} or {arrays[0].dtype}
    found = np.result_type(*dtypes)
    if found.kind == "f" and all(one.kind in "biu" for one in dtypes):
        # numpy joins signed integers and uint64 as floats, which would round a hash.
        if any((array < 0).any() for array in arrays):
            return _Form()
        found = np.dtype(np.uint64)
    pad = padding.with_labels({name: found})[name] if suffixes else 0
    dtype = batch_dtype(found, stored is not None and stored.parsed, pad)
    if any(varies):
        shape = _emptied([0 if alike and fixed is None else size for size, fixed in zip(shape, known, strict=True)])
    return _Form(dtype, shape, frozenset(suffixes), bfloat16, unpadded_dtype=found)
