"""The options that several commands share, and the handling of options that are repeated or left out."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from streamshard.inputs.options import FLAGS, Flag
from streamshard.order.settings import NEWEST_ORDER, STEP_LENGTHS, TAILS

if TYPE_CHECKING:
    from streamshard.inspection.preview.flags import OrderFlags

DEFAULTS = {"world_size": 1, "seed": 0}  # A report names these even if they were not given.
_Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def refuse_repeats(context: click.Context, arguments: list[str]) -> None:
    """Refuses two values for an option that takes one. click would keep the last, and say nothing of the other."""
    parameters = [copy.copy(parameter) for parameter in context.command.params]
    single = [one for one in parameters if isinstance(one, click.Option) and not one.multiple]
    for option in single:
        option.multiple = True
    # Any other mistake is left for the command's own parser to report.
    lenient = click.Context(click.Command(None, params=parameters), resilient_parsing=True)
    values = lenient.command.make_parser(lenient).parse_args(list(arguments))[0]
    for option in single:
        if len(set(values.get(option.name or "", ()))) > 1:
            names = " / ".join(option.opts + option.secondary_opts)
            raise click.UsageError(f"{names} takes one value, but was given several. Give it once.", context)


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """The running command's arguments that the user has typed, without those left at their defaults."""
    set_by = click.get_current_context().get_parameter_source
    return {name: value for name, value in arguments.items() if set_by(name) is not ParameterSource.DEFAULT}


def order_flags(arguments: dict[str, Any]) -> OrderFlags:
    """The options of `order` that the user has typed, from the values that click passes to the command."""
    from streamshard.inspection.preview.flags import OrderFlags

    return OrderFlags(**given(arguments))


def require_batching(arguments: OrderFlags, from_cursor: bool = False) -> None:
    """Refuses to name the samples of a step while the size of a batch is unknown."""
    if arguments.has_batch_size:
        return
    asker = "find" if click.get_current_context().command.name == "find" else "--step"
    message = f"{asker} assumes nothing: give the run's --batch-size or --max-tokens, and --ranks."
    if from_cursor:
        message = f"A cursor at the start of an epoch holds no ranks or batch size. {message}"
    raise click.UsageError(message)


def _together(*options: _Decorator) -> _Decorator:
    """One decorator that gives a command all these options, in this order."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _parse_sizes(context: click.Context, parameter: click.Parameter, text: str | None) -> int | list[int] | None:
    """Parses --batch-size: one number, or one for each rank with commas between."""
    if text is None:
        return None
    try:
        sizes = [int(word) for word in text.split(",")]
    except ValueError:
        raise click.BadParameter("give a whole number, or one for each rank, such as 60,40.") from None
    return sizes if len(sizes) > 1 else sizes[0]


def _parse_budgets(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> int | dict[str, int] | None:
    """Parses --max-tokens: one number, or a dict from repeats of NAME=N."""
    budgets: dict[str, int] = {}
    for text in texts:
        name, _, number = text.rpartition("=")
        budget = click.INT(number, parameter, context)
        contradicts = budgets.get(name, budget) != budget
        budgets[name] = budget
        if contradicts or ("" in budgets and len(budgets) > 1):
            raise click.UsageError("--max-tokens takes one value, or one NAME=N for each length.")
    if "" in budgets:
        return budgets[""]
    return budgets or None


def _parse_json(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any] | None:
    """Parses --storage-options, which is a JSON object."""
    if text is None:
        return None
    try:
        value = json.loads(text)
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise click.BadParameter("""give a JSON object, such as '{"anon": true}'.""")
    return value


def _option_of(flag: Flag) -> _Decorator:
    """The option for a flag of the input formats."""
    kind: dict[str, Any]
    if flag.metavar is None:
        kind = {"is_flag": True}
    elif isinstance(flag.takes, tuple):
        kind = {"type": click.Choice(flag.takes)}
    elif flag.takes is int:
        kind = {"type": click.IntRange(0)}
    else:
        kind = {"multiple": flag.takes is list}
    return click.option(flag.name, metavar=flag.metavar, help=flag.help, **kind)


storage = click.option(
    "--storage-options", metavar="JSON", callback=_parse_json, help="""Options for fsspec, such as '{"anon": true}'."""
)

inputs = click.option("--inputs", metavar="URL", help="The folder of the input files, for a dataset in place.")

# How `convert` and `add` read files.
reading = _together(
    click.option(
        "--format", metavar="NAME", help="The inputs' format, such as jsonl or text. Default: by name or content."
    ),
    click.option("--keep", metavar="FIELD", multiple=True, help="Store only this field. Repeatable."),
    click.option("--drop", metavar="FIELD", multiple=True, help="Leave this field out. Repeatable."),
    *map(_option_of, FLAGS.values()),
    click.option("--workers", metavar="N", type=click.IntRange(0), help="Processes. Default: one for each core."),
    click.option("--engine", type=click.Choice(["local", "ray"]), default="local", help="Where the workers run."),
)

# What decides an order, for `plan` and `find`. Most are arguments of the Dataset.
order = _together(
    click.option("--batch-size", metavar="N", callback=_parse_sizes, help="Rows in a rank's batch; or 60,40 by rank."),
    click.option(
        "--max-tokens",
        metavar="[NAME=]N",
        multiple=True,
        callback=_parse_budgets,
        help="A budget for rows times longest row. Repeatable, with the name of each length.",
    ),
    click.option("--bucket", is_flag=True, help="Batch samples of like length together."),
    click.option("--pack", metavar="N", type=int, help="Pack samples into rows of N tokens."),
    click.option(
        "--pack-whole/--no-pack-whole",
        default=None,
        help="Never cut a sample that fits in a row. Default: for chats and stored labels.",
    ),
    click.option("--group-by", metavar="FIELD", help="Give each batch one value of this index field."),
    click.option("--pad-to-multiple-of", metavar="N", type=int, help="Round padded lengths up to a multiple of N."),
    click.option("--step-lengths", type=click.Choice(STEP_LENGTHS), help="Whether a step's ranks hold like lengths."),
    click.option("--order", type=click.IntRange(1, NEWEST_ORDER), help="The order's version. Default: the newest."),
    click.option("--world-size", "--ranks", metavar="N", type=int, help="The number of ranks. Default: 1."),
    click.option("--virtual-ranks", metavar="N", type=int, help="Plan for N ranks, as micro-batches."),
    click.option("--seed", metavar="N", type=int, help="Default: 0."),
    click.option("--epoch", metavar="N", type=click.IntRange(0, 2**32 - 1), help="Counted from 0. Default: 0."),
    click.option("--buffer-size", metavar="SIZE", help="Memory for shuffling, such as 256MiB."),
    click.option("--tail", type=click.Choice(TAILS), help="How the epoch ends. Default: even."),
    click.option("--shuffle/--no-shuffle", default=True, help="Default: shuffle."),
    click.option("--cursor", metavar="TEXT", help="Take the settings and legs from a cursor."),
)
