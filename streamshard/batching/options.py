"""How batches look, apart from which samples are in them."""

from __future__ import annotations

import numbers
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamshard.batching.fields import IGNORED, Field, batch_dtype, is_labels, is_mask
from streamshard.batching.keys import OFFSETS
from streamshard.errors import SettingsError


@dataclass(frozen=True)
class Padding:
    """One value for all fields but masks, or a value by field, with 0 for the others. The `labels` get -100.

    A field whose value is None is jagged, and has no padding.
    """

    values: float | Mapping[str, float | None] = 0
    labels: frozenset[str] = frozenset()

    def __getitem__(self, name: str) -> float:
        """The value that pads this field."""
        if name in self.labels:
            return IGNORED
        if isinstance(self.values, Mapping):
            return self.values.get(name) or 0
        return 0 if is_mask(name) else self.values

    @property
    def by_field(self) -> Mapping[str, float | None]:
        """The values that were given by name."""
        return self.values if isinstance(self.values, Mapping) else {}

    @property
    def jagged(self) -> list[str]:
        """The names of the fields whose samples lie end to end, without padding."""
        return [name for name, value in self.by_field.items() if value is None]

    def without(self, fields: Collection[str]) -> Padding:
        """The padding as if it did not name these fields."""
        if not isinstance(self.values, Mapping):
            return self
        return replace(self, values={name: value for name, value in self.values.items() if name not in fields})

    def names(self, field: str) -> bool:
        """Whether the user has given this field a value of its own."""
        return self.by_field.get(field) is not None

    def with_labels(self, dtypes: Mapping[str, np.dtype[Any] | None]) -> Padding:
        """A copy that pads with -100 each integer field of labels to which the user has given no value."""
        types = {name: dtype for name, dtype in dtypes.items() if is_labels(name) and not self.names(name)}
        labels = {name for name, dtype in types.items() if dtype is not None and dtype.kind in "iu"}
        return replace(self, labels=self.labels | labels) if labels else self

    def for_fields(self, fields: Sequence[Field]) -> Padding:
        """A copy that pads the integer labels among these fields with -100, as `with_labels` does."""
        return self.with_labels({field.name: field.unpadded_dtype for field in fields})

    def check_names(self, fields: Sequence[str]) -> None:
        """Raises `SettingsError` if `pad` names a field that is not among these."""
        for name in self.by_field:
            if name not in fields:
                known = ", ".join(map(str, dict.fromkeys(fields)))
                raise SettingsError(f"pad names {name!r}, which is not a field. The fields are: {known}.")


@dataclass(frozen=True)
class Packing:
    """`names` are the fields that are packed: the length field, and then those that are as long.

    There are none if the user's `collate` lays out the rows.
    """

    width: int
    names: tuple[str, ...]


@dataclass(frozen=True)
class BatchOptions:
    """`ids` are the keys that say which samples a step has: none, `_id`, or that and `_source`."""

    pad: Padding
    ids: tuple[str, ...] = ()
    packing: Packing | None = None
    multiple: int = 1  # What padded axes round up to.


def check_offsets_are_free(pad: Padding, fields: Collection[str]) -> None:
    """Refuses a field that has the name of a jagged field's offsets."""
    if taken := [key for name in pad.jagged if (key := f"{name}{OFFSETS}") in fields]:
        raise SettingsError(
            f'Jagged batches need the key "{taken[0]}", which is also a field. Leave it out with select(), or '
            "rename it in a sample_transform."
        )


def check_batching(fields: Sequence[Field], pad: Padding, marks: Sequence[str], open_ended: bool) -> None:
    """Refuses a pad that cannot be used, and a field whose name a batch needs. Transforms make `open_ended` fields."""
    padded = pad.without(pad.jagged).values
    values = padded.values() if isinstance(padded, Mapping) else [padded]
    for value in values:
        if not isinstance(value, numbers.Real):
            raise SettingsError(
                f"pad must be a number, or a dict of numbers by field, not {value!r}. In a dict, None means jagged."
            )
    names = [field.name for field in fields]
    if not open_ended:
        pad.check_names(names)
    pad = pad.for_fields(fields)
    added = list(marks)
    for field in fields:
        if field.dtype is not None and field.suffixes:
            batch_dtype(field.dtype, field.parsed, pad[field.name])  # It raises if the pad does not fit.
            added += [field.name + suffix for suffix in field.suffixes]
    if taken := [name for name in added if name in names]:
        raise SettingsError(f'Batches need the key "{taken[0]}", which is also a field. Leave it out with select().')
