"""Warnings about settings that work, but probably not as their user wants."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

from streamshard.loading.epoch_planner import EpochPlanner
from streamshard.loading.pack_whole import is_chat
from streamshard.loading.planner import Planner

_LOW_FILL = 0.8


def warn_about_settings(planner: Planner) -> None:
    about_epochs = _about_fill(planner) if isinstance(planner, EpochPlanner) else []
    for message in [*_about_end_tokens(planner), *about_epochs]:
        warnings.warn(message, stacklevel=3)


def _about_end_tokens(planner: Planner) -> Iterator[str]:
    tokenizers = (part.manifest.tokenizer for part in planner.source.view.parts if not is_chat(part.manifest))
    if planner.packing and any(one and one.eos is None and not (one.before or one.after) for one in tokenizers):
        yield (
            "The data was tokenized with no end token, so nothing in a packed row's tokens marks a sample's end. "
            "Convert with --eos."
        )


def _about_fill(planner: EpochPlanner) -> Iterator[str]:
    if not (budget := planner.layout.budget) or budget.max_rows or budget.limits:
        return
    if planner.source.length_field is None:
        return
    plan = planner.epoch(planner.start()).plan
    room = plan.steps * planner.layout.virtual_ranks * budget.max_tokens
    if plan.geometry.pools > 1 and (fill := plan.tape.running_costs(None).costs[-1] / room) < _LOW_FILL:
        advice = "A larger buffer_size helps, as does a max_tokens that holds several of the longest samples."
        yield f"Batches will fill only {fill:.0%} of max_tokens. {advice}"
