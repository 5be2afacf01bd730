"""A folder of the user's files, in which some fields of a dataset have stayed. They are only ever read."""

from __future__ import annotations

import contextlib
import os
import posixpath
import stat
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from streamshard.errors import CorruptDataError, NotFoundError, SettingsError, StorageError
from streamshard.storage import input_folders
from streamshard.storage.chained_urls import protocol_of
from streamshard.storage.input_folders import Location
from streamshard.storage.store import Store

T = TypeVar("T")
_BY_OPTIONS = ("s3", "s3a", "gs", "gcs", "hf")  # In these, the options and not the URL say which server is asked.
_NAME_THEM = "name their folder with ss.open(url, inputs=FOLDER), or with the --inputs of add, cat, export or verify."


def _folder_of(dataset: Store, name: str) -> Location:
    """The location of the manifest's input folder of this name. Raises `SettingsError` if it may not be read."""
    if name in dataset.inputs:
        return dataset.inputs[name]
    folder = input_folders.resolved(dataset.location, name)
    if not input_folders.is_allowed(dataset.location, folder):
        raise SettingsError(
            f"The dataset at {dataset.url} reads its samples from {str(folder)!r:.300}, which is not beside it. If "
            f"those are its input files, or if they were moved, {_NAME_THEM}"
        )
    return folder


def check_joinable(dataset: Store, folders: Sequence[Location]) -> None:
    """Refuses input folders that one `inputs=` could not name, as when some were moved. The first is the user's own."""
    if len(set(folders)) < 2:
        return
    shared = input_folders.shared_folder(folders)
    options = dataset.remote.options if _shares_options(dataset.location, shared) else None
    store = Store(shared.url, options, dataset.remote.deadline)
    for folder in dict.fromkeys(folders):
        if not input_folders.is_within(folder, shared):
            raise SettingsError(
                f"{folder} is hidden in {shared}, which holds all the inputs, so inputs= could not reach it. Make a "
                "dataset of each, and blend them with ss.mix."
            )
        if _is_gone(store, shared, folder):
            raise SettingsError(
                f"Some of the samples were converted in place from {folder}, which is gone, so no inputs= could name "
                "all the files. Put it back or link it there, or make a dataset of each and blend them with ss.mix."
            )


def _is_gone(store: Store, shared: Location, folder: Location) -> bool:
    """Whether a folder in `shared` is known to be missing. A web server or a bucket without listings cannot say."""
    with contextlib.suppress(StorageError):
        return not shared.is_on_web and folder != shared and not store.exists(shared.name_of(folder) or "")
    return False


class InputStore(Store):
    """It shares the cache, the counters and the settings of the `dataset`."""

    advice = (
        "This input file has changed since it was converted in place. Restore it, name a folder with the original "
        "in ss.open(url, inputs=FOLDER) or --inputs, or convert again."
    )

    def __init__(self, dataset: Store, name: str) -> None:
        self._folder = folder = _folder_of(dataset, name)
        options = dataset.remote.options if _shares_options(dataset.location, folder) else None
        super().__init__(folder.url, options, dataset.remote.deadline, read_threads=dataset.read_threads)
        self.cache = dataset.cache
        self.counters = dataset.counters
        self._checked_folders: set[str] = set()

    def call(self, name: str, work: Callable[[Any, str], T], writes: int | None = None) -> T:
        assert writes is None, "Input files are never changed."
        return super().call(self._folder.escaped(name), work)

    def check(self, name: str, size: int) -> None:
        """Refuses a file that is missing, that has another size or, on a disk, that a link leads out of the folder."""
        try:
            found = self._local_size(name) if self.local else self.size(name)
        except (FileNotFoundError, NotADirectoryError):
            raise self._missing(name) from None
        if found not in (None, size):
            reason = f"it has {found:,} bytes, and had {size:,}. {self.advice}"
            raise CorruptDataError(reason, shard=self.url_of(name))

    def _local_size(self, name: str) -> int:
        """The size of a regular file. A link that leaves the inputs' folder is refused."""
        path = self.remote.path(name)
        if (folder := posixpath.dirname(path)) not in self._checked_folders:
            self._check_inside(folder, name)
            self._checked_folders.add(folder)
        details = os.lstat(path)
        if stat.S_ISLNK(details.st_mode):
            self._check_inside(path, name)
            details = os.stat(path)
        if not stat.S_ISREG(details.st_mode):
            raise StorageError(f"{self.url_of(name)} is not a regular file. {self.advice}")
        return details.st_size

    def _check_inside(self, path: str, name: str) -> None:
        """Raises `StorageError` if `path`, with its links followed, is hidden or outside the inputs' folder."""
        if not input_folders.is_within(Location.of(path), self._folder):
            raise StorageError(
                f"{self.url_of(name)}: a link leads from it to a file that is hidden or outside the inputs' folder. "
                "Put the file itself there, or name the folder that holds it in ss.open(url, inputs=FOLDER)."
            )

    def _fetch(self, name: str, start: int, end: int | None) -> bytes | memoryview:
        try:
            return super()._fetch(self._folder.escaped(name), start, end)
        except NotFoundError:
            raise self._missing(name) from None

    def _missing(self, name: str) -> NotFoundError:
        """The error for an input file that is not there."""
        return NotFoundError(
            f"{self.url_of(name)} is missing, and the dataset reads its samples from it. If the input files were "
            f"moved, {_NAME_THEM}"
        )


def _shares_options(dataset: Location, folder: Location) -> bool:
    """Whether a dataset's storage options may go to the folder. Those of a local one can only be meant for it."""
    if not folder.server:
        return False
    protocol = protocol_of(folder.server)
    return dataset.server in ("", folder.server) or (
        protocol in _BY_OPTIONS and protocol == protocol_of(dataset.server)
    )
