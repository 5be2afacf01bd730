"""Writing one large file, which appears under its name whole or not at all."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from streamshard.errors import ExistsError, StorageError
from streamshard.storage import local
from streamshard.storage.store import Store

_PART_BYTES = 16 << 20
_MOST_PARTS = 9_000  # S3 takes 10,000.


@contextlib.contextmanager
def new_file(store: Store, overwrite: bool) -> Iterator[IO[bytes]]:
    """Yields a file to write, which appears whole at the store's URL when the block ends without an error.

    A remote one is first written to the temporary folder.
    """
    if store.local and os.path.exists(store.remote.path()) and not os.path.isfile(store.remote.path()):
        raise ExistsError(f"{store.url} is a folder or a device. Give the name of a file.")
    # This also finds a wrong key before the work, not after it.
    if store.exists("") and not overwrite:
        raise _in_the_way(store)
    create = _on_disk if store.local else _uploaded
    with create(store, overwrite) as file:
        yield file


def _in_the_way(store: Store) -> ExistsError:
    """The error for a file that exists and may not be overwritten."""
    return ExistsError(f"{store.url} already exists. Pass --overwrite to replace it.")


def _partial(path: str) -> str:
    """A hidden, unique path beside this one, to write to first."""
    name = os.path.basename(path)
    return path.removesuffix(name) + local.partial_name(name[:48])


@contextlib.contextmanager
def _on_disk(store: Store, overwrite: bool) -> Iterator[IO[bytes]]:
    """Yields a partial file beside the store's path, and gives it its name when the block ends."""
    path = os.path.realpath(store.remote.path())
    partial = _partial(path)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "wb") as file:
            yield file
            file.flush()
            local.sync(file.fileno())
        if not overwrite:
            # Unlike a rename, a link spares a file that has appeared since. Not every file system has links.
            with contextlib.suppress(OSError):
                os.link(partial, path)
                return
            if os.path.exists(path):
                raise _in_the_way(store)
        local.rename(partial, path)
    except OSError as error:
        if isinstance(error, StorageError):
            raise
        raise StorageError(f"Cannot write {store.url}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            os.unlink(partial)


@contextlib.contextmanager
def _uploaded(store: Store, overwrite: bool) -> Iterator[IO[bytes]]:
    """Yields a temporary file, and uploads it to the store's URL when the block ends."""

    def put(files: Any, path: str) -> None:
        """Uploads the file so that it appears whole: directly on S3, and elsewhere by way of a partial name."""
        if hasattr(files, "call_s3"):
            files.put_file(file.name, path, chunksize=max(_PART_BYTES, size // _MOST_PARTS), max_concurrency=4)
            return
        partial = _partial(path)
        try:
            files.put_file(file.name, partial)
            files.mv(partial, path)
        except BaseException:
            with contextlib.suppress(Exception):
                files.rm_file(partial)
            raise

    # Windows does not let a NamedTemporaryFile be opened a second time.
    with tempfile.TemporaryDirectory(prefix="streamshard-") as folder:
        with open(os.path.join(folder, "file"), "wb") as file:
            yield file
        size = os.path.getsize(file.name)
        if not overwrite and store.exists(""):
            raise _in_the_way(store)
        store.call("", put, size)
