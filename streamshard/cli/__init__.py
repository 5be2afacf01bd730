"""The `streamshard` command. Each command imports what it needs when it runs, so that `--help` is quick."""

from __future__ import annotations

import importlib
import os
import sys
import warnings
from typing import Any

import click

from streamshard import __version__
from streamshard.cli.options import refuse_repeats
from streamshard.cli.terminal import printable_message
from streamshard.errors import StreamshardError

# Each is a click command of that name, in a file of that name.
_COMMANDS = ("add", "cat", "clean", "convert", "cursor", "drop", "export", "find", "info", "merge", "plan", "verify")
_DEBUG = "STREAMSHARD_TRACEBACK"
_CLOSED_PIPE = 141  # what a shell reports for a program that SIGPIPE ended


class _Program(click.Group):
    """Refuses repeated options, and turns an exception into a short message and an exit status."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Finds the command as click does, and refuses an option that is repeated but takes one value."""
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            refuse_repeats(click.Context(command, ctx, name), rest)
        return name, command, rest

    def invoke(self, ctx: click.Context) -> Any:
        """Runs the command, and turns an exception into a short message and an exit status."""
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
        except click.ClickException as error:
            error.message = printable_message(error.message)  # type: ignore[misc]
            raise
        except (click.Abort, click.exceptions.Exit):
            raise
        except BrokenPipeError:
            # Python flushes stdout again as it exits, and would complain there.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(_CLOSED_PIPE)
        except Exception as error:
            if os.environ.get(_DEBUG):
                raise
            if isinstance(error, StreamshardError | OSError):
                raise click.ClickException(printable_message(error)) from error
            message = f"{type(error).__name__}: {error}. Set {_DEBUG}=1 to see where it arose."
            raise click.ClickException(printable_message(message)) from error
        return result


@click.group(cls=_Program, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(__version__, prog_name="streamshard")
def main() -> None:
    """Convert raw data to indexed, compressed shards, and look inside them."""
    warnings.formatwarning = lambda message, *place, **named: f"Warning: {printable_message(message)}\n"


for _name in _COMMANDS:
    main.add_command(getattr(importlib.import_module(f"streamshard.cli.{_name}"), _name))
