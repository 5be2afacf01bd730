"""Checks for the arguments that users give. A check returns the value in its plain form, or raises `SettingsError`."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import TypeVar

from streamshard.errors import SettingsError

T = TypeVar("T")


def is_real(value: object) -> bool:
    """Whether the value is a number of Python or numpy, and not a bool."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def whole_number(value: object, name: str, least: int = 1, most: int = 2**32 - 1) -> int:
    """The argument called `name` as an int, if it lies from `least` to `most`. Bools and floats are refused."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise SettingsError(f"{name} must be a whole number from {least:,} to {most:,}, not {value!r}.")
    return int(value)


def switch(value: object, name: str) -> bool:
    """True or False, also from numpy or as 1, 0 or None. Text is refused, since "false" would count as true."""
    plain = value.item() if getattr(value, "ndim", None) == 0 else value  # type: ignore[attr-defined]
    if plain is not None and not (isinstance(plain, int) and plain in (0, 1)):
        raise SettingsError(f"{name} must be True or False, not {value!r:.80}.")
    return bool(plain)


def one_of(value: object, name: str, choices: Sequence[T]) -> T:
    """The choice that equals the argument called `name`. Any other value raises `SettingsError`."""
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise SettingsError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.80}.")
