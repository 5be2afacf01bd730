"""Converting raw files, or samples from Python, to a dataset."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from streamshard.errors import NotFoundError, SettingsError
from streamshard.inputs import python, tasks
from streamshard.inputs.files import options_for
from streamshard.inputs.options import read_options
from streamshard.inputs.parts import Options, Request
from streamshard.storage.sizes import parse_size
from streamshard.storage.store import Store, Url
from streamshard.writing import engines
from streamshard.writing.conversion import Conversion, carry_out
from streamshard.writing.pipeline import Pipeline, SampleTransform, stored_fields
from streamshard.writing.publish import asked_indexing, mode_of, read_manifest
from streamshard.writing.segments import Recipe
from streamshard.writing.shards import BLOCK_SIZE, SHARD_SIZE
from streamshard.writing.tokenize import FIELD, load_tokenizer


def convert(
    inputs: Url | Iterable[Any] | Any,
    url: Url,
    sample_transform: SampleTransform | Sequence[SampleTransform] | None = None,
    *,
    length: str | None = None,
    length_scale: float | None = None,
    index: str | Sequence[str] = (),
    text: str | None = None,
    tokenizer: Url | None = None,
    eos: bool = False,
    eos_token: str | None = None,
    special_tokens: bool = False,
    keep: str | Sequence[str] = (),
    drop: str | Sequence[str] = (),
    format: str | None = None,
    classes_from: Url | None = None,
    on_error: str = "stop",
    append: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    engine: str = "local",
    storage_options: Mapping[str, Any] | None = None,
    block_size: int | str = BLOCK_SIZE,
    shard_size: int | str = SHARD_SIZE,
    progress: Callable[[Conversion], None] | None = None,
    **reading: Any,
) -> Conversion:
    """Converts files, folders, globs or URLs, or any iterable or map-style dataset, to a dataset at `url`, in order.

    The keywords are the options of `streamshard convert`; `reading` takes those of the formats, such as `no_header`,
    `type` and `proto`. Each sample goes through `sample_transform`, is tokenized, and is then cut down by `keep` and
    `drop`. `progress` is called after each chunk. On an error nothing is published, and finished work is kept.
    """
    if tokenizer is None and (text is not None or eos or eos_token is not None or special_tokens):
        raise SettingsError("--text, --eos and --special-tokens need a tokenizer. Add --tokenizer bytes|NAME|FILE.")
    if on_error not in ("stop", "skip"):
        raise SettingsError(f"--on-error takes stop or skip, not {on_error!r}.")
    if workers is not None and (type(workers) is not int or workers < 0):
        raise SettingsError(f"--workers takes a whole number, not {workers!r}.")
    run_jobs, mode = engines.named(engine), mode_of(append, overwrite)
    store = _store(url, storage_options)
    options = read_options(storage_options, **reading)
    if classes_from is not None:
        options = replace(options, classes=_classes_of(_store(classes_from, storage_options)), more_classes=False)
    elif append:
        with contextlib.suppress(NotFoundError):
            options = replace(options, classes=read_manifest(store).classes)
    found = _inputs(inputs, format, options, storage_options, os.fspath(url))
    keep, drop = _names(keep), _names(drop)
    index = [*_names(index), *(name for name in found.index if name not in drop and not sample_transform)]
    stored = stored_fields(keep, drop, [*_names(length or ()), *index], tokenizer is not None)
    tokens = None
    if tokenizer is not None:
        ending: dict[str, Any] = {"eos": eos, "eos_token": eos_token, "special_tokens": special_tokens}
        tokens = load_tokenizer(os.fspath(tokenizer), text or "text", storage_options=storage_options, **ending)
    transforms = (sample_transform,) if callable(sample_transform) else tuple(sample_transform or ())
    # A Source is defined a layer above, so it is known by its name.
    if not transforms and any(kind.__module__ == "streamshard.reading.source" for kind in type(inputs).__mro__):
        found = _with_records_of(inputs, found, replace(stored, options=options))
    if classes_from is not None and not found.files:
        found = _with_classes(found, options.classes)
    recipe = Recipe(
        found.readers,
        store,
        Pipeline(transforms, tokens, replace(stored, options=options)),
        asked_indexing(length, length_scale, index),
        length_required=length is not None,
        block_size=parse_size(block_size, "block_size"),
        shard_size=parse_size(shard_size, "shard_size"),
        part_bytes=found.part_bytes,
        skip=on_error == "skip",
    )
    return carry_out(recipe, found, mode, run_jobs, workers, {"--keep": keep, "--drop": drop}, progress)


def _names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _store(url: Url, storage_options: Mapping[str, Any] | None) -> Store:
    return Store(url, options_for(os.fspath(url), storage_options))


def _classes_of(store: Store) -> tuple[str, ...]:
    if classes := read_manifest(store).classes:
        return classes
    raise SettingsError(f"--classes-from needs a dataset whose labels have names, and {store.url} has none.")


def _with_records_of(source: Any, found: tasks.Inputs, stored: Request) -> tasks.Inputs:
    """A Source's class names and tokenizer stay true as long as their fields are stored as they are."""
    kept = {name for name in source.schema.names if stored.wants(name) and name not in stored.options.types}
    classes = tuple(source.classes) if "label" in kept else ()
    return replace(found, classes=classes, tokenizer=source.tokenizer if FIELD in kept else None)


def _with_classes(found: tasks.Inputs, classes: tuple[str, ...]) -> tasks.Inputs:
    if found.classes != classes[: len(found.classes)]:
        raise SettingsError("classes_from numbers the classes otherwise than the source does. Leave it out.")
    return replace(found, classes=classes)


def _inputs(
    inputs: Any, format: str | None, options: Options, storage_options: Mapping[str, Any] | None, output: str
) -> tasks.Inputs:
    """Paths, if the first item is one, and otherwise samples."""
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if isinstance(inputs, pa.Table | pa.RecordBatch) or type(inputs).__name__ == "DataFrame":
        raise SettingsError("A table's items are its columns. Store its rows with ss.Writer(url).write_table(table).")
    if python.is_map_style(inputs) and not isinstance(inputs, list | tuple):
        return python.of_dataset(inputs)
    if isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise SettingsError(
            f"convert takes paths, or an iterable or a dataset of samples, not {type(inputs).__name__}."
        )
    items = iter(inputs)
    first = list(itertools.islice(items, 1))
    if not first:
        raise SettingsError("There are no inputs. Name at least one file, folder or glob, or give some samples.")
    if isinstance(first[0], str | os.PathLike):
        return tasks.of_files([*first, *items], format, options, storage_options, output)
    return (
        python.of_dataset(inputs) if python.is_map_style(inputs) else python.of_iterable(itertools.chain(first, items))
    )
