"""The four ways to batch, side by side, each with the given arguments that apply to it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from streamshard.arguments import whole_number
from streamshard.errors import SettingsError
from streamshard.inspection.preview.flags import OrderFlags
from streamshard.inspection.preview.forecast import Forecast, forecast
from streamshard.inspection.preview.resumption import planner_of, top_of
from streamshard.loading.order_arguments import OrderArguments, is_padded
from streamshard.order.cursor import Cursor
from streamshard.source.phase import SIZE_ARGUMENTS
from streamshard.source.source import Source

BATCHING = (
    "batch_size",
    "bucket",
    "max_tokens",
    "pack",
    "pack_whole",
    "group_by",
    "pad_to_multiple_of",
    "step_lengths",
)
_BATCH_SIZE = 32
_ROW = 2048


@dataclass(frozen=True, eq=False)
class Alternative:
    """One way to batch, with a `forecast` or else a `problem`. Of its Dataset `arguments`, some were `assumed`."""

    name: str
    arguments: OrderFlags
    assumed: tuple[str, ...]
    forecast: Forecast | None = None
    problem: str | None = None
    order: int | None = None

    @property
    def batching(self) -> dict[str, Any]:
        """The arguments that set it apart from the other ways."""
        flags = self.arguments.as_dict()
        return {name: flags[name] for name in BATCHING if name in flags}


def compare(source: Source, given: OrderFlags, epoch: int, cursor: Cursor | None = None) -> list[Alternative]:
    """Forecasts an epoch under each way of batching, with those of the `given` flags that apply to it."""
    if not len(source):
        raise SettingsError(f"{source.view.parts[0].store.url} has no samples, so there is nothing to plan.")
    shared = replace(given, **dict.fromkeys(BATCHING))
    columns = []
    for name, own in _ways_to_batch(source, given, shared).items():
        assumed = tuple(size for size in SIZE_ARGUMENTS if getattr(own, size) not in (None, getattr(given, size)))
        flags = shared.overridden_by(own)
        arguments = flags.with_defaults()
        if (given.as_dict().keys() & own.as_dict().keys()) - {"batch_size"}:
            arguments.resolve(source)  # A wrong option fails the command, and a wrong guess only its column.
        multiple = (own.pad_to_multiple_of or 1) if is_padded(source, source.length_field) else 1
        try:
            planner = planner_of(source, arguments)
            found = forecast(planner.epoch(top_of(epoch, planner, cursor)), multiple)
            columns.append(Alternative(name, flags, assumed, found, order=planner.settings.order))
        except SettingsError as error:
            columns.append(Alternative(name, flags, assumed, problem=str(error)))
    return columns


def _ways_to_batch(source: Source, given: OrderFlags, shared: OrderFlags) -> dict[str, OrderFlags]:
    """The flags of each way to batch. Those not given are chosen so that all batches hold about as many tokens."""
    size = _BATCH_SIZE if given.batch_size is None else given.batch_size
    width = _ROW if given.pack is None else whole_number(given.pack, "pack")
    mean_length = max(1.0, int(source.manifest.blocks["length_sum"].sum()) / len(source))
    multiple = given.pad_to_multiple_of
    rules = OrderFlags(group_by=given.group_by, pad_to_multiple_of=multiple, step_lengths=given.step_lengths)

    _, by_size = replace(shared, batch_size=size).with_defaults().resolve(source)
    _, by_budget = OrderArguments(max_tokens=given.max_tokens).resolve(source)
    has_packed_rows = given.pack is not None and given.batch_size is not None
    row_length = width if has_packed_rows else mean_length
    tokens = by_budget.max_tokens or _power_of_two(float(np.mean(by_size.batch_sizes)) * row_length, round)
    if given.batch_size is None and given.max_tokens is not None:
        size = _power_of_two(tokens / mean_length, round)

    fixed = replace(rules, batch_size=size, step_lengths=None if given.group_by is None else given.step_lengths)
    bucketed = replace(rules, batch_size=size, bucket=True)
    if given.max_tokens is None:
        budget = replace(rules, max_tokens=_budget_for_all(source, tokens, multiple))
    else:
        budget = replace(rules, max_tokens=given.max_tokens, batch_size=given.batch_size)
    packed = OrderFlags(
        batch_size=size if has_packed_rows else max(1, tokens // width),
        pack=width,
        pack_whole=given.pack_whole,
        pad_to_multiple_of=None if given.pack is None else multiple,
    )
    return {"fixed": fixed, "bucketed": bucketed, "budget": budget, "packed": packed}


def _budget_for_all(source: Source, tokens: int, multiple: int | None) -> int:
    """A budget of at least this many tokens, in which every sample fits."""
    _, layout = OrderArguments(max_tokens=max(tokens, multiple or 1), pad_to_multiple_of=multiple).resolve(source)
    budget = layout.budget
    assert budget
    return max(tokens, _power_of_two(np.max(source.population().extremes(budget)[1]), math.ceil))


def _power_of_two(value: float, rounding: Any) -> int:
    """A power of two near the value, with its exponent rounded by `rounding`."""
    return 1 << min(31, int(rounding(math.log2(max(1, value)))))
