"""The two kinds of round, each of which makes its range of the sources' supplies into batches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from streamshard.errors import CursorMismatchError
from streamshard.format.moments import Floats
from streamshard.format.nested import Ints, offsets_of, spans
from streamshard.order.epoch import Epoch
from streamshard.order.extents import interleave
from streamshard.order.geometry import BOOKKEEPING, Needs
from streamshard.order.hashing import hashes, key_of, permutations
from streamshard.order.packing import Pieces
from streamshard.order.policies import policy_of
from streamshard.order.population import Each, Population
from streamshard.order.rank_batches import RankBatches
from streamshard.order.recipes.narrowed import last_narrowing
from streamshard.order.recipes.slots import Round, Slots
from streamshard.order.recipes.supply import PADDING, SCATTER_KEY, Span, Supply
from streamshard.order.selection import EXTENT, Selection
from streamshard.order.settings import Layout, Settings
from streamshard.order.tape import ExtentTape, Tape
from streamshard.order.versions import OrderRules

_COUNTED_POOLS = 32  # Up to so many pools, what a round has delivered is counted. Beyond that, it is estimated.
_PRECISION = 400  # A budget's round takes what fits in its steps, to within 1 in so many.


@dataclass(frozen=True, eq=False)
class Sources:
    """A recipe's sources in order of name, each with its supply and its position there in `offsets`."""

    population: Population
    names: Sequence[str]
    supplies: Sequence[Supply]
    offsets: Ints
    population_of: Callable[[tuple[Selection, ...]], Population]

    def only(self, counts: Mapping[int, int]) -> Sources:
        """Keeps the sources that `counts` names, each in the stored version that holds its next so many samples.

        Pools depend on their whole population. A round that is made again after an edit must come out the same,
        whatever has been listed, dropped or appended since.
        """
        names = [self.names[part] for part in counts]
        supplies = [self.supplies[part] for part in counts]
        offsets = self.offsets[list(counts)]
        taken = zip(supplies, offsets.tolist(), counts.values(), strict=True)
        selections = tuple(supply.selection_between(start, start + count) for supply, start, count in taken)
        return Sources(self.population_of(selections), names, supplies, offsets, self.population_of)

    def before_narrowing(self, name: str) -> tuple[Sources, Selection]:
        """Undoes the last narrowing of one source. Returns the sources as they were, and the samples that it kept."""
        part = self.names.index(name)
        narrowed = last_narrowing(self.supplies[part])
        if narrowed is None:
            raise CursorMismatchError("The cursor is damaged: its round has a view that its source lacks.")
        supplies = [*self.supplies[:part], narrowed.before, *self.supplies[part + 1 :]]
        offsets = self.offsets.copy()
        offsets[part] -= narrowed.shift
        return replace(self, supplies=supplies, offsets=offsets), narrowed.selection

    def tape(self, counts: Mapping[int, int], mixed: bool = False) -> ExtentTape:
        """Makes a tape of each source's next `counts` samples: end to end, or interleaved if `mixed`."""
        selections = list[Selection]()
        parts = []
        by_source = []
        size = 0
        for part, count in counts.items():
            start = int(self.offsets[part])
            index = self.population.indexes[part]
            own = [np.zeros(0, EXTENT)]
            for selection, extents in self.supplies[part].extents(start, start + count):
                if not selections or selection is not selections[-1]:
                    selections.append(selection)
                    parts.append(part)
                extents["part"] = len(selections) - 1
                own.append(extents)
            by_source.append(np.concatenate(own))
            size += index.raw_bytes * count // index.samples
        extents = interleave(by_source, shuffle=True) if mixed and len(by_source) > 1 else np.concatenate(by_source)
        item_bytes = size // max(1, sum(counts.values())) + BOOKKEEPING
        return ExtentTape(self.population, selections, extents, SCATTER_KEY, item_bytes, parts)


def population_of(selections: tuple[Selection, ...], each: Each) -> Population:
    """Makes a population that reuses these selection objects, and so the costs that they have measured."""
    population = Population([one.index for one in selections], [one.portion for one in selections], each)
    population.selections = list(selections)
    return population


def _keeping(population: Population, part: int, selection: Selection) -> Population:
    """Returns the population with one part limited to the samples of a selection, even of a later version."""
    portions = list(population.portions)
    samples = portions[part].samples
    marks = np.concatenate(list(selection.portion.marks()))
    portions[part] = portions[part].keeping(portions[part].within([marks[:samples]]))
    return Population(population.indexes, portions, population.each)


class SlottedRound:
    """A round of slots: each rank takes a contiguous range of each source's deck, and shuffles or packs it alone."""

    has_filler = False

    def __init__(self, round: Round, sources: Sources, settings: Settings) -> None:
        self.round = round
        self._sources = sources
        self._slots = Slots(round, settings.seed)
        self._layout = self._slots.layout
        self.end = round.first_step + round.steps
        self._parts = [sources.names.index(name) for name in self._slots.names]
        self._rows_of = functools.lru_cache(1)(self._make_rows)

    def batches(self, steps: range, rank: int) -> Iterator[RankBatches]:
        """Yields a real rank's batches at these steps, which must all belong to one virtual rank."""
        own = np.array(steps)
        _, virtual = self._layout.to_virtual(steps.start, rank)
        pieces = self._rows_of(virtual)
        size = self._layout.batch_sizes[virtual]
        # The slots of a step are sorted by source, which its batch should not be.
        shuffles = permutations(key_of(self._slots.key, virtual), self.round.steps, size)
        places = own // self._layout.microsteps - self.round.first_step
        rows = (shuffles[places] + places[:, None] * size).ravel()
        bounds = np.searchsorted(pieces.rows, np.arange(shuffles.size + 1))
        counts = np.diff(bounds)[rows]
        pieces = replace(pieces[spans(bounds[rows], counts)], rows=np.repeat(np.arange(len(rows)), counts))
        last = pieces.samples[-1:]
        found = RankBatches(own, np.full(len(own), size), pieces.samples, np.zeros(len(rows), bool), last)
        if self._sources.supplies[0].packed:
            found = replace(found.of_pieces(pieces, last), width=self.round.width)
        yield found

    def find(self, part: int, sample: int, within: Sequence[Span]) -> Iterator[tuple[int, int]]:
        """Yields the step and rank of each batch that has a sample, which lies `within` these spans of its supply."""
        name = self._sources.names[part]
        ranks: set[int] = set()
        for _, _, starts in self._decks(part):
            for low, high in within:
                overlaps = (starts[:-1] < high) & (starts[1:] > np.maximum(low, starts[:-1]))
                ranks.update(np.flatnonzero(overlaps).tolist())
        for virtual in ranks:
            pieces = self._source_rows(self._slots.names.index(name), virtual, *self._slots.of_rank(virtual))
            rows = pieces.rows[pieces.samples == sample + self._sources.population.first_ids[part]]
            for step in (self.round.first_step + rows // self._layout.batch_sizes[virtual]).tolist():
                yield self._layout.to_real(step, virtual)

    def _decks(self, part: int, slots: Ints | None = None) -> Iterator[tuple[int, int, Ints]]:
        """Yields each deck of a source: its first slot, its end, and where each rank's range starts on the supply.

        With `slots`, only the decks that hold any of those are yielded.
        """
        name = self._sources.names[part]
        start = int(self._sources.offsets[part])
        width = self.round.width
        for first, end in self._sources.supplies[part].decks(start, 0, self._slots.counts[name], width):
            if slots is None or np.searchsorted(slots, first) < np.searchsorted(slots, end):
                first_slots = first + offsets_of(self._slots.by_rank(name, first, end))
                yield first, end, start + first_slots * width

    def _make_rows(self, virtual: int) -> Pieces:
        """Returns the pieces of all a virtual rank's rows in the round, in the order of its slots."""
        sources, slots = self._slots.of_rank(virtual)
        each = self._sources.population.each
        by_source = each(lambda one: self._source_rows(one, virtual, sources, slots), np.unique(sources).tolist())
        pieces = Pieces.joined(list(by_source))
        return pieces[np.argsort(pieces.rows, kind="stable")]

    def _source_rows(self, source: int, virtual: int, sources: Ints, slots: Ints) -> Pieces:
        """Returns the pieces with which one source fills its slots among those of a virtual rank."""
        part = self._parts[source]
        supply = self._sources.supplies[part]
        rows = np.flatnonzero(sources == source)
        own = slots.ravel()[rows]
        found = []
        for first, end, starts in self._decks(part, own):
            filled = rows[slice(*np.searchsorted(own, [first, end]))]
            key = key_of(self._slots.key, self._slots.names[source], first, virtual)
            read, pieces = supply.shuffled_rows(int(starts[virtual]), len(filled), self.round.width, key)
            pieces = pieces[read.samples[pieces.samples] != PADDING]
            ids = read.samples[pieces.samples] + self._sources.population.first_ids[part]
            found.append(Pieces(ids, read.starts[pieces.samples] + pieces.starts, pieces.lengths, filled[pieces.rows]))
        return Pieces.joined(found)


@dataclass(frozen=True)
class _RoundRules(OrderRules):
    """The rules of order 2, but on a given tape and with one lane, since the next round is what loads ahead."""

    given: Tape

    def tape(self, population: Population, settings: Settings, layout: Layout, key: int) -> Tape:
        return self.given

    def needs(self, tape: Tape, settings: Settings, layout: Layout, spare: int) -> Needs:
        return replace(super().needs(tape, settings, layout, spare), lanes=1)


class PooledRound:
    """A small epoch of the sources' next samples. After an edit it goes on in a new leg, as any epoch does."""

    def __init__(self, round: Round, sources: Sources, settings: Settings) -> None:
        counts = {sources.names.index(name): count for name, count in round.counts}
        kept: list[Selection] = []
        for name in reversed(round.narrowed):
            sources, selection = sources.before_narrowing(name)
            kept.insert(0, selection)
        own = sources.only(counts)
        populations = [own.population]  # From the narrowest to the widest.
        for name, selection in zip(round.narrowed, kept, strict=True):
            populations.insert(0, _keeping(populations[0], own.names.index(name), selection))
        self.round = round
        self._parts = list(counts)
        self._population = own.population
        self._id_shifts = sources.population.first_ids[self._parts] - own.population.first_ids[:-1]
        tape = own.tape(dict(enumerate(counts.values())), mixed=True)
        tape.planned_batches = round.steps * round.legs[0].layout.virtual_ranks
        *earlier, last = round.legs
        settings = replace(settings, bucket=round.bucket)
        rules = _RoundRules(tape)
        *wider, population = (populations[leg.narrowings] for leg in round.legs)
        self._epoch = Epoch(population, settings, round.first_step, last.layout, tuple(earlier), rules, wider)
        self.end = round.leg_step + self._epoch.plan.steps
        self.has_filler = self._epoch.has_filler
        # Added to a step of the epoch, this gives a step of the run.
        self._shift = round.leg_step * last.layout.microsteps - self._epoch.first_step

    def batches(self, steps: range, rank: int) -> Iterator[RankBatches]:
        """Yields a real rank's batches at these steps, which must all belong to one virtual rank."""
        own = range(steps.start - self._shift, steps.stop - self._shift, steps.step)
        for found in self._epoch.batches(own, rank, self._epoch.lanes(own, rank)[0]):
            ids = self._as_ids_of_run(found.ids)
            last_ids = self._as_ids_of_run(found.last_ids)
            yield replace(found, steps=found.steps + self._shift, ids=ids, last_ids=last_ids)

    def _as_ids_of_run(self, ids: Ints) -> Ints:
        """Converts ids that number the round's sources end to end to those that number all the run's sources."""
        parts, _ = self._population.locate(ids)
        return np.asarray(ids + self._id_shifts[parts])

    def find(self, part: int, sample: int, within: Sequence[Span]) -> Iterator[tuple[int, int]]:
        """Yields the step and rank of each batch of the last leg that has one source's sample."""
        if part not in self._parts:
            return
        own = self._parts.index(part)
        if sample < self._population.indexes[own].samples:
            found = self._epoch.steps_of(sample + int(self._population.first_ids[own]))
            yield from ((step + self._shift, rank) for step, rank in found)

    def undelivered(self) -> list[Ints]:
        """Returns the samples of each of the round's sources that come after the steps which its legs have taken."""
        step = sum(leg.steps for leg in self.round.legs)
        later = [ids[steps >= step] for steps, ids in self._epoch.deliveries()]
        parts, ids = self._population.locate(np.concatenate([np.zeros(0, np.int64), *later]))
        return [ids[parts == part] for part in range(len(self._parts))]

    def in_last_leg(self) -> Ints:
        """Returns the samples and tokens that each source gives in the round's last leg."""
        return np.asarray(self._remaining_by_step[0])

    def remaining(self, step: int, totals: Ints) -> Ints:
        """Returns each source's samples and tokens that are still to come at a real rank's step.

        For a round of many pools, this is estimated as a fraction of the `totals`, which are those of the whole round.
        """
        step -= self._shift
        if self._epoch.plans[0].geometry.pools <= _COUNTED_POOLS:
            return np.asarray(self._remaining_by_step[step - self._epoch.first_step])
        taken = [*(leg.steps for leg in self.round.legs[:-1]), step - self._epoch.first_step]
        left = 1.0
        for plan, steps in zip(self._epoch.plans, taken, strict=True):
            left *= 1 - steps / max(1, plan.steps * plan.layout.microsteps)
        return np.asarray(np.ceil(totals * left), np.int64)

    @functools.cached_property
    def _remaining_by_step(self) -> Ints:
        """A table by step of the last leg and by source, of the samples and tokens that come from that step on."""
        epoch = self._epoch
        table = np.zeros((epoch.length(0) - epoch.first_step + 1, len(self._parts), 2), np.int64)
        for steps, ids in epoch.deliveries():
            amounts = np.stack([np.ones_like(ids), self._population.lengths(ids)], axis=1)
            np.add.at(table, (steps - epoch.first_step, self._population.locate(ids)[0]), amounts)
        return np.cumsum(table[::-1], axis=0)[::-1]


def counts_for_budget(
    sources: Sources, settings: Settings, layout: Layout, steps: int, shares: Floats, means: Floats | None, guess: float
) -> Ints:
    """Searches for the most samples of each source, in these shares, that fit in so many steps under a budget.

    The search starts from a total of `guess`. With the sources' `means` of length, it and the shares count tokens, and
    otherwise samples.
    """
    parts = np.flatnonzero(shares).tolist()
    # Rounding up or down by chance gives a source its share even if that is less than a sample in each round.
    key = key_of(settings.seed, int(sources.offsets[parts].sum()))
    chances = (hashes(key, np.arange(len(parts))) >> np.uint64(11)) / 2**53
    ahead: dict[int, ExtentTape] = {}  # Each source's next samples, as far as the search has needed them.

    def count(number: int, total: float) -> int:
        """Returns how many of its next samples make up the share of a total, for one of the `parts`."""
        part = parts[number]
        amount = total * shares[part]
        chance = chances.item(number)
        if means is None:
            return int(amount + chance)
        tokens = max(0, int(amount - chance * means[part]))
        while part not in ahead or ahead[part].running_costs(None).costs[-1] < tokens:
            samples = ahead[part].size if part in ahead else 1 + int(amount / means[part])
            ahead[part] = sources.tape({part: 2 * samples})
        return ahead[part].position_at(tokens, None)

    def counts_at(total: float) -> tuple[int, ...]:
        """Returns each source's samples for its share of a total."""
        return tuple(sources.population.each(lambda number: count(number, total), range(len(parts))))

    @functools.cache
    def steps_of(counts: tuple[int, ...]) -> int:
        """Returns the steps that these counts of samples make under the budget."""
        giving = {part: count for part, count in zip(parts, counts, strict=True) if count}
        if not giving:
            return 0
        tape = sources.only(giving).tape(dict(enumerate(giving.values())))
        return policy_of(tape.population, settings, layout, _RoundRules(tape)).schedule(tape)[0].steps

    low = 0.0
    high = np.inf
    tries = 0
    while high - low > max(low / min(_PRECISION, 16 * steps), 0.01):
        made = steps_of(counts_at(guess))
        tries += 1
        if made <= steps:
            low = guess
        else:
            high = guess
        if steps - steps // _PRECISION <= made <= steps and (steps >= _PRECISION // 8 or tries > 2):
            break
        guess *= (steps + (made == steps) / 3) / max(made, 0.5)
        if high < np.inf and (tries > 2 or not low < guess < high):
            guess = (low + high) / 2
    counts = np.zeros(len(shares), np.int64)
    counts[parts] = counts_at(low)
    # Where a batch holds about one sample, the steps may be short of some.
    counts[shares.argmax()] += max(0, steps * layout.virtual_ranks - int(counts.sum()))
    return counts
