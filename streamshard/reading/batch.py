"""One step's samples, ready to become a batch of numpy arrays."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints
from streamshard.reading.columns import Batch, Gather
from streamshard.reading.fields import Field, batch_dtype
from streamshard.reading.samples import Samples


@dataclass(frozen=True)
class Padding:
    """One value for all fields, or a value by field, with 0 for the others."""

    values: float | Mapping[str, float] = 0

    def __getitem__(self, name: str) -> float:
        return self.values.get(name, 0) if isinstance(self.values, Mapping) else self.values


def check_batching(fields: Sequence[Field], pad: Padding, marks: Sequence[str], open_ended: bool) -> None:
    """Refuses a pad that cannot be used, and a field whose name a batch needs. Transforms make `open_ended` fields."""
    names = [field.name for field in fields]
    for name, value in pad.values.items() if isinstance(pad.values, Mapping) else [(None, pad.values)]:
        if not isinstance(value, numbers.Real):
            raise SettingsError(f"pad must be a number, or a dict of numbers by field, not {value!r}.")
        if name is not None and name not in names and not open_ended:
            raise SettingsError(f"pad names {name!r}, which is not a field. The fields are: {', '.join(names)}.")
    added = list(marks)
    for field in fields:
        if field.dtype is not None and (field.ragged or field.nullable):
            batch_dtype(field.dtype, field.parsed, pad[field.name])
            suffixes = {"lengths": field.ragged, "shapes": None in field.shape[1:], "valid": field.nullable}
            added += [f"{field.name}_{suffix}" for suffix, used in suffixes.items() if used]
    if taken := [name for name in added if name in names]:
        raise SettingsError(f'Batches need the key "{taken[0]}", which is also a field. Leave it out with select().')


class Window:
    """The samples of some steps in memory, and the marks that go with them, such as `_id`."""

    def __init__(self, samples: Samples, pad: Padding, marks: Mapping[str, Any]) -> None:
        self.samples, self.pad, self.marks = samples, pad, marks
        pairs = zip(samples.fields, samples.columns, strict=True)
        self.gathers: list[Gather] = [column.gather(field, pad[field.name]) for field, column in pairs]

    def __reduce__(self) -> tuple[Any, ...]:
        return Window, (self.samples, self.pad, self.marks)


class Step(NamedTuple):
    """`rows` are the step's samples in the window, and `span` its part of the window's marks."""

    number: int
    window: Window
    rows: Ints
    span: slice

    def batch(self) -> Batch:
        batch: Batch = {}
        for gather in self.window.gathers:
            gather(self.rows, batch)
        if self.window.marks:
            batch.update(self.marks())
        return batch

    def marks(self) -> Batch:
        return {name: values[self.span].copy() for name, values in self.window.marks.items()}

    def dicts(self) -> list[dict[str, Any]]:
        dicts = self.window.samples.dicts(self.rows)
        for name, values in self.marks().items():
            for sample, value in zip(dicts, values.tolist(), strict=True):
                sample[name] = value
        return dicts

    def alone(self) -> Step:
        """The same step without the rest of its window, small enough to send to a worker."""
        window = Window(self.window.samples.take(self.rows), self.window.pad, self.marks())
        return Step(self.number, window, np.arange(len(self.rows)), slice(None))
