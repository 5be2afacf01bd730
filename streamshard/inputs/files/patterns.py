"""Braces and wildcards, as bash reads them."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable

from braceexpand import braceexpand

from streamshard.errors import InputError

MAX_NAMES = 1_000_000
MAX_BRACES = 64
_BRACE_TOKEN = re.compile(r"\{(-?\d+|[a-zA-Z])\.\.(-?\d+|[a-zA-Z])(?:\.\.-?(\d+))?\}|[{,}]")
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
    try:
        count = _count(text)
        names = list(braceexpand(text, escape=False)) if count <= MAX_NAMES else []
    except ValueError:
        return [text]  # Braces that do not pair up stand for themselves.
    if not names:
        raise InputError(f"its braces stand for more than {MAX_NAMES:,} names. Use * in their place.")
    return names


def _count(text: str) -> int:
    """How many names the braces stand for. The library would fill the memory before it gave the first of too many."""
    # For each open brace: the names of its finished choices, and those of the choice that is being read.
    finished = [0]
    current = [1]
    for token in _BRACE_TOKEN.finditer(text):
        if token[1]:
            first, last = (ord(bound) if bound.isalpha() else int(bound) for bound in token.group(1, 2))
            stride = max(1, int(token[3] or 1))
            current[-1] *= abs(last - first) // stride + 1
        elif token[0] == "{":
            finished.append(0)
            current.append(1)
        elif token[0] == "," and len(current) > 1:
            finished[-1] += current[-1]
            current[-1] = 1
        elif token[0] == "}":
            if len(current) == 1:
                raise ValueError("a brace is closed but was not opened")
            choices = finished.pop() + current.pop()
            current[-1] *= choices
    return current[0]


def matcher(pattern: str) -> Callable[[str], bool]:
    """A test of one file's or folder's name. A wildcard never stands for the dot that hides a name."""

    def for_fnmatch(found: re.Match[str]) -> str:
        members = re.sub(r"\[:[a-z]+:\]", lambda name: _CLASSES.get(name[0], ""), found[2])
        return f"[!{members}]" if found[1] else f"[{members}]"

    matches = re.compile(fnmatch.translate(_SET.sub(for_fnmatch, pattern))).match
    return lambda name: bool(matches(name)) and (pattern.startswith(".") or not name.startswith("."))
