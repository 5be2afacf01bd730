"""Checks for the arguments of `convert`, `merge` and `Writer`. Each gives a plain form or raises `SettingsError`."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Mapping, Set
from typing import Any

from streamshard.arguments import is_real, switch
from streamshard.errors import SettingsError
from streamshard.format.field_groups import FieldGroup
from streamshard.format.indexing import Indexing
from streamshard.storage.store import Store


def several(value: Any) -> list[Any]:
    """The items of a collection, or else the one value. A dict counts as one, since its values would be ignored."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping) else [value]


def one_name(value: object, name: str) -> str | None:
    """The argument `name`, checked to be a string or None."""
    if value is not None and not isinstance(value, str):
        raise SettingsError(f"{name} takes one name, as a string, not {value!r:.80}.")
    return value


def field_names(value: object, name: str) -> list[str]:
    """The argument `name`, which is None, one field's name or several, as a list."""
    names = several(value)
    for one in names:
        if not isinstance(one, str):
            raise SettingsError(f"{name} takes the name of a field, or a list of names, not {one!r:.80}.")
    return names


def asked_groups(apart: object) -> tuple[FieldGroup, ...]:
    """The one field group of the fields that `apart` names, if it names any."""
    names = field_names(apart, "apart")
    return (FieldGroup(tuple(sorted(set(names)))),) if names else ()


def functions(value: object, name: str) -> tuple[Any, ...]:
    """The argument `name`, which is one function or several, as a tuple."""
    given = [value] if callable(value) else several(value or None)
    for one in given:
        if not callable(one):
            raise SettingsError(f"{name} takes a function, or a list of functions, not {one!r:.80}.")
    return tuple(given)


def location(value: object, name: str) -> str:
    """A path or URL. An empty one, as an unset shell variable gives, would mean the root of the disk."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise SettingsError(f"{name} takes a path or URL, as a string or a Path, not {type(value).__name__}.")
    if not text:
        raise SettingsError(f"{name} is empty. Give a path or URL.")
    return text


def fsspec_options(value: object) -> Mapping[str, Any] | None:
    """The argument `storage_options`, checked to be a dict or None."""
    # The message leaves the value out, since it may hold a secret.
    if value is not None and not isinstance(value, Mapping):
        raise SettingsError(f'storage_options takes a dict, such as {{"anon": True}}, not {type(value).__name__}.')
    return value


def store_at(url: object, name: str, storage_options: object) -> Store:
    """The store at one of a call's URLs, with the options. A local one needs them for inputs that stay in place."""
    return Store(location(url, name), fsspec_options(storage_options))


def mode_of(append: object, overwrite: object) -> str:
    """The mode that the two switches ask for: "create", "append" or "overwrite"."""
    append = switch(append, "append")
    overwrite = switch(overwrite, "overwrite")
    if append and overwrite:
        raise SettingsError("--append and --overwrite exclude each other. Pass one.")
    if append:
        return "append"
    return "overwrite" if overwrite else "create"


def optional_switch(value: object, name: str) -> bool | None:
    """The argument `name`, checked to be True, False or None."""
    return None if value is None else switch(value, name)


def asked_indexing(length: object, length_scale: Any, index: object) -> Indexing:
    """What the index is to hold, from the arguments of these names."""
    if isinstance(length, Set):
        raise SettingsError("length takes a list, not a set, since its first name gives _length.")
    names = tuple(dict.fromkeys(field_names(length, "length")))
    if length_scale is not None:
        if not (is_real(length_scale) and 0 < length_scale < math.inf):
            raise SettingsError(f"length_scale (--length-scale) must be a positive number, not {length_scale!r:.80}.")
        if not names:
            raise SettingsError("length_scale (--length-scale) multiplies a field. Name it with length (--length).")
    return Indexing(
        names[0] if names else None, length_scale, tuple(dict.fromkeys(field_names(index, "index"))), names[1:]
    )
