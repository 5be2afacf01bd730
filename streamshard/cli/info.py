"""`streamshard info`."""

from __future__ import annotations

import dataclasses
import json
import math
from typing import TYPE_CHECKING, Any

import click

from streamshard.cli import options

if TYPE_CHECKING:
    from streamshard.format.nested import Ints
    from streamshard.reading.source import Source

_BAR_WIDTH = 30
_STATISTICS = ("mean", "std", "min", "max")


@click.command()
@click.argument("url")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
@options.storage_options
def info(url: str, as_json: bool, storage_options: dict[str, Any] | None) -> None:
    """Show a dataset's schema, sizes, lengths and statistics."""
    from streamshard.reading import source

    facts = _facts(source.open(url, storage_options=storage_options))
    if as_json:
        click.echo(json.dumps(facts, indent=2, allow_nan=False))
    else:
        _show(url, facts)


def _facts(source: Source) -> dict[str, Any]:
    manifest = source.manifest
    return {
        "samples": manifest.samples,
        "shards": len(manifest.shards),
        "bytes": manifest.stored_bytes,
        "raw_bytes": manifest.raw_bytes,
        "fingerprint": manifest.fingerprint,
        "schema": {field.name: str(field.type) for field in source.schema},
        "length": manifest.indexing.length,
        "length_scale": manifest.indexing.length_scale,
        "index": list(manifest.indexing.fields),
        "tokenizer": dataclasses.asdict(manifest.tokenizer) if manifest.tokenizer else None,
        "lengths": _lengths(source.lengths) if len(source) else None,
        "stats": {
            name: {key: _finite(getattr(stats, key)) for key in ("count", *_STATISTICS)}
            for name, stats in source.stats.items()
        },
    }


def _lengths(lengths: Ints) -> dict[str, Any]:
    import numpy as np

    low, high = int(lengths.min()), int(lengths.max())
    starts = [low, *(1 << power for power in range(low.bit_length(), high.bit_length()))]
    ends = [*(start - 1 for start in starts[1:]), high]
    counts = np.diff([0, *(np.count_nonzero(lengths <= end) for end in ends)]).tolist()
    median, p99 = np.percentile(lengths, [50, 99], method="inverted_cdf").tolist()
    return {
        "total": int(lengths.sum()),
        "mean": float(lengths.mean()),
        "min": low,
        "median": int(median),
        "p99": int(p99),
        "max": high,
        "histogram": [
            {"min": start, "max": end, "samples": count} for start, end, count in zip(starts, ends, counts, strict=True)
        ],
    }


def _finite(value: Any) -> Any:
    """Plain numbers, with None for those that strict JSON cannot spell."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return value if math.isfinite(value) else None


def _show(url: str, facts: dict[str, Any]) -> None:
    from rich.console import Console
    from rich.filesize import decimal
    from rich.table import Column, Table

    # Without markup, so that "[x]" in a name is shown as it is.
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200

    def show(headers: list[str], rows: list[list[str]], numbers: range = range(0)) -> None:
        columns = [
            Column(header, justify="right" if place in numbers else "left", overflow="fold")
            for place, header in enumerate(headers)
        ]
        table = Table(*columns, box=None, pad_edge=False, show_header=any(headers))
        for row in rows:
            table.add_row(*row)
        if rows:
            console.print(table)
            console.print()

    overview = [
        ["dataset", url],
        ["samples", f"{facts['samples']:,}"],
        ["shards", f"{facts['shards']:,}"],
        ["size", f"{decimal(facts['bytes'])} ({decimal(facts['raw_bytes'])} before compression)"],
        ["fingerprint", facts["fingerprint"]],
    ]
    if made := facts["tokenizer"]:
        end = "no end token" if made["eos"] is None else f"end token {made['eos']}"
        overview.append(["tokenizer", f"{made['name']} ({made['vocabulary']:,} ids, {end})"])
    if facts["index"]:
        overview.append(["index", ", ".join(facts["index"])])
    lengths = facts["lengths"] if facts["length"] else None
    if lengths:
        figures = ", ".join(f"{key} {lengths[key]:,}" for key in ("min", "median", "p99", "max", "total"))
        scale = f" times {facts['length_scale']:g}" if facts["length_scale"] else ""
        overview.append(["length", f"{facts['length']}{scale}: {figures}"])
    show(["", ""], overview)
    show(["field", "type"], [[name, type] for name, type in facts["schema"].items()])
    if lengths:
        most = max(bin["samples"] for bin in lengths["histogram"])
        bars = [
            [f"{bin['min']:,} - {bin['max']:,}", f"{bin['samples']:,}", "#" * -(-_BAR_WIDTH * bin["samples"] // most)]
            for bin in lengths["histogram"]
        ]
        show(["length", "samples", ""], bars, range(2))
    statistics = [[name, *(_brief(stats[key]) for key in _STATISTICS)] for name, stats in facts["stats"].items()]
    show(["field", *_STATISTICS], statistics, range(1, 5))


def _brief(value: Any) -> str:
    """A number, or the span of a field's per-feature numbers."""
    if not isinstance(value, list):
        return "-" if value is None else f"{value:.6g}"
    while value and isinstance(value[0], list):
        value = [item for inner in value for item in inner]
    known = [item for item in value if item is not None]
    return " to ".join(dict.fromkeys(map(_brief, (min(known), max(known))))) if known else "-"
