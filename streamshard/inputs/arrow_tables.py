"""What the formats that Arrow's own readers parse have in common."""

from __future__ import annotations

import errno
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError
from streamshard.format import portable
from streamshard.format.nested import SHAPE, VALUES, is_number, join_list, join_struct, null_mask, split_list
from streamshard.format.schema import canonical
from streamshard.inputs.files import File, read_up_to
from streamshard.inputs.parts import Request

_ARRAY_FEATURE = re.compile(r"datasets\..*Array([2-5])DExtensionType")


class Bounded:
    """A file for a library to read, which allocates what is there, not what a damaged length asks for."""

    closed = False

    def __init__(self, source: Any) -> None:
        self.source = source
        self.ran_out = False

    def read(self, size: int = -1) -> bytes:
        size = sys.maxsize if size < 0 else size
        data = read_up_to(self.source, size)
        self.ran_out = len(data) < size
        return data

    def seek(self, position: int, whence: int = 0) -> int:
        if not -(2**48) < position < 2**48 or (position < 0 and not whence):
            raise pa.ArrowInvalid("an offset lies outside the file")
        return int(self.source.seek(position, whence))

    def seekable(self) -> bool:
        return bool(self.source.seekable())

    def tell(self) -> int:
        return int(self.source.tell())

    def close(self) -> None:
        """The file is its opener's to close."""


@contextmanager
def damage(file: File, format: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        # Arrow reports damage as OSError too, but only the storage's has an error number.
        if getattr(error, "errno", None) not in (None, errno.EINVAL):
            raise
        raise damaged(file, format, " ".join(str(error).split()).rstrip(".")[:300]) from error


def damaged(file: File, format: str, detail: str) -> InputError:
    reason = f"it is damaged or is not {format} ({detail}). Fetch or write the file again, or check --format."
    return InputError(reason, file=file.name)


def wanted(fields: Sequence[str], file: File, request: Request) -> list[str]:
    names: dict[str, None] = {}
    for field in filter(request.wants, fields):
        if field in names:
            reason = f'two columns are named "{field}". Rename one, or leave both out with --drop.'
            raise InputError(reason, file=file.name, field=field)
        names[field] = None
    return list(names)


def with_arrays(table: pa.Table) -> pa.Table:
    """Hugging Face (Array2D to Array5D) and `export` keep arrays as lists of lists. Here they are arrays again."""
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
    """None unless they are lists of numbers that vary on the first axis at most."""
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
    parts = {
        SHAPE: join_list(np.full(len(lists), rank), pa.array(shapes.ravel())),
        VALUES: join_list(shapes.prod(axis=1), items),
    }
    return join_struct(parts, len(lists), null_mask(lists))
