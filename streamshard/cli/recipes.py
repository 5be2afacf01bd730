"""What `plan`, `cursor` and `find` do with a recipe."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from streamshard.cli import terminal
from streamshard.cli.order_options import DEFAULTS, require_batching
from streamshard.cli.terminal import as_arguments, echo_wrapped
from streamshard.errors import CursorMismatchError, SettingsError

if TYPE_CHECKING:
    from streamshard.loading.recipe_planner import RecipePlanner
    from streamshard.order.cursor import Position
    from streamshard.order.recipes.state import RecipeCursor

_ASSUMED = {"batch_size": 32, "pack": 2048}


def is_recipe(url: str) -> bool:
    return bool(re.search(r"\.ya?ml($|\?|::)", url, re.IGNORECASE)) and not os.path.isdir(url)


def open_run(
    url: str, storage_options: dict[str, Any] | None, cursor: str | None, given: dict[str, Any], assume: bool = False
) -> tuple[RecipePlanner, Position, dict[str, Any]]:
    """Opens a recipe for planning. With `assume`, a batch size or row width that nothing sets gets a usual value."""
    from streamshard.inspection.preview.recipes import resume_recipe
    from streamshard.loading.order_arguments import OrderArguments
    from streamshard.loading.recipe_planner import RecipePlanner
    from streamshard.source.recipe import Recipe

    recipe = Recipe.load(url, storage_options)
    if cursor is not None:
        return resume_recipe(recipe, _decode(cursor), given)
    first = given | recipe.phases[0].batching
    if assume:
        needed = {"batch_size": "max_tokens" not in first, "pack": any(phase.pack for phase in recipe.phases)}
        given = given | {name: value for name, value in _ASSUMED.items() if needed[name] and name not in first}
    else:
        require_batching(first)
    planner = RecipePlanner(recipe, recipe.source, OrderArguments(**given))
    return planner, planner.start(), given


def show_plan(
    planner: RecipePlanner,
    position: Position,
    arguments: dict[str, Any],
    assumed: list[str],
    plot: Path | None,
    as_json: bool,
) -> None:
    from streamshard.inspection.preview.plot import draw_recipe, new_figure
    from streamshard.inspection.preview.recipes import phase_reports

    figure, run = new_figure(plot) if plot else None, planner.epoch(position)
    if figure and not run.periods:
        raise SettingsError("The run has no steps after its last edit, so there is nothing to draw.")
    phases, arguments = list(phase_reports(planner.recipe, run)), DEFAULTS | arguments
    if as_json:
        head = {"steps": run.length(0), "tokens": sum(one["tokens"] for one in phases), "by": planner.recipe.by}
        terminal.echo_json(head | {"arguments": arguments, "assumed": assumed, "phases": phases})
    else:
        echo_wrapped(f"A run of {terminal.counted(run.length(0), 'step')}, with {as_arguments(arguments)}")
        for phase in phases:
            _show_phase(phase)
        exact = "Tokens are exact, and samples" if planner.packing else "Samples are exact, and tokens"
        exact = "Samples and tokens" if any(one.layout.budget for one in planner.phases) else exact
        terminal.echo()
        echo_wrapped(f"Shares count {planner.recipe.by}. {exact} follow from mean lengths.")
        echo_wrapped(f"Not given, so assumed: {', '.join(assumed)}." * bool(assumed))
        echo_wrapped(
            f"The figures start at step {run.resumes_at * run.microsteps:,}, after the last edit."
            * bool(run.resumes_at)
        )
        echo_wrapped(f"Steps count a rank's batches, {run.microsteps} for each step of a phase." * (run.microsteps > 1))
    if figure:
        draw_recipe(figure, run, list(map(terminal.printable, run.names)))
        figure.savefig(plot)
        terminal.echo(f"Drew {plot}", err=True)


def _show_phase(phase: dict[str, Any]) -> None:
    steps = f"steps {phase['first_step']:,} to {phase['first_step'] + phase['steps'] - 1:,}"
    facts = [steps, f"{phase['tokens']:,} tokens", f"a ramp of {phase['ramp']:,}" * bool(phase["ramp"])]
    terminal.echo()
    echo_wrapped(f"Phase {phase['phase']}: {', '.join(filter(None, [*facts, as_arguments(phase['batching'])]))}")
    forms = {"share": ".1%", "tokens": ",", "samples": ",", "passes": ",.2f", "passes_so_far": ",.2f"}
    rows = [[name, *(format(one[key], forms[key]) for key in forms)] for name, one in phase["sources"].items()]
    terminal.echo_table(["source", *(key.replace("_", " ") for key in forms)], rows, right=range(1, 6))


def show_step(
    planner: RecipePlanner, position: Position, arguments: dict[str, Any], step: int, rank: int | None, as_json: bool
) -> None:
    steps, batches = planner.length(position, 0), {}
    for one in range(planner.layout.world_size) if rank is None else [rank]:
        pairs = zip(*planner.ids(position, step, one), strict=True)
        batches[one] = [(planner.names[part], sample) for part, sample in pairs if sample >= 0]
    if as_json:
        ranks = [
            {"rank": one, "sources": [name for name, _ in pairs], "ids": [sample for _, sample in pairs]}
            for one, pairs in batches.items()
        ]
        return terminal.echo_json({"step": step, "steps": steps, "arguments": arguments, "ranks": ranks})
    echo_wrapped(f"Step {step:,} of {steps:,}, with {as_arguments(arguments)}")
    for one, batch in batches.items():
        for name in planner.recipe.names:
            if ids := [str(sample) for source, sample in batch if source == name]:
                terminal.echo(f"rank {one}, {name}: {','.join(ids)}")


def show_cursor(text: str, url: str | None, storage_options: dict[str, Any] | None, as_json: bool) -> None:
    from streamshard.inspection.preview.recipes import cursor_report
    from streamshard.source.recipe import Recipe

    taken = _decode(text)
    if url is not None and not is_recipe(url):
        raise CursorMismatchError("The cursor was taken in a recipe. Give its YAML file, or the cursor alone.")
    report = cursor_report(taken, Recipe.load(url, storage_options) if url else None)
    if as_json:
        return terminal.echo_json(report)
    step = f"{report['step']:,}" + (f" of {report['steps']:,}, in phase {report['phase']}" if url else "")
    edit = f"at step {report['last_edit']:,}" if report["last_edit"] else "none"
    for name, value in {"step": step, "settings": as_arguments(report["arguments"]), "last edit": edit}.items():
        echo_wrapped(f"{name:<11}{value}", " " * 11)
    sources = report["sources"]
    forms = {"samples": ",", "tokens": ",", "passes": ",.2f", "left_over": ","}
    keys = [key for key in forms if key == "passes" or any(one[key] for one in sources.values())]
    edited = any(one["edits"] for one in sources.values())
    rows = [
        [name, *("-" if one[key] is None else format(one[key], forms[key]) for key in keys)]
        + [" ".join(map(str, one["edits"])) or "-"] * edited
        for name, one in sources.items()
    ]
    terminal.echo()
    headers = ["source", *(key.replace("_", " ") for key in keys), *["edits at steps"] * edited]
    terminal.echo_table(headers, rows, right=range(1, len(keys) + 1))
    echo_wrapped("What those edits left unseen comes before the rest of a source." * edited)
    echo_wrapped("What the sources have given is estimated." * (not report["exact"]))
    if report["unchanged"] is False:
        echo_wrapped("The recipe has been edited since, or a phase hides the batching that the run began with.")


def _decode(text: str) -> RecipeCursor:
    from streamshard.order import cursor
    from streamshard.order.recipes import cursor as recipe_cursor

    if not text.strip().startswith(cursor.RECIPE_PREFIX):
        cursor.decode(text.strip())
        raise CursorMismatchError("The cursor was taken on a dataset's epochs, not in a recipe. Give that dataset.")
    return recipe_cursor.decode(text.strip())
