"""What every command shares: `--storage-options`, and the handling of options that are repeated or left out."""

from __future__ import annotations

import copy
import json
from typing import Any

import click
from click.core import ParameterSource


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


def _parse(context: click.Context, parameter: click.Parameter, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise click.BadParameter("""give a JSON object, such as '{"anon": true}'.""")
    return options


storage_options = click.option(
    "--storage-options", metavar="JSON", callback=_parse, help="""Options for fsspec, such as '{"anon": true}'."""
)
