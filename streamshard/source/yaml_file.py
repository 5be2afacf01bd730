"""Parsing a recipe's YAML into dicts, lists and text, within limits, and with the line of each value for errors.

PyYAML only parses. A scalar stays text until `typed` is called on it, so that a source may be called `no` or `2024`,
and no tag ever builds an object.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml

from streamshard.errors import SettingsError, StreamshardError
from streamshard.storage.store import Store

Keys = tuple[str | int, ...]  # The way to a value in a recipe, such as ("phases", 1, "weights").
_MAX_BYTES = 1 << 20
_MAX_DEPTH = 16
_MAX_VALUES = 100_000  # An alias counts as all that it stands for, here and in the characters.
_MAX_CHARACTERS = 2 << 20
_LONGEST_MESSAGE = 2000
_TOO_MUCH = (
    f"A recipe may nest {_MAX_DEPTH} deep and hold {_MAX_VALUES:,} values of {_MAX_CHARACTERS:,} characters in all, "
    "with those that aliases repeat."
)
_QUOTE = 'Put text that starts with a sign in quotes, as in [score, ">", 3] or [lang, "!=", en].'
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None, ".inf": float("inf")}


class _Unquoted(str):
    """A scalar without quotes, which may stand for a number."""


class _Composer(yaml.BaseLoader):  # type: ignore[misc]
    """Parses YAML into nodes, and refuses tags, deep nesting and too many values."""

    depth = values = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        self.depth += 1
        self.values += 1
        if self.depth > _MAX_DEPTH or self.values > _MAX_VALUES:
            raise yaml.MarkedYAMLError(problem=_TOO_MUCH, problem_mark=event.start_mark)
        if tag := getattr(event, "tag", None):
            problem = f"A recipe has no tags, such as {tag!r:.80}. {_QUOTE}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class YamlFile:
    """One YAML file. Once its `content` is read, `locate` gives the file and the line of the value at some keys."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._values = 0
        self._characters = 0
        self._lines: dict[Keys, int] = {(): 1}
        self.locate = functools.partial(_place, store.url, self._lines)

    def content(self) -> Any:
        """Reads and parses the file, and returns it as dicts, lists and text. Errors name the line."""
        if len(data := first_bytes(self._store, _MAX_BYTES + 1)) > _MAX_BYTES:
            raise SettingsError(f"{self._store.url} is larger than {_MAX_BYTES >> 20} MiB, the limit for a recipe.")
        try:
            node = yaml.compose(data, _Composer)
        except yaml.MarkedYAMLError as error:
            problem = ", ".join(filter(None, [error.context, error.problem]))
            if not problem.endswith("."):
                advice = "Indent with spaces, not tabs." if "\\t" in problem else _QUOTE * ("token" in problem)
                problem = f"This is not valid YAML: {problem}. {advice}".rstrip()
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise SettingsError(f"{self._store.url} line {line}: {problem}") from None
        except yaml.reader.ReaderError as error:
            line = data.count(b"\n", 0, error.position) + 1
            raise SettingsError(f"{self._store.url} line {line}: {error.reason}. Save it as UTF-8 text.") from None
        return node and self._plain(node, ())

    def value_in(self, text: str, keys: Keys) -> Any:
        """Parses the end of a condition such as `score > 3`: one word, a quoted text or a list of those."""
        with self.at(*keys):
            node = _scalar_or_list(text)
        return self._plain(node, keys, in_text=True)

    def _plain(self, node: yaml.Node, keys: Keys, depth: int = 0, in_text: bool = False) -> Any:
        """Turns a YAML node into dicts, lists and text, and notes the line of each value.

        A node that was found `in_text`, the value at `keys`, counts its lines from there.
        """
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise SettingsError(f"{self.locate(keys)}: {_TOO_MUCH}")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _Unquoted(node.value)
        if isinstance(node, yaml.SequenceNode):
            first_line = self._lines.get(keys, 1) if in_text else 1
            self._lines.update(((*keys, n), first_line + one.start_mark.line) for n, one in enumerate(node.value))
            return [self._plain(one, (*keys, n), depth + 1) for n, one in enumerate(node.value)]
        own = dict[str, Any]()
        merged = dict[str, Any]()
        for key, value in node.value:
            place = f"{self._store.url} line {key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise SettingsError(f"{place}: A key must be a name, not a list or a mapping.")
            if key.value in own:
                raise SettingsError(f"{place}: {key.value!r:.80} is given twice. Keep one.")
            self._characters += len(key.value)
            if key.value != "<<":
                self._lines[(*keys, key.value)] = key.start_mark.line + 1
                own[key.value] = self._plain(value, (*keys, key.value), depth + 1)
                continue
            for one in listed(self._plain(value, (*keys, "<<"), depth + 1)):
                if not isinstance(one, dict):
                    raise SettingsError(f"{place}: << takes the alias of a mapping.")
                merged.update({name: item for name, item in one.items() if name not in merged})
        return merged | own

    def mapping(self, given: Any, keys: Keys, known: Sequence[str], required: int = 0) -> dict[str, Any]:
        """Returns `given` if it is a mapping of `known` keys with the first `required` of them, or else raises."""
        hint = f"The keys here are: {', '.join(known)}."
        if not isinstance(given, dict):
            raise SettingsError(f"{self.locate(keys)}: Expected lines of the form `key: value`. {hint}")
        if unknown := [key for key in given if key not in known]:
            raise SettingsError(f"{self.locate((*keys, unknown[0]))}: There is no key {unknown[0]!r:.80}. {hint}")
        if missing := [key for key in known[:required] if key not in given]:
            raise SettingsError(f"{self.locate(keys)}: The key {missing[0]!r} is missing.")
        return given

    @contextlib.contextmanager
    def at(self, *keys: str | int) -> Iterator[None]:
        """Puts the line of the value at these keys in front of any error that is raised inside."""
        try:
            yield
        except StreamshardError as error:
            raise type(error)(f"{self.locate(keys)}: {_shortened(str(error))}") from None


def _scalar_or_list(text: str) -> yaml.Node:
    """Parses text as one word, a quoted text or a list of those, and raises for anything else."""
    with contextlib.suppress(yaml.YAMLError):
        node = yaml.compose(text, _Composer)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if all(isinstance(one, yaml.ScalarNode) and (one.style or " " not in one.value) for one in set(items)):
            return node
    raise SettingsError(f"{text!r:.80} is not one value. Quote text that has spaces, and list several conditions.")


def first_bytes(store: Store, count: int) -> bytes:
    """Reads up to `count` bytes from the start of a store's one file."""

    def read(files: Any, path: str) -> bytes:
        with files.open(path, "rb") as file:
            return bytes(file.read(count))

    return store.call("", read)


def _shortened(message: str) -> str:
    """Cuts the middle out of a long message, which may quote a huge value."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"


def _place(file: str, lines: Mapping[Keys, int], keys: Keys) -> str:
    """Returns "FILE line N" for a value, or else for the nearest one that holds it."""
    return f"{file} line {lines[keys]}" if keys in lines else _place(file, lines, keys[:-1])


def listed(value: Any) -> list[Any]:
    """Returns a list as it is, and any other value as a list of one."""
    return value if isinstance(value, list) else [value]


def typed(value: Any) -> Any:
    """A copy in which unquoted numbers, true, false and null are Python's values in place of text."""
    if isinstance(value, dict):
        return {key: typed(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    if not isinstance(value, _Unquoted):
        return value
    if len(value) > 40 or not _NUMBER.fullmatch(value):
        return _WORDS.get(value.lower(), str(value))
    with contextlib.suppress(ValueError):
        return int(value)
    return int(number) if (number := float(value)).is_integer() and abs(number) < 2**63 else number
