"""Checking a token budget against the data: what it cannot hold is refused, and a poor fill gets advice."""

from __future__ import annotations

from collections.abc import Iterator

from streamshard.errors import SettingsError
from streamshard.order.plan import Plan
from streamshard.order.population import Population
from streamshard.order.settings import LENGTH, Layout, Settings
from streamshard.source.source import Source

_LOW_FILL = 0.8


def refuse_bucketing_without_lengths(source: Source, settings: Settings, layout: Layout) -> None:
    """Raises if samples vary in size and are to be bucketed, but the index holds nothing to bucket them by."""
    by_field = any(limit.name != LENGTH for limit in layout.limits)
    if not settings.bucket or source.length_field is not None or by_field:
        return
    if ragged := next((field.name for field in source.fields if field.ragged), None):
        raise SettingsError(
            f"bucket and max_tokens need each sample's length, and {source.view.parts[0].store.url} stores none. "
            f"Convert with --length {ragged}, or give only batch_size."
        )


def refuse_long_samples(population: Population, layout: Layout) -> None:
    """Raises if a sample alone exceeds a budget of the layout."""
    if not ((budget := layout.budget) and (found := population.oversized(budget))):
        return
    (name, most, multiple), size = found
    padded = " with its padding" if multiple > 1 else ""
    largest = most - most % multiple
    if name == LENGTH:
        raise SettingsError(
            f"The longest sample has length {size:,}{padded}, more than max_tokens={most:,}. Raise max_tokens, or "
            f'leave such samples out with source.where("_length", "<=", {largest}), or cut them with '
            f"source.truncate({largest})."
        )
    raise SettingsError(
        f"A sample has {size:,} in {name!r}{padded}, more than its budget of {most:,}. Raise that budget, or "
        f'leave such samples out with source.where("{name}", "<=", {largest}).'
    )


def advice_on_fill(plan: Plan, layout: Layout) -> Iterator[str]:
    """Yields advice if small pools leave much of the budget unused."""
    if plan.geometry.pools <= 1:
        return
    tokens = plan.tape.running_costs(None).costs[-1]
    fill = layout.fill(tokens, plan.steps * layout.virtual_ranks)
    if fill is not None and fill < _LOW_FILL:
        advice = "A larger buffer_size helps, as does a max_tokens that holds several of the longest samples."
        yield f"Batches will fill only {fill:.0%} of max_tokens. {advice}"
