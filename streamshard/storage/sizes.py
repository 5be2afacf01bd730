"""Byte sizes as people write them."""

from __future__ import annotations

import re

from streamshard.arguments import is_real
from streamshard.errors import SettingsError


def parse_size(size: int | float | str, name: str) -> int:
    """Bytes, from a number or from text such as "256MiB" or "1.5 GB"."""
    value = 0.0
    if isinstance(size, str):
        if match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?\s*", size.lower()):
            power = " kmgt".index(match[2] or " ")
            value = float(match[1]) * (1024 if match[3] else 1000) ** power
    elif is_real(size):
        value = float(size)
    if not 1 <= value < 2**63:
        raise SettingsError(f'{name} must be a positive number of bytes, or text such as "256MiB", not {size!r}.')
    return int(value)
