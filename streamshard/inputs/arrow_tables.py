"""What the formats that Arrow's own readers parse have in common."""

from __future__ import annotations

import errno
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format import portable
from streamshard.format.nested import SHAPE, VALUES, is_number, join_list, join_struct, null_mask, row_sizes, split_list
from streamshard.format.schema import canonical, concat
from streamshard.inputs import class_labels
from streamshard.inputs.files import File, read_up_to
from streamshard.inputs.interface import Slice
from streamshard.inputs.options import Options

# What one Arrow array holds. Smaller chunks are left whole, since their ends are part of a dataset's fingerprint.
MAX_DECODED_BYTES = 2**31 - 1
_MAX_CHUNK_ROWS = 65_536  # A dictionary column's size says little about that of its values.
_ARRAY_FEATURE = re.compile(r"datasets\..*Array([2-5])DExtensionType")
_ARROW_ERRORS = (pa.ArrowException, OSError, UnicodeDecodeError)


class Bounded:
    """A file for a library to read, which allocates what is there, not what a damaged length asks for."""

    closed = False

    def __init__(self, source: Any) -> None:
        self.source = source
        self.ran_out = False

    def read(self, size: int = -1) -> bytes:
        """Reads up to `size` bytes, and notes in `ran_out` whether the file had fewer."""
        size = sys.maxsize if size < 0 else size
        data = read_up_to(self.source, size)
        self.ran_out = len(data) < size
        return data

    def seek(self, position: int, whence: int = 0) -> int:
        """Seeks, and reports an impossible offset as damage."""
        if not -(2**48) < position < 2**48 or (position < 0 and not whence):
            raise pa.ArrowInvalid("an offset lies outside the file")
        return int(self.source.seek(position, whence))

    def seekable(self) -> bool:
        return bool(self.source.seekable())

    def tell(self) -> int:
        return int(self.source.tell())

    def close(self) -> None:
        """Does nothing, since whoever opened the file closes it."""


@contextmanager
def damage(file: File, format: str, errors: tuple[type[Exception], ...] = _ARROW_ERRORS) -> Iterator[None]:
    """A context that turns a library's `errors` into an `InputError` that calls the file damaged."""
    try:
        yield
    except InputError:
        raise
    except errors as error:
        # Libraries report damage as OSError too, but only the storage's has an error number.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        detail = " ".join(str(error).split()).rstrip(".")[:300]
        raise damaged(file, format, detail or "it ends too soon") from error


def damaged(file: File, format: str, detail: str) -> InputError:
    """The error for a file that is damaged, or is not in this format."""
    reason = f"it is damaged or is not {format} ({detail}). Fetch or write the file again, or check --format."
    return InputError(reason, file=file.name)


def wanted(fields: Sequence[str], file: File, options: Options) -> list[str]:
    """Those of a file's columns that are to be read. Refuses two of them with one name."""
    names: dict[str, None] = {}
    for field in filter(options.wants, fields):
        if field in names:
            reason = f'two columns are named "{field}". Rename one, or leave both out with --drop.'
            raise InputError(reason, file=file.name, field=field)
        names[field] = None
    return list(names)


def in_chunks(batches: Iterable[tuple[pa.RecordBatch, int]], size: int) -> Iterator[tuple[pa.Table, int]]:
    """The rows in tables of about `size` bytes, whatever the batches' own sizes. Each has its last batch's number."""
    held: list[pa.RecordBatch] = []
    held_bytes = held_rows = done = 0
    for batch, done in batches:
        total = batch.get_total_buffer_size()
        step = min(max(size * len(batch) // max(total, 1), 1), _MAX_CHUNK_ROWS)
        for start in range(0, len(batch), step):
            some = batch.slice(start, min(step, len(batch) - start))
            some_bytes = total * len(some) // len(batch)
            full = held_bytes + some_bytes > size or held_rows + len(some) > _MAX_CHUNK_ROWS
            if held and (full or not some.schema.equals(held[0].schema, check_metadata=True)):
                yield pa.Table.from_batches(held), done
                held = []
                held_bytes = 0
                held_rows = 0
            held.append(some)
            held_bytes, held_rows = held_bytes + some_bytes, held_rows + len(some)
    if held:
        yield pa.Table.from_batches(held), done


def as_samples(table: pa.Table, slice: Slice, options: Options) -> Iterator[pa.Table]:
    """The table with its arrays and labels as they are stored, in pieces if it is too large to decode at once."""
    size = sum(decoded_size(array) for column in table.columns for array in column.chunks)
    step = max(options.chunk_bytes * len(table) // size, 1) if size > MAX_DECODED_BYTES else len(table)
    for start in range(0, len(table), step or 1):
        some = table.slice(start, min(step, len(table) - start))
        yield class_labels.renumbered(with_arrays(_joinable(some)), slice.detail)


def _joinable(table: pa.Table) -> pa.Table:
    """Decodes columns whose batches have dictionaries that Arrow cannot join: with nulls, or too many for the index."""
    for position, field in enumerate(table.schema):
        if "dictionary<" not in str(field.type):
            continue
        column = table.column(position)
        try:
            column.unify_dictionaries()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            decoded = concat([canonical(array, (field.name,)) for array in column.chunks])
            table = table.set_column(position, field.with_type(decoded.type), decoded)
    return table


def decoded_size(array: pa.Array) -> int:
    """About how many bytes Arrow data takes once each value that its rows share is written out for all of them."""
    kind = array.type
    if pa.types.is_dictionary(kind) and not pa.types.is_nested(kind.value_type):
        return int(pc.sum(pa.array(row_sizes(canonical(array.dictionary))).take(array.indices)).as_py() or 0)
    if pa.types.is_run_end_encoded(kind):
        return decoded_size(array.values) * len(array) // max(len(array.values), 1)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        # A view is four 32-bit words, of which the first is the length.
        views = np.frombuffer(array.buffers()[1] or b"", np.int32)[4 * array.offset :: 4][: len(array)]
        return int(views.sum(where=array.is_valid().to_numpy(zero_copy_only=False), dtype=np.int64))
    if pa.types.is_struct(kind):
        return sum(decoded_size(array.field(position)) for position in range(kind.num_fields))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        return decoded_size(array.flatten())
    return decoded_size(split_list(array)[1]) if pa.types.is_map(kind) else int(array.nbytes)


def with_arrays(table: pa.Table) -> pa.Table:
    """Restores the arrays that Hugging Face (Array2D to Array5D) and `export` keep as lists of lists."""
    for position, field in enumerate(table.schema):
        if note := (field.metadata or {}).get(portable.NOTE):
            lists = canonical(table.column(position).combine_chunks(), (field.name,))
            table = table.set_column(position, field.name, portable.from_portable(lists, note))
        # The type is an extension only in a process that has imported their library.
        noted = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
        if feature := _ARRAY_FEATURE.fullmatch(getattr(field.type, "extension_name", noted)):
            lists = canonical(table.column(position).combine_chunks(), (field.name,))
            if (arrays := _as_arrays(lists, int(feature[1]))) is not None:
                table = table.set_column(position, field.name, arrays)
    return table


def _as_arrays(lists: pa.Array, rank: int) -> pa.Array | None:
    """The lists as arrays, or None unless they hold numbers and vary on the first axis at most."""
    items, shapes = lists, np.zeros((len(lists), rank), np.int64)
    for axis in range(rank):
        if not pa.types.is_list(items.type):
            return None
        lengths, items = split_list(items)
        if items.null_count or (axis and (lengths != lengths[:1]).any()):
            return None
        shapes[:, axis] = lengths.max(initial=0) if axis else lengths
    if not is_number(items.type):
        return None
    children = {
        SHAPE: join_list(np.full(len(lists), rank), pa.array(shapes.ravel())),
        VALUES: join_list(shapes.prod(axis=1), items),
    }
    return join_struct(children, len(lists), null_mask(lists))
