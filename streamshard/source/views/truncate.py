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

from streamshard.arguments import one_of, whole_number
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
    """What one `truncate` cuts: the `lengths`, beginning with the length field, and the arrays `along` any of them.

    Those arrays were chosen from the summary, which can mislead. So the `checked` ones are measured in each block.
    A field that is cut `alone` is the only one of the `lengths`.
    """

    most: int
    keeps_end: bool
    lengths: tuple[Path, ...]
    along: tuple[Path, ...] = ()
    checked: frozenset[Path] = frozenset()
    alone: bool = False

    @property
    def paths(self) -> tuple[Path, ...]:
        """Every field that is cut."""
        return *self.lengths, *self.along

    @property
    def is_plain(self) -> bool:
        """Whether it is a plain `truncate(length)`, without `field` or `keep`."""
        return not (self.keeps_end or self.alone)

    def reaches(self, path: Path) -> bool:
        """Whether the field at this path is cut, or lies inside one that is."""
        return any(path[: len(own)] == own for own in self.paths)

    def shortens(self, summary: Summary) -> bool:
        """Whether any sample may be longer than it allows."""
        shapes = [summary.fields.get(path, FieldSummary()).largest for path in self.lengths]
        return not all(shape and shape[0] <= self.most for shape in shapes)


class TruncatedDataset(StoredDataset):
    """Cuts some fields of every sample, after any cuts that the `part` makes."""

    def __init__(self, part: StoredDataset, cuts: Cuts) -> None:
        super().__init__(part.store, part.manifest, part.lenient)
        self._whole: StoredDataset = part._whole if isinstance(part, TruncatedDataset) else part
        earlier = list(part._asked) if isinstance(part, TruncatedDataset) else []
        if earlier and earlier[-1].is_plain and cuts.is_plain:
            last = earlier.pop()  # Two plain cuts in a row count as one.
            cuts = replace(cuts, most=min(cuts.most, last.most))
        self._asked: list[Cuts] = [*earlier, cuts]
        if cuts.is_plain and not earlier:
            self.truncated_to = cuts.most
            self.cuts_several_lengths = len(cuts.lengths) > 1
        else:
            self.truncated_to = repr([(one.most, one.keeps_end, one.lengths, one.alone) for one in self._asked])
        self._cuts = [one for one in self._asked if one.shortens(self.summary)]
        self.summary = _summary_after(self.summary, self._asked)
        self._limits = self._limits_of_lengths()
        self._cut_columns: dict[str, NDArray[Any]] = {}

    def _limits_of_lengths(self) -> dict[str, int]:
        """Returns the limit of each stored length that is cut, by its name in the index."""
        how = self.manifest.indexing
        fields = {LENGTH: how.length, **{name: name for name in (how.length, *how.further_lengths) if name}}
        paths = {name: find(self.summary.type, field) for name, field in fields.items() if field}
        limits = {name: _limit(self._cuts, path) for name, path in paths.items() if path}
        return {name: most for name, most in limits.items() if most}

    @property
    def index(self) -> Index:
        whole = self._whole.index
        if not self._limits:
            return whole
        assert whole.column
        column = functools.partial(self._cut_column, whole.column)
        return replace(whole, lengths=self.lengths, stored_costs=None, column=column)

    def column(self, name: str, shards: slice = slice(None)) -> pa.Array:
        values = self._whole.column(name, shards)
        is_cut = name in self._limits and pa.types.is_integer(values.type)
        return pa.array(self._clipped(name, np.asarray(values))) if is_cut else values

    def lengths(self, ids: Ints) -> Ints:
        return self._clipped(LENGTH, self._whole.lengths(ids))

    def changes(self, path: Path) -> bool:
        return any(cuts.reaches(path) for cuts in self._cuts)

    def blocks(self, numbers: Ints, use: Callable[[int, BlockSamples], None], fields: Fields = None) -> None:
        """Fetches these blocks, and calls `use(number, samples)` for each once its fields are cut."""
        roots = {path[0] for cuts in self._cuts for path in cuts.paths if fields is None or path[0] in fields}
        if not roots:
            self._whole.blocks(numbers, use, fields)
            return
        wanted = [cuts for cuts in self._cuts if any(path[0] in roots for path in cuts.paths)]
        to_read = None if fields is None else {*fields, *_roots_of_lengths(wanted)}
        self._whole.blocks(numbers, lambda number, block: use(number, self._cut(block, wanted, roots)), to_read)

    def _cut(self, samples: BlockSamples, wanted: list[Cuts], roots: set[str]) -> BlockSamples:
        """Returns the samples with these cuts made, but only within the top-level fields `roots`."""
        rows = samples.rows(roots | _roots_of_lengths(wanted))
        needed = [cuts for cuts in wanted if cuts.alone or self._longest(rows, cuts, roots) > cuts.most]
        if not needed:
            return samples
        for cuts in needed:
            for path in cuts.paths:
                if path[0] in roots:
                    rows = cut(rows, path, cuts.most, cuts.keeps_end)
        return replace(samples, changed={name: array for name, array in children_of(rows).items() if name in roots})

    def _longest(self, rows: pa.Array, cuts: Cuts, roots: set[str]) -> int:
        """Returns the greatest of a block's lengths. Raises if an array that is cut along with them has another."""
        lengths = [_lengths_at(rows, path) for path in cuts.lengths]
        to_check = [path for path in cuts.along if path in cuts.checked and path[0] in roots]
        for path in to_check:
            own = _lengths_at(rows, path)
            if not any(np.array_equal(own, one) for one in lengths):
                name = ".".join(path)
                length = self.manifest.indexing.length
                raise SettingsError(
                    f'"{name}" is not as long as "{length}" in every sample of {self.store.url}, so truncate cannot '
                    f"cut them together. To cut each by itself, convert with --length {length} --length {name}. If "
                    f'the model does not need "{name}", leave it out with select() before truncate().'
                )
        return int(np.max(lengths))

    def _cut_column(self, read: Callable[[str], NDArray[Any]], name: str) -> NDArray[Any]:
        """Reads every sample's value of a further length, capped as the cuts cap it."""
        if name not in self._limits:
            return read(name)
        if name not in self._cut_columns:
            self._cut_columns[name] = self._clipped(name, read(name))
        return self._cut_columns[name]

    def _clipped(self, name: str, lengths: NDArray[Any]) -> NDArray[Any]:
        """Caps the lengths of this name at what the cuts leave of them."""
        if name not in self._limits:
            return lengths
        most = min(self._limits[name], np.iinfo(lengths.dtype).max)
        return np.asarray(np.minimum(lengths, most))


def _roots_of_lengths(all_cuts: Sequence[Cuts]) -> set[str]:
    """Returns the top-level fields that hold the `lengths` of any of these cuts."""
    return {path[0] for cuts in all_cuts for path in cuts.lengths}


def _limit(cuts: Sequence[Cuts], path: Path) -> int:
    """The length to which these cuts bring a field, or 0 if none reaches it."""
    return min((one.most for one in cuts if one.reaches(path)), default=0)


def _summary_after(summary: Summary, cuts: Sequence[Cuts]) -> Summary:
    """Returns a dataset's summary once these cuts are made."""
    limits = {path: _limit(cuts, path) for path, field in summary.fields.items() if field.largest}
    shorter = {path: _shortened(summary.fields[path], most) for path, most in limits.items() if most}
    return replace(summary, fields={**summary.fields, **shorter})


def _shortened(field: FieldSummary, most: int) -> FieldSummary:
    """Returns a field's summary once it is cut. An axis that varied still does, so batches keep their keys."""
    varies = field.smallest[0] < field.largest[0]
    shortest = min(field.smallest[0], most - 1 if varies else most)
    longest = min(field.largest[0], most)
    return replace(field, smallest=(shortest, *field.smallest[1:]), largest=(longest, *field.largest[1:]))


def _lengths_at(rows: pa.Array, path: Path) -> Ints:
    """Measures the field at this path in each row of an Arrow array."""
    return indexing.lengths(rows, indexing.Indexing(".".join(path)), False)


class Truncate(Rule):
    """The rule that keeps every sample, and reads each part through a `TruncatedDataset`."""

    needs_order_2 = True
    changes_lengths = True
    keeps_batches = True

    def __init__(
        self, most: int, field: str | None, keep: str, parts: Sequence[StoredDataset], selected: Sequence[Field]
    ) -> None:
        most = whole_number(most, "The length for truncate", most=MAX_LENGTH)
        keeps_end = one_of(keep, "keep", ("start", "end")) == "end"
        if field is None:
            self._cuts = [
                _with_arrays_along(part, Cuts(most, keeps_end, _lengths_to_cut(part, most)), selected) for part in parts
            ]
        else:
            self._cuts = [Cuts(most, keeps_end, (_path_of(part, field),), alone=True) for part in parts]
        for part, cuts in zip(parts, self._cuts, strict=True):
            _check_images_stay(part, cuts)
        self._most = most
        self._parts = parts
        self._selected = selected

    def describe(self, view: View) -> str:
        if not self._cuts[0].is_plain:
            return f"truncate {[part.truncated_to for part in view.parts]}"
        several = [part.cuts_several_lengths for part in view.parts]
        return f"truncate {self._most} {several}" if any(several) else f"truncate {self._most}"

    def parts(self, inherited: Sequence[StoredDataset]) -> Sequence[StoredDataset]:
        return [TruncatedDataset(part, cuts) for part, cuts in zip(inherited, self._cuts, strict=True)]

    def cutting_first_length(self, chosen: Sequence[bool]) -> Rule:
        rule = copy.copy(self)
        rule._cuts = []
        for part, cuts, is_chosen in zip(self._parts, self._cuts, chosen, strict=True):
            if is_chosen and cuts.is_plain:
                cuts = _with_arrays_along(part, replace(cuts, lengths=cuts.lengths[:1]), self._selected)
            rule._cuts.append(cuts)
        return rule

    def apply(self, view: View, draw: Draw) -> Portions:
        return measured_again(view, draw)


def measured_again(view: View, draw: Draw) -> Portions:
    """Returns the parent's portions for a view that changes lengths, with saved costs and token shares to match."""
    whole = view.parents[0].population(draw)
    portions = list(whole.portions)
    for number, portion in enumerate(whole.portions):
        if isinstance(portion.ids, SavedIds):
            ids = portion.ids.measured_as(view.parts[number], view.description_of(number))
            portions[number] = replace(portion, ids=ids)
    if not any(portion.tokens for portion in portions):
        return portions
    # A mix by tokens draws the same samples as before, so its exact shares shrink by what is cut.
    shorter = Population([part.index for part in view.parts], portions)
    return [
        replace(portion, tokens=portion.tokens * after // before) if portion.tokens and before else portion
        for portion, before, after in zip(portions, tokens_of(whole), tokens_of(shorter), strict=True)
    ]


def _lengths_to_cut(part: StoredDataset, most: int) -> tuple[Path, ...]:
    """Returns the fields that `truncate` cuts: the length field, other stored lengths and a pair's other side."""
    summary = part.manifest.summary
    how = part.manifest.indexing
    if how.length is None or (first := find(summary.type, how.length)) is None:
        raise SettingsError(
            f"truncate needs a length field, and {part.store.url} has none. Convert with --length, or pass field=."
        )
    if not _can_be_cut(summary, first):
        raise SettingsError(
            f'truncate cannot cut "{how.length}", the length field of {part.store.url}, which is a number. Leave long '
            f'samples out with where("_length", "<=", {most}), or convert with --length naming an array or text.'
        )
    sides = [field.name for field in summary.type if _PAIRED.fullmatch(field.name) and (field.name,) in summary.fields]
    names = [*how.further_lengths, *(sides if how.length in sides else ())]
    further = [path for name in names if (path := find(summary.type, name)) and _can_be_cut(summary, path)]
    return tuple(dict.fromkeys([first, *further]))


def _check_images_stay(part: StoredDataset, cuts: Cuts) -> None:
    """Raises if the cuts could separate a sample's images from their tokens."""
    if not part.manifest.processor:
        return
    most = cuts.most
    if not cuts.is_plain:
        raise SettingsError(
            f"With field= or keep=, truncate could part the images in {part.store.url} from their tokens. Leave those "
            f'arguments out, or leave long samples out with where("_length", "<=", {most}).'
        )
    fields = part.manifest.summary.fields
    stats = fields.get((IMAGES_END,), FieldSummary()).stats
    end = int(stats.max.max()) if stats else MAX_LENGTH
    if end > most:
        raise SettingsError(
            f"truncate({most}) would cut the tokens of an image in {part.store.url}, where those reach to token "
            f'{end:,}. In its place, leave long samples out with where("_length", "<=", {most}).'
        )


def _can_be_cut(summary: Summary, path: Path) -> bool:
    """Whether the field at this path is an array with an axis, a list, text or bytes."""
    kind = type_at(summary.type, path)
    known = summary.fields.get(path, FieldSummary())
    has_axes = is_tensor(kind) and (known.largest or known.irregular)
    return bool(has_axes or pa.types.is_list(kind) or kind in (pa.string(), pa.binary()))


def _path_of(part: StoredDataset, name: str) -> Path:
    """Returns the path of the field that `truncate(field=...)` names, and raises if it cannot be cut alone."""
    summary = part.manifest.summary
    path = find(summary.type, name) if isinstance(name, str) else None
    if path is None:
        known = ", ".join(field.name for field in summary.type)
        raise SettingsError(f"truncate names {name!r:.80}, which is no field of {part.store.url}. It has: {known}.")
    for depth in range(1, len(path)):
        if pa.types.is_list(type_at(summary.type, path[:depth])):
            outer = ".".join(path[:depth])
            raise SettingsError(
                f'truncate cannot cut "{name}" alone, as it lies in the list "{outer}". Name that list.'
            )
    if not _can_be_cut(summary, path):
        raise SettingsError(f'truncate cannot cut "{name}", which has no length. Name an array, a list, text or bytes.')
    return path


def _with_arrays_along(part: StoredDataset, cuts: Cuts, selected: Sequence[Field]) -> Cuts:
    """Adds to the cuts each array that the summary shows to be as long as a cut field, such as a mask."""
    summary = part.manifest.summary
    lengths = cuts.lengths

    def goes_along(field: Field, length: Path) -> bool:
        """Whether the summary shows a field to be as long as the one at `length`."""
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
    return replace(cuts, along=along, checked=frozenset(read))
