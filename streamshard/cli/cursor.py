"""`streamshard cursor`."""

from __future__ import annotations

import itertools
import json
from typing import Any

import click

from streamshard.cli import options, recipes
from streamshard.cli.terminal import as_arguments, counted, echo, echo_wrapped
from streamshard.errors import CursorMismatchError

_FEW_RANKS = 4
_FEW_SHARDS = 3


@click.command()
@click.argument("text")
@click.argument("url", metavar="[URL_OR_RECIPE]", required=False)
@click.option("--rank", metavar="N", type=click.IntRange(min=0), help="Only this rank, with every block.")
@click.option("--all", "everything", is_flag=True, help="Every rank, with every block.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every rank and block.")
@options.storage
def cursor(
    text: str,
    url: str | None,
    rank: int | None,
    everything: bool,
    as_json: bool,
    storage_options: dict[str, Any] | None,
) -> None:
    """Explain a cursor: its epoch, step and where each rank resumes.

    TEXT is loader.state_dict()["cursor"], and URL is the dataset that the run read. The cursor of a recipe shows
    what each source has given, and needs no file.
    """
    from streamshard.inspection.preview import resumption
    from streamshard.order.cursor import RECIPE_PREFIXES, decode
    from streamshard.source import source as sources

    if rank is not None and everything:
        raise click.UsageError("--rank shows one rank, and --all every rank. Pass one.")
    if text.strip().startswith(RECIPE_PREFIXES) or (url and recipes.is_recipe(url)):
        if rank is not None or everything:
            raise click.UsageError("--rank and --all are for a dataset. For a recipe's batches, use plan --step.")
        return recipes.show_cursor(text, url, storage_options, as_json)
    if url is None:
        raise click.UsageError("Missing argument 'URL'. Only the cursor of a recipe can be explained alone.")
    taken = decode(text.strip())
    source = sources.open(url, storage_options=storage_options)
    whole = everything or as_json or rank is not None
    report = resumption.cursor_report(taken, source, rank, most_ranks=None if whole else _FEW_RANKS)
    if as_json:
        echo(json.dumps(report))
    else:
        _show_position(report)
        _show_ranks(report, whole)
    if report["data"] == "other":
        raise CursorMismatchError(resumption.provenance_of(taken, source).note)


def _show_position(report: dict[str, Any]) -> None:
    """Prints the cursor's epoch, step, settings, legs and narrowings."""
    step = f"{report['step']:,}"
    if report["steps"]:
        step += f" of {report['steps']:,} ({report['progress']:.1%} done)"
    facts = {"epoch": report["epoch"], "step": step, "settings": as_arguments(report["settings"])}
    first = 0
    for number, leg in enumerate(report["legs"], 1):
        layout = as_arguments({name: value for name, value in leg.items() if name != "steps"})
        facts[f"leg {number}"] = f"steps {first:,} to {first + leg['steps'] - 1:,}: {layout}"
        first += leg["steps"]
    if report["narrowed_at"]:
        facts["narrowed"] = "at steps " + " ".join(map(str, report["narrowed_at"]))
    for name, value in facts.items():
        echo_wrapped(f"{name:<10}{value}", " " * 10)
    for note in report["notes"]:
        echo()
        echo_wrapped(note)


def _show_ranks(report: dict[str, Any], whole: bool) -> None:
    """Prints the blocks that hold each rank's next batch."""
    if not report["ranks"]:
        return
    echo()
    echo("Each rank resumes with the batch in these blocks:")
    echo()
    echo(f"{'rank':<6}{'shard':<43}{'from byte':>13}{'blocks':>8}{'bytes':>10}")
    for one in report["ranks"]:
        _show_blocks(one["rank"], one["blocks"], whole)
    hidden = report["legs"][-1]["world_size"] - len(report["ranks"])
    if hidden and not whole:
        echo(f"... and {counted(hidden, 'more rank')}. Use --rank N or --all.")


def _show_blocks(rank: int, blocks: list[dict[str, Any]], whole: bool) -> None:
    """Prints a line for each block if `whole`, and otherwise for each of the first few shards."""
    if not blocks:
        echo(f"{rank:<6}has no samples in this step")
    if whole:
        lines = [[block] for block in blocks]
    else:
        lines = [list(own) for _, own in itertools.groupby(blocks, lambda block: block["shard"])]
    shown = lines if whole else lines[:_FEW_SHARDS]
    for number, own in enumerate(shown):
        title = "" if number else rank
        size = sum(block["bytes"] for block in own)
        echo(f"{title:<6}{own[0]['shard']:<43}{own[0]['offset']:>13,}{len(own):>8,} {size / 1000:>6,.0f} kB")
    if hidden := len(lines) - len(shown):
        echo(f"{'':<6}... and {counted(hidden, 'more shard')}. Use --rank {rank}.")
