"""`streamshard find`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from streamshard.cli import order_options, recipes, shared_options, terminal
from streamshard.cli.terminal import as_arguments, echo_wrapped
from streamshard.errors import SettingsError

if TYPE_CHECKING:
    from streamshard.loading.planner import Planner
    from streamshard.order.cursor import Position

_FEW_PLACES = 40


@click.command()
@click.argument("url", metavar="URL_OR_RECIPE")
@click.option("--id", "sample", metavar="N", required=True, type=click.IntRange(min=0), help="The sample's _id.")
@click.option("--source", metavar="NAME", help="In a recipe: the source that has the sample.")
@order_options.add
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every step.")
@shared_options.storage_options
def find(
    url: str,
    sample: int,
    source: str | None,
    epoch: int | None,
    cursor: str | None,
    as_json: bool,
    storage_options: dict[str, Any] | None,
    **arguments: Any,
) -> None:
    """Say at which steps and ranks a sample comes, from the index alone.

    Give the run's options, or its --cursor, which also tells whether the run has seen the sample.
    """
    given = shared_options.given(arguments)
    if recipes.is_recipe(url):
        if epoch is not None:
            raise click.UsageError("A recipe has no epochs. Leave out --epoch.")
        report = _in_recipe(url, storage_options, cursor, given, source, sample)
    elif source is not None:
        raise click.UsageError("--source is for a recipe, whose file ends in .yaml.")
    else:
        report = _in_epoch(url, storage_options, cursor, given, epoch, sample)
    if as_json:
        terminal.echo_json(report)
    else:
        _show(report)


def _in_recipe(
    url: str, options: dict[str, Any] | None, cursor: str | None, given: dict[str, Any], name: str | None, sample: int
) -> dict[str, Any]:
    planner, position, arguments = recipes.open_run(url, options, cursor, given)
    if name not in planner.names and (name is not None or len(planner.names) > 1):
        raise SettingsError(f"--source must name one of the recipe's sources: {', '.join(planner.recipe.names)}.")
    part = planner.part_of(name)
    report = _report(planner, position, arguments, part, sample, position.step if cursor else None)
    report.update(source=planner.names[part], first_step=planner.epoch(position).first_step)
    if cursor:
        earlier = planner.came_before_edit(position, part, sample)
        report.update(seen=report["seen"] or earlier, seen_before_edit=earlier)
    return report


def _in_epoch(
    url: str, options: dict[str, Any] | None, cursor: str | None, given: dict[str, Any], epoch: int | None, sample: int
) -> dict[str, Any]:
    from streamshard.inspection.preview import resumption
    from streamshard.loading.order_arguments import OrderArguments
    from streamshard.order.cursor import Position, decode
    from streamshard.source import source as sources

    taken, source = None if cursor is None else decode(cursor.strip()), sources.open(url, storage_options=options)
    if taken and epoch not in (None, taken.epoch):
        raise click.UsageError(f"The cursor is in epoch {taken.epoch}. Leave out --epoch or --cursor.")
    given = (resumption.cursor_arguments(taken, source) if taken else {}) | given
    order_options.require_batching(given, from_cursor=bool(taken))
    if taken:
        planner, position = resumption.resume(taken, source, OrderArguments(**given))
    else:
        planner = resumption.planner_of(source, OrderArguments(**given))
        position = Position(epoch or 0)
    stored = len(source)  # The planner of an epoch that began before an append does not know the new samples.
    report = _report(planner, position, given, 0, sample, position.step if taken else None, stored)
    return report | {"epoch": position.epoch}


def _report(
    planner: Planner,
    position: Position,
    arguments: dict[str, Any],
    part: int,
    sample: int,
    step: int | None,
    stored: int = 0,
) -> dict[str, Any]:
    if sample >= (stored := stored or planner.source.view.parts[part].manifest.samples):
        raise SettingsError(f"There is no sample {sample:,}: the dataset has {stored:,}, counted from 0.")
    places = planner.steps_of(position, part, sample)
    return {
        "id": sample,
        "arguments": order_options.DEFAULTS | arguments,
        "steps": [{"step": one, "rank": rank} for one, rank in places],
        "cursor_step": step,
        "seen": None if step is None else any(one < step for one, _ in places),
    }


def _show(report: dict[str, Any]) -> None:
    places, step = report["steps"], report["cursor_step"]
    if "epoch" in report:
        what, scope = f"Sample {report['id']}", f" in epoch {report['epoch']}"
    else:
        what = f"Sample {report['id']} of {report['source']}"
        scope = f" after the last edit, at step {report['first_step']:,}" * bool(report["first_step"])
    times = f"is in {len(places):,} batch{'es' * (len(places) > 1)}" if places else "does not come"
    echo_wrapped(f"{what} {times}{scope}, with {as_arguments(report['arguments'])}")
    for one in places[:_FEW_PLACES]:
        state = "" if step is None else " (seen)" if one["step"] < step else " (to come)"
        terminal.echo(f"step {one['step']}, rank {one['rank']}{state}")
    if len(places) > _FEW_PLACES:
        terminal.echo(f"... and {len(places) - _FEW_PLACES:,} more. Use --json.")
    if step is not None:
        when = " in this epoch" if "epoch" in report else " before its last edit" * report["seen_before_edit"]
        terminal.echo(f"At step {step:,}, the run has {'' if report['seen'] else 'not '}seen it{when}.")
