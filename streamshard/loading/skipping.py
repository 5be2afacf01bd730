"""Samples that fail to transform or decode: naming them, leaving them out, and stopping when they are too many."""

from __future__ import annotations

import logging
import math
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from streamshard.batching.columns import Samples
from streamshard.batching.gathers import Picks
from streamshard.batching.keys import without_ids
from streamshard.batching.loaded_steps import LoadedSteps
from streamshard.errors import StreamshardError
from streamshard.order.extents import spread
from streamshard.order.packing import Pieces
from streamshard.source.fetch import load
from streamshard.source.source import Source

_log = logging.getLogger("streamshard")
_SPARES = 64  # Samples to try, in search of filler.
_FEWEST_JUDGED, _MOST_JUDGED = 100, 1000
_MOST_WARNINGS = 1000  # Python keeps the text of every warning for good.
_GAVE_NONE = "sample_transform returned None"
_TO_SEE_IT = 'Fix the code or the data. With on_error="stop", the first error comes with its traceback.'


@dataclass
class StepReport:
    """What went wrong in one step. A packed sample counts as `skipped` only in the step that has its first piece."""

    tried: int = 0
    failed: int = 0
    skipped: int = 0
    reasons: dict[str, str] = field(default_factory=dict)  # By the name of the sample.

    def add(self, tried: int, failed: int, skipped: int, reasons: Mapping[str, str]) -> None:
        """Notes the outcome of one stage. A later stage tries only the samples that an earlier one has left."""
        self.tried = max(self.tried, tried)
        self.failed += failed
        self.skipped += skipped
        self.reasons |= reasons


class Reported(NamedTuple):
    """A batch with its report, on the way from where it was made to the `Skips` of the training loop."""

    batch: Any
    report: StepReport


def split_report(made: Any) -> tuple[Any, StepReport]:
    """A batch and its report, which is empty if the batch came without one."""
    return made if type(made) is Reported else (made, StepReport())


def with_report(batch: Any, report: StepReport) -> Any:
    """The batch, as `Reported` if there is something to report."""
    return Reported(batch, report) if report.tried else batch


def sample_name(id: int, part: int, names: Sequence[str | None]) -> str:
    """How messages name a sample, given the names of the sources."""
    if id < 0:
        return "a sample that is repeated as filler"
    return f"sample {id}" + (f" of source {names[part] or part!r}" if len(names) > 1 else "")


class SampleRunner:
    """Runs the sample transforms on a step that carries every sample's id. They see only the `ids` keys.

    `names` are the sources in the order of `_source`.
    With `spares`, a sample that fails is left out, and that source gives the filler for a step that loses them all.
    """

    def __init__(self, names: Sequence[str | None], ids: tuple[str, ...], spares: Source | None) -> None:
        self._names = names
        self._ids = ids
        self.spares = spares
        self._loaded: dict[int, Samples] = {}

    def __call__(
        self, step: LoadedSteps, transform: Callable[[Any], Any], report: StepReport
    ) -> tuple[LoadedSteps, list[Any]]:
        """The step without the samples that failed, and what the transform made of the others."""
        made = []
        failures = {}
        if self.spares is not None:
            step = replace(step, marks={"_filler": np.zeros(len(step.picks.rows), bool), **step.marks})
        for place, sample in enumerate(self.shown(step).dicts()):
            try:
                made.append(transform(sample))
            except Exception as error:
                if self.spares is None:
                    _add_note(error, f"sample_transform raised this for {self._name(step, place)}.")
                    raise
                made.append(None)
                failures[place] = f"sample_transform raised {error!r:.300}"
        if self.spares is None:
            return step, made
        lost = np.array([one is None for one in made])
        real = step.marks["_id"] >= 0
        counted = lost & real & (step.pieces.starts == 0 if step.pieces else True)
        places = np.flatnonzero(lost & real).tolist()
        reasons = {self._name(step, place): failures.get(place, _GAVE_NONE) for place in places}
        report.add(tried=int(real.sum()), failed=len(places), skipped=int(counted.sum()), reasons=reasons)
        if not lost.all():
            return step.only(~lost), [one for one in made if one is not None]
        for filler in self._fillers(step, self.spares):
            try:
                if (sample := transform(self.shown(filler).dicts()[0])) is not None:
                    return filler, [sample]
            except Exception:
                continue
        raise StreamshardError(
            "sample_transform fails on most samples: on all of this batch, and on all that were tried as filler from "
            f"across the dataset. For {self._name(step, 0)}, {failures.get(0, _GAVE_NONE)}. {_TO_SEE_IT}"
        )

    def shown(self, step: LoadedSteps) -> LoadedSteps:
        """The step with the marks that the user sees."""
        return replace(step, marks=without_ids(step.marks, but=self._ids))

    def _name(self, step: LoadedSteps, place: int) -> str:
        """How messages name the sample at this place in the step."""
        return sample_name(int(step.marks["_id"][place]), int(step.marks["_source"][place]), self._names)

    def _fillers(self, step: LoadedSteps, source: Source) -> Iterator[LoadedSteps]:
        """Steps of one filler sample each. They depend on the data alone, and so are the same after any resume."""
        count = min(len(source), _SPARES)
        zero = np.zeros(1, np.int64)
        places = spread(0, count) * len(source) // count
        spares = places if source.view.rule is None else source.view.listing[places]
        parts = source.population().locate(spares)[0]
        names = source.view.names
        if list(self._names) != list(names):  # A recipe numbers its sources in an order of its own.
            parts = np.array([self._names.index(name) for name in names])[parts]
        # The step's own source goes first, since its samples are known to fit the step's budget.
        order = np.argsort(parts != step.marks["_source"][0], kind="stable")
        for id, part in zip(spares[order].tolist(), parts[order].tolist(), strict=True):
            ids = np.array([id])
            if id not in self._loaded:
                samples, rows = load(source.catalog, source.fields, ids, {}, ())
                if rows[0] < 0:
                    continue
                self._loaded[id] = samples.take(rows)
            marks = {"_id": zero - 1, "_source": zero + part, "_filler": np.ones(1, bool)}
            pieces = step.pieces and Pieces(ids, zero, zero, zero)
            yield replace(step, samples=self._loaded[id], picks=Picks(zero, np.arange(2)), marks=marks, pieces=pieces)


def _add_note(error: Exception, note: str) -> None:
    """Adds a line to the error's traceback, and leaves its type and arguments as they are."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        _log.error("%r: %s", error, note)


class Skips:
    """Counts and announces what the batches that a loop receives have lost. `share` is the samples of its epoch."""

    def __init__(self, share: int) -> None:
        self.count = self._warned = self._tried = self._failed = 0
        self._fewest = min(share, _FEWEST_JUDGED)
        self._latest: deque[tuple[int, int]] = deque()

    def receive(self, reported: Reported) -> Any:
        """Returns the batch, or raises if most of the latest samples have failed."""
        report = reported.report
        for name, reason in report.reasons.items():
            self._announce(f"Skipped {name}: {reason}.")
        self._judge(report)
        self.count += report.skipped
        return reported.batch

    def _announce(self, message: str) -> None:
        """Warns of a skipped sample, or only logs it once there have been too many warnings."""
        self._warned += 1
        if self._warned > _MOST_WARNINGS:
            _log.info("%s", message)
        else:
            last = ' Further ones go to the "streamshard" log, as INFO.' if self._warned == _MOST_WARNINGS else ""
            warnings.warn(message + last, stacklevel=1)

    def _judge(self, report: StepReport) -> None:
        """Adds a step to the count of recent failures, and raises if clearly more than half have failed."""
        if not report.tried:
            return
        self._latest.append((report.tried, report.failed))
        self._tried += report.tried
        self._failed += report.failed
        while self._tried - self._latest[0][0] >= _MOST_JUDGED:
            tried, failed = self._latest.popleft()
            self._tried -= tried
            self._failed -= failed
        # Three standard deviations above a half, so that bad luck does not end a run that skips less.
        too_many = 2 * self._failed > self._tried + 3 * math.sqrt(self._tried)
        if report.failed and self._tried >= self._fewest and too_many:
            name, reason = next(iter(report.reasons.items()))
            raise StreamshardError(
                f"This run skips most of its samples: {self._failed:,} of the last {self._tried:,}. "
                f"For {name}, {reason}. {_TO_SEE_IT}"
            )
