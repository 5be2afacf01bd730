"""`Source.truncate`: every sample, cut to a greatest length."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa

from streamshard.arguments import whole_number
from streamshard.batching.fields import Field, describe_fields
from streamshard.batching.packed import as_long
from streamshard.errors import SettingsError
from streamshard.format.indexing import MAX_LENGTH
from streamshard.format.nested import Path, find, is_tensor, type_at
from streamshard.format.summary import FieldSummary
from streamshard.order.population import Population
from streamshard.source.saved_plans import SavedIds
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.truncated_dataset import TruncatedDataset
from streamshard.source.views.mix import tokens_of
from streamshard.source.views.view import Draw, Portions, Rule, View


class Truncate(Rule):
    needs_order_2 = True

    def __init__(self, most: int, parts: Sequence[StoredDataset], selected: Sequence[Field]) -> None:
        self._most = whole_number(most, "The length for truncate", most=MAX_LENGTH)
        self._paths = []
        for part in parts:
            first, *others = _paths_to_cut(part, self._most)
            read = {path: any(path[: len(field.path)] == field.path for field in selected) for path in others}
            self._paths.append({first: True, **read})

    def describe(self, view: View) -> str:
        return f"truncate {self._most}"

    def parts(self, inherited: Sequence[StoredDataset]) -> Sequence[StoredDataset]:
        return [TruncatedDataset(part, self._most, paths) for part, paths in zip(inherited, self._paths, strict=True)]

    def apply(self, view: View, draw: Draw) -> Portions:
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


def _paths_to_cut(part: StoredDataset, most: int) -> list[Path]:
    """The length field, and then the arrays that seem to be as long in every sample."""
    summary, name = part.manifest.summary, part.manifest.indexing.length
    if name is None or (path := find(summary.type, name)) is None:
        raise SettingsError(f"truncate needs a length field, and {part.store.url} has none. Convert with --length.")
    kind, model = type_at(summary.type, path), summary.fields.get(path, FieldSummary())
    has_axes = is_tensor(kind) and (model.largest or model.irregular)
    if not (has_axes or pa.types.is_list(kind) or kind in (pa.string(), pa.binary())):
        raise SettingsError(
            f'truncate cannot cut "{name}", the length field of {part.store.url}, which is a number. Leave long '
            f'samples out with where("_length", "<=", {most}), or convert with --length naming an array or text.'
        )

    def goes_along(field: Field) -> bool:
        own = summary.fields[field.path]
        if model.largest and model.smallest[1:] == model.largest[1:]:
            return as_long(own, model, field)
        # The summary has no sizes of text, or of a list of words, but the index has their total.
        return bool(field.ragged and own.stats and own.stats.count.max() == part.manifest.blocks["length_sum"].sum())

    fields = describe_fields(summary, 0, [".".join(one) for one in summary.fields if one != path])
    return [path, *(one.path for one in fields if one.shape and None not in one.shape[1:] and goes_along(one))]
