"""`streamshard plan`."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamshard.cli import order_options, recipes, shared_options, terminal
from streamshard.cli.plan_text import comparison_text, label_of
from streamshard.cli.terminal import as_arguments, echo_wrapped
from streamshard.errors import CursorMismatchError, SettingsError

if TYPE_CHECKING:
    from streamshard.loading.planner import Planner
    from streamshard.order.cursor import Cursor
    from streamshard.source.source import Source

_NATURAL = click.IntRange(min=0)


@click.command()
@click.argument("url", metavar="URL_OR_RECIPE")
@order_options.add
@click.option("--step", metavar="N", type=_NATURAL, help="Print each rank's sample ids at this step of the epoch.")
@click.option("--rank", metavar="N", type=_NATURAL, help="With --step: only this rank's ids, bare, for cat --ids.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the batches, or the mix.")
@click.option("--save", is_flag=True, help="Store what budgets and filters need, to spare each rank a pass.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@shared_options.storage_options
def plan(
    url: str,
    epoch: int | None,
    cursor: str | None,
    step: int | None,
    rank: int | None,
    plot: Path | None,
    save: bool,
    as_json: bool,
    storage_options: dict[str, Any] | None,
    **arguments: Any,
) -> None:
    """Show an epoch or a recipe before it runs, from the index alone.

    For a dataset, compares fixed batches, bucketing, a token budget and packing. For a recipe.yaml, shows what each
    phase takes from each source. The options are the Dataset's arguments.
    """
    from streamshard.inspection.preview.resumption import cursor_arguments
    from streamshard.order.cursor import decode
    from streamshard.source import source as sources

    if rank is not None and step is None:
        raise click.UsageError("--rank goes with --step. For the number of ranks, use --ranks.")
    if step is not None and (plot or save):
        raise click.UsageError("--step goes with neither --plot nor --save.")
    given = shared_options.given(arguments)
    if recipes.is_recipe(url):
        if epoch is not None:
            raise click.UsageError("--epoch is for a dataset, not a recipe.")
        planner, position, used = recipes.open_run(url, storage_options, cursor, given, assume=step is None)
        if step is not None:
            return recipes.show_step(planner, position, used, step, rank, as_json)
        assumed = [] if cursor else [name for name in used if name not in given]
        recipes.show_plan(planner, position, used, assumed, plot, as_json)
        return _save(planner) if save else None
    taken = None if cursor is None else decode(cursor.strip())
    source = sources.open(url, storage_options=storage_options)
    if taken:
        given = cursor_arguments(taken, source) | given
    epoch = epoch if epoch is not None else taken.epoch if taken else 0
    if save and "max_tokens" not in given:
        raise click.UsageError("--save needs --max-tokens: only a budget has to know every length in advance.")
    if step is None:
        _compare(source, given, epoch, taken, plot, save, as_json)
    else:
        _show_step(source, given, epoch, taken, step, rank, as_json)


def _compare(
    source: Source,
    given: dict[str, Any],
    epoch: int,
    taken: Cursor | None,
    plot: Path | None,
    save: bool,
    as_json: bool,
) -> None:
    from streamshard.inspection.preview import plot as plotting
    from streamshard.inspection.preview.comparison import compare
    from streamshard.inspection.preview.resumption import planner_of, provenance_of
    from streamshard.loading.order_arguments import OrderArguments

    if taken and (provenance := provenance_of(taken, source)).source is None:
        raise CursorMismatchError(provenance.note)
    figure = plotting.new_figure(plot) if plot else None
    columns = compare(source, given, epoch, taken)
    if taken and any(column.order not in (None, taken.settings.order) for column in columns):
        raise CursorMismatchError(f"The cursor has order {taken.settings.order}, and these options ask for another.")
    if not any(column.forecast for column in columns):
        raise SettingsError(str(columns[0].problem))
    if as_json:
        plans = {
            one.name: {"arguments": one.arguments, "assumed": one.assumed, "problem": one.problem, "order": one.order}
            | (asdict(one.forecast.figures) if one.forecast else {})
            for one in columns
        }
        terminal.echo_json({"samples": len(source), "epoch": epoch, "plans": plans})
    else:
        for line in comparison_text(len(source), epoch, columns).splitlines():
            terminal.echo(line)
    if figure:
        plotting.draw_comparison(figure, source, columns, list(map(label_of, columns)))
        figure.savefig(plot)
        terminal.echo(f"Drew {plot}", err=True)
    if save:
        column = next(one for one in columns if one.name == "budget")
        if column.problem:
            raise SettingsError(f"Nothing was saved. {column.problem}")
        _save(planner_of(source, OrderArguments(**column.arguments)))


def _save(planner: Planner) -> None:
    urls = planner.save_plan()
    if not urls and any(measure and measure.limits for measure in planner.measures()):
        raise SettingsError(
            "Nothing was saved. A plan holds filters, and for a whole dataset a budget on the first length alone, "
            "without --pad-to-multiple-of. With other budgets, each rank reads the lengths when it starts."
        )
    for line in [f"Saved {url}" for url in urls] or ["Nothing needs saving: there is no filter and no budget."]:
        terminal.echo(line, err=True)


def _show_step(
    source: Source, given: dict[str, Any], epoch: int, taken: Cursor | None, step: int, rank: int | None, as_json: bool
) -> None:
    from streamshard.inspection.preview import resumption
    from streamshard.loading.order_arguments import OrderArguments, layout_arguments, settings_arguments

    order_options.require_batching(given, from_cursor=bool(taken))
    if taken:
        planner, position = resumption.resume(taken, source, OrderArguments(**given))
    if not taken or epoch != taken.epoch:
        planner = resumption.planner_of(source, OrderArguments(**given))
        position = resumption.top_of(epoch, planner, taken)
    if step >= (steps := planner.epoch(position).length(0)):
        hint = ""
        if steps and not position.legs and not planner.settings.pack_whole:
            hint = f" Counted on through the epochs, it is --epoch {epoch + step // steps} --step {step % steps}."
        raise SettingsError(f"There is no step {step:,}: the epoch has {steps:,}, counted from 0.{hint}")
    then = planner.epoch_at(position, step)
    used = layout_arguments(then.layout, source) | settings_arguments(then.settings, source)
    ranks = resumption.chosen_ranks(then, rank)
    batches = zip(ranks, (ids.tolist() for ids in resumption.batches_at(then, step, ranks)), strict=True)
    if as_json:
        found = [{"rank": one, "ids": ids} for one, ids in batches]
        terminal.echo(json.dumps({"epoch": epoch, "step": step, "steps": steps, "arguments": used, "ranks": found}))
        return
    echo_wrapped(f"Epoch {epoch}, step {step:,} of {steps:,}, with {as_arguments(used)}", err=rank is not None)
    for one, ids in batches:
        listed = ",".join(map(str, ids))
        terminal.echo(f"rank {one}: {listed or 'no samples'}" if rank is None else listed)
