"""Epochs planned from lengths alone, for tests that need more samples or more cases than files could give them."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple
from unittest import mock

import numpy as np

from streamshard.order import by_length, epoch, packing, settings
from streamshard.order.id_set import IdSet
from streamshard.order.population import Population
from streamshard.order.portions import Portion, weigh
from streamshard.order.recipes import ending, run
from streamshard.order.selection import Index


@dataclass(frozen=True)
class Settings:
    """The arguments of a Dataset that stay the same for a whole run."""

    seed: int = 0
    shuffle: bool = True
    bucket: bool = False
    tail: str = "even"
    pack: int = 0
    pack_whole: bool = False
    order: int = 1


@dataclass(frozen=True)
class Layout:
    """The arguments that a resume may change, as a cursor's `Leg` has them. 0 and "" stand for the defaults."""

    world_size: int
    batch_sizes: tuple  # One for each virtual rank.
    max_tokens: int = 0
    buffer_size: int = 0
    limits: tuple = ()  # Triples of a length's name, its budget, and the multiple to which it is rounded up.
    group_by: str = ""
    step_lengths: str = ""


class Source:
    """A dataset that has only an index, under a view.

    An epoch draws `size` samples from its `ids`, each as often as `expected` says, or else its `tokens` in a mix.
    """

    def __init__(self, index, portion):
        self._index, self._portion = index, portion
        self.first_samples = index.first_samples
        self.size, self.tokens = portion.size, portion.tokens
        self.draws_all_alike = portion.shares is None and not portion.size % max(1, portion.count)

    @classmethod
    def stored(cls, first_samples, lengths_of, total_bytes, block_bytes=None, column=None, groups=None):
        """Every index field has the values in `column`, or for `group_by` the numbers from 0 in `groups`."""
        fields = {}
        if column is not None:
            fields["column"] = lambda _: column
        if groups is not None:
            fields["groups"] = lambda _: (list(range(groups.max(initial=0) + 1)), groups)
        index = Index(first_samples, total_bytes, lengths_of, None, block_bytes, **fields)
        return cls(index, Portion(index.samples, index.samples))

    @property
    def ids(self):
        return self._portion.candidates

    @property
    def expected(self):
        return self._portion.expected

    def where(self, kept):
        return Source(self._index, self._portion.keeping(IdSet.of_ids(self.ids[kept], self._index.samples)))

    def resized(self, size):
        return Source(self._index, self._portion.resized(size))

    def weighted(self, weights, size, classes=None):
        return Source(self._index, weigh(self._index.samples, self.ids, weights, size, classes))

    def with_tokens(self, tokens):
        return Source(self._index, replace(self._portion, tokens=tokens))


class Load(NamedTuple):
    """Some of a rank's batches that are loaded together. The first five have an entry for each sample or piece."""

    steps: np.ndarray
    ids: np.ndarray
    filler: np.ndarray
    starts: np.ndarray | None  # Of the pieces, when packing.
    lengths: np.ndarray | None
    held: np.ndarray  # The ids of all samples that are in memory meanwhile.
    lane: object  # A rank holds one load of each lane at a time.


class Epoch:
    """An epoch of a mix, whose ids count through its sources. `legs` are pairs of an earlier layout and its steps."""

    def __init__(self, sources, fixed, number, layout, legs=()):
        self.sources, self.settings, self.layout = sources, fixed, layout
        legs = tuple(settings.Leg(_layout(earlier), steps) for earlier, steps in legs)
        fixed = settings.Settings(**vars(fixed))
        self._epoch = epoch.Epoch(_population(*sources), fixed, number, _layout(layout), legs)
        self.first_step = self._epoch.first_step

    def length(self, rank):
        return self._epoch.length(rank)

    def ids(self, step, rank):
        return self._epoch.ids(step, rank)

    def loads(self, rank, stop=None):
        """Yields what a rank loads for the last leg's steps, up to `stop`. The first step's load comes first."""
        steps = range(self.first_step, self.length(rank) if stop is None else stop)
        for lane in dict.fromkeys(self._epoch.lanes(steps, rank)):
            for found in self._epoch.batches(steps, rank, lane):
                assert found.sizes.all(), "a batch is empty"
                pieces = (None, None) if found.pieces is None else (found.pieces.starts, found.pieces.lengths)
                held = np.union1d(found.ids, found.last_ids)
                yield Load(np.repeat(found.steps, found.sizes), found.ids, found.filler, *pieces, held, lane)

    def drawn(self, start=0, stop=None):
        """The ids that the views draw for this epoch, before they are shuffled."""
        samples = self._epoch.samples
        return samples.read(start, samples.size if stop is None else stop)

    def has_filler(self):
        return self._epoch.plan.has_filler

    def whole_steps(self):
        """The steps of the last leg, with a step of all virtual ranks counted as one."""
        return self._epoch.plan.steps

    def pools(self):
        """The number of pools, and how many of them a rank holds at once."""
        geometry = self._epoch.plan.geometry
        return geometry.pools, geometry.lanes

    def pool_ids(self, number):
        return self._epoch.plan.pool(number).ids

    def planning_entries(self):
        """How many positions are kept to find a place in the epoch."""
        return len(self._epoch.samples.running_costs(None).positions)

    def ran_out_of_samples(self):
        """Whether a mix by tokens has drawn so few samples that each batch has only one."""
        samples, plan = self._epoch.samples, self._epoch.plan
        return bool(samples.planned_cost) and plan.pool_units().sum() + plan.schedule.dropped == samples.size


@functools.lru_cache(1)
def _population(*sources):
    return Population([source._index for source in sources], [source._portion for source in sources])


def _layout(layout):
    limits = tuple(settings.Limit(*limit) for limit in layout.limits)
    return settings.Layout(**vars(layout) | {"limits": limits})


def pack(lengths, width, whole, vary=False):
    """Packs one pool. Returns the row, the sample, the start and the length of each piece."""
    pieces = packing.pack(lengths, width, whole, vary)
    return pieces.rows, pieces.samples, pieces.starts, pieces.lengths


def batches_under_budget(lengths, max_tokens, max_rows):
    """The batches that a pool needs, the batches that it would need if fully sorted, and those that are planned."""
    budget = settings.Budget(max_tokens, max_rows)
    needed = len(by_length.greedy_cuts(lengths[by_length.longest_first(lengths, budget)], budget)) - 1
    if_sorted = len(by_length.greedy_cuts(np.sort(lengths)[::-1], budget)) - 1
    slack = by_length.slack(lengths.min(), lengths.max(), budget) if len(lengths) else 2**25
    return needed, if_sorted, (by_length.costs(lengths, budget).sum() + slack) // by_length.BATCH_COST


def end_of_interrupted_round(loader):
    """The step from which an edited recipe's own phases apply."""
    return loader.dataset.planner.epoch(loader.position()).resumes_at


def watch_round_planning(monkeypatch):
    """Returns a list that gains an entry for each round of a recipe that is planned under a budget."""
    planned, plan = [], run.counts_for_budget

    def watched(*arguments):
        planned.append(arguments)
        return plan(*arguments)

    monkeypatch.setattr(run, "counts_for_budget", watched)
    return planned


def no_room_for_marks():
    """Within this context, a cursor stores each round that an append ends, as it otherwise does with large ones."""
    return mock.patch.object(ending, "_ROOM", -1)
