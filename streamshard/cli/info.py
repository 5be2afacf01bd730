"""`streamshard info`."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

import click
from rich.filesize import decimal

from streamshard.cli import options
from streamshard.cli.terminal import counted, echo, echo_json, echo_table

_BAR_WIDTH = 16
_MOST_FIELDS = 40
_MOST_VALUES = 12
_LONGEST_VALUE = 60
_STATISTICS = ("mean", "std", "min", "max")
_PERCENTILES = ("min", "p1", "p25", "median", "p75", "p90", "p99", "max")
Facts = dict[str, Any]


@click.command()
@click.argument("url")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, for scripts.")
@click.option("--all", "everything", is_flag=True, help="Show every field and class, however many there are.")
@options.storage
def info(url: str, as_json: bool, everything: bool, storage_options: dict[str, Any] | None) -> None:
    """Show a dataset's schema, sizes, lengths, classes and statistics."""
    from streamshard.inspection.info import facts_of
    from streamshard.source import source

    (stored,) = source.open(url, storage_options=storage_options).view.parts
    facts = facts_of(stored)
    if as_json:
        echo_json(facts)
        return
    echo_table(None, _summary(stored.store.url, facts))
    most_fields = None if everything else _MOST_FIELDS
    most_values = None if everything else _MOST_VALUES
    _show_fields(facts["fields"], most_fields)
    if facts["length"] and facts["lengths"]:
        _show_lengths(facts["lengths"], facts["samples"])
    for name, counts in facts["counts"].items():
        _show_classes(name, counts, facts["samples"], most_values)
    rows = [[name, *(_brief(one["overall"][key]) for key in _STATISTICS)] for name, one in facts["stats"].items()]
    _section(["field", *_STATISTICS], rows, range(1, 5), most_fields)


def _summary(url: str, facts: Facts) -> list[list[str]]:
    """The rows of the first table, each a title and its value."""

    def measure(name: str) -> str:
        if facts["length_scale"] and name not in facts["unscaled"]:
            return f"{name} times {facts['length_scale']:g}"
        return name

    size = f"{decimal(facts['bytes'])} in {counted(facts['shards'], 'shard')} and {counted(facts['blocks'], 'block')}"
    rows = [["dataset", url], ["samples", f"{facts['samples']:,}"], ["size", size]]
    if limit := facts.get("limit"):
        rows.append(["first look", f"made with --limit {limit}"])
    if facts["compression"]:
        rows.append(["compression", f"{facts['compression']:.2f} to 1, on {decimal(facts['raw_bytes'])} of samples"])
    rows.append(["fingerprint", facts["fingerprint"]])
    if made := facts["tokenizer"]:
        last = made["after"][-1] if made["after"] else made["eos"]
        end = "no end token" if last is None else f"end token {last}"
        rows.append(["tokenizer", f"{made['name']} ({made['vocabulary']:,} ids, {end})"])
        if made["before"] or made["after"]:
            rows.append(["framing", " ".join(map(str, [*made["before"], "...", *made["after"]]))])
    if facts["index"]:
        rows.append(["index", ", ".join(facts["index"])])
    if stays := facts.get("in_place"):
        rows.append(["in place", f"{', '.join(stays['fields'])} ({decimal(stays['bytes'])}) in {stays['inputs']}"])
    for group in facts["groups"][bool(stays) :]:
        held = ", ".join(group["fields"]) or f"the index of {', '.join(group['index'])}"
        rows.append(["added" if group["added"] else "apart", f"{held} ({decimal(group['bytes'])})"])
    if facts["length"] and (lengths := facts["lengths"]):
        rows.append(["length", f"{measure(facts['length'])}: {lengths['total']:,} in all, mean {lengths['mean']:,.1f}"])
    if facts["further_lengths"]:
        rows.append(["more lengths", ", ".join(map(measure, facts["further_lengths"]))])
    return rows


def _show_fields(fields: Sequence[Facts], most: int | None) -> None:
    """Prints the table of the fields, with each one's type, shape and count of nulls."""

    def shape(axes: Sequence[Sequence[int]] | None) -> str:
        return f"[{', '.join(str(low) if low == high else f'{low}..{high}' for low, high in axes)}]" if axes else ""

    rows = [
        [one["name"], one["type"] + shape(one["shape"]), f"{one['nulls']:,}" if one["nulls"] else ""] for one in fields
    ]
    _section(["field", "type", "nulls" if any(row[2] for row in rows) else ""], rows, [2], most)


def _show_lengths(lengths: Facts, samples: int) -> None:
    """Prints the histogram of the samples' lengths."""
    bins: list[Facts] = []
    for one in lengths["histogram"]:
        if bins and not bins[-1]["samples"] and not one["samples"]:
            bins[-1] = bins[-1] | {"max": one["max"]}  # Empty bins that touch are shown as one.
        else:
            bins.append(one)
    names = [f"{one['min']:,}" if one["min"] == one["max"] else f"{one['min']:,} - {one['max']:,}" for one in bins]
    rows = [[name, *bar] for name, bar in zip(names, _bars(bins, samples), strict=True)]
    _section(["length", "samples", "share", ""], rows, range(3))
    figures = {key: f"{lengths[key]:,}" for key in _PERCENTILES}
    if sum(len(figure) + 2 for figure in figures.values()) <= 76:
        _section(list(figures), [list(figures.values())], range(len(figures)))
    else:
        _section(["", "length"], list(figures.items()), [1])
    _note_if_estimated("Lengths", lengths)


def _show_classes(field: str, counts: Facts, samples: int, most: int | None) -> None:
    """Prints how many samples have each value of a field."""

    def spelt(one: Facts) -> str:
        text = str(one["value"]) or '""'
        text = text if one["name"] is None else f"{text} {one['name']}"
        return text if most is None or len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."

    values = counts["values"]
    rows = [[spelt(one), *bar] for one, bar in zip(values, _bars(values, samples), strict=True)]
    rest = f", the rarest with {counted(values[-1]['samples'], 'sample')}"
    _section([field, "samples", "share", ""], rows, [1, 2], most, rest)
    _note_if_estimated("Counts", counts)


def _bars(counts: Sequence[Facts], samples: int) -> list[list[str]]:
    """For each count, the cells of its number, its share and its bar."""
    sizes = [one["samples"] for one in counts]
    most = max(1, *sizes)
    return [[f"{size:,}", f"{size / samples:.1%}", "#" * math.ceil(_BAR_WIDTH * size / most)] for size in sizes]


def _section(
    headers: list[str], rows: Sequence[Sequence[str]], right: Collection[int], most: int | None = None, rest: str = ""
) -> None:
    """Prints a table of at most `most` rows, and says how many more there are, followed by `rest`."""
    if rows:
        echo()
        echo_table(headers, rows[:most], right)
    if most is not None and len(rows) > most:
        echo(f"... and {len(rows) - most:,} more{rest}; --all shows them.")


def _note_if_estimated(what: str, figures: Facts) -> None:
    """Prints that these figures come from a sample of the dataset, if they do."""
    if not figures["exact"]:
        echo(f"{what} are estimated from a sample of {figures['measured']:,}, spread over the dataset.")


def _brief(value: float | None) -> str:
    """A statistic with about four digits, or "-" for none."""
    if value is None:
        return "-"
    return f"{value:.0f}" if 1e4 <= abs(value) < 1e10 else f"{value:.4g}"
