"""The comparison of the ways to batch, as text for a terminal of 80 columns."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from streamshard.cli.order_options import DEFAULTS
from streamshard.cli.terminal import as_arguments, counted, printable, wrapped

if TYPE_CHECKING:
    from streamshard.inspection.preview.comparison import Alternative

_COUNT, _SHARE = "{:,.0f}".format, "{:.1%}".format
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "steps": ("steps", _COUNT),
    "samples_per_batch": ("samples a batch", "{:,.1f}".format),
    "tokens_per_batch": ("tokens a batch", _COUNT),
    "largest_batch": ("largest batch, padded", _COUNT),
    "padding": ("padding", _SHARE),
    "fill": ("fill", _SHARE),
    "cut": ("short samples cut", _SHARE),
    "rank_balance": ("rank balance", _SHARE),
    "shuffle_quality": ("shuffle quality", "{:.0%}".format),
    "memory_bytes": ("memory a rank, about", lambda size: f"{size / 2**20:,.1f} MiB"),
    "filler": ("filler batches", _COUNT),
    "dropped": ("rows dropped", _COUNT),
}
_ONLY_IF_ANY = ("filler", "dropped")


def label_of(column: Alternative) -> str:
    from streamshard.inspection.preview.comparison import BATCHING

    return f"{column.name}: {as_arguments({key: one for key, one in column.arguments.items() if key in BATCHING})}"


def comparison_text(samples: int, epoch: int, columns: list[Alternative]) -> str:
    from streamshard.inspection.preview.comparison import BATCHING

    shared = DEFAULTS | {k: v for k, v in columns[0].arguments.items() if k not in BATCHING}
    rows = [["", *(column.name for column in columns)]]
    for name in BATCHING:
        if name != "bucket" and any(name in column.arguments for column in columns):
            rows.append([name, *(_setting(column, name) for column in columns)])
    rows.append([""] * len(rows[0]))
    for name, (title, form) in _ROWS.items():
        values = [getattr(column.forecast.figures, name) if column.forecast else None for column in columns]
        if any(value is not None and (value or name not in _ONLY_IF_ANY) for value in values):
            rows.append([title, *("-" if value is None else form(value) for value in values)])
    table = (f"{title:<22}{''.join(f' {cell:>13}' for cell in cells)}".rstrip() for title, *cells in rows)
    notes = [
        "* Not given, so chosen to make the batches alike in size." * any(column.assumed for column in columns),
        "Rank balance is the mean rank's padded tokens over the busiest's, step by step.",
        "Shuffle quality is a batch's spread over the dataset; a full shuffle has 100%.",
        *(label_of(column) for column in columns if isinstance(column.arguments.get("max_tokens"), dict)),
        *map(_note, columns),
    ]
    head = wrapped(f"Epoch {epoch} of {samples:,} samples, with {as_arguments(shared)}")
    return "\n".join([head, "", *table, "", *(wrapped(note, "  ") for note in notes if note)])


def _setting(column: Alternative, name: str) -> str:
    value = column.arguments.get(name)
    if value is None or value is True:
        return "yes" if value else "-"
    if isinstance(value, list | dict):
        return "by rank" if isinstance(value, list) else "by length"
    return printable(value) if isinstance(value, str) else f"{'*' * (name in column.assumed)}{value:,}"


def _note(column: Alternative) -> str:
    if column.forecast is None:
        return f"{column.name.capitalize()} cannot work: {column.problem}"
    figures = column.forecast.figures
    sample = f"{figures.measured_steps:,} steps of {counted(figures.measured_ranks, 'rank')}"
    return f"{column.name.capitalize()}: steps are exact; the rest is from {sample}." * figures.sampled
