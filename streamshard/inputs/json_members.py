"""Values inside a WebDataset sample's JSON member, such as `json.width`, as fields of their own."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format.values import from_samples
from streamshard.inputs import declared

_NAME = re.compile(r"((?:.*?\.)??json)\.(.+)", re.DOTALL)  # A member such as "json" or "meta.json", and a key.


def with_values(table: pa.Table, names: Iterable[str], types: declared.Types) -> pa.Table:
    """The table with a column for each name that is no field yet, and whose JSON member is bytes or text."""
    parsed: dict[str, list[Any]] = {}
    for found in filter(None, map(_NAME.fullmatch, names)):
        name, member, fields = found[0], found[1], table.column_names
        if name in fields or member not in fields or table[member].type not in (pa.binary(), pa.string()):
            continue
        if member not in parsed:
            parsed[member] = [_parsed(text, member, row) for row, text in enumerate(table[member].to_pylist())]
        values = [{name: _inside(value, name[len(member) + 1 :])} for value in parsed[member]]
        table = table.append_column(name, from_samples(declared.on_values(values, types))[name])
    return table


def _parsed(text: bytes | str | None, member: str, row: int) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = f'"{member}" cannot be read as JSON ({error!s:.200}). Fix the sample, or pass --on-error skip.'
        raise InputError(reason, field=member, row=row) from None


def _inside(value: Any, name: str) -> Any:
    """The value at a dotted name, or None. A key may have dots of its own."""
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    key = next((name[: dot.start()] for dot in re.finditer(r"\.", name) if name[: dot.start()] in value), None)
    return None if key is None else _inside(value[key], name[len(key) + 1 :])
