"""The option that every command has: how to reach remote storage."""

from __future__ import annotations

import json
from typing import Any

import click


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
