"""`streamshard plan`."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from streamshard.cli import options, plan_batches, recipes
from streamshard.cli.terminal import as_arguments, counted, echo, echo_json, echo_wrapped, printable
from streamshard.errors import CursorMismatchError, SettingsError

if TYPE_CHECKING:
    from streamshard.inspection.preview.comparison import Alternative
    from streamshard.inspection.preview.flags import OrderFlags
    from streamshard.loading.planner import Planner
    from streamshard.order.cursor import Cursor
    from streamshard.source.source import Source

_NATURAL = click.IntRange(min=0)
_COUNT = "{:,.0f}".format
_SHARE = "{:.1%}".format
# The rows of the comparison: for each figure, its title and its spelling.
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


@click.command()
@click.argument("url", metavar="URL_OR_RECIPE")
@options.order
@click.option("--step", metavar="N", type=_NATURAL, help="Print each rank's sample ids at this step of the epoch.")
@click.option("--rank", metavar="N", type=_NATURAL, help="With --step: only this rank's ids, bare, for cat --ids.")
@click.option(
    "--batches",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Show what a sampler's batches cost to read. The file is a JSON list of lists of positions.",
)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the batches, or the mix.")
@click.option("--save", is_flag=True, help="Store what budgets and filters need, to spare each rank a scan.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@options.storage
def plan(
    url: str,
    epoch: int | None,
    cursor: str | None,
    step: int | None,
    rank: int | None,
    batches: Path | None,
    plot: Path | None,
    save: bool,
    as_json: bool,
    storage_options: dict[str, Any] | None,
    **flags: Any,
) -> None:
    """Show an epoch or a recipe before it runs, from the index alone.

    For a dataset, compares fixed batches, bucketing, a token budget and packing. For a recipe.yaml, shows what each
    phase takes from each source. The options are the Dataset's arguments.
    """
    from streamshard.inspection.preview.resumption import cursor_flags
    from streamshard.order.cursor import decode
    from streamshard.source import source as sources

    if rank is not None and step is None:
        raise click.UsageError("--rank goes with --step. For the number of ranks, use --ranks.")
    if step is not None and (plot or save):
        raise click.UsageError("--step goes with neither --plot nor --save.")
    given = options.order_flags(flags)
    if batches:
        if recipes.is_recipe(url) or plot or save or any(one is not None for one in (step, epoch, cursor)):
            raise click.UsageError("--batches is for a dataset, without --step, --epoch, --cursor, --plot or --save.")
        plan_batches.show_cost(sources.open(url, storage_options=storage_options), batches, given, as_json)
        return
    if recipes.is_recipe(url):
        if epoch is not None:
            raise click.UsageError("--epoch is for a dataset, not a recipe.")
        planner, position, used = recipes.open_run(url, storage_options, cursor, given, assume=step is None)
        if step is not None:
            recipes.show_step(planner, position, used, step, rank, as_json)
            return
        assumed = [] if cursor else [name for name in used.as_dict() if getattr(given, name) is None]
        recipes.show_plan(planner, position, used, assumed, plot, as_json)
        if save:
            _save(planner)
        return
    taken = None if cursor is None else decode(cursor.strip())
    source = sources.open(url, storage_options=storage_options)
    if taken:
        given = cursor_flags(taken, source).overridden_by(given)
    if epoch is None:
        epoch = taken.epoch if taken else 0
    if save and not given.has_budget:
        raise click.UsageError("--save needs --max-tokens: only a budget has to know every length in advance.")
    if step is None:
        _compare(source, given, epoch, taken, plot, save, as_json)
    else:
        _show_step(source, given, epoch, taken, step, rank, as_json)


def _compare(
    source: Source,
    given: OrderFlags,
    epoch: int,
    taken: Cursor | None,
    plot: Path | None,
    save: bool,
    as_json: bool,
) -> None:
    """Shows the four ways to batch side by side, and draws or saves them if asked."""
    from streamshard.inspection.preview import plot as plotting
    from streamshard.inspection.preview.comparison import compare
    from streamshard.inspection.preview.resumption import planner_of, provenance_of

    if taken and (provenance := provenance_of(taken, source)).source is None:
        raise CursorMismatchError(provenance.note)
    figure = plotting.new_figure(plot) if plot else None
    columns = compare(source, given, epoch, taken)
    if taken and any(column.order not in (None, taken.settings.order) for column in columns):
        raise CursorMismatchError(f"The cursor has order {taken.settings.order}, and these options ask for another.")
    if not any(column.forecast for column in columns):
        raise SettingsError(str(columns[0].problem))
    if as_json:
        plans = {column.name: _plan_report(column) for column in columns}
        echo_json({"samples": len(source), "epoch": epoch, "plans": plans})
    else:
        _show_comparison(len(source), epoch, columns)
    if figure:
        plotting.draw_comparison(figure, source, columns, [_label(column) for column in columns])
        figure.savefig(plot)
        echo(f"Drew {plot}", err=True)
    if save:
        column = next(one for one in columns if one.name == "budget")
        if column.problem:
            raise SettingsError(f"Nothing was saved. {column.problem}")
        _save(planner_of(source, column.arguments.with_defaults()))


def _plan_report(column: Alternative) -> dict[str, Any]:
    """What `plan --json` prints for one way to batch."""
    figures = asdict(column.forecast.figures) if column.forecast else {}
    return {
        "arguments": column.arguments.as_dict(),
        "assumed": column.assumed,
        "problem": column.problem,
        "order": column.order,
        **figures,
    }


def _show_comparison(samples: int, epoch: int, columns: list[Alternative]) -> None:
    """Prints a table of 80 columns: the arguments that differ, the figures, and then notes."""
    from streamshard.inspection.preview.comparison import BATCHING

    shared = {name: value for name, value in columns[0].arguments.as_dict().items() if name not in BATCHING}
    echo_wrapped(f"Epoch {epoch} of {samples:,} samples, with {as_arguments(options.DEFAULTS | shared)}")
    echo()
    _show_row("", [column.name for column in columns])
    for name in BATCHING:
        if name != "bucket" and any(name in column.batching for column in columns):
            _show_row(name, [_setting(column, name) for column in columns])
    echo()
    for name, (title, spell) in _ROWS.items():
        values = [getattr(column.forecast.figures, name) if column.forecast else None for column in columns]
        known = [value for value in values if value is not None]
        if any(known) or (known and name not in _ONLY_IF_ANY):
            _show_row(title, ["-" if value is None else spell(value) for value in values])
    echo()
    for note in _notes(columns):
        echo_wrapped(note, "  ")


def _show_row(title: str, cells: list[str]) -> None:
    """Prints one row of the comparison, with a cell for each way to batch."""
    echo(f"{title:<22}" + "".join(f" {cell:>13}" for cell in cells))


def _setting(column: Alternative, name: str) -> str:
    """An argument's cell in the table."""
    value = column.batching.get(name)
    if value is None:
        return "-"
    if value is True:
        return "yes"
    if isinstance(value, list):
        return "by rank"
    if isinstance(value, dict):
        return "by length"
    if isinstance(value, str):
        return printable(value)
    return f"*{value:,}" if name in column.assumed else f"{value:,}"


def _notes(columns: list[Alternative]) -> list[str]:
    """The sentences below the comparison: what the figures mean, and which are guessed or missing."""
    notes = []
    if any(column.assumed for column in columns):
        notes.append("* Not given, so chosen to make the batches alike in size.")
    notes.append("Rank balance is the mean rank's padded tokens over the busiest's, step by step.")
    notes.append("Shuffle quality is a batch's spread over the dataset; a full shuffle has 100%.")
    notes += [_label(column) for column in columns if column.arguments.has_budgets_by_name]
    for column in columns:
        name = column.name.capitalize()
        if column.forecast is None:
            notes.append(f"{name} cannot work: {column.problem}")
        elif (figures := column.forecast.figures).sampled:
            sample = f"{figures.measured_steps:,} steps of {counted(figures.measured_ranks, 'rank')}"
            notes.append(f"{name}: steps are exact; the rest is from {sample}.")
    return notes


def _label(column: Alternative) -> str:
    """A way to batch and its arguments, for a legend or a note."""
    return f"{column.name}: {as_arguments(column.batching)}"


def _save(planner: Planner) -> None:
    """Stores the planner's saved plans and prints their URLs, or says why there is none."""
    urls = planner.save_plan()
    if not urls and any(measure and measure.limits for measure in planner.measures()):
        raise SettingsError(
            "Nothing was saved. A plan holds filters, and for a whole dataset a budget on the first length alone, "
            "without --pad-to-multiple-of. With other budgets, each rank reads the lengths when it starts."
        )
    if not urls:
        echo("Nothing needs saving: there is no filter and no budget.", err=True)
    for url in urls:
        echo(f"Saved {url}", err=True)


def _show_step(
    source: Source, given: OrderFlags, epoch: int, taken: Cursor | None, step: int, rank: int | None, as_json: bool
) -> None:
    """Shows the ids in each rank's batch at a step."""
    from streamshard.inspection.preview import resumption
    from streamshard.loading.order_arguments import layout_arguments, settings_arguments

    options.require_batching(given, from_cursor=bool(taken))
    planner, position = resumption.open_epoch(source, given.with_defaults(), epoch, taken)
    steps = planner.epoch(position).length(0)
    if step >= steps:
        hint = ""
        if steps and not position.legs and not planner.settings.pack_whole:
            hint = f" Counted on through the epochs, it is --epoch {epoch + step // steps} --step {step % steps}."
        raise SettingsError(f"There is no step {step:,}: the epoch has {steps:,}, counted from 0.{hint}")
    then = planner.epoch_at(position, step)
    used = layout_arguments(then.layout, source) | settings_arguments(then.settings, source)
    ranks = resumption.chosen_ranks(then, rank)
    batches = zip(ranks, resumption.batches_at(then, step, ranks), strict=True)
    if as_json:
        found = [{"rank": one, "ids": ids.tolist()} for one, ids in batches]
        echo(json.dumps({"epoch": epoch, "step": step, "steps": steps, "arguments": used, "ranks": found}))
        return
    echo_wrapped(f"Epoch {epoch}, step {step:,} of {steps:,}, with {as_arguments(used)}", err=rank is not None)
    for one, ids in batches:
        listed = ",".join(map(str, ids.tolist()))
        echo(f"rank {one}: {listed or 'no samples'}" if rank is None else listed)
