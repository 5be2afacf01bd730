"""`streamshard find`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from streamshard.cli import options, recipes
from streamshard.cli.terminal import as_arguments, echo, echo_json, echo_wrapped
from streamshard.errors import SettingsError

if TYPE_CHECKING:
    from streamshard.inspection.preview.flags import OrderFlags

_FEW_PLACES = 40


@click.command()
@click.argument("url", metavar="URL_OR_RECIPE")
@click.option("--id", "sample", metavar="N", required=True, type=click.IntRange(min=0), help="The sample's _id.")
@click.option("--source", metavar="NAME", help="In a recipe: the source that has the sample.")
@options.order
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every step.")
@options.storage
def find(
    url: str,
    sample: int,
    source: str | None,
    epoch: int | None,
    cursor: str | None,
    as_json: bool,
    storage_options: dict[str, Any] | None,
    **flags: Any,
) -> None:
    """Say at which steps and ranks a sample comes, from the index alone.

    Give the run's options, or its --cursor, which also tells whether the run has seen the sample.
    """
    given = options.order_flags(flags)
    if recipes.is_recipe(url):
        if epoch is not None:
            raise click.UsageError("A recipe has no epochs. Leave out --epoch.")
        report = _in_recipe(url, storage_options, cursor, given, source, sample)
    elif source is not None:
        raise click.UsageError("--source is for a recipe, whose file ends in .yaml.")
    else:
        report = _in_epoch(url, storage_options, cursor, given, epoch, sample)
    if as_json:
        echo_json(report)
    else:
        _show(report)


def _in_recipe(
    url: str,
    storage_options: dict[str, Any] | None,
    cursor: str | None,
    given: OrderFlags,
    name: str | None,
    sample: int,
) -> dict[str, Any]:
    """The report of where a sample of the source `name` comes in a recipe's run."""
    planner, position, arguments = recipes.open_run(url, storage_options, cursor, given)
    if name not in planner.names and (name is not None or len(planner.names) > 1):
        raise SettingsError(f"--source must name one of the recipe's sources: {', '.join(planner.recipe.names)}.")
    part = planner.part_of(name)
    _check_id(sample, planner.source.view.parts[part].manifest.samples)
    places = planner.steps_of(position, part, sample)
    report = _report(sample, arguments, places, position.step if cursor else None)
    report.update(source=planner.names[part], first_step=planner.epoch(position).first_step)
    if cursor:
        earlier = planner.came_before_edit(position, part, sample)
        report.update(seen=report["seen"] or earlier, seen_before_edit=earlier)
    return report


def _in_epoch(
    url: str,
    storage_options: dict[str, Any] | None,
    cursor: str | None,
    given: OrderFlags,
    epoch: int | None,
    sample: int,
) -> dict[str, Any]:
    """The report of where a sample comes in one epoch of a dataset."""
    from streamshard.inspection.preview import resumption
    from streamshard.order.cursor import decode
    from streamshard.source import source as sources

    taken = None if cursor is None else decode(cursor.strip())
    source = sources.open(url, storage_options=storage_options)
    if taken:
        if epoch not in (None, taken.epoch):
            raise click.UsageError(f"The cursor is in epoch {taken.epoch}. Leave out --epoch or --cursor.")
        epoch = taken.epoch
        given = resumption.cursor_flags(taken, source).overridden_by(given)
    options.require_batching(given, from_cursor=bool(taken))
    planner, position = resumption.open_epoch(source, given.with_defaults(), epoch or 0, taken)
    _check_id(sample, len(source))  # The planner of an epoch that began before an append lacks the new samples.
    places = planner.steps_of(position, 0, sample)
    report = _report(sample, given, places, position.step if taken else None)
    return report | {"epoch": position.epoch}


def _check_id(sample: int, stored: int) -> None:
    """Refuses an id beyond the `stored` samples."""
    if sample >= stored:
        raise SettingsError(f"There is no sample {sample:,}: the dataset has {stored:,}, counted from 0.")


def _report(
    sample: int, arguments: OrderFlags, places: Sequence[tuple[int, int]], cursor_step: int | None
) -> dict[str, Any]:
    """What `find --json` prints, given the step and the rank of each batch with the sample."""
    return {
        "id": sample,
        "arguments": options.DEFAULTS | arguments.as_dict(),
        "steps": [{"step": step, "rank": rank} for step, rank in places],
        "cursor_step": cursor_step,
        "seen": None if cursor_step is None else any(step < cursor_step for step, _ in places),
    }


def _show(report: dict[str, Any]) -> None:
    """Prints the report as text."""
    places = report["steps"]
    cursor_step = report["cursor_step"]
    echo_wrapped(f"{_headline(report)}, with {as_arguments(report['arguments'])}")
    for place in places[:_FEW_PLACES]:
        line = f"step {place['step']}, rank {place['rank']}"
        if cursor_step is not None:
            line += " (seen)" if place["step"] < cursor_step else " (to come)"
        echo(line)
    if len(places) > _FEW_PLACES:
        echo(f"... and {len(places) - _FEW_PLACES:,} more. Use --json.")
    if cursor_step is None:
        return
    verdict = "has seen it" if report["seen"] else "has not seen it"
    if "epoch" in report:
        verdict += " in this epoch"
    elif report["seen_before_edit"]:
        verdict += " before its last edit"
    echo(f"At step {cursor_step:,}, the run {verdict}.")


def _headline(report: dict[str, Any]) -> str:
    """The report's first words, which say in how many batches the sample comes."""
    count = len(report["steps"])
    comes = {0: "does not come", 1: "is in 1 batch"}.get(count, f"is in {count:,} batches")
    if "epoch" in report:
        return f"Sample {report['id']} {comes} in epoch {report['epoch']}"
    headline = f"Sample {report['id']} of {report['source']} {comes}"
    if report["first_step"]:
        headline += f" after the last edit, at step {report['first_step']:,}"
    return headline
