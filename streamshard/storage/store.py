"""The files of one dataset, on any fsspec file system."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import shutil
import tempfile
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from streamshard.arguments import whole_number
from streamshard.errors import CorruptDataError, NotFoundError, SettingsError
from streamshard.storage import chained_urls, input_folders, local, local_ranges
from streamshard.storage.cache import Cache, check_settings
from streamshard.storage.failures import NoBucketError
from streamshard.storage.input_folders import Location
from streamshard.storage.remote import Remote
from streamshard.storage.threads import REMOTE_THREADS, run_all
from streamshard.storage.whole_files import Copies

T = TypeVar("T")
Url = str | os.PathLike[str]
COUNTERS = ("requests", "bytes_fetched", "retries", "cache_hits", "cache_misses", "damaged_blocks")
_COPY_BYTES = 8 << 20
_MOST_THREADS = 1024


class Store:
    """Reads and writes whole files and ranges under the retry policy. It pickles, and connects anew in each process."""

    advice = "Restore the shard from a copy, or convert again."  # What to do about damage.

    def __init__(
        self,
        url: Url,
        storage_options: Mapping[str, Any] | None = None,
        retry_deadline: float | None = None,
        *,
        read_threads: int | None = None,
    ) -> None:
        """`read_threads` is how many ranges are read at once. By default that depends on the kind of storage."""
        self.read_threads = (
            None if read_threads is None else whole_number(read_threads, "read_threads", 1, _MOST_THREADS)
        )
        url = os.fspath(url)
        _, query = chained_urls.split_query(url)  # A signature may end in a slash.
        self.remote = Remote(url if query else url.rstrip("/") or "/", dict(storage_options or {}), retry_deadline)
        self.url = self.remote.url_of()  # For messages: it has no secrets.
        self.cache: Cache | None = None
        self.inputs: Mapping[str, Location] = {}  # Where the user says that the manifest's input folders are.
        self.counters = dict.fromkeys(COUNTERS, 0)
        self._copies: Copies | None = None
        self.local = self.remote.backend.local
        if self.local:
            self.remote.url = self.remote.path()  # Stays right if the working directory changes.
        if (folder := self.remote.cache_folder) == chained_urls.TEMPORARY:
            folder = tempfile.mkdtemp(prefix="streamshard-")
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        if caching := check_settings(folder, None):
            self.cache = Cache(*caching, self.url)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_copies": None}

    @property
    def location(self) -> Location:
        return Location.of(self.remote.url)

    def find_inputs(self, names: Collection[str], inputs: Url | None) -> None:
        """Records where the manifest's input folders, `names`, are now, if the user has given `inputs`."""
        if inputs is None:
            return
        if not (isinstance(inputs, str | os.PathLike) and os.fspath(inputs)):
            raise SettingsError("inputs takes the path or URL of one folder.")
        if names:
            self.inputs = input_folders.moved(self.location, names, Location.of(os.fspath(inputs)))

    def count(self, counter: str, amount: int = 1) -> None:
        """Adds to one of the `COUNTERS`."""
        self.counters[counter] += amount

    def url_of(self, name: str) -> str:
        return f"{self.url.rstrip('/')}/{name}" if self.local and name else self.remote.url_of(name)

    def call(self, name: str, work: Callable[[Any, str], T], writes: int | None = None) -> T:
        """Runs `work(filesystem, path)` with retries. If it changes anything, `writes` is how many bytes it sends."""
        return self.remote.call(name, work, writes, self.count)

    def exists(self, name: str) -> bool:
        with contextlib.suppress(NotFoundError):
            self.call(name, _details)  # Unlike fsspec's `exists`, this does not take a fault for a no.
            return True
        return False

    def size(self, name: str) -> int | None:
        """The file's bytes, or None where the storage does not say."""
        size = self.call(name, lambda files, path: _details(files, path)["size"])
        return None if size is None else int(size)

    def read(self, name: str) -> bytes:
        return bytes(self._fetch(name, 0, None))

    def read_checked(self, name: str, decode: Callable[[bytes], T]) -> T:
        """Reads a whole file and decodes it. It is read again while `decode` finds it damaged."""

        def read(again: bool) -> T:
            if again:
                self.count("retries")
            return decode(self.read(name))

        return self.remote.retry_damaged(read)

    def read_range(self, name: str, start: int, end: int, again: bool = False) -> bytes | memoryview:
        """Reads exactly these bytes of a file. `again` says that those from the last time were damaged."""
        if again:
            self.count("retries")
        if start == end:
            return b""
        data: bytes | memoryview
        try:
            if (copies := self._copies) and copies.pid == os.getpid():
                if again:
                    copies.forget(name)
                data = copies.read(name, start, end, functools.partial(self.read, name))
            else:
                data = self._fetch(name, start, end)
        except NoBucketError:
            raise
        except NotFoundError:
            raise self._missing(name) from None
        if len(data) != end - start:
            reason = f"expected {end - start} bytes and got {len(data)}; the file is truncated"
            raise CorruptDataError(reason, shard=self.url_of(name), offset=start)
        return data

    def read_from(self, file: local_ranges.SharedFile, name: str, start: int, end: int) -> bytes | memoryview:
        """`read_range` for a local file that is kept open. After any trouble, the file is opened anew."""
        with contextlib.suppress(OSError):
            if len(data := file.read_range(start, end)) == end - start:
                self.count("requests")
                self.count("bytes_fetched", len(data))
                return data
        return self.read_range(name, start, end)

    def write(self, name: str, data: bytes) -> None:
        """Makes the file appear whole or not at all. `conditional.update` is for a file that others write too."""
        if self.local:
            self.call(name, lambda _, path: local.write(path, data), len(data))
        else:
            self.call(name, lambda files, path: files.pipe_file(path, data), len(data))

    def join(self, name: str, sources: Sequence[str]) -> None:
        """Writes the content of other files, end to end, without holding it all."""
        with tempfile.TemporaryFile() as whole:
            # Read first, since fsspec publishes what it has when a write is cut off.
            for source in sources:
                whole.write(self.read(source))
            size = whole.tell()
            reading = threading.Lock()

            def put(files: Any, path: str) -> None:
                with files.open(path, "wb") as file:
                    for start in range(0, size, _COPY_BYTES):
                        with reading:  # A slow attempt and its retry share the position.
                            whole.seek(start)
                            chunk = whole.read(_COPY_BYTES)
                        file.write(chunk)

            self.call(name, put, size)

    def listing(self, folder: str = "") -> dict[str, int]:
        """The size of each file directly in the dataset's folder, or in one inside it, by the name `read` takes."""

        def look(files: Any, path: str) -> dict[str, int]:
            """Lists the folder afresh, and returns each file's size by name."""
            files.invalidate_cache()
            found = [one for one in files.ls(path, detail=True) if one["type"] != "directory"]
            return {posixpath.join(folder, posixpath.basename(one["name"])): int(one["size"] or 0) for one in found}

        with contextlib.suppress(NotFoundError):
            return self.call(folder, look)
        return {}

    def remove(self, names: Sequence[str]) -> None:
        """Removes files, and a folder with its last file. Those that are already gone are no error."""

        def remove(name: str) -> None:
            with contextlib.suppress(NotFoundError):
                if self.local:
                    self.call(name, lambda _, path: local.remove(path), writes=0)
                else:
                    self.call(name, lambda files, path: files.rm_file(path), writes=0)

        run_all(remove, names, 1 if self.local else REMOTE_THREADS)
        if self.local:
            for folder in {posixpath.dirname(name) for name in names} - {""}:
                with contextlib.suppress(OSError):
                    os.rmdir(self.remote.path(folder))

    def _missing(self, name: str) -> NotFoundError:
        """The error for a file that the manifest lists, and that is not there."""
        return NotFoundError(
            f"{self.url_of(name)} does not exist. If the dataset was overwritten, or a field was replaced or dropped, "
            "since it was opened, then `streamshard clean` has removed the old files: open it again. Otherwise "
            "restore the file from a copy."
        )

    def _fetch(self, name: str, start: int, end: int | None) -> bytes | memoryview:
        """Fetches a range, or with no `end` the whole file. If the server ignores ranges, it starts keeping copies."""
        fetched = self.remote.fetch(name, start, end, self.count)
        self.count("bytes_fetched", len(fetched.data))
        if fetched.range_ignored and not (self._copies and self._copies.pid == os.getpid()):
            self._copies = Copies()
            warnings.warn(f"The server of {self.url} ignores ranges, so shards are downloaded whole.", stacklevel=1)
        return fetched.data


def _details(files: Any, path: str) -> Any:
    """fsspec's `info` for a path, asked afresh and not taken from its cache of listings."""
    files.invalidate_cache()
    return files.info(path)
