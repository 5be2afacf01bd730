"""`--type FIELD=TYPE`: reading a field as the type that the user names."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from streamshard.errors import SettingsError

Types = Mapping[str, pa.DataType]


def parse(given: Mapping[str, str] | Iterable[str] | str) -> dict[str, pa.DataType]:
    if given:
        raise SettingsError("--type is not built yet.")
    return {}


def on_values(samples: Sequence[Mapping[str, Any]], types: Types) -> Sequence[Mapping[str, Any]]:
    return samples


def on_table(table: pa.Table, types: Types) -> pa.Table:
    return table
