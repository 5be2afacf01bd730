"""Warnings about settings that work, but probably not as their user wants."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from streamshard.loading.epoch_planner import EpochPlanner
from streamshard.loading.planner import Planner
from streamshard.order.settings import Budget

_LOW_FILL = 0.8


def warn_about_settings(planner: Planner) -> None:
    about_epochs = _about_fill(planner) if isinstance(planner, EpochPlanner) else []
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
