"""The arguments that decide an order: from a user's words to the `Settings` and `Layout` of a plan, and back."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

from streamshard.arguments import one_of, switch, whole_number
from streamshard.errors import SettingsError
from streamshard.format.nested import find
from streamshard.loading.pack_whole import is_packed_whole
from streamshard.order.cursor import MAX_RANKS
from streamshard.order.settings import LENGTH, NEWEST_ORDER, SOURCE, STEP_LENGTHS, TAILS, Layout, Limit, Settings
from streamshard.source.phase import Phase
from streamshard.source.source import Source
from streamshard.storage.sizes import parse_size


@dataclass(frozen=True, kw_only=True)
class OrderArguments:
    """The arguments of a Dataset that decide its order, as the user gave them. `Dataset` says what each means.

    A Dataset or a command makes one, a recipe's phases change it, and a planner calls `resolve`. `own_batches` says
    that the source has a sampler's batches, and `collated_rows` that a function of the user's lays out packed rows.
    """

    world_size: int = 1
    virtual_ranks: int | None = None
    batch_size: int | Sequence[int] | None = None
    max_tokens: int | Mapping[str, int] | None = None
    pack: int | None = None
    pack_whole: bool | None = None
    bucket: bool = False
    group_by: str | None = None
    step_lengths: str | None = None
    pad_to_multiple_of: int | None = None
    shuffle: bool = True
    seed: int = 0
    order: int | None = None
    buffer_size: int | str | None = None
    tail: str = "even"
    own_batches: bool = False
    collated_rows: bool = False

    @property
    def batched(self) -> bool:
        """Whether a step is a batch, and not a single sample."""
        return self.batch_size is not None or self.max_tokens is not None or self.own_batches

    @property
    def bucketed(self) -> bool:
        """Whether samples of like length are batched together, as they always are under a budget."""
        return switch(self.bucket, "bucket") or self.max_tokens is not None

    @property
    def multiple(self) -> int:
        """What padded axes round up to."""
        if self.pad_to_multiple_of is None:
            return 1
        return whole_number(self.pad_to_multiple_of, "pad_to_multiple_of", most=2**20)

    def in_phase(self, phase: Phase) -> OrderArguments:
        """These arguments, with those that a recipe's phase sets in their place."""
        return replace(self, **phase.batching)

    def resolve(self, source: Source) -> tuple[Settings, Layout]:
        """Checks the arguments against one another and the source. Those left to a cursor stay 0 or None."""
        settings = Settings(
            seed=whole_number(self.seed, "seed", -(2**63), 2**64 - 1) % 2**64,
            shuffle=switch(self.shuffle, "shuffle"),
            bucket=self.bucketed,
            tail=one_of(self.tail, "tail", TAILS),
            pack=0 if self.pack is None else whole_number(self.pack, "pack", most=2**31 - 1),
            pack_whole=None if self.pack_whole is None else switch(self.pack_whole, "pack_whole"),
        )
        self._check_combination(settings)
        layout = self._layout(source)
        return replace(settings, order=self._order_version(source, layout)), layout

    def _check_combination(self, settings: Settings) -> None:
        """Raises if an argument lacks another that it needs, or comes with one that it excludes."""
        for name in ("batch_size", "max_tokens", "pack", "bucket", "group_by"):
            is_given = getattr(self, name) is not None and (name != "bucket" or settings.bucket)
            if is_given and self.own_batches:
                raise SettingsError(
                    f"This source has a sampler's own batches, which {name} would take apart. Leave {name} out, or "
                    "give sampled a sampler of single positions."
                )
        if settings.bucket and not self.batched:
            raise SettingsError("bucket=True needs batch_size or max_tokens.")
        if settings.pack and (self.batch_size is None or settings.bucket):
            raise SettingsError(
                "pack needs batch_size, the rows in a batch, and goes with neither bucket nor max_tokens."
            )
        if settings.pack_whole and not settings.pack:
            raise SettingsError("pack_whole=True needs pack, the tokens in a row.")
        if self.pad_to_multiple_of is not None and (settings.pack % self.multiple or not self.batched):
            raise SettingsError("pad_to_multiple_of needs batch_size or max_tokens, and must divide pack.")
        if self.group_by is not None and (settings.pack or not self.batched):
            raise SettingsError("group_by needs batch_size or max_tokens, and does not go with pack.")
        if self.step_lengths is not None and not (settings.shuffle and (settings.bucket or self.group_by)):
            raise SettingsError("step_lengths needs shuffled batches with bucket=True, max_tokens or group_by.")

    def _layout(self, source: Source) -> Layout:
        """The ranks, batch sizes, budgets and buffer that these arguments ask for, checked against the source."""
        world_size = whole_number(self.world_size, "world_size", most=MAX_RANKS)
        limits = () if self.max_tokens is None else _limits(source, self.max_tokens, self.multiple)
        budget = next((limit.most for limit in limits if limit.name == LENGTH), 0)
        if self.group_by is not None:
            _check_group_by(source, self.group_by)
        layout = Layout(
            world_size,
            batch_sizes=self._batch_sizes(world_size),
            max_tokens=budget,
            buffer_size=0 if self.buffer_size is None else parse_size(self.buffer_size, "buffer_size"),
            limits=() if limits == (Limit(LENGTH, budget),) else limits,
            group_by=self.group_by or "",
        )
        layout = replace(layout, replacements=len(source.view.replaced_among(layout.index_fields)))
        if self.step_lengths is None:
            return layout
        step_lengths = one_of(self.step_lengths, "step_lengths", STEP_LENGTHS)
        is_default = step_lengths == layout.default_step_lengths(self.bucketed)
        return layout if is_default else replace(layout, step_lengths=step_lengths)

    def _batch_sizes(self, world_size: int) -> tuple[int, ...]:
        """The rows in the batch of each virtual rank, or 0 for no limit."""
        ranks = world_size
        if self.virtual_ranks is not None:
            ranks = whole_number(self.virtual_ranks, "virtual_ranks", most=MAX_RANKS)
        if ranks % world_size:
            raise SettingsError(f"virtual_ranks={ranks} must be a multiple of the world size, {world_size}.")
        rows_vary = self.max_tokens is not None or self.group_by is not None
        if self.batch_size is None:
            return (0 if rows_vary else 1,) * ranks
        if not isinstance(self.batch_size, Iterable) or isinstance(self.batch_size, str | bytes | Mapping | Set):
            return (whole_number(self.batch_size, "batch_size"),) * ranks
        sizes = tuple(whole_number(size, "Each batch_size") for size in self.batch_size)
        if len(sizes) != ranks:
            counted_by = "the world size" if self.virtual_ranks is None else "virtual_ranks"
            raise SettingsError(
                f"batch_size lists {len(sizes)} sizes, but {counted_by} is {ranks}. Give one for each rank."
            )
        if rows_vary and len(set(sizes)) > 1:
            warnings.warn(
                f"Under max_tokens or group_by all ranks have one row limit, the smallest given: {min(sizes)}.",
                stacklevel=5,
            )
        return sizes

    def _order_version(self, source: Source, layout: Layout) -> int:
        """The version that was asked for or that a setting needs, or 0 if any will do."""
        several_lengths = all(part.manifest.indexing.further_lengths for part in source.view.parts)
        needs_order_2 = {
            "step_lengths": self.step_lengths is not None,
            "group_by": self.group_by is not None,
            "pad_to_multiple_of": self.pad_to_multiple_of is not None,
            "A budget for several lengths": bool(layout.limits),
            "Bucketing by several lengths": self.bucketed and several_lengths,
            "A batch sampler": self.own_batches,
            "This view": source.view.needs_order_2,
        }
        asked = 0 if self.order is None else whole_number(self.order, "order", 1, NEWEST_ORDER)
        for feature, is_used in needs_order_2.items():
            if is_used and asked == 1:
                raise SettingsError(f"{feature} needs order 2. Leave out order=1.")
        return 2 if any(needs_order_2.values()) else asked


def settings_arguments(settings: Settings, source: Source) -> dict[str, Any]:
    """The arguments with which a Dataset of this source has these settings."""
    always = {"seed": settings.seed, "shuffle": settings.shuffle, "tail": settings.tail}
    optional = {"bucket": settings.bucket, "pack": settings.pack, "pack_whole": settings.pack_whole}
    arguments = always | {name: value for name, value in optional.items() if value}
    is_cut = settings.pack and not settings.pack_whole and not settings.whole_parts
    if is_cut and any(is_packed_whole(source, part, settings.pack, None) for part in range(len(source.view.parts))):
        arguments["pack_whole"] = False
    return arguments | {"order": settings.order}


def layout_arguments(layout: Layout, source: Source | None) -> dict[str, Any]:
    """The arguments with which a Dataset of this source has this layout."""
    sizes = layout.batch_sizes
    limits = layout.budget.each_limit if layout.budget else ()
    # A plain number would bound every stored length.
    by_name = [limit.name for limit in limits] != [LENGTH] or (source is not None and _further_lengths(source))
    multiple = max((limit.multiple for limit in limits), default=1)
    arguments = {
        "world_size": layout.world_size,
        "virtual_ranks": layout.virtual_ranks * (layout.microsteps > 1),
        "batch_size": list(sizes) if len(set(sizes)) > 1 else sizes[0],
        "max_tokens": {limit.name: limit.most for limit in limits} if by_name else layout.max_tokens,
        "pad_to_multiple_of": multiple * (multiple > 1),
        "buffer_size": layout.buffer_size,
        "group_by": layout.group_by,
        "step_lengths": layout.step_lengths,
    }
    return {name: value for name, value in arguments.items() if value}


def describe_layout(layout: Layout, source: Source) -> str:
    """A layout as a Dataset's arguments in text, such as "world_size=2, batch_size=8"."""
    return ", ".join(f"{name}={value}" for name, value in layout_arguments(layout, source).items())


def is_padded(source: Source, name: str | None) -> bool:
    """Whether this length is that of an array whose size varies. A number, such as a duration, counts as it is."""
    summaries = [part.manifest.summary for part in source.view.parts]
    fields = filter(None, (one.fields.get(find(one.type, name or "") or ()) for one in summaries))
    return len({size[:1] for field in fields for size in (field.smallest, field.largest)}) > 1


def _further_lengths(source: Source) -> list[str]:
    """The stored lengths besides the first that all of the source's datasets have."""
    first, *others = (part.manifest.indexing.further_lengths for part in source.view.parts)
    return [name for name in first if all(name in one for one in others)]


def _limits(source: Source, max_tokens: int | Mapping[str, int], multiple: int) -> tuple[Limit, ...]:
    """The budgets that `max_tokens` sets, in order of name. The first stored length is always called "_length"."""
    indexes = [part.manifest.index_fields for part in source.view.parts]
    further = _further_lengths(source)
    indexed = [name for name in indexes[0] if all(name in one for one in indexes)]
    if not isinstance(max_tokens, Mapping):
        max_tokens = dict.fromkeys([LENGTH, *further], whole_number(max_tokens, "max_tokens"))
    limits: dict[str, Limit] = {}
    for name, most in max_tokens.items():
        first = name == LENGTH or (name is not None and name == source.length_field)
        if not (first or name in further or name in indexed):
            known = ", ".join(dict.fromkeys([source.length_field or LENGTH, *further, *indexed]))
            raise SettingsError(
                f"max_tokens names {name!r}, which is neither a stored length nor an index field. Those are: {known}. "
                f"Convert with --length {name} beside the others."
            )
        step = multiple if is_padded(source, source.length_field if first else name) else 1
        limit = Limit(LENGTH if first else name, whole_number(most, f"max_tokens[{name!r}]"), step)
        if limit.most < limit.multiple or limits.setdefault(limit.name, limit) != limit:
            raise SettingsError(f"max_tokens needs one budget for {name!r}, of at least pad_to_multiple_of.")
    if not limits:
        raise SettingsError('max_tokens is empty. Give a number, or a budget by length such as {"tokens": 4096}.')
    return tuple(sorted(limits.values()))


def _check_group_by(source: Source, name: object) -> None:
    """Raises unless the name is "_source" or an index field of each of the source's datasets."""
    for part in source.view.parts:
        if not isinstance(name, str) or name not in (SOURCE, *part.manifest.index_fields):
            known = ", ".join([SOURCE, *part.manifest.index_fields])
            raise SettingsError(
                f"group_by takes one index field, and {name!r} is not in the index of {part.store.url}, which has: "
                f"{known}. Convert with --index {name}, or give the Writer index=[{name!r}]."
            )
