"""Faults that wait until a value is needed, since a transform may never look at it and it may never be stored."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from streamshard.errors import InputError


class Needed(BaseException):
    """Carries the fault of an `Unreadable` past a transform's own `except Exception`."""


class Unreadable:
    """Stands in for a value that could not be read. It can be passed on or dropped, and any other use is its fault."""

    def __init__(self, fault: InputError) -> None:
        self.fault = fault

    def __getattribute__(self, *_: Any) -> NoReturn:
        raise Needed(object.__getattribute__(self, "fault"))

    __repr__ = __eq__ = __hash__ = __bool__ = __len__ = __iter__ = __float__ = __int__ = __getattribute__


class PartlyRead(dict[str, Any]):
    """A sample with whole fields that are `Unreadable`. Asking for one is its fault, because it might be None."""

    def __getitem__(self, key: str) -> Any:
        value = super().__getitem__(key)
        return value.fault if type(value) is Unreadable else value

    def get(self, key: str, default: Any = None) -> Any:
        return default if key not in self else self.__getitem__(key)


@contextmanager
def raising_faults() -> Iterator[None]:
    """Turns a use of an `Unreadable` into its `InputError`."""
    try:
        yield
    except Needed as needed:
        raise needed.args[0] from None
