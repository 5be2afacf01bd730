"""The four ways to batch, side by side, each with the given arguments that apply to it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.arguments import whole_number
from streamshard.errors import SettingsError
from streamshard.inspection.preview.forecast import Forecast, forecast
from streamshard.inspection.preview.resumption import planner_of, top_of
from streamshard.loading.order_arguments import OrderArguments, is_padded
from streamshard.order.cursor import Cursor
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
    arguments: dict[str, Any]
    assumed: tuple[str, ...]
    forecast: Forecast | None = None
    problem: str | None = None
    order: int | None = None

    @property
    def batching(self) -> dict[str, Any]:
        """The arguments that set it apart from the other ways."""
        return {name: value for name, value in self.arguments.items() if name in BATCHING}


def compare(source: Source, given: dict[str, Any], epoch: int, cursor: Cursor | None = None) -> list[Alternative]:
    """Forecasts an epoch under each way of batching. `given` holds the `OrderArguments` that were typed."""
    if not len(source):
        raise SettingsError(f"{source.view.parts[0].store.url} has no samples, so there is nothing to plan.")
    shared = {name: value for name, value in given.items() if name not in BATCHING}
    columns = []
    for name, own in _ways(source, given, shared).items():
        assumed = tuple(
            key for key in ("batch_size", "max_tokens", "pack") if key in own and own[key] != given.get(key)
        )
        arguments = OrderArguments(**shared, **own)
        if (given.keys() & own.keys()) - {"batch_size"}:
            arguments.resolve(source)  # A wrong option fails the command, and a wrong guess only its column.
        multiple = own.get("pad_to_multiple_of", 1) if is_padded(source, source.length_field) else 1
        try:
            planner = planner_of(source, arguments)
            found = forecast(planner.epoch(top_of(epoch, planner, cursor)), multiple)
            columns.append(Alternative(name, own | shared, assumed, found, order=planner.settings.order))
        except SettingsError as error:
            columns.append(Alternative(name, own | shared, assumed, problem=str(error)))
    return columns


def _ways(source: Source, given: dict[str, Any], shared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The arguments of each way to batch. Those not given are chosen so that all batches hold about as many tokens."""
    size = given.get("batch_size", _BATCH_SIZE)
    width = whole_number(given.get("pack", _ROW), "pack")
    mean_length = max(1.0, int(source.manifest.blocks["length_sum"].sum()) / len(source))
    rules = {name: given[name] for name in ("group_by", "pad_to_multiple_of", "step_lengths") if name in given}

    _, by_size = OrderArguments(**shared, batch_size=size).resolve(source)
    _, by_budget = OrderArguments(max_tokens=given.get("max_tokens")).resolve(source)
    row_length = width if "pack" in given and "batch_size" in given else mean_length
    tokens = by_budget.max_tokens or _power_of_two(float(np.mean(by_size.batch_sizes)) * row_length, round)
    if "batch_size" not in given and "max_tokens" in given:
        size = _power_of_two(tokens / mean_length, round)

    fixed = {"batch_size": size} | rules
    if "group_by" not in rules:
        fixed.pop("step_lengths", None)
    bucketed = {"batch_size": size, "bucket": True} | rules

    budget = {"max_tokens": given.get("max_tokens") or _budget_for_all(source, tokens, rules.get("pad_to_multiple_of"))}
    if "max_tokens" in given and "batch_size" in given:
        budget["batch_size"] = size

    packed = {"batch_size": max(1, tokens // width), "pack": width}
    if "pack" in given and "batch_size" in given:
        packed["batch_size"] = size
    if "pack_whole" in given:
        packed["pack_whole"] = given["pack_whole"]
    if "pack" in given and "pad_to_multiple_of" in given:
        packed["pad_to_multiple_of"] = given["pad_to_multiple_of"]
    return {"fixed": fixed, "bucketed": bucketed, "budget": budget | rules, "packed": packed}


def _budget_for_all(source: Source, tokens: int, multiple: int | None) -> int:
    """A budget of at least this many tokens, in which every sample fits."""
    _, layout = OrderArguments(max_tokens=max(tokens, multiple or 1), pad_to_multiple_of=multiple).resolve(source)
    budget = layout.budget
    assert budget
    return max(tokens, _power_of_two(np.max(source.population().extremes(budget)[1]), math.ceil))


def _power_of_two(value: float, rounding: Any) -> int:
    return 1 << min(31, int(rounding(math.log2(max(1, value)))))
