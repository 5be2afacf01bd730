"""`Source.windows`: each sample with some of its neighbours, and the fields that such samples have."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

import numpy as np
import pyarrow as pa

from streamshard.arguments import switch, whole_number
from streamshard.batching.fields import Field, Fields
from streamshard.batching.keys import VALID
from streamshard.errors import SettingsError
from streamshard.format.nested import find
from streamshard.order.id_set import AT_ONCE, Bools
from streamshard.source.catalog import Catalog
from streamshard.source.episodes import Windowing, centres_of, episode_starts
from streamshard.source.views.filter import Filter
from streamshard.source.views.view import View

MAX_OFFSET = 1 << 16  # Also the most offsets that a field may have.
_EXAMPLE = 'such as {"image": [-1, 0], "action": range(16)}'


class Windowed(Filter):
    """Gives its parts windows, and keeps the samples that `stride` and `whole` choose."""

    needs_order_2 = True
    narrows = False
    empty = "No sample is left by stride and whole=True. Use nearer offsets, a smaller stride or whole=False."

    def __init__(
        self, offsets: Mapping[str, Iterable[int]], by: str | None, stride: int, whole: bool, fields: Sequence[Field]
    ) -> None:
        if not isinstance(offsets, Mapping) or not offsets:
            raise SettingsError(f"windows takes a dict of offsets by field, {_EXAMPLE}, not {offsets!r:.80}.")
        if not isinstance(by, str | None):
            raise SettingsError(f"windows takes as `by` the name of an index field, or None, not {by!r:.80}.")
        known = {field.name: field for field in fields}
        for name in offsets:
            if name not in known:
                raise SettingsError(
                    f"windows names {name!r}, which is no field. The fields are: {', '.join(known)}. A nested field "
                    "needs select() first."
                )
            if name + VALID in known:
                raise SettingsError(
                    f'Windows need the key "{name}{VALID}", which is also a field. Leave it out with select(). If this '
                    "view has windows already, name all fields in one call."
                )
        self._offsets = {known[name].path: _checked_offsets(name, own) for name, own in offsets.items()}
        self._by = by
        self.reads = [by] if by else []
        self._stride = whole_number(stride, "stride")
        self._whole = switch(whole, "whole")

    def windows(self, view: View) -> Sequence[Windowing | None]:
        if any(super().windows(view)):
            raise SettingsError("This view has windows already. Name all fields in one call of windows().")
        return [Windowing(self._offsets, self._by, episode_starts(part, self._by)) for part in view.parts]

    def describe(self, view: View) -> str:
        values = [part.column_digest(self._by) for part in view.parts if self._by]
        return f"windows {view.windows} {self._stride} {self._whole} {values}"

    def passing(self, view: View, part: int) -> Iterator[Bools]:
        """Marks the samples that lie on the stride, and under `whole` have all their neighbours in the episode."""
        windowing = view.windows[part]
        assert windowing
        reach = windowing.reach if self._whole else (0,)
        samples = view.parts[part].manifest.samples
        for start in range(0, samples, AT_ONCE):
            end = min(start + AT_ONCE, samples)
            if self._stride == 1 and not self._whole:
                yield np.ones(end - start, bool)
                continue
            ids, first, last = centres_of(windowing.starts, np.arange(start, end)).T
            on_stride = (ids - first) % self._stride == 0
            in_episode = (ids + reach[0] >= first) & (ids + reach[-1] <= last)
            yield on_stride & in_episode


def _checked_offsets(name: str, given: Iterable[int]) -> tuple[int, ...]:
    """A field's offsets as whole numbers within the limits."""
    is_sequence = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping | Set)
    has_axes = getattr(given, "ndim", None) != 0
    offsets = list(itertools.islice(given, MAX_OFFSET + 1)) if is_sequence and has_axes else []
    if not 0 < len(offsets) <= MAX_OFFSET:
        raise SettingsError(
            f"The window of {name!r} must be a list of 1 to {MAX_OFFSET:,} offsets, such as [-1, 0] or range(16), "
            f"not {given!r:.80}."
        )
    return tuple(whole_number(one, f"Each offset of {name!r}", -MAX_OFFSET, MAX_OFFSET) for one in offsets)


def stored_names(catalog: Catalog, names: Sequence[str] | None) -> Sequence[str] | None:
    """Maps selected names to stored fields: the `_valid` key of a window stands for that window's field."""
    windowing = catalog.windows[0]
    if names is None or windowing is None:
        return names
    kind = catalog.summary_of(0).type

    def has_window(name: str) -> bool:
        return bool(windowing.offsets_at(find(kind, name)))

    def stored_name(name: str) -> str:
        stem = name.removesuffix(VALID)
        return stem if has_window(stem) and not has_window(name) else name

    return [stored_name(name) for name in names]


def with_windows(catalog: Catalog, fields: tuple[Field, ...]) -> tuple[Field, ...]:
    """The fields as they are delivered: each that has a window with a new axis, and followed by its `_valid`."""
    if not any(catalog.windows):
        return fields
    delivered = []
    for field in fields:
        offsets, *others = {one.offsets_at(field.path) if one else () for one in catalog.windows}
        if others:
            raise SettingsError(
                f"The sources of this mix have different windows of {field.name!r}. Give them all the same offsets."
            )
        delivered += _window_fields(field, offsets) if offsets else [field]
    return Fields(delivered)


def _window_fields(field: Field, offsets: tuple[int, ...]) -> list[Field]:
    """The field as a window, and the mask of its valid neighbours."""
    if field.ragged:
        raise SettingsError(
            f"The shape of {field.name!r} differs between samples, so they do not stack into a window. Store it in "
            "one shape or as encoded files, or leave it out of windows()."
        )
    stored = replace(field, narrow=None)  # It gets a column of its own, and no place in a matrix.
    shape = () if field.dtype is None else (len(offsets), *field.shape)
    window = Field(field.name, field.path, pa.list_(field.type), field.dtype, shape, parsed=field.parsed)
    valid = Field(field.name + VALID, field.path, pa.list_(pa.bool_()), np.dtype(bool), (len(offsets),))
    return [replace(one, window_of=stored, offsets=offsets) for one in (window, valid)]
