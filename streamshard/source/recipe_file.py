"""Reading a recipe from YAML.

PyYAML only parses. What a scalar means is decided here by where it stands, so that a source may be called `no` or
`2024`, and no tag ever builds an object.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import posixpath
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from streamshard.arguments import one_of
from streamshard.errors import SettingsError, StreamshardError
from streamshard.format.nested import Ints
from streamshard.source import source as sources
from streamshard.source.excluded_ids import parse_ids, without
from streamshard.source.mixing import MOST_SOURCES, weights_by_name
from streamshard.source.phase import Phase
from streamshard.source.source import Source
from streamshard.storage.store import Store, Url
from streamshard.storage.threads import concurrently

Keys = tuple[str | int, ...]  # The way to a value in a recipe, such as ("phases", 1, "weights").
_MAX_BYTES = 1 << 20
_MAX_ID_BYTES = 16 << 20  # In all files of ids together.
_MAX_DEPTH = 16
_MAX_VALUES = 100_000  # An alias counts as all that it stands for, here and in the characters.
_MAX_CHARACTERS = 2 << 20
_MAX_CUTS = 100
_MAX_CONDITIONS = 100  # Of one source. Each is a view on top of the last, and a scan of the index.
_MAX_CONDITIONS_IN_ALL = 5_000
_LONGEST_MESSAGE = 2000
_SIDES = ("rest", "held_out")
_TOO_MUCH = (
    f"A recipe may nest {_MAX_DEPTH} deep and hold {_MAX_VALUES:,} values of {_MAX_CHARACTERS:,} characters in all, "
    "with those that aliases repeat."
)
_QUOTE = 'Put text that starts with a sign in quotes, as in [score, ">", 3] or [lang, "!=", en].'
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None, ".inf": float("inf")}
_CONDITION = re.compile(r"([^\s<>=!]+)\s*([<>=!]=|[<>]|(?<=\s)(?:not )?in\b)\s*(\S.*)")
_REMOTE = re.compile(r"(.*?://[^/]*)(.*?)((?:\?|::).*)?")


class _Unquoted(str):
    """A scalar without quotes, which may stand for a number."""


class _Composer(yaml.BaseLoader):  # type: ignore[misc]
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


def read_recipe(url: Url, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the arguments of `Recipe` that a YAML file gives, with its sources opened."""
    if not isinstance(url, str | os.PathLike):
        raise SettingsError(f"Recipe.load takes the path or URL of a YAML file, not {url!r:.80}.")
    return _RecipeFile(Store(url, storage_options), storage_options).arguments()


class _RecipeFile:
    def __init__(self, store: Store, storage_options: Mapping[str, Any] | None) -> None:
        self._store = store
        self._options = storage_options
        self._values = self._characters = self._condition_count = 0
        self._id_files: dict[str, Ints] = {}
        self._id_bytes_left = _MAX_ID_BYTES
        self._reading = threading.Lock()
        self._lines: dict[Keys, int] = {(): 1}
        self._locate = functools.partial(_place, store.url, self._lines)

    def arguments(self) -> dict[str, Any]:
        content = self._content()
        top = self._mapping(content, (), ["sources", "phases", "by", "max_passes"], required=2)
        with self._at("sources"):
            if not isinstance(top["sources"], dict) or not top["sources"]:
                raise SettingsError("sources needs a line for each source, such as `web: data/web`.")
            if len(top["sources"]) > MOST_SOURCES:
                raise SettingsError(f"A recipe takes at most {MOST_SOURCES:,} sources.")
        with self._at("phases"):
            if not isinstance(top["phases"], list):
                raise SettingsError("phases needs a list, in which each starts with a dash, as in `- steps: 1000`.")
        names = top["sources"].keys()
        phases = [self._phase(one, ("phases", number), names) for number, one in enumerate(top["phases"])]
        entries = {name: self._entry(top["sources"][name], ("sources", name)) for name in names}
        opened = concurrently(lambda name: self._source(entries[name], ("sources", name)), names)
        rest: dict[str, Any] = {key: _typed(top[key]) for key in ("by", "max_passes") if key in top}
        return {"sources": dict(zip(names, opened, strict=True)), "phases": phases, "locate": self._locate, **rest}

    def _content(self) -> Any:
        if len(data := _first_bytes(self._store, _MAX_BYTES + 1)) > _MAX_BYTES:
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

    def _plain(self, node: yaml.Node, keys: Keys, depth: int = 0, in_text: bool = False) -> Any:
        """Turns a YAML node into dicts, lists and text, and notes the line of each value.

        A node that was found `in_text`, the value at `keys`, counts its lines from there.
        """
        self._values += 1
        self._characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if depth > _MAX_DEPTH or self._values > _MAX_VALUES or self._characters > _MAX_CHARACTERS:
            raise SettingsError(f"{self._locate(keys)}: {_TOO_MUCH}")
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
            for one in _listed(self._plain(value, (*keys, "<<"), depth + 1)):
                if not isinstance(one, dict):
                    raise SettingsError(f"{place}: << takes the alias of a mapping.")
                merged.update({name: item for name, item in one.items() if name not in merged})
        return merged | own

    def _phase(self, given: Any, keys: Keys, names: Collection[str]) -> Phase:
        values = _typed(self._mapping(given, keys, [field.name for field in dataclasses.fields(Phase)]))
        if isinstance(weights := values.get("weights", {}), dict):
            for name, weight in weights.items():
                with self._at(*keys, "weights", name):
                    alone = {name: 1 if weight == 0 else weight}  # One alone may be 0.
                    weights_by_name(alone, [name] if name in names else list(names))
        elif weights is None:
            raise SettingsError(f"{self._locate((*keys, 'weights'))}: weights is empty. Indent the names under it.")
        with self._at(*keys):
            return Phase(**values)

    def _entry(self, given: Any, keys: Keys) -> dict[str, Any]:
        """What the file says of one source, with its "where" and its "exclude" as dicts by place."""
        given = {"url": given} if isinstance(given, str) else given
        known = ["url", "where", "split", "select", "truncate", "exclude", "inputs"]
        values = self._mapping(given, keys, known, required=1)
        where = values.get("where", [])
        place = (*keys, "where")
        is_one = not isinstance(where, list) or (where and all(map(_is_word, where[:2])))
        conditions = {place: where} if is_one else {(*place, number): one for number, one in enumerate(where)}
        self._count_conditions(len(conditions), place, "Test for many values at once with `in` or `not in`.")
        return values | {
            "where": {place: self._condition(one, place) for place, one in conditions.items()},
            "exclude": self._exclusions(values["exclude"], (*keys, "exclude")) if "exclude" in values else {},
        }

    def _count_conditions(self, count: int, keys: Keys, advice: str) -> None:
        """Counts the filters under one key of a source."""
        self._condition_count += count
        if count > _MAX_CONDITIONS or self._condition_count > _MAX_CONDITIONS_IN_ALL:
            raise SettingsError(
                f"{self._locate(keys)}: A source may have {_MAX_CONDITIONS} conditions, and a recipe "
                f"{_MAX_CONDITIONS_IN_ALL:,}. {advice}"
            )

    def _condition(self, given: Any, keys: Keys) -> list[Any]:
        """`[field, op, value]`, from that, from a mapping with those keys, or from one text such as `score > 3`."""
        if isinstance(given, dict):
            self._mapping(given, keys, ["field", "op", "value"], required=3)
            given = [given[key] for key in ("field", "op", "value")]
        elif isinstance(given, str) and (found := _CONDITION.fullmatch(given.strip())):
            with self._at(*keys):
                node = _value_in(found[3])
            given = [found[1], found[2], self._plain(node, keys, in_text=True)]
        if not (isinstance(given, list) and len(given) == 3 and all(map(_is_word, given[:2]))):
            problem = f"where takes `score > 3` or [field, op, value], or a list of such, not {given!r:.80}."
            raise SettingsError(f"{self._locate(keys)}: {problem}")
        return given

    def _source(self, values: dict[str, Any], keys: Keys) -> Source:
        with self._at(*keys, "url"):
            if not isinstance(values["url"], str) or not values["url"]:
                raise SettingsError(f"The source {keys[1]!r} needs the path or URL of one dataset.")
            if not isinstance(inputs := values.get("inputs", ""), str):
                raise SettingsError(f"The inputs of the source {keys[1]!r} are the path or URL of one folder.")
            folder = self._beside(str(inputs)) if inputs else None
            source = sources.open(self._beside(str(values["url"])), storage_options=self._options, inputs=folder)
        # A cursor loads where filters were added on top, so those that a run is likely to gain come last.
        if "split" in values:
            source = self._side(source, values["split"], (*keys, "split"))
        for place, (field, operator, value) in values["where"].items():
            with self._at(*place):
                source = _filtered(source, str(field), str(operator), value)
        with self._at(*keys, "select"):
            if "select" in values:
                source = source.select(*(str(name) for name in _listed(values["select"]) or [""]))
        if "truncate" in values:
            source = self._truncated(source, values["truncate"], (*keys, "truncate"))
        for place, given in values["exclude"].items():
            with self._at(*place):
                source = without(source, self._ids_in(given) if isinstance(given, str) else np.array(given, np.int64))
        return source

    def _side(self, source: Source, given: Any, keys: Keys) -> Source:
        """One side of a split, from a mapping of `split`'s arguments and the side."""
        values = dict(self._mapping(given, keys, ["fraction", "side", "seed", "by"], required=2))
        with self._at(*keys, "side"):
            side = one_of(values.pop("side"), "side", _SIDES)
        by = values.pop("by", "sample")
        with self._at(*keys):
            return source.split(**_typed(values), by=str(by) if isinstance(by, str) else by)[_SIDES.index(side)]

    def _exclusions(self, given: Any, keys: Keys) -> dict[Keys, str | list[int]]:
        """Each file or list of ids that a source excludes, by its place."""
        is_one = not isinstance(given, list) or all(isinstance(_typed(one), int | float) for one in given)
        lists = {keys: given} if is_one else {(*keys, number): one for number, one in enumerate(given)}
        self._count_conditions(len(lists), keys, "Put the ids in fewer lists or files.")
        return {place: self._exclusion(one, place) for place, one in lists.items()}

    def _exclusion(self, given: Any, keys: Keys) -> str | list[int]:
        if isinstance(path := _typed(given), str) and path:
            return path
        ids = _listed(_typed(given))
        for number, one in enumerate(ids):
            if type(one) is not int or not 0 <= one < 2**62:
                raise SettingsError(
                    f"{self._locate((*keys, number))}: exclude takes a list of ids such as [3, 17], the name of a file "
                    f"of ids, or a list of those, and {one!r:.80} is no id."
                )
        return ids

    def _ids_in(self, url: str) -> Ints:
        store = Store(self._beside(url), self._options)
        with self._reading:  # Sources are opened on several threads, and share the limit.
            if store.url not in self._id_files:
                data = _first_bytes(store, self._id_bytes_left + 1)
                if len(data) > self._id_bytes_left:
                    raise SettingsError(
                        f"With {store.url}, the files of ids are larger than {_MAX_ID_BYTES >> 20} MiB, the limit for "
                        "a recipe. Use where on an index field, or exclude in Python."
                    )
                self._id_bytes_left -= len(data)
                self._id_files[store.url] = parse_ids(data, store.url)
            return self._id_files[store.url]

    def _truncated(self, source: Source, given: Any, keys: Keys) -> Source:
        """The source after one cut or a list of them, each a length or a mapping of `truncate`'s arguments."""
        cuts = {(*keys, n): one for n, one in enumerate(given)} if given and isinstance(given, list) else {keys: given}
        if len(cuts) > _MAX_CUTS:
            raise SettingsError(f"{self._locate(keys)}: truncate may list {_MAX_CUTS} cuts, not {len(cuts):,}.")
        for place, one in cuts.items():
            named = one if isinstance(one, dict) else {"length": one}
            self._mapping(named, place, ["length", "field", "keep"], required=1)
            with self._at(*place):
                source = source.truncate(**_typed(named))
        return source

    def _beside(self, url: str) -> str:
        """A relative path counts from the folder of the file."""
        if "://" in url or os.path.isabs(url) or url.startswith("~"):
            return url
        own = self._store.remote.url
        if remote := _REMOTE.fullmatch(own):
            return remote[1] + posixpath.normpath(posixpath.join(remote[2] or "/", "..", url)) + (remote[3] or "")
        return os.path.join(os.path.dirname(own), url)

    def _mapping(self, given: Any, keys: Keys, known: Sequence[str], required: int = 0) -> dict[str, Any]:
        """Checks that a mapping has only `known` keys, and has the first `required` of them."""
        listed = f"The keys here are: {', '.join(known)}."
        if not isinstance(given, dict):
            raise SettingsError(f"{self._locate(keys)}: Expected lines of the form `key: value`. {listed}")
        if unknown := [key for key in given if key not in known]:
            raise SettingsError(f"{self._locate((*keys, unknown[0]))}: There is no key {unknown[0]!r:.80}. {listed}")
        if missing := [key for key in known[:required] if key not in given]:
            raise SettingsError(f"{self._locate(keys)}: The key {missing[0]!r} is missing.")
        return given

    @contextlib.contextmanager
    def _at(self, *keys: str | int) -> Iterator[None]:
        try:
            yield
        except StreamshardError as error:
            raise type(error)(f"{self._locate(keys)}: {_shortened(str(error))}") from None


def _first_bytes(store: Store, count: int) -> bytes:
    def read(files: Any, path: str) -> bytes:
        with files.open(path, "rb") as file:
            return bytes(file.read(count))

    return store.call("", read)


def _shortened(message: str) -> str:
    """The start and the end of a message that may quote a huge value."""
    half = _LONGEST_MESSAGE // 2
    return message if len(message) <= _LONGEST_MESSAGE else f"{message[:half]} ... {message[-half:]}"


def _place(file: str, lines: Mapping[Keys, int], keys: Keys) -> str:
    """The line of a value, or else of the nearest one that holds it."""
    return f"{file} line {lines[keys]}" if keys in lines else _place(file, lines, keys[:-1])


def _filtered(source: Source, field: str, operator: str, value: Any) -> Source:
    """Applies a condition, whose value is read as the field's type needs."""
    kind = source.schema.field(field).type if field in source.schema.names else pa.null()
    if not (pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_temporal(kind)):
        return source.where(field, operator, _typed(value))
    try:
        values = pa.array(_listed(value), pa.string()).cast(kind).to_pylist()
    except (pa.ArrowException, TypeError):
        raise SettingsError(f"The field {field!r} holds {kind}, which cannot be compared with {value!r:.80}.") from None
    return source.where(field, operator, values if isinstance(value, list) else values[0])


def _value_in(text: str) -> yaml.Node:
    """The end of a condition that is written as text: one word, a quoted text or a list."""
    with contextlib.suppress(yaml.YAMLError):
        node = yaml.compose(text, _Composer)
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if all(isinstance(one, yaml.ScalarNode) and (one.style or " " not in one.value) for one in set(items)):
            return node
    raise SettingsError(f"{text!r:.80} is not one value. Quote text that has spaces, and list several conditions.")


def _is_word(value: Any) -> bool:
    return isinstance(value, str) and not _CONDITION.fullmatch(value)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _typed(value: Any) -> Any:
    """A copy in which unquoted numbers, true, false and null are Python's values in place of text."""
    if isinstance(value, dict):
        return {key: _typed(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(_typed, value))
    if not isinstance(value, _Unquoted):
        return value
    if len(value) > 40 or not _NUMBER.fullmatch(value):
        return _WORDS.get(value.lower(), str(value))
    with contextlib.suppress(ValueError):
        return int(value)
    return int(number) if (number := float(value)).is_integer() and abs(number) < 2**63 else number
