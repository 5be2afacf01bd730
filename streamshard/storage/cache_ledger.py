"""The cache's account of its entries, which lets any process make room without listing the folder."""

from __future__ import annotations

import contextlib
import io
import os
import re
import struct
import threading
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from streamshard.storage import local, local_ranges, locks

# This is not sqlite3, because a DataLoader's worker that is forked while a thread is in a transaction inherits SQLite's
# note of the lock, and gets "database is locked" from then on. Adding a block also took 1.5 to 2 times as long.
_PAGE = 4096
OVERHEAD = 2 * _PAGE  # The first page of the folder, and of the ledger.
_PER_ENTRY = 192  # A name in the folder and a record in the ledger.
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}")
_HEAD = struct.Struct("<QQQ8x")
_RECORD = struct.Struct("<16sQqI")
_CHECKED = 4
_CELL = _RECORD.size + _CHECKED
_PATIENCE = 5.0


class Record(NamedTuple):
    key: bytes
    size: int
    written: int  # The file's time in nanoseconds, which tells it from a later file of the same name.
    owner: int


class OutdatedError(Exception):
    """The ledger is damaged, or the folder was changed behind its back."""


def charge(size: int) -> int:
    """What an entry takes up on disk."""
    return -(-size // _PAGE) * _PAGE + _PER_ENTRY


class Ledger:
    """A head with the totals, then a record for each entry. `hand` goes round the records in search of room.

    The head is blank during a change, so whoever follows a killed process counts the folder again. An entry that was
    deleted from outside is still charged for until the hand meets it, which errs on the safe side.
    """

    def __init__(self, folder: str, file: io.FileIO) -> None:
        self._folder = folder
        self._file = file
        self.overhead = OVERHEAD
        self.used = self.count = self.hand = 0

    def begin(self) -> None:
        """Loads the totals, counts again if they are damaged, and blanks the head until `commit`."""
        try:
            self.used, self.count, self.hand = _HEAD.unpack(self._read(0, _HEAD.size))
            if os.fstat(self._file.fileno()).st_size != (1 + self.count) * _CELL:
                raise OutdatedError
        except OutdatedError:
            self.recount()
        self._write(0, bytes(_CELL))

    def commit(self) -> None:
        """Writes the totals to the head, which makes the ledger valid again."""
        self._write(0, _sealed(_HEAD.pack(self.used, self.count, self.hand)))

    def recount(self) -> None:
        """Rebuilds all records and totals from the files that are in the folder."""
        records = []
        with os.scandir(self._folder) as files:
            for file in files:
                with contextlib.suppress(FileNotFoundError):
                    if _ENTRY_NAME.fullmatch(file.name) and file.is_file(follow_symlinks=False):
                        status = file.stat()
                        records.append(Record(bytes.fromhex(file.name), status.st_size, status.st_mtime_ns, 0))
        records.sort(key=lambda record: record.written)
        self.used = sum(charge(record.size) for record in records)
        self.count = len(records)
        self.hand = 0
        self._write(0, bytes(_CELL) + b"".join(_sealed(_RECORD.pack(*record)) for record in records))
        self._file.truncate((1 + self.count) * _CELL)

    def add(self, record: Record) -> None:
        self._write(1 + self.count, _sealed(_RECORD.pack(*record)))
        self.used = self.used + charge(record.size)
        self.count = self.count + 1

    def advance(self) -> tuple[Record, int]:
        """Moves the hand past one entry, and gives it with the time of its last use."""
        self.hand = self.hand + 1 if self.hand < self.count else 1
        record = Record(*_RECORD.unpack(self._read(self.hand, _RECORD.size)))
        try:
            status = os.lstat(f"{self._folder}/{record.key.hex()}")
        except FileNotFoundError:
            raise OutdatedError from None
        if status.st_mtime_ns != record.written:
            raise OutdatedError
        return record, status.st_atime_ns

    def evict(self, record: Record) -> None:
        """Removes the entry that `advance` just gave. The newest record takes its place, behind the hand."""
        local.remove(f"{self._folder}/{record.key.hex()}")
        self._write(self.hand, _sealed(self._read(self.count, _RECORD.size)))
        self.used = self.used - charge(record.size)
        self.count = self.count - 1
        self._file.truncate((1 + self.count) * _CELL)

    @property
    def is_deleted(self) -> bool:
        """Whether the ledger's file was removed, after which its lock keeps nobody out."""
        return not locks.is_at(self._file, f"{self._folder}/ledger")

    def _read(self, cell: int, size: int) -> bytes:
        """The first `size` bytes of a cell. Raises `OutdatedError` if they fail their checksum."""
        data = local_ranges.read_at(self._file.fileno(), _CELL, cell * _CELL)
        if data != _sealed(data[:size]):
            raise OutdatedError
        return data[:size]

    def _write(self, cell: int, data: bytes) -> None:
        """Writes all of the data to the ledger's file, from the start of this cell."""
        done = 0
        while done < len(data):
            done += local_ranges.write_at(self._file.fileno(), data[done:], cell * _CELL + done)


def _sealed(data: bytes) -> bytes:
    """The data as one cell of the ledger: padded to a record's size, and followed by its CRC-32."""
    return data.ljust(_RECORD.size, b"\0") + zlib.crc32(data).to_bytes(_CHECKED, "little")


class _ThreadQueue:
    """The threads of a process queue here, so that only one of them polls the file's lock."""

    lock = threading.Lock()

    @classmethod
    def renew(cls) -> None:
        """Gives a forked child a new lock, since a thread of its parent may have held the old one."""
        cls.lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_ThreadQueue.renew)


@contextlib.contextmanager
def locked(folder: str) -> Iterator[Ledger]:
    """The folder's ledger, for this thread alone. The lock dies with its process, and a fork does not inherit it."""
    deadline = time.monotonic() + _PATIENCE  # A suspended job must not hold up the others for good.
    with _ThreadQueue.lock, contextlib.ExitStack() as stack:
        with contextlib.suppress(FileExistsError):  # Even `exist_ok` raises it, if the folder is deleted meanwhile.
            os.makedirs(folder)
        file = stack.enter_context(locks.open_lockable(f"{folder}/ledger", "r+", create=True))
        ledger = Ledger(folder, file)
        if (held := locks.acquire(file, deadline - time.monotonic())) is None:
            held = stack.enter_context(locks.marker(f"{folder}/ledger.lock", deadline - time.monotonic()))
            ledger.overhead += charge(1)
        if not held:
            raise TimeoutError("another process keeps it locked")
        if ledger.is_deleted:
            raise FileNotFoundError(folder)
        ledger.begin()
        yield ledger
        ledger.commit()
