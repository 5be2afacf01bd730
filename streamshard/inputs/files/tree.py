"""The folders and files of one disk or server. Each folder is listed once, and symbolic links are followed."""

from __future__ import annotations

import copy
import errno
import functools
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fsspec

from streamshard.errors import InputError
from streamshard.inputs.files.opening import is_remote
from streamshard.storage.failures import Failure, classify
from streamshard.storage.remote import Remote

_MAX_FOLDER_DEPTH = 100
_PAGE = 1000  # Entries. A bucket lists so many for one request.
Details = Mapping[str, Any]  # As fsspec gives them. Empty where nothing is there, as behind a broken link.
Entries = dict[str, Details]  # By name.
_FOLDER: Details = {"type": "directory"}
_FILE: Details = {"type": "file"}  # Its size is asked for only if it is wanted.


def is_folder(details: Details) -> bool:
    return details.get("type") == "directory"


class Tree:
    """The local disk. The paths and names of folders end in a slash."""

    concurrent = False  # Whether requests gain from being made in several threads, and can be.

    def __init__(self) -> None:
        self._listed: dict[str, Entries] = {}
        self.denied: dict[str, PermissionError] = {}  # Folders that seem empty because they may not be read.
        self.horizon: str | None = None  # Paths that sort from here on may be missing.
        self._most: int | None = None
        self._files_listed = 0

    def first(self, files: int) -> Tree:
        """A new tree of the same place, which stops listing after about so many files and then sets its `horizon`."""
        tree = copy.copy(self)
        Tree.__init__(tree)
        tree._most = files
        return tree

    def is_known(self, path: str) -> bool:
        """Whether a path sorts before the horizon, so that no path in front of it is missing."""
        return self.horizon is None or path < self.horizon

    def path_of(self, url: str) -> str:
        """The path that the file system uses for a URL."""
        return str(fsspec.core.strip_protocol(url or "."))

    def about(self, path: str, pattern: bool = False) -> Details:
        """fsspec's details of what is at a path. If that may be a `pattern`, a refusal means that nothing is there."""
        try:
            found = os.stat(path)
        except OSError as error:
            if pattern or error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                return {}
            raise
        if stat.S_ISDIR(found.st_mode):
            return _FOLDER
        kind = "file" if stat.S_ISREG(found.st_mode) else "other"
        return {"type": kind, "size": found.st_size, "mtime": found.st_mtime}

    def entries(self, folder: str) -> Entries:
        """The details of each file and folder in a folder, by name. It is listed only once."""
        if folder not in self._listed and self._goes_on_to(folder):
            self._list(folder)
            if self._most:
                self._keep_first(folder, max(self._most, _PAGE))
        return self._listed.get(folder, {})

    def walk(self, folder: str, enters: Callable[[str], bool], above: tuple[str, ...] = ()) -> Iterator[str]:
        """The folder and those below it whose names `enters` accepts, less links that lead back up."""
        if len(above) > _MAX_FOLDER_DEPTH:
            raise InputError(f"its folders are more than {_MAX_FOLDER_DEPTH} deep. Look for a link that leads back up.")
        identity = self._identity(folder)
        if not any(earlier.startswith(identity) for earlier in above):
            yield folder
            for name in sorted(name for name in self.entries(folder) if name.endswith("/")):
                if enters(name) and self._goes_on_to(folder + name):
                    yield from self.walk(folder + name, enters, (*above, identity))

    def _goes_on_to(self, folder: str) -> bool:
        """Whether to look into a folder. Once enough files are listed, a further one becomes the horizon."""
        if self._most and self._files_listed >= self._most and folder not in self._listed:
            self._stop_at(folder)
        return self.is_known(folder)

    def _stop_at(self, path: str) -> None:
        """Moves the horizon to this path, unless it is nearer already."""
        if self.is_known(path):
            self.horizon = path

    def _keep_first(self, folder: str, count: int) -> None:
        """Forgets all but the first entries of a listed folder, and counts its files."""
        entries = self._listed[folder]
        names = sorted(entries)
        if len(names) > count:
            self._stop_at(folder + names[count])
        self._listed[folder] = {name: entries[name] for name in names[:count]}
        self._files_listed += sum(not name.endswith("/") for name in names[:count])

    def _identity(self, folder: str) -> str:
        """A name for the folder that is the same by whichever link it is reached."""
        return os.path.join(os.path.realpath(folder), "")

    def _list(self, folder: str) -> None:
        """Lists a folder and keeps its entries. One that may not be read counts as empty, and is noted in `denied`."""
        try:
            with os.scandir(folder) as listing:
                found = [
                    (one.name, _FILE if one.is_file(follow_symlinks=False) else self.about(one.path)) for one in listing
                ]
        except PermissionError as error:
            found = []
            self.denied[folder] = error
        self._listed[folder] = {f"{name}/" if is_folder(details) else name: details for name, details in found}


class RemoteTree(Tree):
    """Any other backend of fsspec, with each request under the retry policy."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._remote = Remote(url, options)
        filesystem = self._remote.call("", _without_cached_listings)
        self.concurrent = filesystem.async_impl and not self._remote.backend.direct
        # A backend with a `find` of its own, such as a bucket, lists all levels in one go.
        self._flat = type(filesystem).find is not fsspec.AbstractFileSystem.find or self.concurrent
        self._unique: dict[str, str] = {}

    def path_of(self, url: str) -> str:
        return self._remote.backend.root(url)

    def about(self, path: str, pattern: bool = False) -> Details:
        details = self._ask(lambda filesystem: filesystem.info(path), pattern) or {}
        if "unique" in details:  # An FTP server shows a link to a folder as that folder, with this mark.
            self._unique[f"{path}/"] = f"{details['unique']}/"
        return dict(details)

    def walk(self, folder: str, enters: Callable[[str], bool], above: tuple[str, ...] = ()) -> Iterator[str]:
        """As `Tree.walk`. An object store is listed in one go, with all that is below the folder."""
        if self._flat and folder not in self._listed:
            if not self._most:
                self._note(folder, self._ask(lambda filesystem: filesystem.find(folder, detail=True)) or {})
            elif self._goes_on_to(folder):
                self._list(folder, deep=True)
                self._keep_first(folder, max(self._most, _PAGE))
        return super().walk(folder, enters, above)

    def _identity(self, folder: str) -> str:
        if not self._flat and folder not in self._unique:
            self.about(folder[:-1], pattern=True)
        return self._unique.get(folder, f"/{folder}")

    def _list(self, folder: str, deep: bool = False) -> None:
        most = self._most and max(self._most, _PAGE)
        request = functools.partial(self._remote.backend.list_folder, folder, most, deep)
        listing, stop = self._ask(request) or ([], None)
        if stop:
            self._stop_at(stop)
        self._note(folder, {details["name"]: details for details in listing})

    def _note(self, folder: str, found: Mapping[str, Details]) -> None:
        """Enters each listed path, however far below the folder, among the entries of its own folder."""
        self._listed[folder] = {}
        for path, details in found.items():
            if not path.lstrip("/").startswith(folder.lstrip("/")):
                continue
            below = path.lstrip("/")[len(folder.lstrip("/")) :]
            if details.get("islink") or details.get("type") not in ("file", "directory"):
                details = self.about(path)
            if below and is_folder(details):
                below = below.rstrip("/") + "/"
            *steps, name = below.split("/")
            parent = folder
            for step in steps:
                self._listed.setdefault(parent, {})[f"{step}/"] = _FOLDER
                parent += f"{step}/"
            if name:
                self._listed.setdefault(parent, {})[name] = details

    def _ask(self, request: Callable[[Any], Any], pattern: bool = False) -> Any:
        """The answer to a request, or None if nothing is there. fsspec's own `isdir` and `walk` would hide faults."""

        def work(filesystem: Any, _: str) -> Any:
            try:
                return request(filesystem)
            except OSError as error:
                failure = classify(error, local=False)
                if failure is Failure.MISSING or (pattern and failure in (Failure.DENIED, Failure.REFUSED)):
                    return None
                raise

        return self._remote.call("", work)


def _without_cached_listings(filesystem: Any, _: str) -> Any:
    """Returns the file system once it has forgotten its listings, which would miss new files and give old sizes."""
    filesystem.invalidate_cache()
    return filesystem


def tree_of(url: str, options: Mapping[str, Any]) -> Tree:
    """The tree of the disk or the server that has this URL."""
    return RemoteTree(url, options) if is_remote(url) else Tree()
