"""What each key of a recipe's YAML file means: from the parsed file to opened sources and phases."""

from __future__ import annotations

import dataclasses
import os
import posixpath
import re
import threading
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.arguments import one_of
from streamshard.errors import SettingsError
from streamshard.format.nested import Ints
from streamshard.source import source as sources
from streamshard.source.excluded_ids import parse_ids, without
from streamshard.source.mixing import MOST_SOURCES, weights_by_name
from streamshard.source.phase import Phase
from streamshard.source.source import Source
from streamshard.source.yaml_file import Keys, YamlFile, first_bytes, listed, typed
from streamshard.storage.store import Store, Url
from streamshard.storage.threads import concurrently

_MAX_ID_BYTES = 16 << 20  # In all files of ids together.
_MAX_CUTS = 100
_MAX_CONDITIONS = 100  # Of one source. Each is a view on top of the last, and a scan of the index.
_MAX_CONDITIONS_IN_ALL = 5_000
_SIDES = ("rest", "held_out")
_CONDITION = re.compile(r"([^\s<>=!]+)\s*([<>=!]=|[<>]|(?<=\s)(?:not )?in\b)\s*(\S.*)")
_REMOTE = re.compile(r"(.*?://[^/]*)(.*?)((?:\?|::).*)?")


def read_recipe(url: Url, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Returns the arguments of `Recipe` that a YAML file gives, with its sources opened."""
    if not isinstance(url, str | os.PathLike):
        raise SettingsError(f"Recipe.load takes the path or URL of a YAML file, not {url!r:.80}.")
    return _RecipeFile(Store(url, storage_options), storage_options).arguments()


class _RecipeFile:
    """Reads one recipe's file, and counts its conditions and its files of ids against their limits."""

    def __init__(self, store: Store, storage_options: Mapping[str, Any] | None) -> None:
        self._store = store
        self._options = storage_options
        self._condition_count = 0
        self._id_files: dict[str, Ints] = {}
        self._id_bytes_left = _MAX_ID_BYTES
        self._reading = threading.Lock()
        self._file = YamlFile(store)

    def arguments(self) -> dict[str, Any]:
        """Checks the whole file, opens its sources, and returns the arguments for `Recipe`."""
        content = self._file.content()
        top = self._file.mapping(content, (), ["sources", "phases", "by", "max_passes"], required=2)
        with self._file.at("sources"):
            if not isinstance(top["sources"], dict) or not top["sources"]:
                raise SettingsError("sources needs a line for each source, such as `web: data/web`.")
            if len(top["sources"]) > MOST_SOURCES:
                raise SettingsError(f"A recipe takes at most {MOST_SOURCES:,} sources.")
        with self._file.at("phases"):
            if not isinstance(top["phases"], list):
                raise SettingsError("phases needs a list, in which each starts with a dash, as in `- steps: 1000`.")
        names = top["sources"].keys()
        phases = [self._phase(one, ("phases", number), names) for number, one in enumerate(top["phases"])]
        entries = {name: self._entry(top["sources"][name], ("sources", name)) for name in names}
        opened = concurrently(lambda name: self._source(entries[name], ("sources", name)), names)
        rest: dict[str, Any] = {key: typed(top[key]) for key in ("by", "max_passes") if key in top}
        return {"sources": dict(zip(names, opened, strict=True)), "phases": phases, "locate": self._file.locate, **rest}

    def _phase(self, given: Any, keys: Keys, names: Collection[str]) -> Phase:
        """Makes a `Phase` from one item of `phases`. `names` are the sources that its weights may name."""
        values = typed(self._file.mapping(given, keys, [field.name for field in dataclasses.fields(Phase)]))
        if isinstance(weights := values.get("weights", {}), dict):
            for name, weight in weights.items():
                with self._file.at(*keys, "weights", name):
                    alone = {name: 1 if weight == 0 else weight}  # One alone may be 0.
                    weights_by_name(alone, [name] if name in names else list(names))
        elif weights is None:
            raise SettingsError(
                f"{self._file.locate((*keys, 'weights'))}: weights is empty. Indent the names under it."
            )
        with self._file.at(*keys):
            return Phase(**values)

    def _entry(self, given: Any, keys: Keys) -> dict[str, Any]:
        """Checks one source's keys without opening it. Its "where" and "exclude" become dicts by their place."""
        given = {"url": given} if isinstance(given, str) else given
        known = ["url", "where", "split", "select", "truncate", "exclude", "inputs"]
        values = self._file.mapping(given, keys, known, required=1)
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
        """Counts the filters under one key of a source, and raises if the source or the recipe has too many."""
        self._condition_count += count
        if count > _MAX_CONDITIONS or self._condition_count > _MAX_CONDITIONS_IN_ALL:
            raise SettingsError(
                f"{self._file.locate(keys)}: A source may have {_MAX_CONDITIONS} conditions, and a recipe "
                f"{_MAX_CONDITIONS_IN_ALL:,}. {advice}"
            )

    def _condition(self, given: Any, keys: Keys) -> list[Any]:
        """Returns `[field, op, value]` from such a list, a mapping with those keys, or text such as `score > 3`."""
        if isinstance(given, dict):
            self._file.mapping(given, keys, ["field", "op", "value"], required=3)
            given = [given[key] for key in ("field", "op", "value")]
        elif isinstance(given, str) and (found := _CONDITION.fullmatch(given.strip())):
            given = [found[1], found[2], self._file.value_in(found[3], keys)]
        if not (isinstance(given, list) and len(given) == 3 and all(map(_is_word, given[:2]))):
            problem = f"where takes `score > 3` or [field, op, value], or a list of such, not {given!r:.80}."
            raise SettingsError(f"{self._file.locate(keys)}: {problem}")
        return given

    def _source(self, values: dict[str, Any], keys: Keys) -> Source:
        """Opens the dataset of one checked entry, and applies its split, filters, fields, cuts and exclusions."""
        with self._file.at(*keys, "url"):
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
            with self._file.at(*place):
                source = _filtered(source, str(field), str(operator), value)
        with self._file.at(*keys, "select"):
            if "select" in values:
                source = source.select(*(str(name) for name in listed(values["select"]) or [""]))
        if "truncate" in values:
            source = self._truncated(source, values["truncate"], (*keys, "truncate"))
        for place, given in values["exclude"].items():
            with self._file.at(*place):
                source = without(source, self._ids_in(given) if isinstance(given, str) else np.array(given, np.int64))
        return source

    def _side(self, source: Source, given: Any, keys: Keys) -> Source:
        """Splits a source as the mapping under `split` says, and returns the side that it names."""
        values = dict(self._file.mapping(given, keys, ["fraction", "side", "seed", "by"], required=2))
        with self._file.at(*keys, "side"):
            side = one_of(values.pop("side"), "side", _SIDES)
        by = values.pop("by", "sample")
        with self._file.at(*keys):
            return source.split(**typed(values), by=str(by) if isinstance(by, str) else by)[_SIDES.index(side)]

    def _exclusions(self, given: Any, keys: Keys) -> dict[Keys, str | list[int]]:
        """Returns each file name or list of ids under a source's `exclude`, by its place in the recipe."""
        is_one = not isinstance(given, list) or all(isinstance(typed(one), int | float) for one in given)
        lists = {keys: given} if is_one else {(*keys, number): one for number, one in enumerate(given)}
        self._count_conditions(len(lists), keys, "Put the ids in fewer lists or files.")
        return {place: self._exclusion(one, place) for place, one in lists.items()}

    def _exclusion(self, given: Any, keys: Keys) -> str | list[int]:
        """Checks one item of `exclude`, and returns it as a file's name or a list of ids. It opens no file."""
        if isinstance(path := typed(given), str) and path:
            return path
        ids = listed(typed(given))
        for number, one in enumerate(ids):
            if type(one) is not int or not 0 <= one < 2**62:
                raise SettingsError(
                    f"{self._file.locate((*keys, number))}: exclude takes a list of ids such as [3, 17], the name "
                    f"of a file of ids, or a list of those, and {one!r:.80} is no id."
                )
        return ids

    def _ids_in(self, url: str) -> Ints:
        """Reads a file of ids, once however many sources name it."""
        store = Store(self._beside(url), self._options)
        with self._reading:  # Sources are opened on several threads, and share the limit.
            if store.url not in self._id_files:
                data = first_bytes(store, self._id_bytes_left + 1)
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
            raise SettingsError(f"{self._file.locate(keys)}: truncate may list {_MAX_CUTS} cuts, not {len(cuts):,}.")
        for place, one in cuts.items():
            named = one if isinstance(one, dict) else {"length": one}
            self._file.mapping(named, place, ["length", "field", "keep"], required=1)
            with self._file.at(*place):
                source = source.truncate(**typed(named))
        return source

    def _beside(self, url: str) -> str:
        """Resolves a relative path against the folder of the recipe's file."""
        if "://" in url or os.path.isabs(url) or url.startswith("~"):
            return url
        own = self._store.remote.url
        if remote := _REMOTE.fullmatch(own):
            return remote[1] + posixpath.normpath(posixpath.join(remote[2] or "/", "..", url)) + (remote[3] or "")
        return os.path.join(os.path.dirname(own), url)


def _filtered(source: Source, field: str, operator: str, value: Any) -> Source:
    """Applies a condition, whose value is read as the field's type needs."""
    kind = source.schema.field(field).type if field in source.schema.names else pa.null()
    if not (pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_temporal(kind)):
        return source.where(field, operator, typed(value))
    try:
        values = pa.array(listed(value), pa.string()).cast(kind).to_pylist()
    except (pa.ArrowException, TypeError):
        raise SettingsError(f"The field {field!r} holds {kind}, which cannot be compared with {value!r:.80}.") from None
    return source.where(field, operator, values if isinstance(value, list) else values[0])


def _is_word(value: Any) -> bool:
    """Whether a value is text that is not a whole condition, and so may be a field's name or an operator."""
    return isinstance(value, str) and not _CONDITION.fullmatch(value)
