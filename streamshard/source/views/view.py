"""A chain of rules over stored datasets. It can be applied again: in another epoch, or to an earlier version."""

from __future__ import annotations

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints
from streamshard.order.extents import lay_out
from streamshard.order.id_set import in_chunks
from streamshard.order.own_batches import OwnBatches
from streamshard.order.population import Population
from streamshard.order.portions import Portion, apportion, weigh
from streamshard.order.tape import ExtentTape
from streamshard.source import saved_plans
from streamshard.source.episodes import Windowing
from streamshard.source.stored_dataset import StoredDataset, each_of

Portions = Sequence[Portion]


class Draw(NamedTuple):
    """The epoch for which a view is applied, where that changes its samples."""

    seed: int = 0
    epoch: int = 0


class Batched(NamedTuple):
    """The portions of a rule that also puts their draws into batches."""

    portions: Portions
    batches: OwnBatches


def resized_to(portions: Portions, size: int) -> Portions:
    """Resizes the portions to `size` draws in all, each in proportion to the size that it has."""
    sizes = np.array([portion.size for portion in portions])
    new_sizes = apportion(sizes, size) if size else np.zeros_like(sizes)
    return list(map(Portion.resized, portions, new_sizes.tolist()))


class Rule(ABC):
    """One kind of view, which says what to draw from the samples of its parent views."""

    per_epoch = False  # Whether its portions, and not only the draws from them, change with the epoch.
    needs_order_2 = False  # Whether `order=1` is refused. Set it in a new rule, which no cursor of order 1 can have.
    changes_lengths = False  # Whether its `parts` have other lengths than those of its parents.
    keeps_batches = False  # Whether it draws just what its parent does, so that a sampler's batches stay whole.
    narrows = False  # Whether all that it does is to leave out samples, which a run may begin to do at any step.
    is_list = False  # Whether it is a filter that names its samples one by one, so that the user may edit the list.
    names: Sequence[str] = ()  # What it calls each of its parents, if anything.
    reads: Sequence[str] = ()  # The index fields whose values decide what it draws.
    empty = "This view has no samples."  # The message of the error if it draws nothing.

    @abstractmethod
    def apply(self, view: View, draw: Draw) -> Portions | Batched:
        """Returns what the view draws in one epoch: a portion for each of `view.parts`."""

    def describe(self, view: View) -> str | None:
        """Returns the text under which its result is saved, or None if it cannot be saved.

        Two rules may have the same text only if they keep the same samples.
        """
        return None

    def parts(self, inherited: Sequence[StoredDataset]) -> Sequence[StoredDataset]:
        """The datasets that its view reads, given those of the parents. Only a rule that changes samples has others."""
        return inherited

    def windows(self, view: View) -> Sequence[Windowing | None]:
        """The windows over each of `view.parts`, if it has any."""
        return [one for parent in view.parents for one in parent.windows]

    def before_append(self, now: Sequence[View], then: Sequence[View], match_by_id: bool) -> Rule:
        """Returns the rule for the parents as they were before an append (`then`), and not as they are `now`.

        Values that it has for each sample, such as weights, are matched by position, or with `match_by_id` by id.
        """
        return self

    def cutting_first_length(self, chosen: Sequence[bool]) -> Rule:
        """The rule that truncates only the first length of each of the `chosen` parts, if it truncates at all."""
        return self


class View:
    """One whole stored dataset, or what a rule makes of other views.

    Its `parts` are the datasets that it reads: one, or several for a mix. An id names a stored sample, and a position
    counts through the samples that the view draws.
    """

    def __init__(
        self, parents: Sequence[View] = (), rule: Rule | None = None, stored: StoredDataset | None = None
    ) -> None:
        self.parents = tuple(parents)
        self.rule = rule
        # The datasets as they were opened, and as this view reads them.
        self.stored: Sequence[StoredDataset] = [stored] if stored else [p for one in parents for p in one.stored]
        self.parts: tuple[StoredDataset, ...] = tuple(self.stored)
        if rule:
            self.parts = tuple(rule.parts([part for one in parents for part in one.parts]))
        self.windows: Sequence[Windowing | None] = rule.windows(self) if rule else [None]
        self.per_epoch: bool = bool(rule and rule.per_epoch) or any(parent.per_epoch for parent in parents)
        self.needs_order_2: bool = bool(rule and rule.needs_order_2) or any(one.needs_order_2 for one in parents)
        # The name that a mix has given each of the `parts`, or "".
        named = itertools.zip_longest(parents, rule.names if rule else ())
        self.names: list[str] = [name or own for parent, name in named for own in parent.names] or [""]
        # A name for each time that a field which its rules read was replaced.
        self.replaced: list[str] = [name for parent in parents for name in parent.replaced]
        self.replaced += self.replaced_among(rule.reads if rule else ())
        self._usual = self._populate(Draw())  # The draw that a Source lists.
        self.size = self._usual.size
        self.portions = self._usual.portions
        self.first_ids = self._usual.first_ids
        self.has_batches: bool = self._usual.batches is not None
        self.may_change: bool = bool(self._usual.batches and self._usual.batches.may_change)

    def __getstate__(self) -> dict[str, Any]:
        """Lists the views beneath from the lowest up, since pickle would overflow on hundreds of nested filters."""
        lower = []
        view = self
        while view.parents:
            view = view.parents[0]
            lower.append(view)
        return {"_lower": lower[::-1], **vars(self)}

    def population(self, draw: Draw) -> Population:
        """Returns the samples from which an epoch is drawn. Only a batch sampler changes their number."""
        if not self.per_epoch or draw == Draw():
            return self._usual
        return self._drawn_anew(draw)

    def population_now(self, draw: Draw) -> Population:
        """Like `population`, but asks a batch sampler again, since it may have learned since it was last asked."""
        return self._drawn_anew(draw) if self.may_change else self.population(draw)

    def _drawn_anew(self, draw: Draw) -> Population:
        """Applies the rules again for this epoch, and resizes the result to the view's usual size."""
        population = self._populate(draw)
        if (population.batches is not None) != self.has_batches:
            raise SettingsError("The sampler yields batches in some epochs and positions in others. Keep to one kind.")
        if self.has_batches:
            return population
        return Population(population.indexes, resized_to(population.portions, self.size), population.each)

    def replaced_among(self, fields: Sequence[str]) -> list[str]:
        """Lists each of these index fields once for each time that it was replaced or dropped in a dataset."""
        return [name for part in self.stored for name in part.manifest.replaced if name in fields]

    def columns(self, name: str) -> list[Any]:
        """The values of an index field, or of "_length", as an Arrow array for each of the `parts`."""
        return list(each_of(self.parts)(lambda part: part.column(name), self.parts))

    @cached_property
    def description(self) -> str | None:
        """The hash under which a saved plan keeps this view, or None if one of its rules cannot be saved."""
        if self.rule is None:
            return f"{self.parts[0].manifest.fingerprint} in {len(self.parts[0].manifest.shards)} shards"
        beneath = [parent.description for parent in self.parents]
        own = self.rule.describe(self) if all(beneath) else None
        return own and hashlib.sha256(f"{own} of {beneath}".encode()).hexdigest()

    @cached_property
    def wider(self) -> View | None:
        """The same view without its last filter, if nothing has followed that but changes to the samples' lengths."""
        if self.rule and self.rule.narrows:
            return self.parents[0]
        if self.rule and self.rule.changes_lengths and (beneath := self.parents[0].wider):
            return View([beneath], self.rule)
        return None

    @cached_property
    def unlisted(self) -> View | None:
        """The same view without its last list, if nothing has followed that but filters and changes to lengths."""
        if self.rule and self.rule.is_list:
            return self.parents[0]
        if self.rule and (self.rule.narrows or self.rule.changes_lengths) and (beneath := self.parents[0].unlisted):
            return View([beneath], self.rule)
        return None

    def digest_in(self, order: int) -> bytes:
        """Returns its `digest` for a cursor of this order. From order 2 on, that covers a mix's exact tokens too."""
        tokens = [portion.tokens for portion in self.portions]
        if order == 1 or not self.digest or not any(tokens):
            return self.digest
        return hashlib.sha256(self.digest + repr(tokens).encode()).digest()[:12]

    def description_of(self, part: int) -> str:
        """The text under which a saved plan keeps what the view takes from one of its `parts`."""
        return f"{self.description} {part}"

    def locate(self, positions: Ints) -> tuple[Ints, Ints]:
        """The part and the id of the sample at each of these positions."""
        return self._usual.locate(self.ids_at(positions))

    def ids_at(self, positions: Ints) -> Ints:
        """The samples at these positions, with the parts' ids numbered end to end."""
        portion, *others = self._usual.portions
        return portion.ids_at(positions) if portion.is_filter and not others else self.listing[positions]

    def inherited(self, draw: Draw) -> Portions:
        """Returns what its parents draw in one epoch: a portion for each of the `parts`."""
        return [portion for parent in self.parents for portion in parent.population(draw).portions]

    @cached_property
    def listing(self) -> Ints:
        """The id of the sample at each position of the view, from one fixed draw in stored order."""
        selections, extents = lay_out(self._usual, key=0, shuffle=False)
        tape = ExtentTape(self._usual, selections, extents, key=0, item_bytes=0)
        return np.sort(tape.read(0, self.size), kind="stable")

    def positions_of(self, earlier: View) -> Ints:
        """Maps each position of the view before an append to that of the same sample now, or else of a neighbour."""
        parts, local = earlier._usual.locate(earlier.listing)
        positions = np.searchsorted(self.listing, self.first_ids[parts] + local)
        first_in_part = np.searchsorted(self.listing, self.first_ids[parts])
        last_in_part = np.searchsorted(self.listing, self.first_ids[parts + 1]) - 1
        return np.asarray(np.clip(positions, first_in_part, last_in_part))

    def reweighted(self, weights: NDArray[np.float64], size: int) -> Portions:
        """Returns portions of `size` draws in all, which take each position in proportion to its weight."""
        portions = self._usual.portions
        if all(portion.is_filter for portion in portions):
            ends = np.cumsum([portion.size for portion in portions])
            by_part = np.split(weights, ends[:-1])
            totals = np.array([np.cumsum(own)[-1] if len(own) else 0 for own in by_part])
            sizes = apportion(totals, size).tolist()
            return [weigh(one.samples, one.ids, own, n) for one, own, n in zip(portions, by_part, sizes, strict=True)]
        # A sample at several positions gets the sum of their weights.
        ids, firsts = np.unique(self.listing, return_index=True)
        weights = np.add.reduceat(weights, firsts)
        parts, local = self._usual.locate(ids)
        sizes = apportion(np.bincount(parts, weights, len(self.parts)), size).tolist()
        samples = (part.manifest.samples for part in self.parts)
        return [weigh(count, local[parts == n], weights[parts == n], sizes[n]) for n, count in enumerate(samples)]

    @cached_property
    def digest(self) -> bytes:
        """What a cursor records of the view: equal for views that draw alike, and empty for a whole dataset."""
        saved = any(isinstance(one.ids, saved_plans.SavedIds) for one in self._usual.portions)
        if self.description and saved and (found := saved_plans.load_digest(self.parts[0], self.description)):
            return found
        digest = hashlib.sha256(bytes([self.per_epoch]))
        whole = not self.per_epoch and len(self.parts) == 1
        # A sampler may learn as the run goes on, so a cursor records the batches of its own epoch instead.
        portions = () if self.has_batches else self._usual.portions
        for one in portions:
            whole &= one.size == one.samples and one.ids is None and one.shares is None
            for array in (np.array([one.size, one.count]), one.ids, one.shares, one.strata):
                if array is None:
                    digest.update(b"-")
                else:
                    for chunk in in_chunks(array):
                        digest.update(np.ascontiguousarray(chunk, "<i8").data)
        if any(cut_to := [part.truncated_to for part in self.parts]):
            digest.update(repr(cut_to).encode())
            whole = False
        if any(counted := [part.counted for part in self.parts]):
            digest.update(repr(counted).encode())
            whole = False
        if any(several := [part.cuts_several_lengths for part in self.parts]):
            digest.update(repr(several).encode())
        if any(self.windows):
            digest.update(repr(self.windows).encode())
            whole = False
        if self.replaced:
            digest.update(repr(sorted(self.replaced)).encode())
        return b"" if whole else digest.digest()[:12]

    def with_stored(self, parts: Iterator[StoredDataset], match_by_id: bool = False) -> View:
        """Applies the same rules to other versions of its `stored` datasets, which `parts` yields in that order.

        `match_by_id` is passed to `Rule.before_append`.
        """
        if self.rule is None:
            return View(stored=next(parts))
        parents = [parent.with_stored(parts, match_by_id) for parent in self.parents]
        return View(parents, self.rule.before_append(self.parents, parents, match_by_id))

    def cutting_first_length(self, chosen: Sequence[bool]) -> View:
        """The same view, with only the first length truncated in each of the `chosen` parts."""
        truncated = any(part.cuts_several_lengths for part in itertools.compress(self.parts, chosen))
        if self.rule is None or not truncated:
            return self
        rest = iter(chosen)
        parents = [one.cutting_first_length(list(itertools.islice(rest, len(one.parts)))) for one in self.parents]
        return View(parents, self.rule.cutting_first_length(chosen))

    def _apply(self, rule: Rule, draw: Draw) -> Portions | Batched:
        """Applies a rule, and raises if it would take a parent's sampler batches apart."""
        if not any(parent.has_batches for parent in self.parents):
            return rule.apply(self, draw)
        if not rule.keeps_batches:
            raise SettingsError(
                "This source has a sampler's own batches, which a further view, a mix or a recipe would take apart. "
                "Filter, split or mix first, and call sampled last, with positions in that view."
            )
        beneath = self.parents[0].population_now(draw)
        assert beneath.batches
        return Batched(beneath.portions, beneath.batches)

    def _populate(self, draw: Draw) -> Population:
        """Works out the view's population for one epoch, and raises if it is empty."""
        pairs = zip(self.parts, self.windows, strict=True)
        indexes = [replace(part.index, reach=windows.reach) if windows else part.index for part, windows in pairs]
        if self.rule is None:
            return Population(indexes)
        if not any(parent.size for parent in self.parents):
            raise SettingsError(f"{self.parts[0].store.url} has no samples, so a view of it would be empty.")
        drawn = self._apply(self.rule, draw)
        portions, batches = drawn if isinstance(drawn, Batched) else (drawn, None)
        population = Population(indexes, portions, each_of(self.parts))
        population.batches = batches
        if not population.size:
            raise SettingsError(self.rule.empty)
        return population
