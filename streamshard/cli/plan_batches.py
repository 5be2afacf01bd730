"""`streamshard plan --batches`: what a sampler's own batches cost to read."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamshard.cli.terminal import counted, echo, echo_json, echo_wrapped
from streamshard.errors import SettingsError

if TYPE_CHECKING:
    from streamshard.inspection.preview.flags import OrderFlags
    from streamshard.source.source import Source

_HOW = "It must hold one JSON list of lists of positions, as json.dump(list(batch_sampler), file) writes."


def show_cost(source: Source, file: Path, given: OrderFlags, as_json: bool) -> None:
    """Prints the steps of an epoch of the file's batches, and what a rank reads for them."""
    from streamshard.inspection.preview.resumption import planner_of
    from streamshard.inspection.preview.sampler_cost import sampler_cost

    arguments = replace(given.with_defaults(), own_batches=True)
    planner = planner_of(source.sampled(_read_batches(file)), arguments)
    cost = sampler_cost(source, planner.epoch(planner.start()))
    if as_json:
        echo_json(asdict(cost))
        return
    rows = {
        "batches": f"{cost.batches:,}",
        "steps": f"{cost.steps:,}",
        "filler batches": f"{cost.filler:,}",
        "batches dropped": f"{cost.dropped:,}",
        "buffer": f"{cost.buffer_size / 2**20:,.1f} MiB",
        "loads a rank": f"{cost.loads:,}",
        "read by a rank": f"{cost.bytes_read / 2**20:,.1f} MiB",
        "times the dataset": f"{cost.bytes_read / cost.dataset_bytes:,.2f}",
    }
    for title, value in rows.items():
        echo(f"{title:<22} {value:>13}")
    echo()
    echo_wrapped(f"Reading is for one epoch, on the busiest of {counted(cost.measured_ranks, 'rank')} measured.", "  ")
    if cost.loads > 1:
        enough = -(-cost.buffer_to_read_once // 2**20)
        echo_wrapped(f"With --buffer-size {enough}MiB, a rank reads no block twice.", "  ")


def _read_batches(file: Path) -> list[list[Any]]:
    """The batches in a JSON file, each a list of positions."""
    try:
        batches = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"{file} is not JSON: {error}. {_HOW}") from None
    if not (isinstance(batches, list) and batches and all(isinstance(batch, list) for batch in batches)):
        raise SettingsError(f"{file} holds no batches. {_HOW}")
    return batches
