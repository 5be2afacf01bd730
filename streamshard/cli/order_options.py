"""The options that decide an order, which `plan` and `find` share. Most are the Dataset's arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from streamshard.order.settings import NEWEST_ORDER, STEP_LENGTHS, TAILS

DEFAULTS = {"world_size": 1, "seed": 0}  # A report names these even if they were not given.


def _parse_sizes(context: click.Context, parameter: click.Parameter, text: str | None) -> int | list[int] | None:
    try:
        return None if text is None else [int(word) for word in text.split(",")] if "," in text else int(text)
    except ValueError:
        raise click.BadParameter("give a whole number, or one for each rank, such as 60,40.") from None


def _parse_budgets(
    context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]
) -> int | dict[str, int] | None:
    pairs = dict.fromkeys(
        (name, click.INT(most, parameter, context)) for name, _, most in (text.rpartition("=") for text in texts)
    )
    budgets = dict(pairs.keys())
    if len(budgets) < len(pairs) or ("" in budgets and len(budgets) > 1):
        raise click.UsageError("--max-tokens takes one value, or one NAME=N for each length.")
    return budgets.get("", budgets or None)


_OPTIONS = [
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
]


def add(command: Callable[..., None]) -> Callable[..., None]:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def require_batching(arguments: dict[str, Any], from_cursor: bool = False) -> None:
    if "batch_size" not in arguments and "max_tokens" not in arguments:
        why = "A cursor at the start of an epoch holds no ranks or batch size. " * from_cursor
        asker = "find" if click.get_current_context().command.name == "find" else "--step"
        raise click.UsageError(
            f"{why}{asker} assumes nothing: give the run's --batch-size or --max-tokens, and --ranks."
        )
