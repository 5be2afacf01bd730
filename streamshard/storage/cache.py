"""Checked ranges of shards, kept on local disk for every process that names the same folder.

A full cache mostly keeps what it has, since a shuffled epoch would evict blocks before their next use.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import time
import warnings
import zlib
from collections.abc import Iterator

from streamshard.errors import SettingsError
from streamshard.storage import local
from streamshard.storage.cache_ledger import OVERHEAD, Ledger, OutdatedError, Record, charge, locked
from streamshard.storage.sizes import parse_size

Place = tuple[str, int, int]  # A shard's name, which is a hash of its content, and a range in it.

_FOLDER = "streamshard-cache-1"
_SEARCHED = 32  # Entries to look at in search of an idle one.
_TURNOVER = 16  # A cache that is full of entries in use takes one new entry in this many.
_PAUSE = 10.0
_LEFT_FREE = 1 << 30


def check_settings(folder: str | os.PathLike[str] | None, size: int | str | None) -> tuple[str, int | None] | None:
    """The folder that is the cache's own and its size in bytes, or None for no cache."""
    if folder is None:
        if size is not None:
            raise SettingsError("cache_size needs a cache_dir: name a folder on a local disk.")
        return None
    path = os.fspath(folder) if isinstance(folder, str | os.PathLike) else ""
    if not path or "://" in path or os.path.isfile(path := os.path.abspath(os.path.expanduser(path))):
        raise SettingsError(f"cache_dir must be a folder on a local disk, not {folder!r}.")
    return os.path.join(path, _FOLDER), None if size is None else parse_size(size, "cache_size")


class Cache:
    """One file for each range. Reading takes no lock, and a failure of the disk only costs hits.

    Each epoch reads every block once in a new order, so the block that was used longest ago is no worse than any other,
    and replacing it would throw most entries out before their turn. A full cache therefore keeps what it has. It gives
    up other datasets' entries that were not used since this one was opened, and otherwise turns over slowly.
    """

    def __init__(self, folder: str, size: int | None, dataset: str) -> None:
        self._folder = folder
        self._size = size
        self._owner = zlib.crc32(dataset.encode())
        self._opened = time.time_ns()
        self._paused_until = 0.0
        self._warned = False
        if size is not None and os.path.isdir(folder):  # An earlier job may have allowed more.
            with self._surviving_disk_errors(), locked(folder) as ledger:
                self._make_room(ledger, 0)

    def get(self, place: Place) -> bytes | None:
        """The cached bytes of a range, or None. Only their length has been checked."""
        size = place[2] - place[1]
        try:
            with open(self._path(place), "rb") as file:
                data = file.read(size + 1)
                target = file.fileno() if os.utime in os.supports_fd else file.name
                with contextlib.suppress(OSError):
                    os.utime(target, ns=(time.time_ns(), os.fstat(file.fileno()).st_mtime_ns))
        except OSError:
            return None
        return data if len(data) == size else None

    def drop(self, place: Place) -> None:
        """Deletes a range's file from the cache, if it is there."""
        with contextlib.suppress(OSError):
            os.unlink(self._path(place))

    def put(self, place: Place, data: bytes | memoryview) -> None:
        """Stores a range's bytes, unless they are there already, no room can be made or the disk has just failed."""
        if time.time() < self._paused_until or (self._size and OVERHEAD + charge(len(data)) > self._size):
            return
        with self._surviving_disk_errors(), locked(self._folder) as ledger:
            path = self._path(place)
            with contextlib.suppress(FileNotFoundError):
                if os.lstat(path).st_size == len(data):
                    return
                local.remove(path)
            if self._make_room(ledger, charge(len(data))):
                # A failed write is undone here, so the ledger stays valid and a full disk causes no recount.
                with self._surviving_disk_errors():
                    self._write(ledger, place, data)

    def _write(self, ledger: Ledger, place: Place, data: bytes | memoryview) -> None:
        """Writes a range's file and enters it in the ledger. A failure leaves no file."""
        try:
            with open(self._path(place), "xb") as file:
                file.write(data)
            ledger.add(Record(_key(place), len(data), os.stat(file.name).st_mtime_ns, self._owner))
            if ledger.is_deleted:  # Its successor may not know of this entry.
                self.drop(place)
        except OSError:
            self.drop(place)
            raise

    def _make_room(self, ledger: Ledger, needed: int) -> bool:
        """Whether `needed` bytes fit after evicting. A ledger that is out of date is counted again first."""
        try:
            return self._evict(ledger, needed)
        except OutdatedError:
            ledger.recount()
        with contextlib.suppress(OutdatedError):  # Somebody is still deleting.
            return self._evict(ledger, needed)
        return False

    def _evict(self, ledger: Ledger, needed: int) -> bool:
        """Removes idle entries, and now and then one in use, and returns whether `needed` more bytes then fit."""
        limit = self._limit(ledger) - ledger.overhead
        searched = 0
        lucky = os.urandom(1)[0] % _TURNOVER == 0  # Not from `random`, whose state is the user's.
        while ledger.used + needed > limit and ledger.count:
            exhausted = searched >= min(_SEARCHED, ledger.count)
            if exhausted and not lucky and ledger.used <= limit:
                break
            record, last_use = ledger.advance()
            if exhausted or (record.owner != self._owner and last_use < self._opened):
                ledger.evict(record)
            else:
                searched += 1
        return ledger.used + needed <= limit

    def _limit(self, ledger: Ledger) -> int:
        """The most bytes that the cache may take: its given size, or else what leaves some of the disk free."""
        if self._size is not None:
            return self._size
        disk = shutil.disk_usage(self._folder)
        return ledger.overhead + ledger.used + max(0, disk.free - min(_LEFT_FREE, disk.total // 20))

    @contextlib.contextmanager
    def _surviving_disk_errors(self) -> Iterator[None]:
        """Swallows an error of the disk. Unless the folder is only gone, it warns once and pauses writing."""
        try:
            yield
        except FileNotFoundError:
            pass  # The folder is being deleted. The next write makes it again.
        except OSError as error:
            self._paused_until = time.time() + _PAUSE
            if not self._warned:
                self._warned = True
                advice = "Reading goes on without adding to it. Check the disk, or choose another cache_dir."
                warnings.warn(f"Cannot write to the cache in {self._folder}: {error}. {advice}", stacklevel=1)

    def _path(self, place: Place) -> str:
        return f"{self._folder}/{_key(place).hex()}"


def _key(place: Place) -> bytes:
    """The 16-byte hash of a range, which names its file and its record in the ledger."""
    return hashlib.sha256("{} {} {}".format(*place).encode()).digest()[:16]
