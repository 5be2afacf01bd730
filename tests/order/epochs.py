"""Datasets, views and layouts of every shape, for epochs that are planned with no files."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import strategies as st

from tests.internals.order import Layout, Settings, Source

MAX_TOKENS, MAX_MS = 256, 1000
SHAPES = {
    "lognormal": lambda rng, n: np.clip(rng.lognormal(3, 1, n), 0, MAX_TOKENS),
    "uniform": lambda rng, n: rng.integers(0, MAX_TOKENS + 1, n),
    "bimodal": lambda rng, n: rng.choice([2, 120], n),
    "just over half": lambda rng, n: np.full(n, MAX_TOKENS // 2 + 1),
    "long with a few short": lambda rng, n: np.where(rng.random(n) < 0.05, 3, 200),
    "sorted": lambda rng, n: np.sort(rng.integers(1, MAX_TOKENS + 1, n)),
    "short with a few long": lambda rng, n: np.where(rng.random(n) < 0.02, MAX_TOKENS, 1),
    "empty": lambda rng, n: np.zeros(n),
}


def offsets_of(sizes):
    return np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)


def even_source(lengths, block_samples, sample_bytes=100):
    """A source whose blocks have equally many samples."""
    first_samples = np.append(np.arange(0, len(lengths), block_samples), len(lengths))
    return Source.stored(first_samples, lengths.__getitem__, sample_bytes * len(lengths))


def sized_source(lengths, sizes=None, first_samples=None, **columns):
    """A source with blocks about as a Writer cuts them. A token takes two bytes, unless `sizes` are given."""
    before = offsets_of(2 * lengths + 16 if sizes is None else sizes)
    if first_samples is None:
        block = 1 << 20 if before[-1] > len(lengths) << 14 else 1 << 18
        firsts = np.unique([0, *np.searchsorted(before, np.arange(block, before[-1], block)), len(lengths)])
        first_samples = np.concatenate([*(np.arange(*ends, 4096) for ends in itertools.pairwise(firsts)), firsts[-1:]])
    return Source.stored(first_samples, lengths.__getitem__, int(before[-1]), np.diff(before[first_samples]), **columns)


@st.composite
def lengths(draw):
    count = draw(st.one_of(st.integers(0, 12), st.integers(0, 300), st.integers(300, 2500)))
    shape = SHAPES[draw(st.sampled_from(sorted(SHAPES)))]
    return shape(np.random.default_rng(draw(st.integers(0, 9))), count).astype(np.int64)


@dataclass(repr=False)
class Samples:
    """The sources of a mix, and what a test knows about each of its ids."""

    sources: list
    first_ids: np.ndarray
    lengths: np.ndarray
    ms: np.ndarray
    groups: np.ndarray


VIEWS = {
    "filter": lambda source, lengths, rng: source.where(rng.random(len(lengths)) < 0.6),
    "only long": lambda source, lengths, rng: source.where(lengths >= np.median(lengths)),
    "fewer": lambda source, lengths, rng: source.resized(source.size // 2),
    "repeats": lambda source, lengths, rng: source.resized(source.size * 7 // 3),
    "favour long": lambda source, lengths, rng: source.weighted(source.expected * (1 + lengths), source.size),
    "balance": lambda source, lengths, rng: source.weighted(
        np.ones(len(lengths)), source.size, np.arange(len(lengths)) % 3
    ),
}
views = st.lists(st.sampled_from(sorted(VIEWS)), max_size=3)
orders = st.sampled_from([2, 2, 1])


def viewed(source, lengths, names, by_tokens=False):
    """The source under these views, one on top of another."""
    rng = np.random.default_rng(0)
    for name in names:
        source = VIEWS[name](source, lengths[source.ids], rng) if source.size else source
    tokens = round(source.expected @ lengths[source.ids])
    return source.with_tokens(tokens) if by_tokens and tokens else source


@st.composite
def samples(draw, lengths=lengths(), by_tokens=st.booleans()):  # noqa: B008
    """One or two datasets, with even or skewed sizes and blocks, each under a stack of views."""
    sources, columns, by_tokens = [], [], draw(by_tokens)
    for own in draw(st.lists(lengths, min_size=1, max_size=2)):
        count, rng = len(own), np.random.default_rng(len(own))
        sizes = draw(st.sampled_from([0, 2, 2000])) * own + 100
        first_samples = np.append(np.arange(0, count, draw(st.sampled_from([1, 3, 50, 4096]))), count)
        if draw(st.booleans()):  # Blocks of like bytes, as a Writer cuts them.
            ends = np.flatnonzero(np.diff(offsets_of(sizes) // (20 * int(sizes.sum()) // max(1, count) + 1))) + 1
            first_samples = np.unique([0, *ends, count])
        ms, groups = rng.integers(0, MAX_MS + 1, count), rng.geometric(0.5, count).clip(1, 5) - 1
        source = sized_source(own, sizes, first_samples, column=ms, groups=groups)
        sources.append(viewed(source, own, draw(views), by_tokens))
        columns.append((own, ms, groups))
    first_ids = offsets_of([len(own) for own, _, _ in columns])
    return Samples(sources, first_ids, *map(np.concatenate, zip(*columns, strict=True)))


tails = st.sampled_from(["even", "drop", "uneven"])
settings = st.builds(Settings, st.integers(0, 99), st.booleans(), st.booleans(), tails, order=orders)


@st.composite
def layouts(draw, settings):
    """Any layout that goes with these settings."""
    layout = draw(plain_layouts(settings.bucket))
    if settings.order == 1:
        return layout
    if layout.max_tokens:
        tokens, ms = ("_length", layout.max_tokens, 8), ("ms", draw(st.sampled_from([1, 6])) * MAX_MS, 1)
        layout = replace(layout, limits=draw(st.sampled_from([(), (), (tokens,), (tokens, ms)])))
    if len(set(layout.batch_sizes)) == 1:
        layout = replace(layout, group_by=draw(st.sampled_from(["", "", "group", "_source"])))
    if settings.shuffle and (settings.bucket or layout.group_by):
        layout = replace(layout, step_lengths=draw(st.sampled_from(["", "mixed", "alike"])))
    return layout


@st.composite
def plain_layouts(draw, bucket):
    world_size = draw(st.sampled_from([1, 2, 3, 7]))
    ranks = world_size * draw(st.sampled_from([1, 1, 1, 2, 3]))
    buffer_size = draw(st.sampled_from([0, 1, 3000, 20_000, 100_000, 10_000_000]))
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
    for load in epoch.loads(rank, stop):
        firsts = np.flatnonzero(np.diff(load.steps, prepend=-1))
        marked = np.where(load.filler, -1, load.ids)
        for step, ids in zip(load.steps[firsts].tolist(), np.split(marked, firsts)[1:], strict=True):
            assert step not in batches
            batches[step] = ids.tolist()
    assert sorted(batches) == list(steps)
    return [batches[step] for step in steps]
