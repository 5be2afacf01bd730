"""Telling what kind of inputs `convert` was given, and cutting them into tasks."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from streamshard.converting.stored_inputs import of_datasets, open_datasets
from streamshard.errors import SettingsError
from streamshard.inputs import python, splitting
from streamshard.inputs.options import Options
from streamshard.inputs.splitting import Inputs
from streamshard.source.source import Source


def read_inputs(
    inputs: Any, format: str | None, options: Options, storage_options: Mapping[str, Any] | None, output: str
) -> tuple[Inputs, list[Source]]:
    """The tasks, and the stored datasets that they read, if any. The first item tells paths from samples."""
    inputs = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    if isinstance(inputs, pa.Table | pa.RecordBatch) or type(inputs).__name__ == "DataFrame":
        raise SettingsError("A table's items are its columns. Store its rows with ss.Writer(url).write_table(table).")
    if python.is_map_style(inputs) and not isinstance(inputs, list | tuple):
        return python.of_dataset(inputs), [inputs] if isinstance(inputs, Source) else []
    if isinstance(inputs, Mapping | bytes) or not isinstance(inputs, Iterable):
        raise SettingsError(
            f"convert takes paths, or an iterable or a dataset of samples, not {type(inputs).__name__}."
        )

    items = iter(inputs)
    first = list(itertools.islice(items, 1))
    if not first:
        raise SettingsError("There are no inputs. Name at least one file, folder or glob, or give some samples.")
    if not isinstance(first[0], str | os.PathLike):
        if python.is_map_style(inputs):
            return python.of_dataset(inputs), []
        return python.of_iterable(itertools.chain(first, items)), []

    names = [*first, *items]
    all_paths = all(isinstance(name, str | os.PathLike) for name in names)
    if all_paths and not format and (datasets := open_datasets(list(map(os.fspath, names)), storage_options)):
        return of_datasets(datasets), datasets
    return splitting.of_files(names, format, options, storage_options, output), []
