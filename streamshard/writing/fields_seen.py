"""Finding out which fields a conversion's transforms were given, and whether they changed a label.

The transforms run in the workers. What is found travels back as extra fields of the sample, which are never stored:
the names of all fields met are already collected, and are kept in the journal for a restart.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from streamshard.writing.pipeline import DROPPED, Pipeline

_RELABELLED = "\0relabelled"
_GIVEN = "\0given "


@dataclass(frozen=True)
class FieldsSeen:
    """The samples' `fields`, those named by `--type` that the transforms were `given`, and what the transforms did."""

    fields: tuple[str, ...]
    given: tuple[str, ...]
    relabelled: bool
    dropped: bool


@dataclass
class _Watch:
    """Two steps, one on each side of the transforms. A sample passes both before the next one begins."""

    names: tuple[str, ...]
    labels: bool
    label: Any = field(default=None, repr=False)
    notes: list[str] = field(default_factory=list, repr=False)

    def before(self, sample: Any) -> Any:
        """Notes a sample's label and its typed fields before the transforms, and returns it unchanged."""
        fields = sample if isinstance(sample, Mapping) else {}
        self.label = fields.get("label") if self.labels else None
        self.notes = [_GIVEN + name for name in self.names if name in fields]
        return sample

    def after(self, made: Any) -> Any:
        """What the transforms made of a sample, with the notes added to each result."""
        return [self._noted(sample) for sample in made] if isinstance(made, list) else self._noted(made)

    def _noted(self, sample: Any) -> Any:
        """A transformed sample, with further keys that note which fields it was given and whether its label changed."""
        if not isinstance(sample, Mapping):
            return sample
        label: Any = sample.get("label")
        if self.labels and label is not self.label and not np.array_equal(label, self.label):
            self.notes.append(_RELABELLED)
        return {**dict.fromkeys(self.notes), **sample} if self.notes else sample


def watched(pipeline: Pipeline, labels: bool) -> Pipeline:
    """The pipeline, with a watch on the fields that `--type` names and, if `labels`, on the field "label"."""
    # A dotted name may be a field's own, or reach into a nested one.
    names = [prefix for name in pipeline.stored.types for prefix in itertools.accumulate(name.split("."), _dotted)]
    if not pipeline.transforms or not (names or labels):
        return pipeline
    watch = _Watch(tuple(names), labels)
    notes = {_RELABELLED, *(_GIVEN + name for name in names)}
    stored = pipeline.stored.with_fields(drop=pipeline.stored.fields.drop | notes)
    return replace(pipeline, transforms=(watch.before, *pipeline.transforms, watch.after), stored=stored)


def _dotted(outer: str, inner: str) -> str:
    return f"{outer}.{inner}"


def from_names(names: Iterable[str]) -> FieldsSeen:
    """Sorts the names that jobs have met into the samples' own fields and the notes of `_Watch`."""
    names = dict.fromkeys(names)
    notes = [name for name in names if name.startswith(_GIVEN)]
    fields = tuple(name for name in names if name not in (*notes, _RELABELLED, DROPPED))
    return FieldsSeen(
        fields, tuple(name.removeprefix(_GIVEN) for name in notes), _RELABELLED in names, DROPPED in names
    )
