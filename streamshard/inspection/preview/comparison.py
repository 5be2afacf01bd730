"""The four ways to batch, side by side, each with the given arguments that apply to it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.arguments import whole_number
from streamshard.errors import SettingsError
from streamshard.inspection.preview.forecast import Forecast, forecast
from streamshard.loading.order_arguments import check_order
from streamshard.loading.planner import Planner
from streamshard.order.cursor import Position
from streamshard.order.settings import Budget
from streamshard.source.source import Source

BATCHING = ("batch_size", "bucket", "max_tokens", "pack", "pack_whole")
_BATCH_SIZE = 32
_ROW = 2048


@dataclass(frozen=True, eq=False)
class Alternative:
    """`arguments` are a Dataset's, of which `assumed` were not given. It has a `forecast`, or else a `problem`."""

    name: str
    arguments: dict[str, Any]
    assumed: tuple[str, ...]
    forecast: Forecast | None = None
    problem: str | None = None


def compare(source: Source, given: dict[str, Any], epoch: int = 0) -> list[Alternative]:
    """Forecasts an epoch under each way of batching. `given` holds arguments of `check_order`."""
    if not len(source):
        raise SettingsError(f"{source.view.parts[0].store.url} has no samples, so there is nothing to plan.")
    shared = {name: value for name, value in given.items() if name not in BATCHING}
    columns = []
    for name, own in _ways(source, given, shared).items():
        assumed = tuple(key for key in ("batch_size", "max_tokens", "pack") if key in own and _differs(key, own, given))
        settings, layout = check_order(source, **shared, **own)
        try:
            found = forecast(Planner(source, settings, layout).epoch(Position(epoch)))
            columns.append(Alternative(name, own | shared, assumed, found))
        except SettingsError as error:
            columns.append(Alternative(name, own | shared, assumed, problem=str(error)))
    return columns


def _differs(name: str, own: dict[str, Any], given: dict[str, Any]) -> bool:
    return bool(own[name] != given.get(name))


def _ways(source: Source, given: dict[str, Any], shared: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What was not given is chosen so that the batches of all four hold about as many tokens."""
    size, width = given.get("batch_size", _BATCH_SIZE), whole_number(given.get("pack", _ROW), "pack")
    rows = float(np.mean(check_order(source, **shared, batch_size=size)[1].batch_sizes))
    mean = max(1.0, int(source.manifest.blocks["length_sum"].sum()) / len(source))
    if "max_tokens" in given:
        tokens = whole_number(given["max_tokens"], "max_tokens")
    else:
        tokens = _power_of_two(rows * (width if "pack" in given and "batch_size" in given else mean), round)
    if "batch_size" not in given and "max_tokens" in given:
        size = _power_of_two(tokens / mean, round)
    packed = {"batch_size": max(1, tokens // width), "pack": width}
    budget = {"max_tokens": tokens}
    if "max_tokens" not in given:
        budget["max_tokens"] = max(tokens, _power_of_two(source.population().extremes(Budget(tokens, 0))[1], math.ceil))
    for own, name in ((packed, "pack"), (budget, "max_tokens")):
        if name in given and "batch_size" in given:
            own["batch_size"] = size
    if given.get("pack_whole"):
        packed["pack_whole"] = True
    fixed = {"batch_size": size}
    return {"fixed": fixed, "bucketed": fixed | {"bucket": True}, "budget": budget, "packed": packed}


def _power_of_two(value: float, rounding: Any) -> int:
    return 1 << min(31, int(rounding(math.log2(max(1, value)))))
