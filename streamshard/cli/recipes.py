"""What `plan`, `cursor` and `find` do with a recipe."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamshard.cli.options import DEFAULTS, require_batching
from streamshard.cli.terminal import as_arguments, counted, echo, echo_json, echo_table, echo_wrapped, printable
from streamshard.errors import CursorMismatchError, SettingsError

if TYPE_CHECKING:
    from streamshard.inspection.preview.flags import OrderFlags
    from streamshard.loading.recipe_planner import RecipePlanner
    from streamshard.order.cursor import Position
    from streamshard.order.recipes.run import RecipeRun
    from streamshard.order.recipes.state import RecipeCursor

_ASSUMED_BATCH_SIZE = 32
_ASSUMED_PACK = 2048


def is_recipe(url: str) -> bool:
    """Whether the URL names a YAML file, and so a recipe and not a dataset."""
    return bool(re.search(r"\.ya?ml($|\?|::)", url, re.IGNORECASE)) and not os.path.isdir(url)


def open_run(
    url: str, storage_options: dict[str, Any] | None, cursor: str | None, given: OrderFlags, assume: bool = False
) -> tuple[RecipePlanner, Position, OrderFlags]:
    """Loads a recipe, and returns its planner, the position of the cursor or the start, and the arguments used.

    With `assume`, a batch size or row width that nothing sets gets a usual value.
    """
    from streamshard.inspection.preview.recipes import resume_recipe
    from streamshard.loading.recipe_planner import RecipePlanner
    from streamshard.source.recipe import Recipe

    recipe = Recipe.load(url, storage_options)
    if cursor is not None:
        return resume_recipe(recipe, _decode(cursor), given)
    first = replace(given, **recipe.phases[0].batching)
    if assume:
        if not first.has_batch_size:
            given = replace(given, batch_size=_ASSUMED_BATCH_SIZE)
        if first.pack is None and any(phase.pack for phase in recipe.phases):
            given = replace(given, pack=_ASSUMED_PACK)
    else:
        require_batching(first)
    planner = RecipePlanner(recipe, recipe.source, given.with_defaults())
    return planner, planner.start(), given


def show_plan(
    planner: RecipePlanner,
    position: Position,
    arguments: OrderFlags,
    assumed: list[str],
    plot: Path | None,
    as_json: bool,
) -> None:
    """Shows what each phase takes from each source. `assumed` names the `arguments` that nobody gave."""
    from streamshard.inspection.preview.plot import draw_recipe, new_figure
    from streamshard.inspection.preview.recipes import phase_reports

    figure = new_figure(plot) if plot else None
    run = planner.epoch(position)
    if figure and not run.periods:
        raise SettingsError("The run has no steps after its last edit, so there is nothing to draw.")
    phases = list(phase_reports(planner.recipe, run))
    shown = DEFAULTS | arguments.as_dict()
    if as_json:
        head = {"steps": run.length(0), "tokens": sum(one["tokens"] for one in phases), "by": planner.recipe.by}
        echo_json(head | {"arguments": shown, "assumed": assumed, "phases": phases})
    else:
        echo_wrapped(f"A run of {counted(run.length(0), 'step')}, with {as_arguments(shown)}")
        for phase in phases:
            _show_phase(phase)
        echo()
        _show_notes(planner, run, assumed)
    if figure:
        draw_recipe(figure, run, list(map(printable, run.names)))
        figure.savefig(plot)
        echo(f"Drew {plot}", err=True)


def _show_notes(planner: RecipePlanner, run: RecipeRun, assumed: list[str]) -> None:
    """Prints which of a recipe's figures are exact, and what was assumed."""
    if any(phase.layout.budget for phase in planner.phases):
        estimated = "Samples and tokens"
    elif planner.packing:
        estimated = "Tokens are exact, and samples"
    else:
        estimated = "Samples are exact, and tokens"
    echo_wrapped(f"Shares count {planner.recipe.by}. {estimated} follow from mean lengths.")
    if assumed:
        echo_wrapped(f"Not given, so assumed: {', '.join(assumed)}.")
    if run.resumes_at:
        echo_wrapped(f"The figures start at step {run.resumes_at * run.microsteps:,}, after the last edit.")
    if run.microsteps > 1:
        echo_wrapped(f"Steps count a rank's batches, {run.microsteps} for each step of a phase.")


def _show_phase(phase: dict[str, Any]) -> None:
    """Prints a phase's steps and tokens, and a table of what it takes from each source."""
    last_step = phase["first_step"] + phase["steps"] - 1
    facts = [f"steps {phase['first_step']:,} to {last_step:,}", f"{phase['tokens']:,} tokens"]
    if phase["ramp"]:
        facts.append(f"a ramp of {phase['ramp']:,}")
    if phase["batching"]:
        facts.append(as_arguments(phase["batching"]))
    echo()
    echo_wrapped(f"Phase {phase['phase']}: {', '.join(facts)}")
    forms = {"share": ".1%", "tokens": ",", "samples": ",", "passes": ",.2f", "passes_so_far": ",.2f"}
    rows = [[name, *(format(one[key], forms[key]) for key in forms)] for name, one in phase["sources"].items()]
    echo_table(["source", *(key.replace("_", " ") for key in forms)], rows, right=range(1, 6))


def show_step(
    planner: RecipePlanner, position: Position, arguments: OrderFlags, step: int, rank: int | None, as_json: bool
) -> None:
    """Shows the ids in each rank's batch at a step, by source."""
    steps = planner.length(position, 0)
    chosen = range(planner.layout.world_size) if rank is None else [rank]
    batches = {}
    for one in chosen:
        pairs = zip(*planner.ids(position, step, one), strict=True)
        batches[one] = [(planner.names[part], sample) for part, sample in pairs if sample >= 0]
    if as_json:
        ranks = [
            {"rank": one, "sources": [name for name, _ in pairs], "ids": [sample for _, sample in pairs]}
            for one, pairs in batches.items()
        ]
        return echo_json({"step": step, "steps": steps, "arguments": arguments.as_dict(), "ranks": ranks})
    echo_wrapped(f"Step {step:,} of {steps:,}, with {as_arguments(arguments.as_dict())}")
    for one, batch in batches.items():
        for name in planner.recipe.names:
            if ids := [str(sample) for source, sample in batch if source == name]:
                echo(f"rank {one}, {name}: {','.join(ids)}")


def show_cursor(text: str, url: str | None, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    """Explains the cursor of a recipe, alone or beside the recipe's file at `url`."""
    from streamshard.inspection.preview.recipes import cursor_report
    from streamshard.source.recipe import Recipe

    taken = _decode(text)
    if url is not None and not is_recipe(url):
        raise CursorMismatchError("The cursor was taken in a recipe. Give its YAML file, or the cursor alone.")
    report = cursor_report(taken, Recipe.load(url, storage_options) if url else None)
    if as_json:
        return echo_json(report)
    step = f"{report['step']:,}"
    if url:
        step += f" of {report['steps']:,}, in phase {report['phase']}"
    edit = f"at step {report['last_edit']:,}" if report["last_edit"] else "none"
    facts = {"step": step, "settings": as_arguments(report["arguments"]), "last edit": edit}
    for name, value in (facts | _changes(report)).items():
        echo_wrapped(f"{name:<11}{value}", " " * 11)
    echo()
    _show_sources(report["sources"])
    if not report["exact"]:
        echo_wrapped("What the sources have given is estimated.")
    if report["unchanged"] is False:
        echo_wrapped("The recipe has been edited since, or a phase hides the batching that the run began with.")


def _changes(report: dict[str, Any]) -> dict[str, str]:
    """Describes the weights that were set, and the sources that were narrowed or appended to, if there are any."""
    sources = report["sources"].items()
    lists = {
        "weights": [f"{name} {share:.1%}" for name, share in (report["weights"] or {}).items()],
        "narrowed": [
            f"{name} to {counted(one['pass_size'], 'sample')}" for name, one in sources if one.get("narrowed")
        ],
        "appended": [f"{counted(one['appended'], 'sample')} to {name}" for name, one in sources if one.get("appended")],
    }
    changes = {label: ", ".join(own) for label, own in lists.items() if own}
    if report["weights"]:
        changes["weights"] += f", from set_weights, for the rest of phase {report['weights_phase']}"
    return changes


def _show_sources(sources: dict[str, dict[str, Any]]) -> None:
    """Prints what each source has given. A column that is empty for all of them is left out."""
    forms = {"samples": ",", "tokens": ",", "passes": ",.2f", "left_over": ","}
    keys = [key for key in forms if key == "passes" or any(one[key] for one in sources.values())]
    headers = ["source", *(key.replace("_", " ") for key in keys)]
    edited = any(one["edits"] for one in sources.values())
    if edited:
        headers.append("edits at steps")
    rows = []
    for name, one in sources.items():
        row = [name, *("-" if one[key] is None else format(one[key], forms[key]) for key in keys)]
        if edited:
            row.append(" ".join(map(str, one["edits"])) or "-")
        rows.append(row)
    echo_table(headers, rows, right=range(1, len(keys) + 1))
    if edited:
        echo_wrapped("What those edits left unseen comes before the rest of a source.")


def _decode(text: str) -> RecipeCursor:
    """Decodes the cursor of a recipe. That of a dataset's epochs is refused."""
    from streamshard.order import cursor
    from streamshard.order.recipes import cursor as recipe_cursor

    if not text.strip().startswith(cursor.RECIPE_PREFIXES):
        cursor.decode(text.strip())  # Text that is no cursor at all gets its own error.
        raise CursorMismatchError("The cursor was taken on a dataset's epochs, not in a recipe. Give that dataset.")
    return recipe_cursor.decode(text.strip())
