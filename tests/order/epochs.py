"""Epochs planned from lengths alone, with no files."""

import itertools

import numpy as np
from hypothesis import strategies as st

from streamshard.format.nested import offsets_of
from streamshard.order.population import Population
from streamshard.order.selection import Index
from streamshard.order.settings import TAILS, Layout, Settings

MAX_TOKENS = 256
SHAPES = {
    "lognormal": lambda rng, n: np.clip(rng.lognormal(3, 1, n), 0, MAX_TOKENS),
    "uniform": lambda rng, n: rng.integers(0, MAX_TOKENS + 1, n),
    "bimodal": lambda rng, n: rng.choice([2, 120], n),
    "just over half": lambda rng, n: np.full(n, MAX_TOKENS // 2 + 1),
    "long with a few short": lambda rng, n: np.where(rng.random(n) < 0.05, 3, 200),
    "sorted": lambda rng, n: np.sort(rng.integers(1, MAX_TOKENS + 1, n)),
    "empty": lambda rng, n: np.zeros(n),
}


def index_of(lengths, block_samples, sample_bytes=100):
    counts = np.diff(np.append(np.arange(0, len(lengths), block_samples), len(lengths)))
    return Index(offsets_of(counts), sample_bytes * len(lengths), lengths.__getitem__)


def sized_index(lengths, sizes=None, first_samples=None, **columns):
    """With blocks about as a Writer cuts them. A token takes two bytes, unless `sizes` are given."""
    before = offsets_of(2 * lengths + 16 if sizes is None else sizes)
    if first_samples is None:
        block = 1 << 20 if before[-1] > len(lengths) << 14 else 1 << 18
        firsts = np.unique([0, *np.searchsorted(before, np.arange(block, before[-1], block)), len(lengths)])
        first_samples = np.concatenate([*(np.arange(*ends, 4096) for ends in itertools.pairwise(firsts)), firsts[-1:]])
    return Index(first_samples, int(before[-1]), lengths.__getitem__, None, np.diff(before[first_samples]), **columns)


def population_of(lengths, block_samples, sample_bytes=100):
    return Population([index_of(lengths, block_samples, sample_bytes)])


@st.composite
def lengths(draw):
    count = draw(st.one_of(st.integers(0, 12), st.integers(0, 300), st.integers(300, 2500)))
    shape = SHAPES[draw(st.sampled_from(sorted(SHAPES)))]
    return shape(np.random.default_rng(draw(st.integers(0, 9))), count).astype(np.int64)


settings = st.builds(Settings, st.integers(0, 99), st.booleans(), st.booleans(), st.sampled_from(TAILS))


@st.composite
def layouts(draw, bucket):
    world_size = draw(st.sampled_from([1, 2, 3, 7]))
    ranks = world_size * draw(st.sampled_from([1, 1, 1, 2, 3]))
    buffer_size = draw(st.sampled_from([0, 1, 3000, 20_000, 100_000]))
    if bucket and draw(st.booleans()):
        rows, budget = draw(st.sampled_from([0, 0, 1, 5])), draw(st.sampled_from([1, 1, 4])) * MAX_TOKENS
        return Layout(world_size, (rows,) * ranks, budget, buffer_size)
    size = st.sampled_from([1, 2, 5, 32])
    sizes = draw(st.one_of(size.map(lambda one: [one] * ranks), st.lists(size, min_size=ranks, max_size=ranks)))
    return Layout(world_size, tuple(sizes), 0, buffer_size)


def batches_of(epoch, rank, stop=None):
    """The ids of each of a rank's batches in the epoch's last leg, with [-1] for filler."""
    steps = range(epoch.first_step, epoch.length(rank) if stop is None else stop)
    batches = {}
    for lane in set(epoch.lanes(steps, rank)):
        for share in epoch.batches(steps, rank, lane):
            marked = np.where(share.filler, -1, share.ids)
            for step, ids in zip(share.steps.tolist(), np.split(marked, np.cumsum(share.sizes)[:-1]), strict=True):
                assert step not in batches
                batches[step] = ids.tolist()
    assert sorted(batches) == list(steps)
    return [batches[step] for step in steps]
