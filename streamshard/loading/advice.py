"""Warnings about settings that work, but probably not as their user wants."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from streamshard.loading.epoch_planner import EpochPlanner
from streamshard.loading.planner import Planner
from streamshard.order.footprint import drawn_bytes, is_stored_by_length
from streamshard.order.geometry import GOOD_BLOCKS, MAX_LANES, SMALLEST_DEFAULT_BUFFER
from streamshard.order.settings import Budget
from streamshard.order.versions import STRETCH_SAMPLES

_LOW_FILL = 0.8


def warn_about_settings(planner: Planner) -> None:
    about_epochs = [*_about_fill(planner), *_about_order_1(planner)] if isinstance(planner, EpochPlanner) else []
    for message in [*_about_lengths(planner), *about_epochs]:
        warnings.warn(message, stacklevel=3)


def _about_lengths(planner: Planner) -> Iterator[str]:
    source, packing = planner.source, planner.packing
    if planner.settings.bucket and source.length_field is None and any(field.ragged for field in source.fields):
        yield "Every sample has length 1. Name the length field when writing: --length."
    if not packing:
        return
    if any(one and one.eos is None for one in (part.manifest.tokenizer for part in source.view.parts)):
        yield (
            "The data was tokenized with no end token, so nothing in a packed row's tokens marks a sample's end. "
            "Convert with --eos."
        )
    field = next(one for one in source.fields if one.name == packing.names[0])
    may_cut = planner.settings.pack_whole and source.summary.fields[field.path].largest[0] > packing.width
    if may_cut and (longest := source.population().extremes(Budget(packing.width, 0))[1]) > packing.width:
        yield (
            f"pack_whole must cut samples that are longer than a row of {packing.width:,}, and the longest has "
            f"{longest:,} tokens. A piece may then lack its prompt, or have nothing to learn. Raise pack, or leave "
            f'such samples out with source.where("_length", "<=", {packing.width}), or use source.truncate.'
        )


def _about_fill(planner: EpochPlanner) -> Iterator[str]:
    if not (budget := planner.layout.budget) or budget.max_rows or budget.limits:
        return
    plan = planner.epoch(planner.start()).plan
    room = plan.steps * planner.layout.virtual_ranks * budget.max_tokens
    if plan.geometry.pools > 1 and (fill := plan.tape.running_costs(None).costs[-1] / room) < _LOW_FILL:
        advice = "A larger buffer_size helps, as does a max_tokens that holds several of the longest samples."
        yield f"Batches will fill only {fill:.0%} of max_tokens. {advice}"


def _about_order_1(planner: Planner) -> Iterator[str]:
    """The shapes of data on which order 1 is known to mix badly or to overrun its buffer."""
    settings, layout, population = planner.settings, planner.layout, planner.source.population()
    buffer = layout.buffer_size or SMALLEST_DEFAULT_BUFFER
    pool, total = min(buffer, SMALLEST_DEFAULT_BUFFER // MAX_LANES), population.size * population.sample_bytes
    if settings.order != 1 or not settings.shuffle or planner.source.catalog.raw_bytes <= pool:
        return
    drawn = sum(map(drawn_bytes, population.selections, population.portions))
    if settings.pack and STRETCH_SAMPLES * drawn > pool * population.size // 2 and drawn > pool:
        fault = "packs documents this long with little mixing, and in more memory than buffer_size"
    elif drawn > max(2 * total, buffer):
        fault = "takes several times buffer_size for a view that favours large samples"
    elif settings.bucket and any(map(is_stored_by_length, population.selections)):
        fault = "buckets data that is stored by length into batches from one or two blocks"
    elif (
        not (settings.pack or settings.bucket)
        and max(layout.batch_sizes) >= 2 * GOOD_BLOCKS
        and total > GOOD_BLOCKS * population.block_bytes
    ):
        fault = "draws a batch this large from too few blocks to mix data that is stored by label"
    else:
        return
    yield f"Order 1 {fault}. Give a new run order=2."
