"""The shape of an epoch's batches, and the figures that follow from them."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, distinct, offsets_of, spans
from streamshard.order.epoch import Epoch
from streamshard.order.footprint import evenly
from streamshard.order.geometry import LARGE_SAMPLE
from streamshard.order.plan import Plan
from streamshard.order.rows import PackedRows

MEASURED_SAMPLES = 1 << 22  # Beyond this many, only some pools are opened.
_FEWEST_TEAMS = 8
_CLASSES = 100  # To judge a shuffle, the stored order is cut into this many equal classes.

# `rank` is virtual and `step` is the plan's. When packing, `pieces` are those of samples, and otherwise whole samples.
_BATCH = np.dtype(
    [
        (name, "i8")
        for name in ("step", "rank", "rows", "width", "tokens", "pieces", "samples", "short", "cut", "classes")
    ]
)
Batches = NDArray[np.void]


@dataclass(frozen=True)
class Figures:
    """What `plan` prints, as docs/commands.md explains. Only `steps`, `filler` and `dropped` are always exact."""

    steps: int
    filler: int
    dropped: int
    samples_per_batch: float
    tokens_per_batch: float
    largest_batch: int
    padding: float
    fill: float | None
    cut: float | None
    rank_balance: float
    shuffle_quality: float
    memory_bytes: int
    sampled: bool
    measured_ranks: int
    measured_steps: int


@dataclass(frozen=True, eq=False)
class Forecast:
    """An epoch's measured batches. `loads` has the padded tokens, by step and by each of the real `ranks`."""

    figures: Figures
    batches: Batches
    ranks: Ints
    loads: NDArray[np.float64]


def forecast(epoch: Epoch, multiple: int) -> Forecast:
    """Measures an epoch that has one layout throughout, and whose batches are padded to this multiple."""
    plan = epoch.plan
    layout = epoch.layout
    if not plan.steps:
        raise SettingsError("The epoch has no steps: there is too little data to fill one.")
    pools = _pools_to_open(plan)
    every = np.concatenate([_batches_of(epoch, number) for number in pools])
    every["width"] += -every["width"] % multiple  # Rounds up.
    ranks, loads = _loads(every, layout.microsteps)
    batches = every[every["rows"] > 0]
    tokens = int(batches["tokens"].sum())
    padded = batches["rows"] * batches["width"]
    used = tokens / int(padded.sum()) if padded.any() else 1.0
    fill = used if plan.settings.pack else layout.fill(tokens, len(batches))
    figures = Figures(
        steps=epoch.length(0),
        filler=int((plan.schedule.ending[1] == 0).sum()) if plan.has_filler else 0,
        dropped=plan.schedule.dropped,
        samples_per_batch=float(batches["samples"].mean()),
        tokens_per_batch=tokens / len(batches),
        largest_batch=int(padded.max()),
        padding=1 - used,
        fill=fill,
        cut=int(batches["cut"].sum()) / max(1, int(batches["short"].sum())) if plan.settings.pack else None,
        rank_balance=float(loads.mean(1).sum() / loads.max(1).sum()) if loads.any() else 1.0,
        shuffle_quality=int(batches["classes"].sum()) / _classes_by_chance(batches["pieces"], epoch.samples.size),
        memory_bytes=_memory(epoch),
        sampled=len(pools) < plan.geometry.pools,
        measured_ranks=len(ranks),
        measured_steps=min(len(loads) * layout.microsteps, epoch.length(0)),
    )
    return Forecast(figures, batches, ranks, loads)


def _pools_to_open(plan: Plan) -> list[int]:
    """The pools to measure. They cover the same steps on each chosen team, so that ranks can be compared."""
    geometry = plan.geometry
    places = geometry.pools_per_team
    allowed = max(2, MEASURED_SAMPLES * geometry.pools // plan.tape.population.size)
    teams = min(geometry.teams, allowed, max(_FEWEST_TEAMS, allowed // places))
    pairs = itertools.product(evenly(teams, geometry.teams), evenly(min(places, allowed // teams), places))
    return [int(team * places + place) for team, place in pairs]


def _batches_of(epoch: Epoch, number: int) -> Batches:
    """The shape of each batch of one pool, for all the ranks that share it."""
    plan = epoch.plan
    population = plan.tape.population
    pool = plan.pool(number)
    width = plan.settings.pack
    sizes = (pool.ends - pool.starts).ravel()
    batches = np.zeros(len(sizes), _BATCH)
    batches["step"] = np.repeat(plan.steps_of(number), len(plan.ranks_of(number)))
    batches["rank"] = np.tile(plan.ranks_of(number), len(plan.steps_of(number)))
    batches["rows"] = sizes
    if plan.has_filler and not sizes.all():
        batches["rows"][sizes == 0] = 1
        batches["width"][sizes == 0] = width or population.lengths(plan.tape.read(0, 1))[0]
    if not sizes.any():
        return batches

    ids = pool.ids[spans(pool.starts.ravel(), sizes)]
    owners = np.repeat(np.arange(len(sizes)), sizes)  # The batch of each id.
    if isinstance(plan.tape, PackedRows):
        pieces = plan.tape.pieces(ids)
        ids = pieces.samples
        owners = owners[pieces.rows]
        lengths = pieces.lengths
        first = pieces.starts == 0
        whole = population.lengths(ids)
        short = first & (whole <= width)
        for name, chosen in {"samples": first, "short": short, "cut": short & (lengths < whole)}.items():
            batches[name] = np.bincount(owners[chosen], minlength=len(sizes))
        batches["width"] = width
    else:
        lengths = population.lengths(ids)
        batches["samples"] = sizes
        batches["width"][sizes > 0] = np.maximum.reduceat(lengths, offsets_of(sizes)[:-1][sizes > 0])
    batches["pieces"] = np.bincount(owners, minlength=len(sizes))
    batches["tokens"] = np.bincount(owners, lengths, len(sizes))
    met = distinct(owners * _CLASSES + ids * _CLASSES // population.first_ids[-1])
    batches["classes"] = np.bincount(met // _CLASSES, minlength=len(sizes))
    return batches


def _loads(batches: Batches, microsteps: int) -> tuple[Ints, NDArray[np.float64]]:
    """The real ranks that were measured, and their padded tokens by step and rank."""
    steps, step = np.unique(batches["step"], return_inverse=True)
    ranks, rank = np.unique(batches["rank"] // microsteps, return_inverse=True)
    cells = step * len(ranks) + rank
    # A sample of pools may hold only some of a rank's virtual ranks.
    means = np.bincount(cells, batches["rows"] * batches["width"]) / np.bincount(cells)
    return ranks, means.reshape(len(steps), len(ranks)) * microsteps


def _classes_by_chance(sizes: Ints, samples: int) -> float:
    """How many classes batches of these sizes would hold in all, if each were drawn from the whole dataset."""
    classes = min(_CLASSES, samples)
    others = samples - samples / classes
    total = 0.0
    for size, count in zip(*(array.tolist() for array in np.unique(sizes, return_counts=True)), strict=True):
        missed = math.exp(_log_draws(others, size) - _log_draws(samples, size)) if size <= others else 0.0
        total += count * classes * (1 - missed)
    return total


def _log_draws(among: float, size: int) -> float:
    """The logarithm of the number of ways to draw `size` in order, without putting any back."""
    return math.lgamma(among + 1) - math.lgamma(among - size + 1)


def _memory(epoch: Epoch) -> int:
    """What a rank holds: its share of each lane's pool and of the next, or for large samples their blocks."""
    tape, geometry = epoch.samples, epoch.plan.geometry
    total = tape.size * tape.item_bytes * min(2, geometry.depth)
    if tape.population.sample_bytes >= LARGE_SAMPLE:
        return len(set(epoch.lanes(range(epoch.length(0)), 0))) * total // geometry.pools
    return total // (geometry.depth * epoch.layout.world_size)
