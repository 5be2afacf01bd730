"""`streamshard cursor`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any

import click

from streamshard.cli import recipes, shared_options, terminal
from streamshard.cli.terminal import as_arguments, wrapped
from streamshard.errors import CursorMismatchError

_FEW_RANKS = 4
_FEW_SHARDS = 3
_NOT_BEGUN = "The epoch has not begun, so the cursor holds no ranks or batch size. streamshard plan shows what comes."


@click.command()
@click.argument("text")
@click.argument("url", metavar="[URL_OR_RECIPE]", required=False)
@click.option("--rank", metavar="N", type=click.IntRange(min=0), help="Only this rank, with every block.")
@click.option("--all", "everything", is_flag=True, help="Every rank, with every block.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every rank and block.")
@shared_options.storage_options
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
    from streamshard.loading.order_arguments import OrderArguments, layout_arguments, settings_arguments
    from streamshard.order.cursor import RECIPE_PREFIX, decode
    from streamshard.source import source as sources

    if rank is not None and everything:
        raise click.UsageError("--rank shows one rank, and --all every rank. Pass one.")
    if text.strip().startswith(RECIPE_PREFIX) or (url and recipes.is_recipe(url)):
        if rank is not None or everything:
            raise click.UsageError("--rank and --all are for a dataset. For a recipe's batches, use plan --step.")
        return recipes.show_cursor(text, url, storage_options, as_json)
    if url is None:
        raise click.UsageError("Missing argument 'URL'. Only the cursor of a recipe can be explained alone.")
    taken = decode(text.strip())
    source = sources.open(url, storage_options=storage_options)
    provenance = resumption.provenance_of(taken, source)
    notes = [provenance.note] if provenance.note and provenance.kind != "other" else []
    report: dict[str, Any] = {
        "epoch": taken.epoch,
        "step": taken.step,
        "steps": None,
        "progress": None if taken.legs else 0.0,
        "order": taken.settings.order,
        "settings": settings_arguments(taken.settings, source),
        "legs": [{"steps": leg.steps, **layout_arguments(leg.layout, source)} for leg in taken.legs],
        "data": provenance.kind,
        "notes": notes if taken.legs else [*notes, _NOT_BEGUN],
        "ranks": [],
    }
    whole = everything or as_json or rank is not None
    if provenance.source is not None and taken.legs:
        arguments = OrderArguments(**resumption.cursor_arguments(taken, source))
        planner, position = resumption.resume(taken, source, arguments)
        epoch = planner.epoch(position)
        report.update(steps=epoch.length(0), progress=taken.step / epoch.length(0))
        ranks = resumption.chosen_ranks(epoch, rank)[: None if whole else _FEW_RANKS]
        for one, ids in zip(ranks, resumption.batches_at(epoch, position.step, ranks), strict=True):
            ranges = resumption.blocks_of(planner.source, ids)
            blocks = [{"shard": at.name, "offset": at.start, "bytes": at.end - at.start} for at in ranges]
            report["ranks"].append({"rank": one, "blocks": blocks})
    for line in [json.dumps(report)] if as_json else "\n".join(_lines(report, whole)).split("\n"):
        terminal.echo(line)
    if provenance.kind == "other":
        raise CursorMismatchError(provenance.note)


def _lines(report: dict[str, Any], whole: bool) -> Iterator[str]:
    progress = f" of {report['steps']:,} ({report['progress']:.1%} done)" if report["steps"] else ""
    facts = {"epoch": report["epoch"], "step": f"{report['step']:,}{progress}"}
    facts["settings"] = as_arguments(report["settings"])
    first = 0
    for number, leg in enumerate(report["legs"], 1):
        layout = as_arguments({name: value for name, value in leg.items() if name != "steps"})
        facts[f"leg {number}"] = f"steps {first:,} to {first + leg['steps'] - 1:,}: {layout}"
        first += leg["steps"]
    yield from (wrapped(f"{name:<10}{value}", " " * 10) for name, value in facts.items())
    yield from (f"\n{wrapped(note)}" for note in report["notes"])
    if report["ranks"]:
        yield "\nEach rank resumes with the batch in these blocks:\n"
        yield f"{'rank':<6}{'shard':<43}{'from byte':>13}{'blocks':>8}{'bytes':>10}"
        for one in report["ranks"]:
            yield from _rank_lines(one["rank"], one["blocks"], whole)
        if not whole and (hidden := report["legs"][-1]["world_size"] - len(report["ranks"])):
            yield f"... and {terminal.counted(hidden, 'more rank')}. Use --rank N or --all."


def _rank_lines(rank: int, blocks: list[dict[str, Any]], whole: bool) -> Iterator[str]:
    if not blocks:
        yield f"{rank:<6}has no samples in this step"
    by_shard = (list(own) for _, own in itertools.groupby(blocks, lambda block: block["shard"]))
    lines = [[block] for block in blocks] if whole else list(by_shard)
    for number, own in enumerate(lines if whole else lines[:_FEW_SHARDS]):
        size, place = sum(block["bytes"] for block in own), f"{own[0]['shard']:<43}{own[0]['offset']:>13,}"
        yield f"{'' if number else rank:<6}{place}{len(own):>8,} {size / 1000:>6,.0f} kB"
    if not whole and (hidden := len(lines) - _FEW_SHARDS) > 0:
        yield f"{'':<6}... and {terminal.counted(hidden, 'more shard')}. Use --rank {rank}."
