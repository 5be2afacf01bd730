"""`Source.truncate`: every sample, cut to a greatest length."""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.arguments import whole_number
from streamshard.batching.fields import Field, describe_fields
from streamshard.batching.packed import as_long
from streamshard.errors import SettingsError
from streamshard.format import indexing
from streamshard.format.block_samples import BlockSamples
from streamshard.format.cutting import cut
from streamshard.format.indexing import MAX_LENGTH
from streamshard.format.nested import Ints, Path, children_of, find, is_tensor, type_at
from streamshard.format.summary import FieldSummary, Summary
from streamshard.inputs.processor import IMAGES_END
from streamshard.order.population import Population
from streamshard.order.selection import Index
from streamshard.order.settings import LENGTH
from streamshard.source.saved_plans import SavedIds
from streamshard.source.stored_dataset import Fields, StoredDataset
from streamshard.source.views.mix import tokens_of
from streamshard.source.views.view import Draw, Portions, Rule, View

_PAIRED = re.compile(r"chosen|rejected|.+_(tokens|input_ids)")  # The sides of a pair that was tokenized beforehand.


@dataclass(frozen=True)
class Cuts:
    """The fields to cut: the `lengths`, beginning with the length field, and the arrays `along` any of them.

    Those arrays were chosen from the summary, which can mislead. So the `checked` ones are measured in each block.
    """

    lengths: tuple[Path, ...]
    along: tuple[Path, ...]
    checked: frozenset[Path]

    @property
    def paths(self) -> tuple[Path, ...]:
        return *self.lengths, *self.along


class TruncatedDataset(StoredDataset):
    """Cuts some fields of every sample to at most the length `most`."""

    def __init__(self, part: StoredDataset, most: int, cuts: Cuts) -> None:
        super().__init__(part.store, part.manifest, part.lenient)
        self._whole: StoredDataset = part._whole if isinstance(part, TruncatedDataset) else part
        self._cuts = cuts
        self.truncated_to = min(most, part.truncated_to or most)
        self.cuts_several_lengths = len(cuts.lengths) > 1
        fields = self.summary.fields
        how = self.manifest.indexing
        shapes = [fields.get(path, FieldSummary()).largest for path in cuts.lengths]
        self._cuts_nothing = all(shape and shape[0] <= self.truncated_to for shape in shapes)
        arrays = [path for path in cuts.paths if path in fields and fields[path].largest]
        shorter = {path: self._shortened(fields[path]) for path in arrays}
        self.summary = replace(self.summary, fields={**fields, **shorter})
        further = (name for name in how.further_lengths if find(self.summary.type, name) in cuts.paths)
        self._cut_lengths = {LENGTH, how.length, *further}
        self._cut_columns: dict[str, NDArray[Any]] = {}

    @property
    def index(self) -> Index:
        whole = self._whole.index
        if self._cuts_nothing:
            return whole
        assert whole.column
        column = functools.partial(self._cut_integers, whole.column)
        return replace(whole, lengths=self.lengths, stored_costs=None, column=column)

    def column(self, name: str, shards: slice = slice(None)) -> pa.Array:
        values = self._whole.column(name, shards)
        is_cut = name in self._cut_lengths and pa.types.is_integer(values.type)
        return pa.array(self._clipped(np.asarray(values))) if is_cut else values

    def lengths(self, ids: Ints) -> Ints:
        return self._clipped(self._whole.lengths(ids))

    def changes(self, path: Path) -> bool:
        return path in self._cuts.paths and not self._cuts_nothing

    def blocks(self, numbers: Ints, use: Callable[[int, BlockSamples], None], fields: Fields = None) -> None:
        paths = [path for path in self._cuts.paths if fields is None or path[0] in fields]
        if self._cuts_nothing or not paths:
            self._whole.blocks(numbers, use, fields)
        else:
            needed = None if fields is None else {*fields, *(path[0] for path in self._cuts.lengths)}
            self._whole.blocks(numbers, lambda number, rows: use(number, self._cut(rows, paths)), needed)

    def _cut(self, samples: BlockSamples, paths: list[Path]) -> BlockSamples:
        roots = {path[0] for path in paths}
        rows = samples.rows({*roots, *(path[0] for path in self._cuts.lengths)})
        lengths = [_lengths_at(rows, path) for path in self._cuts.lengths]
        for path in filter(self._cuts.checked.__contains__, paths):
            own = _lengths_at(rows, path)
            if not any(np.array_equal(own, one) for one in lengths):
                name = ".".join(path)
                length = self.manifest.indexing.length
                raise SettingsError(
                    f'"{name}" is not as long as "{length}" in every sample of {self.store.url}, so truncate cannot '
                    f"cut them together. To cut each by itself, convert with --length {length} --length {name}. If "
                    f'the model does not need "{name}", leave it out with select() before truncate().'
                )
        if np.max(lengths) <= self.truncated_to:
            return samples
        for path in paths:
            rows = cut(rows, path, self.truncated_to)
        return replace(samples, changed={name: array for name, array in children_of(rows).items() if name in roots})

    def _cut_integers(self, read: Callable[[str], NDArray[Any]], name: str) -> NDArray[Any]:
        if name in self._cut_lengths and name not in self._cut_columns:
            self._cut_columns[name] = self._clipped(read(name))
        return self._cut_columns[name] if name in self._cut_columns else read(name)

    def _clipped(self, lengths: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(np.minimum(lengths, min(self.truncated_to, np.iinfo(lengths.dtype).max)))

    def _shortened(self, field: FieldSummary) -> FieldSummary:
        """An axis that varied still counts as varying, so that batches keep their keys."""
        (low, *smallest) = field.smallest
        (high, *largest) = field.largest
        most = self.truncated_to
        return replace(field, smallest=(min(low, most - (low < high)), *smallest), largest=(min(high, most), *largest))


def _lengths_at(rows: pa.Array, path: Path) -> Ints:
    return indexing.lengths(rows, indexing.Indexing(".".join(path)), False)


class Truncate(Rule):
    needs_order_2 = True
    changes_lengths = True
    keeps_batches = True

    def __init__(self, most: int, parts: Sequence[StoredDataset], selected: Sequence[Field]) -> None:
        self._most = whole_number(most, "The length for truncate", most=MAX_LENGTH)
        for part in parts:
            _check_images_stay(part, self._most)
        self._cuts = [_cuts(part, _lengths(part, self._most), selected) for part in parts]
        self._parts = parts
        self._selected = selected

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
    summary = part.manifest.summary
    how = part.manifest.indexing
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


def _check_images_stay(part: StoredDataset, most: int) -> None:
    if not part.manifest.processor:
        return
    fields = part.manifest.summary.fields
    stats = fields.get((IMAGES_END,), FieldSummary()).stats
    end = int(stats.max.max()) if stats else MAX_LENGTH
    if end > most:
        raise SettingsError(
            f"truncate({most}) would cut the tokens of an image in {part.store.url}, where those reach to token "
            f'{end:,}. In its place, leave long samples out with where("_length", "<=", {most}).'
        )


def _can_be_cut(summary: Summary, path: Path) -> bool:
    kind = type_at(summary.type, path)
    known = summary.fields.get(path, FieldSummary())
    has_axes = is_tensor(kind) and (known.largest or known.irregular)
    return bool(has_axes or pa.types.is_list(kind) or kind in (pa.string(), pa.binary()))


def _cuts(part: StoredDataset, lengths: tuple[Path, ...], selected: Sequence[Field]) -> Cuts:
    """These lengths, with the arrays that seem to be as long as one of them in every sample."""
    summary = part.manifest.summary

    def goes_along(field: Field, length: Path) -> bool:
        own = summary.fields[field.path]
        model = summary.fields.get(length, FieldSummary())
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
