"""`save_plan`: storing what a view and some settings need, so that a later start skips the scan of every sample."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace

from streamshard.order.id_set import IdSet
from streamshard.order.selection import Selection
from streamshard.order.settings import Measure
from streamshard.source import saved_plans
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.views.filter import Filter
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
        view = view.with_stored(StoredDataset(part.store, part.manifest) for part in view.stored)
    return list(dict.fromkeys(_save(view, measures)))


def _save(view: View, measures: Collection[Measure]) -> Iterator[str]:
    """Saves the view's parents and then the view, and yields the URL of each file."""
    measures = [measure for measure in measures if measure is None or measure.bounds_lengths]
    for parent in view.parents:
        yield from _save(parent, _measures_of_parents(view, measures))
    if not view.description:
        return
    if view.rule is None:
        yield from _save_costs_of_all(view.parts[0], measures)
    elif isinstance(view.rule, Filter):
        for sibling in view.rule.siblings():
            yield from _save_filter(View(view.parents, sibling), ())
        yield from _save_filter(view, measures)
    else:
        if view.rule.changes_lengths:
            yield from _save_changed_costs(view, measures)
        if any(isinstance(portion.ids, IdSet) for portion in view.portions):
            yield saved_plans.save_digest(view.parts[0], view.description, view.digest)


def _measures_of_parents(view: View, measures: Collection[Measure]) -> Collection[Measure]:
    """Returns the measures under which a view uses its parents' costs, so that those costs are worth saving."""
    if isinstance(view.rule, Filter) or (view.rule and view.rule.changes_lengths):
        return ()
    if len(view.parents) > 1:  # A mix by tokens adds up the lengths of its sources.
        return {None, *measures}
    return measures


def _save_costs_of_all(part: StoredDataset, measures: Collection[Measure]) -> Iterator[str]:
    """Saves the costs of a whole dataset under plain budgets. Its manifest already has the sums of its lengths."""
    selection = Selection(replace(part.index, stored_costs=None))
    for measure in measures:
        if measure and not measure.limits and not part.truncated_to:
            yield part.save_costs(measure, selection.costs(measure))


def _save_changed_costs(view: View, measures: Collection[Measure]) -> Iterator[str]:
    """Saves the costs of filtered samples whose lengths the view has changed."""
    selections = view.population(Draw()).selections
    for number, (part, portion) in enumerate(zip(view.parts, view.portions, strict=True)):
        if isinstance(portion.ids, IdSet):
            needed = {None, *measures} if portion.tokens else measures
            for measure in needed:
                yield part.save_costs(measure, selections[number].costs(measure), view.description_of(number))


def _save_filter(view: View, measures: Collection[Measure]) -> Iterator[str]:
    """Saves the samples that a filter keeps, their costs, and its digest."""
    selections = view.population(Draw()).selections
    for number, (part, portion) in enumerate(zip(view.parts, view.portions, strict=True)):
        about = view.description_of(number)
        if portion.ids is None:
            yield from _save_costs_of_all(part, measures)
            yield from saved_plans.save_ids(part, about, IdSet.of(portion.marks(), portion.samples))
        elif isinstance(portion.ids, IdSet):
            for measure in measures:
                yield part.save_costs(measure, selections[number].costs(measure), about)
            yield from saved_plans.save_ids(part, about, portion.ids)
    if view.description and view.digest:
        yield saved_plans.save_digest(view.parts[0], view.description, view.digest)
