"""Braces and wildcards, as bash reads them."""

from __future__ import annotations

import fnmatch
import itertools
import re
from collections.abc import Callable, Iterator

from streamshard.errors import InputError

MAX_NAMES = 1_000_000
MAX_BRACES = 64
_RANGE = re.compile(r"(?:([-+]?[0-9]{1,18})\.\.([-+]?[0-9]{1,18})|([a-zA-Z])\.\.([a-zA-Z]))(?:\.\.[-+]?([0-9]{1,18}))?")
_SET = re.compile(r"\[([!^]?)(\]?(?:\[:[a-z]+:\]|[^\]])*)\]")
_CLASSES = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:blank:]": " \t",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:punct:]": ":-@!-/[-`{-~",
    "[:space:]": " \t-\r",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "0-9a-fA-F",
}


def expand(text: str) -> list[str]:
    """The names that the braces in a text stand for, in order: "a{1..2}{x,y}" gives a1x, a1y, a2x and a2y."""
    if text.count("{") > MAX_BRACES:
        raise InputError(f"it has more than {MAX_BRACES} braces. Give it as several inputs.")
    for start in (brace.start() for brace in re.finditer("{", text)):
        if group := _group(text, start):
            choices, end = group
            endings = expand(text[end:])
            _check_count(len(choices) * len(endings))
            return [text[:start] + choice + ending for choice in choices for ending in endings]
    return [text]


def _group(text: str, start: int) -> tuple[list[str], int] | None:
    """The choices of the brace at `start`, and where it ends. None if it opens neither a list nor a range."""
    depth, cuts = 0, [start]
    for place in range(start + 1, len(text)):
        if text[place] == "," and not depth:
            cuts.append(place)
        elif text[place] == "}" and not depth:
            if len(cuts) == 1:
                bounds = _RANGE.fullmatch(text, start + 1, place)
                return (list(_range(bounds)), place + 1) if bounds else None
            choices: list[str] = []
            for before, after in itertools.pairwise([*cuts, place]):
                choices += expand(text[before + 1 : after])
                _check_count(len(choices))
            return choices, place + 1
        depth += (text[place] == "{") - (text[place] == "}")
    return None


def _range(bounds: re.Match[str]) -> Iterator[str]:
    letters, step = bool(bounds[3]), int(bounds[5] or 1) or 1
    first, last = map(ord, bounds.group(3, 4)) if letters else map(int, bounds.group(1, 2))
    values = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    _check_count(len(values))
    if letters:
        return map(chr, values)
    padded = any(re.match("-?0.", bound) for bound in bounds.group(1, 2))
    width = max(map(len, bounds.group(1, 2))) if padded else 1
    return (f"{value:0{width}}" for value in values)


def _check_count(count: int) -> None:
    if count > MAX_NAMES:
        raise InputError(f"its braces stand for more than {MAX_NAMES:,} names. Use * in their place.")


def matcher(pattern: str) -> Callable[[str], bool]:
    """A test of one file's or folder's name. A wildcard never stands for the dot that hides a name."""

    def for_fnmatch(found: re.Match[str]) -> str:
        members = re.sub(r"\[:[a-z]+:\]", lambda name: _CLASSES.get(name[0], ""), found[2])
        return f"[{'!' * len(found[1])}{members}]"

    matches = re.compile(fnmatch.translate(_SET.sub(for_fnmatch, pattern))).match
    return lambda name: bool(matches(name)) and (pattern.startswith(".") or not name.startswith("."))
