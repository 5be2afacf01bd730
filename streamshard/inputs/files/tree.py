"""The folders and files of one disk or server. Each folder is listed once, and symbolic links are followed."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import fsspec

from streamshard.errors import InputError
from streamshard.storage.failures import Failure, classify
from streamshard.storage.remote import Remote

_MAX_FOLDER_DEPTH = 100
Details = Mapping[str, Any]  # As fsspec gives them. Empty where nothing is there, as behind a broken link.
Entries = dict[str, Details]  # By name.
_FOLDER: Details = {"type": "directory"}


def is_folder(details: Details) -> bool:
    return details.get("type") == "directory"


class Tree:
    """The local disk. The paths and names of folders end in a slash."""

    concurrent = False  # Whether requests gain from being made in several threads, and can be.

    def __init__(self) -> None:
        self._listed: dict[str, Entries] = {}
        self.denied: dict[str, PermissionError] = {}  # Folders that seem empty because they may not be read.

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
        if folder not in self._listed:
            self._list(folder)
        return self._listed[folder]

    def walk(self, folder: str, enters: Callable[[str], bool], above: tuple[str, ...] = ()) -> Iterator[str]:
        """The folder and those below it whose names `enters` accepts, less links that lead back up."""
        if len(above) > _MAX_FOLDER_DEPTH:
            raise InputError(f"its folders are more than {_MAX_FOLDER_DEPTH} deep. Look for a link that leads back up.")
        identity = self._identity(folder)
        if not any(earlier.startswith(identity) for earlier in above):
            yield folder
            for name in self.entries(folder):
                if name.endswith("/") and enters(name):
                    yield from self.walk(folder + name, enters, (*above, identity))

    def leads_back(self, folder: str, name: str) -> bool:
        """Whether a subfolder is a link to this folder, or to one above it."""
        return self._identity(folder).startswith(self._identity(folder + name))

    def _identity(self, folder: str) -> str:
        """A name for the folder that is the same by whichever link it is reached."""
        return os.path.join(os.path.realpath(folder), "")

    def _list(self, folder: str) -> None:
        """Lists a folder and keeps its entries. One that may not be read counts as empty, and is noted in `denied`."""
        try:
            found = [(name, self.about(folder + name)) for name in os.listdir(folder)]
        except PermissionError as error:
            found, self.denied[folder] = [], error
        self._listed[folder] = {name + "/" * is_folder(details): details for name, details in found}


class RemoteTree(Tree):
    """Any other backend of fsspec, with each request under the retry policy."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__()
        self._remote = Remote(url, options)
        # A listing cached by an earlier conversion would miss new files and give old sizes.
        filesystem = self._remote.call("", lambda filesystem, _: filesystem.invalidate_cache() or filesystem)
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
            self._note(folder, self._ask(lambda filesystem: filesystem.find(folder, detail=True)) or {})
        return super().walk(folder, enters, above)

    def _identity(self, folder: str) -> str:
        if not self._flat and folder not in self._unique:
            self.about(folder[:-1], pattern=True)
        return self._unique.get(folder, f"/{folder}")

    def _list(self, folder: str) -> None:
        listing = self._ask(lambda filesystem: filesystem.ls(folder, detail=True)) or ()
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
            *steps, name = (f"{below.rstrip('/')}/" if below and is_folder(details) else below).split("/")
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
