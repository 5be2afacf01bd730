"""One step's samples, ready to become a batch of numpy arrays."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints
from streamshard.order.packing import Pieces
from streamshard.reading.columns import Batch, Gather
from streamshard.reading.fields import Field, batch_dtype
from streamshard.reading.packed import Packing, Rows, check_lengths, pack_column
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
    """The samples of some steps in memory, and what goes with each place in their batches: marks, and packed pieces."""

    def __init__(
        self,
        samples: Samples,
        pad: Padding,
        marks: Mapping[str, Any],
        packing: Packing | None = None,
        pieces: Pieces | None = None,
    ) -> None:
        self.samples, self.pad, self.marks, self.packing, self.pieces = samples, pad, marks, packing, pieces
        names = packing.names if packing else ()
        pairs = list(zip(samples.fields, samples.columns, strict=True))
        self.packed = [(field, column) for field, column in pairs if field.name in names]
        self.gathers: list[Gather] = [one.gather(f, pad[f.name]) for f, one in pairs if f.name not in names]
        check_lengths({field.name: column for field, column in self.packed}, names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Window, (self.samples, self.pad, self.marks, self.packing, self.pieces)


class Step(NamedTuple):
    """`rows` are the step's samples in the window, and `span` its part of the window's marks and pieces."""

    number: int
    window: Window
    rows: Ints
    span: slice

    def batch(self) -> Batch:
        batch: Batch = {}
        window = self.window
        for gather in window.gathers:
            gather(self.rows, batch)
        if window.marks:
            batch.update(self.marks())
        if window.packing is None:
            return batch
        rows = self.packed_rows()
        packed = {f.name: pack_column(column, f, window.pad[f.name], rows, self.rows) for f, column in window.packed}
        return rows.finish(packed, batch, window.packing, window.pad)

    def packed_rows(self) -> Rows:
        assert self.window.pieces and self.window.packing
        return Rows(self.window.pieces[self.span], self.window.packing.width)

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
        whole = self.window
        pieces = whole.pieces and whole.pieces[self.span]
        window = Window(whole.samples.take(self.rows), whole.pad, self.marks(), whole.packing, pieces)
        return Step(self.number, window, np.arange(len(self.rows)), slice(None))
