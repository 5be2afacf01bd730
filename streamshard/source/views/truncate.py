"""`Source.truncate`: every sample, cut to a greatest length."""

from __future__ import annotations

import copy
import re
from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from streamshard.arguments import whole_number
from streamshard.batching.fields import Field, describe_fields
from streamshard.batching.packed import as_long
from streamshard.errors import SettingsError
from streamshard.format.indexing import MAX_LENGTH
from streamshard.format.nested import Path, find, is_tensor, type_at
from streamshard.format.summary import FieldSummary, Summary
from streamshard.order.population import Population
from streamshard.source.saved_plans import SavedIds
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.truncated_dataset import Cuts, TruncatedDataset
from streamshard.source.views.mix import tokens_of
from streamshard.source.views.view import Draw, Portions, Rule, View

_PAIRED = re.compile(r"chosen|rejected|.+_(tokens|input_ids)")  # The sides of a pair that was tokenized beforehand.


class Truncate(Rule):
    needs_order_2 = True

    def __init__(self, most: int, parts: Sequence[StoredDataset], selected: Sequence[Field]) -> None:
        self._most = whole_number(most, "The length for truncate", most=MAX_LENGTH)
        self._cuts = [_cuts(part, _lengths(part, self._most), selected) for part in parts]
        self._parts, self._selected = parts, selected

    def describe(self, view: View) -> str:
        several = [part.cuts_several_lengths for part in view.parts]
        return f"truncate {self._most} {several}" if any(several) else f"truncate {self._most}"

    def parts(self, inherited: Sequence[StoredDataset]) -> Sequence[StoredDataset]:
        return [TruncatedDataset(part, self._most, cuts) for part, cuts in zip(inherited, self._cuts, strict=True)]

    def cutting_first_length(self, chosen: Sequence[bool]) -> Rule:
        rule = copy.copy(self)
        rule._cuts = [
            _cuts(part, cuts.lengths[:1], self._selected) if is_chosen else cuts
            for part, cuts, is_chosen in zip(self._parts, self._cuts, chosen, strict=True)
        ]
        return rule

    def apply(self, view: View, draw: Draw) -> Portions:
        return measured_again(view, draw)


def measured_again(view: View, draw: Draw) -> Portions:
    """The samples of the view's parent, with the lengths that they have in the view's own parts."""
    whole = view.parents[0].population(draw)
    portions = [
        replace(one, ids=one.ids.measured_as(part, view.description_of(number)))
        if isinstance(one.ids, SavedIds)
        else one
        for number, (part, one) in enumerate(zip(view.parts, whole.portions, strict=True))
    ]
    if not any(portion.tokens for portion in portions):
        return portions
    # A mix by tokens draws the same samples as before, so its exact shares shrink by what is cut.
    shorter = Population([part.index for part in view.parts], portions)
    return [
        replace(portion, tokens=portion.tokens * after // before) if portion.tokens and before else portion
        for portion, before, after in zip(portions, tokens_of(whole), tokens_of(shorter), strict=True)
    ]


def _lengths(part: StoredDataset, most: int) -> tuple[Path, ...]:
    """The length field, and then the other stored lengths and the other side of a pair, where those can be cut."""
    summary, how = part.manifest.summary, part.manifest.indexing
    if how.length is None or (first := find(summary.type, how.length)) is None:
        raise SettingsError(f"truncate needs a length field, and {part.store.url} has none. Convert with --length.")
    if not _can_be_cut(summary, first):
        raise SettingsError(
            f'truncate cannot cut "{how.length}", the length field of {part.store.url}, which is a number. Leave long '
            f'samples out with where("_length", "<=", {most}), or convert with --length naming an array or text.'
        )
    sides = [field.name for field in summary.type if _PAIRED.fullmatch(field.name) and (field.name,) in summary.fields]
    names = [*how.further_lengths, *(sides if how.length in sides else ())]
    further = [path for name in names if (path := find(summary.type, name)) and _can_be_cut(summary, path)]
    return tuple(dict.fromkeys([first, *further]))


def _can_be_cut(summary: Summary, path: Path) -> bool:
    kind, known = type_at(summary.type, path), summary.fields.get(path, FieldSummary())
    has_axes = is_tensor(kind) and (known.largest or known.irregular)
    return bool(has_axes or pa.types.is_list(kind) or kind in (pa.string(), pa.binary()))


def _cuts(part: StoredDataset, lengths: tuple[Path, ...], selected: Sequence[Field]) -> Cuts:
    """These lengths, with the arrays that seem to be as long as one of them in every sample."""
    summary = part.manifest.summary

    def goes_along(field: Field, length: Path) -> bool:
        own, model = summary.fields[field.path], summary.fields.get(length, FieldSummary())
        if model.largest and model.smallest[1:] == model.largest[1:]:
            return as_long(own, model, field)
        # The summary has no sizes of text, or of a list of words, but the manifest has the first length's total.
        total = part.manifest.blocks["length_sum"].sum()
        return bool(length == lengths[0] and field.ragged and own.stats and own.stats.count.max() == total)

    fields = describe_fields(summary, 0, [".".join(path) for path in summary.fields if path not in lengths])
    arrays = [field for field in fields if field.shape and None not in field.shape[1:]]
    along = tuple(field.path for field in arrays if any(goes_along(field, length) for length in lengths))
    read = (path for path in along if any(path[: len(field.path)] == field.path for field in selected))
    return Cuts(lengths, along, frozenset(read))
