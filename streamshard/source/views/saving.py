"""`save_plan`: storing what a view and some settings need, so that a later start skips the pass over every sample."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator

import numpy as np

from streamshard.order.id_set import IdSet, in_parts
from streamshard.order.settings import Measure
from streamshard.source import saved_plans
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.views.counted import Counted
from streamshard.source.views.filter import Filter
from streamshard.source.views.truncate import Truncate
from streamshard.source.views.view import Draw, View


def save_plan(view: View, measures: Collection[Measure]) -> list[str]:
    """Saves the view and every view that it is made of, with the costs under these measures. Returns the files."""
    if not view.description:
        warnings.warn(
            "A plan cannot hold the draws of balanced, weighted or sampled, or a subset of draws, so each rank still "
            "goes through every sample for those. The views beneath them are saved.",
            stacklevel=4,
        )
    if any(part.lenient for part in view.stored):  # Lengths that were guessed for a damaged block must not be kept.
        view = view.over(StoredDataset(part.store, part.manifest) for part in view.stored)
    return list(dict.fromkeys(_save(view, measures)))


def _save(view: View, measures: Collection[Measure]) -> Iterator[str]:
    is_filter, population = isinstance(view.rule, Filter), view.population(Draw())
    own = [measure for measure in measures if measure is None or measure.bounds_lengths]
    truncates = isinstance(view.rule, Truncate | Counted)
    for parent in view.parents:
        # A mix by tokens adds up the lengths of its sources.
        yield from _save(parent, () if is_filter or truncates else {None, *own} if len(view.parents) > 1 else own)
    if not view.description:
        return
    for sibling in view.rule.siblings() if isinstance(view.rule, Filter) else ():
        yield from _save_filter(View(view.parents, sibling), ())
    if is_filter:
        yield from _save_filter(view, own)
    elif view.rule is None:
        yield from (view.parts[0].save_costs(one) for one in own if one and not one.limits)
    for number, portion in enumerate(population.portions if truncates else ()):
        if isinstance(portion.ids, IdSet):
            about, needed = view.description_of(number), {None, *own} if portion.tokens else own
            yield from saved_plans.save_costs(view.parts[number], about, population.selections[number], needed)
    if not is_filter and any(isinstance(portion.ids, IdSet) for portion in population.portions):
        yield _save_digest(view)


def _save_filter(view: View, measures: Collection[Measure]) -> Iterator[str]:
    population = view.population(Draw())
    for number, (part, portion) in enumerate(zip(view.parts, population.portions, strict=True)):
        about, ids = view.description_of(number), portion.ids
        if ids is None:
            ids = IdSet.of(map(np.ones_like, in_parts(np.broadcast_to(np.True_, portion.samples))), portion.samples)
            yield from (part.save_costs(one) for one in measures if one and not one.limits and not part.truncated_to)
        elif isinstance(ids, IdSet):
            yield from saved_plans.save_costs(part, about, population.selections[number], measures)
        if isinstance(ids, IdSet):
            yield from saved_plans.save_ids(part, about, ids)
    if view.digest:
        yield _save_digest(view)


def _save_digest(view: View) -> str:
    return saved_plans.write(view.parts[0], f"{view.description} digest", [np.frombuffer(view.digest, np.uint8)])
