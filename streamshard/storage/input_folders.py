"""The folders that hold a dataset's input files: how a manifest names them, and which may be read unasked.

A dataset may come from a stranger, so by its own word it reaches only the files beside it. Any other folder needs the
user's consent, which is given with `inputs=` or by having converted that folder to that dataset.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import quote, unquote

from streamshard.errors import SettingsError
from streamshard.storage import chained_urls
from streamshard.storage.redaction import shown

# On the Hub, a repository is what a bucket is elsewhere. Azure has its container where others have a login.
_SERVER = re.compile(r"hf://(?:(?:datasets|spaces|buckets)/)?[^/]*/?[^/]*|[^/]*//[^/]*")
_LOGIN = re.compile(r"^(?!abfss?:|az:)(\w+://)[^/]*@")


def is_plain_name(name: str) -> bool:
    """Whether a path leads only down, and to nothing hidden."""
    return all(part and part[0] != "." for part in name.split("/")) and "\0" not in name and "\\" not in name


@dataclass(frozen=True)
class Location:
    """A file or folder: a `server` such as s3://bucket, which is empty for this machine, and a `path` from its root.

    Two that differ only in their credentials are equal.
    """

    server: str
    path: str
    signed_server: str = field(default="", compare=False, repr=False)
    query: str = field(default="", compare=False, repr=False)

    @staticmethod
    def of(url: str) -> Location:
        """The location of a URL or a path. A local path's links are followed to where the files really are."""
        url = re.sub("^(file|local)://", "", url)
        server = _SERVER.match(url) if "://" in url else None
        if server is None:
            return Location("", Path(os.path.realpath(os.path.expanduser(url))).as_posix())
        if len(chained_urls.links(url)) > 1:
            return Location(shown(url), "/", url)  # An archive is a place by itself, with nothing beside it.
        path = url[server.end() :]
        query = ""
        if url.startswith(chained_urls.WEB):
            quoted, _, query = path.partition("?")
            path = unquote(quoted)
        path = posixpath.normpath(f"/{path.lstrip('/')}")
        return Location(_LOGIN.sub(r"\1", server[0]), path, server[0], query)

    def __str__(self) -> str:
        """Its URL, without credentials."""
        return self._url(self.server)

    @property
    def url(self) -> str:
        """Its URL with its credentials and query, for requests and never for messages."""
        return self._url(self.signed_server) + f"?{self.query}" * bool(self.query)

    def _url(self, server: str) -> str:
        return server + self.escaped(self.path).rstrip("/") if server else self.path

    def escaped(self, path: str) -> str:
        """The path percent-encoded if this is on a web server, and otherwise as it is."""
        return quote(path) if self.is_on_web else path

    @property
    def is_on_web(self) -> bool:
        return self.server.startswith(chained_urls.WEB)

    @property
    def parent(self) -> Location:
        return replace(self, path=posixpath.dirname(self.path))

    def at(self, relative: str) -> Location:
        """Where a relative path leads from here. No number of `..` leads to another server."""
        path = posixpath.normpath(posixpath.join(self.path, relative.lstrip("/")))
        return replace(self, path=path) if self.server else Location.of(path)

    def name_of(self, other: Location) -> str | None:
        """The path of what lies in this folder, which is empty for the folder itself. None for what lies elsewhere."""
        start = self.path.rstrip("/") + "/"
        inside = other.server == self.server and f"{other.path}/".startswith(start)
        return other.path[len(start) :] if inside else None


def shared_folder(folders: Iterable[Location]) -> Location:
    """The innermost folder that holds all of these."""
    shared, *others = folders
    for other in others:
        while shared.name_of(other) is None:
            if shared.parent == shared:
                raise SettingsError(
                    f"The inputs of a dataset in place must lie on one disk, bucket or server, and {other} is on "
                    "another than the rest. Make a dataset of each, and blend them with ss.mix."
                )
            shared = shared.parent
    return shared


def recorded(dataset: Location, folder: Location) -> str:
    """What the manifest calls a folder: its path from the dataset, unless they share no more than this machine."""
    if dataset.server != folder.server or (
        not folder.server and Path(dataset.path).parts[:2] != Path(folder.path).parts[:2]
    ):
        return str(folder)
    return posixpath.relpath(folder.path, dataset.path)


def resolved(dataset: Location, name: str) -> Location:
    """The location of a folder that the dataset's manifest has under this name. It undoes `recorded`."""
    if "://" not in name and not os.path.isabs(name):
        return dataset.at(name)
    folder = Location.of(name)
    # A manifest holds no login. What looks like one may be another server's name, as in http://other#@server.
    return Location(folder.server, folder.path, folder.server)


def holding_all(dataset: Location, names: Iterable[str]) -> Location:
    """The folder that `inputs=` stands for: the innermost that holds all those of the manifest."""
    return shared_folder(resolved(dataset, name) for name in names)


def moved(dataset: Location, names: Collection[str], inputs: Location) -> dict[str, Location]:
    """Where each of the manifest's folders is, if the one that held them all is now at `inputs`."""
    shared = holding_all(dataset, names)
    found = {name: inputs.at(shared.name_of(resolved(dataset, name)) or "") for name in names}
    for folder in found.values():
        if not is_within(folder, inputs) or _is_chained(folder):
            raise SettingsError(f"The dataset names {folder}, which is hidden or outside inputs={str(inputs)!r}.")
    return found


def is_beside(dataset: Location, folder: Location) -> bool:
    """Whether a folder lies in the dataset's own or in the one above. One that holds the user's home does not count."""
    if _is_chained(folder):
        return False
    home = Location.of("~")
    return any(outer.name_of(home) is None and is_within(folder, outer) for outer in (dataset, dataset.parent))


def is_within(folder: Location, outer: Location) -> bool:
    """Whether a folder is `outer` itself or lies inside it, with nothing hidden on the way."""
    name = outer.name_of(folder)
    return name is not None and (not name or is_plain_name(name))


def _is_chained(folder: Location) -> bool:
    """Whether a folder's path is part of a chained URL, in which it could lead anywhere."""
    return folder.path != "/" and len(chained_urls.links(folder.url)) > 1


def is_allowed(dataset: Location, folder: Location) -> bool:
    """Whether the dataset may read the folder without `inputs=`."""
    return is_beside(dataset, folder) or _consent(dataset, folder).exists()


def allow(dataset: Location, folder: Location) -> None:
    """Notes that this user lets the dataset read the folder. Where nothing can be noted, reading asks for `inputs=`."""
    if not is_beside(dataset, folder):
        with contextlib.suppress(OSError):
            note = _consent(dataset, folder)
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()


def _consent(dataset: Location, folder: Location) -> Path:
    """The path of the file whose existence says that this user lets the dataset read the folder."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "streamshard", "inputs", hashlib.sha256(ascii([str(dataset), str(folder)]).encode()).hexdigest())
