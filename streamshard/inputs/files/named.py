"""Where the paths in a table's rows lead. The table may come from a stranger, so each path is checked first."""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
import threading
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from streamshard.errors import InputError, SettingsError
from streamshard.inputs.files.finding import version_of
from streamshard.inputs.files.opening import MAX_WHOLE_BYTES, File, is_remote, options_for, reaching
from streamshard.inputs.files.remote_file import true_size
from streamshard.inputs.files.tree import Tree, is_folder, tree_of
from streamshard.storage.chained_urls import WEB, links, protocol_of
from streamshard.storage.redaction import shown

_MAX_PATH_BYTES = 4095
_MAX_NAME_BYTES = 255
# In these, the options and not the URL say which server is asked.
_BUCKET = re.compile(r"(s3a?|gs|gcs|hf|memory)://[\w.-]*/")


class _Folder(NamedTuple):
    """A remote folder in the three pieces of its URL: `https://host`, `/audio` and a query or `::` with an archive."""

    server: str
    path: str
    ending: str

    @classmethod
    def of(cls, url: str) -> _Folder:
        """Splits a remote folder's URL into its server, its path and what follows that."""
        found = re.fullmatch(r"((?:\w+::)*[^/]*//)(.*)", url, re.DOTALL)
        assert found
        protocol, rest = found.groups()
        place = rest.partition("?")[0] if protocol.endswith(WEB) else rest.partition("::")[0]
        in_archive = rest[len(place) :].startswith("::")
        host = "" if in_archive else place.partition("/")[0]
        return cls(protocol + host, place[len(host) :].rstrip("/"), rest[len(place) :])

    def url_of(self, path: str) -> str:
        """The URL of a relative path. No number of `..` leads to another server."""
        if self.server.startswith(WEB):
            path = quote(path)
        from_root = posixpath.normpath(f"/{self.path.lstrip('/')}/{path}").lstrip("/")
        separator = "" if self.server.endswith("//") else "/"
        return self.server + separator + from_root + self.ending


def checked_root(root: str) -> str:
    """The value of `--root` as a URL or an absolute path."""
    if not is_remote(root):
        disk = Tree()
        path = disk.path_of(root)
        if not is_folder(disk.about(path)):
            raise SettingsError(f"--root {root} is not a folder. Give the folder that the table's paths start from.")
        return os.path.realpath(path)
    folder = _Folder.of(root)
    if folder.server.endswith("//") and not folder.path and not folder.ending.startswith("::"):
        raise SettingsError(f"--root {shown(root)} names no server or bucket. Give the folder that holds the files.")
    return root


class Finder:
    """Finds the files that the rows of one table name, below `root` or else from the table's own folder."""

    def __init__(self, table: str, root: str | None, storage_options: Mapping[str, Any] | None) -> None:
        self._root = root
        self._options = storage_options
        self._start = root or (table if is_remote(table) else os.path.dirname(table))
        self._folder = _Folder.of(self._start) if is_remote(self._start) else None
        if self._folder and not root:
            self._folder = self._folder._replace(path=self._folder.path.rpartition("/")[0])
        self._trees: dict[tuple[str, bool], Tree] = {}
        self._lock = threading.Lock()

    def locate(self, given: str) -> tuple[str, Mapping[str, Any]]:
        """The URL or local path that a row's path stands for, and the storage options that may be sent there."""
        path = re.sub("^(file|local)://", "", given.replace("\\", "/"))
        if "\0" in path or len(path.encode(errors="replace")) > _MAX_PATH_BYTES:
            raise InputError(f"is no path, as it has a zero byte or more than {_MAX_PATH_BYTES:,} bytes. Fix the row")
        if re.match("[A-Za-z]:/", path):
            raise InputError("is on a Windows drive. Make the paths relative to their folder, and give that as --root")
        if "://" in path:
            return self._of_url(path)
        if self._folder is None:
            return self._on_disk(path), {}
        if path.startswith("/"):
            advice = "Make it relative" if self._root else "Make it relative, or give its folder as --root"
            raise InputError(f"is a path on this machine, but the files are in {shown(self._start)}. {advice}")
        return self._below(self._folder, path)

    def find(self, given: str) -> File:
        """The file at a row's path. A fault of the row raises `InputError`, and one of the storage `StorageError`."""
        url, options = self.locate(given)
        name = shown(url)
        with reaching(name):
            server = _Folder.of(url).server if is_remote(url) else ""
            key = server, bool(options)
            with self._lock:
                if key not in self._trees:
                    self._trees[key] = tree_of(url, options)
            tree = self._trees[key]
            with contextlib.nullcontext() if tree.concurrent else self._lock:
                details = tree.about(tree.path_of(url) if is_remote(url) else url)
        if not details:
            advice = "give its folder as --root" if posixpath.splitext(name)[1] else "give its ending as --suffix"
            raise InputError(f"is missing: there is no {name!r}. Fetch the file, {advice}")
        if details["type"] != "file":
            raise InputError("is not a regular file. Fix the row")
        version = version_of(details)
        size = true_size(url, options, details, version, MAX_WHOLE_BYTES)
        if size is None:
            raise InputError(f"is larger than {MAX_WHOLE_BYTES >> 30} GiB. Download it and name the copy")
        return File(name, url, size, options, version)

    def check_inside(self, file: File) -> None:
        """Refuses a file that is not media unless it lies in the table's folder, so that no row can fetch a key."""
        if not self._root and not self._is_inside(file.url):
            raise InputError(
                "lies outside the table's folder, and is not sound, an image or a video. If it is meant to be stored, "
                "give --root a folder that holds all the files"
            )

    def _is_inside(self, url: str) -> bool:
        """Whether a file lies in the folder that paths start from, once local links are followed."""
        folder = self._folder
        if folder is None:
            return not is_remote(url) and Path(os.path.realpath(url)).is_relative_to(self._real_start)
        if not is_remote(url):
            return False
        other = _Folder.of(url)
        if other.server != folder.server:
            return False
        path, start = (PurePosixPath("/", unquote(one.path).lstrip("/")) for one in (other, folder))
        return ".." not in path.parts and path.is_relative_to(start)

    @functools.cached_property
    def _real_start(self) -> str:
        """The local folder that paths start from, with links resolved."""
        return os.path.realpath(self._start)

    def _on_disk(self, path: str) -> str:
        """The local path for a row's path. Refuses one that cannot be a path, or that leaves `--root`."""
        try:
            longest = max(map(len, os.fsencode(path).split(b"/")))
        except UnicodeError:
            raise InputError("is no path, as it is not valid text. Fix the row") from None
        if longest > _MAX_NAME_BYTES:
            raise InputError(f"is no path, as a name in it has more than {_MAX_NAME_BYTES} bytes. Fix the row")
        path = os.path.join(self._start, path)
        if self._root:
            path = os.path.realpath(path)
            if os.path.commonpath([self._root, path]) != self._root:
                raise self._outside(f" to {path!r}")
        return path

    def _below(self, folder: _Folder, path: str) -> tuple[str, Mapping[str, Any]]:
        """The URL of a row's relative path in a remote folder, and its storage options. It may not leave `--root`."""
        if self._root and posixpath.normpath(path).partition("/")[0] == "..":
            raise self._outside()
        if "::" in path and not folder.server.startswith(WEB):
            raise InputError('has "::", which chains URLs. Give an archive as --root, rename the file')
        return folder.url_of(path), options_for(self._start, self._options)

    def _of_url(self, url: str) -> tuple[str, Mapping[str, Any]]:
        """The URL to fetch for a row's own URL, and the storage options that may be sent there."""
        folder = self._folder
        if self._root:
            return self._of_url_in_root(url)
        if len(links(url)) == 1:
            if folder and not folder.server.endswith("//") and url.startswith(f"{folder.server}/"):
                return url, options_for(url, self._options)
            if _BUCKET.match(url):
                is_meant = not folder or protocol_of(url) == protocol_of(folder.server)
                return url, options_for(url, self._options if is_meant else None)
            if url.startswith(WEB):
                return url, {}
        raise InputError("is a kind of URL that a row may not choose. Give its folder as --root")

    def _of_url_in_root(self, url: str) -> tuple[str, Mapping[str, Any]]:
        """As `_of_url`, when there is a `--root`, in which the URL must lie."""
        folder = self._folder
        if folder is None:
            raise self._outside()
        root = f"{folder.server}{folder.path}/"
        if not url.startswith(root):
            raise self._outside()
        below = url.removeprefix(root)
        if not url.startswith(WEB):
            return self._below(folder, below)
        path, has_query, _ = below.partition("?")
        normal, options = self._below(folder, unquote(path))
        return (url if has_query else normal), options  # A signature holds only for the URL as it is spelt.

    def _outside(self, where: str = "") -> InputError:
        """The error for a row's path that leads out of `--root`."""
        return InputError(f"leads out of --root {shown(self._start)}{where}. Fix the row, widen --root")
