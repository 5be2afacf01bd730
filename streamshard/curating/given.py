"""The values that a caller has at hand, in memory or in files, as Arrow."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.converting.arguments import ConvertArguments
from streamshard.converting.convert import run_conversion
from streamshard.curating.group_files import exact_fields
from streamshard.errors import InputError, SettingsError
from streamshard.format.indexing import Indexing
from streamshard.format.nested import Ints, batch_of, join_struct, offsets_of, rows_of, take
from streamshard.format.schema import cast
from streamshard.format.summary import Summary
from streamshard.format.values import from_samples, without_torch
from streamshard.inspection.sample_reading import read_blocks
from streamshard.source import source
from streamshard.writing.arguments import field_names
from streamshard.writing.conversion import NoSuchField
from streamshard.writing.shards import CHUNK_SIZE, as_rows, check

_AT_ONCE = 4096  # Python values.
_CHUNK_BYTES = 256 << 20


@dataclass(frozen=True)
class Given:
    """Rows of values, in struct arrays of one `type`. Floats count as parsed from text outside the `exact` fields."""

    type: pa.DataType
    chunks: Sequence[pa.Array]
    exact: Sequence[str] | None = None  # None stands for all.

    @cached_property
    def starts(self) -> Ints:
        """The number of each chunk's first row, and then the number of rows."""
        return offsets_of(np.array([len(chunk) for chunk in self.chunks], np.int64))

    def __len__(self) -> int:
        return int(self.starts[-1])

    def with_null_row(self) -> Given:
        """These rows, and then one in which every field is null."""
        nulls = join_struct({field.name: pa.nulls(1, field.type) for field in self.type}, 1)
        return replace(self, chunks=[*self.chunks, nulls])

    def take(self, rows: Ints) -> pa.Array:
        """These rows. Arrow's own `take` would first join all chunks, which fails beyond 2 GiB."""
        order = np.argsort(rows)
        wanted = rows[order]
        cuts = np.searchsorted(wanted, self.starts)
        arrays = [
            take(self.chunks[n], wanted[cuts[n] : cuts[n + 1]] - self.starts[n])
            for n in np.flatnonzero(np.diff(cuts)).tolist()
        ]
        return take(pa.concat_arrays(arrays), np.argsort(order))


def are_files(values: object) -> bool:
    """Whether the `values` of `add_fields` are a path or a list of paths."""
    names = values if isinstance(values, list | tuple) else [values]
    return bool(names) and all(isinstance(name, str | os.PathLike) for name in names)


def of_files(arguments: ConvertArguments, key: str | None, marks: Sequence[str]) -> Given:
    """Reads the files by converting them into a temporary folder, so that every flag means what it does there.

    The `marks` are columns that are read if they are there, even where `keep` leaves them out.
    """
    keep = field_names(arguments.keep, "keep")
    marks = [name for name in marks if keep and name not in keep]
    with tempfile.TemporaryDirectory(prefix="streamshard-") as folder:
        try:
            run_conversion(replace(arguments, url=folder, keep=[*keep, *marks], block_size=CHUNK_SIZE))
        except NoSuchField as error:
            if error.field in marks:
                return of_files(arguments, key, [name for name in marks if name != error.field])
            if error.field == key:
                raise no_such_key(key, error.known) from None
            raise
        stored = source.open(folder).view.parts[0]
        return Given(stored.summary.type, _in_few_chunks(read_blocks(stored)), exact_fields(stored.summary))


def no_such_key(key: str | None, known: Sequence[str]) -> InputError:
    """The error for values that lack the field to join on."""
    return InputError(f'The values have no field "{key}" to join on. They have: {", ".join(known)}.', field=key)


def of_memory(values: Any, key: str | None = None) -> Given:
    """The rows of a dict of columns or of a table, in one type. `key` names the field to join on."""
    try:
        kind, chunks = _in_one_type(as_rows(_table_of(values, key)))
    except pa.ArrowException as error:
        raise InputError(f"The values cannot be stored: {error}. Give each field one type.") from None
    return Given(kind, _in_few_chunks(chunks))


def _table_of(values: Any, key: str | None) -> pa.Table:
    """An Arrow table of a dict of columns, a DataFrame or a table. A pandas index counts only as `key` or "_id"."""
    if isinstance(values, Mapping):
        columns = {name: _column(name, column) for name, column in values.items()}
        if len({len(column) for column in columns.values()}) > 1:
            counts = ", ".join(f'"{name}" has {len(column):,}' for name, column in columns.items())
            raise InputError(f"Every field needs the same number of values, but {counts}.")
        return pa.table(columns)
    if type(values).__module__.partition(".")[0] == "pandas" and hasattr(values, "columns"):
        levels = [name for name in values.index.names if name and name in (key, "_id") and name not in values.columns]
        return pa.Table.from_pandas(values.reset_index(levels), preserve_index=False)
    if isinstance(values, pa.Table | pa.RecordBatch) or type(values).__name__ == "DataFrame":
        return pa.table(values)
    raise SettingsError(
        'add_fields takes a dict of columns, such as {"score": values}, a table, the path of a file or a function, '
        f"not {type(values).__name__}."
    )


def as_table(samples: Sequence[Mapping[str, Any]]) -> pa.Table:
    """A table of the samples, in which an array without axes, such as a model's score, becomes a plain number."""
    return from_samples([{name: _as_number(value) for name, value in sample.items()} for sample in samples])


def _as_number(value: Any) -> Any:
    """A tensor or array without axes as a numpy scalar, a masked one as None, and any other value as it is."""
    if value is np.ma.masked:
        return None
    return np.asarray(without_torch(value))[()] if getattr(value, "ndim", 1) == 0 else value


def _column(name: object, values: Any) -> pa.Array | pa.ChunkedArray:
    """One field's values, given as a list, array, tensor or Series, as an Arrow column."""
    if not isinstance(name, str):
        raise SettingsError(f"A field's name is a string, not {name!r:.80}.")
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    axes = getattr(values, "ndim", 1)
    if not (axes and hasattr(values, "__len__")) or isinstance(values, str | bytes | Mapping | Set):
        raise SettingsError(f'"{name}" takes a list or an array with a value for each sample, not {values!r:.80}.')
    if hasattr(values, "iloc"):
        return pa.array(values)
    # A row of bfloat16 keeps its type, which numpy lacks.
    numbers = values if axes > 1 and str(getattr(values, "dtype", "")) == "torch.bfloat16" else without_torch(values)
    if type(numbers) is np.ndarray and numbers.dtype.isnative:
        if axes == 1 and numbers.dtype.kind in "biufUMm":
            return pa.array(numbers)
        if axes == 2 and numbers.dtype.kind in "biuf" and numbers.size:
            return pa.FixedSizeListArray.from_arrays(numbers.ravel(), numbers.shape[1])

    def pieces(every: Sequence[Any]) -> Iterator[pa.Array]:
        """The values as struct arrays of a few thousand rows each."""
        for start in range(0, len(every), _AT_ONCE):
            table = as_table([{name: value} for value in every[start : start + _AT_ONCE]])
            yield rows_of(table)

    kind, chunks = _in_one_type(pieces(list(values)))
    return pa.chunked_array([batch_of(chunk).column(0) for chunk in chunks], kind[0].type if chunks else pa.null())


def _in_few_chunks(chunks: Iterable[pa.Array]) -> list[pa.Array]:
    """The same rows in arrays of about 256 MiB, since `take` makes a call for each chunk that it touches."""
    joined = []
    waiting = []
    size = 0
    for chunk in chunks:
        waiting.append(chunk)
        if (size := size + chunk.nbytes) >= _CHUNK_BYTES:
            joined.append(pa.concat_arrays(waiting))
            waiting = []
            size = 0
    return [*joined, pa.concat_arrays(waiting)] if waiting else joined


def _in_one_type(chunks: Iterator[pa.Array]) -> tuple[pa.DataType, list[pa.Array]]:
    """The type that holds all the chunks, and the chunks cast to it. An error names the row that does not fit."""
    types = Summary()
    found = list[pa.Array]()
    try:
        for chunk in chunks:
            types = check(chunk, types, Indexing(), False)
            found.append(chunk)
    except InputError as error:
        raise error.at(None, sum(map(len, found)) + (error.row or 0), "value") from None
    return types.type, [cast(chunk, types.type) for chunk in found]
