"""The indexes of Megatron and datatrove, which say where each document lies in a file of tokens."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format.nested import Ints
from streamshard.inputs.files import File, changed_meanwhile, read_up_to
from streamshard.inputs.tokens.partners import MEGATRON_MARK

AGAIN = "Fetch or write the files again."
ENTRIES_AT_ONCE = 1 << 18  # How many entries of an index are in memory at once.
_HEADER = struct.Struct("<9sQBQQ")
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}


def values(raw: Any, file: File, dtype: str, start: int, stop: int, offset: int = 0) -> NDArray[Any]:
    """Items `start` to `stop` of an array that begins `offset` bytes into an open file."""
    width = np.dtype(dtype).itemsize
    raw.seek(offset + int(start) * width)
    data = read_up_to(raw, int(stop - start) * width)
    if len(data) < (stop - start) * width:
        raise changed_meanwhile(file.name)
    return np.frombuffer(data, dtype)


@dataclass(frozen=True)
class DatatroveIndex:
    """A .ds.index: the end of each document, counted in tokens."""

    file: File
    documents: int

    @classmethod
    def of(cls, raw: Any, file: File) -> DatatroveIndex:
        """Counts the documents in an open .ds.index, and refuses one that is cut short."""
        if (size := raw.seek(0, 2)) % 8:
            raise InputError(f"it is cut short at byte {size:,}, inside an entry. {AGAIN}", file=file.name)
        return cls(file, size // 8)

    def edges(self, raw: Any, first: int, stop: int) -> tuple[Ints, Ints]:
        """The token at which each of the documents `first` to `stop`, inclusive, begins, and the lengths between."""
        ends = values(raw, self.file, "<i8", max(first - 1, 0), stop)
        edges = ends if first else np.insert(ends, 0, 0)
        return edges, np.diff(edges)


@dataclass(frozen=True)
class MegatronIndex:
    """An .idx: each sequence's length, then each one's byte offset, then the first sequence of each document."""

    file: File
    documents: int
    sequences: int
    dtype: str

    @classmethod
    def of(cls, raw: Any, file: File) -> MegatronIndex:
        """Reads and checks the header of an open .idx."""
        start, size = read_up_to(raw, _HEADER.size), raw.seek(0, 2)
        if not MEGATRON_MARK.startswith(start[: len(MEGATRON_MARK)]):
            reason = "it does not begin with MMIDIDX, as Megatron's index does. Write it with --dataset-impl mmap."
            raise InputError(reason, file=file.name)
        if len(start) < _HEADER.size:
            raise InputError(f"it is cut short at byte {size}, inside its header. {AGAIN}", file=file.name)
        _, version, code, sequences, firsts = _HEADER.unpack(start)
        if version != 1 or code not in _DTYPES or not firsts:
            reason = f"its header is not valid (version {version}, type {code}, {firsts - 1:,} documents). {AGAIN}"
            raise InputError(reason, file=file.name)
        needed = _HEADER.size + 12 * sequences + 8 * firsts
        if size not in (needed, needed + sequences):  # A byte for each sequence may follow, which gives its mode.
            problem = "is cut short" if size < needed else "is too long"
            raise InputError(f"it {problem}, with {size:,} bytes for its header's {needed:,}. {AGAIN}", file=file.name)
        index = cls(file, firsts - 1, sequences, _DTYPES[code])
        if index._firsts(raw, 0, 0)[0] or index._firsts(raw, firsts - 1, firsts - 1)[0] != sequences:
            raise InputError(f"its documents do not cover its {sequences:,} sequences. {AGAIN}", file=file.name)
        return index

    def _firsts(self, raw: Any, first: int, stop: int) -> Ints:
        """The number of the first sequence of each of the documents `first` to `stop`, inclusive."""
        return values(raw, self.file, "<i8", first, stop + 1, _HEADER.size + 12 * self.sequences)

    def edges(self, raw: Any, first: int, stop: int) -> tuple[Ints, Ints]:
        """The token at which each document begins, and the lengths. The file stores both, so they can disagree."""
        firsts, width = self._firsts(raw, first, stop), np.dtype(self.dtype).itemsize
        if not self.sequences:
            return firsts, np.diff(firsts)
        offsets = np.full(len(firsts), -1)
        totals = np.zeros(len(firsts), np.int64)
        total = 0
        known = firsts[(firsts >= 0) & (firsts <= self.sequences)]
        least, most = int(known.min(initial=self.sequences - 1)), int(known.max(initial=0))
        for low in range(least, min(most + 1, self.sequences), ENTRIES_AT_ONCE):
            high = min(low + ENTRIES_AT_ONCE, most + 1, self.sequences)
            lengths = values(raw, self.file, "<i4", low, high, _HEADER.size).astype(np.int64)
            starts = values(raw, self.file, "<i8", low, high, _HEADER.size + 4 * self.sequences)
            sums = np.cumsum(np.insert(lengths, 0, total))
            here = (firsts >= low) & (firsts <= high)
            offsets[here] = np.append(starts, starts[-1:] + lengths[-1:] * width)[firsts[here] - low]
            totals[here], total = sums[firsts[here] - low], sums[-1]
        return np.where(offsets % width, -1, offsets // width), np.diff(totals)


Index = DatatroveIndex | MegatronIndex
