"""Input files: finding them from names, folders and globs, and opening them through any compression."""

from __future__ import annotations

import bz2
import functools
import gzip
import lzma
import os
import posixpath
import re
import tempfile
import threading
import traceback
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from streamshard.errors import InputError, StorageError, StreamshardError
from streamshard.inputs.remote_file import RemoteFile
from streamshard.storage.failures import Failure, NoBucketError, classify
from streamshard.storage.redaction import shown
from streamshard.storage.remote import Remote
from streamshard.storage.retry import group_failed

MAX_WHOLE_BYTES = 1 << 30  # of what is held in memory as one sample
_CONCURRENT_READS = 32
_HEAD_BYTES = 4096
_COPY_BYTES = 8 << 20
_VERSIONS = ("ETag", "etag", "mtime", "last_modified", "Last-Modified", "created")

# What tools and people leave beside the data. A folder's listing leaves these out; naming one still reads it.
_NOT_DATA = re.compile(
    r"(.*/)?(\..*|__MACOSX/.*|Thumbs\.db|desktop\.ini|_SUCCESS|_(common_)?metadata|(README|LICEN[CS]E)(\.(md|txt|rst))?)"
)


@dataclass(frozen=True)
class _Compression:
    suffixes: tuple[str, ...]
    magic: bytes
    open: Callable[[Any], Any]


_COMPRESSIONS = {
    "gzip": _Compression((".gz", ".gzip"), rb"\x1f\x8b", gzip.open),
    "bzip2": _Compression((".bz2",), rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": _Compression((".xz",), rb"\xfd7zXZ\x00", lzma.open),
    # Arrow's reader, because zstandard's takes a truncated frame for the end of the file.
    "zstd": _Compression(
        (".zst", ".zstd"),
        rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
        lambda raw: pa.CompressedInputStream(raw, "zstd"),
    ),
}


@dataclass(frozen=True, slots=True)
class File:
    """One input file. It holds no connection, so it can be sent to another process."""

    name: str  # as messages show it
    url: str = field(repr=False)
    size: int
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    version: str = ""  # its time or ETag, which changes when the file does

    @property
    def suffix(self) -> str:
        """The extension in lower case, less that of a compression: ".jsonl" for "a.JSONL.gz"."""
        stem, suffix = os.path.splitext(self.name.lower().split("?")[0])
        if any(suffix in compression.suffixes for compression in _COMPRESSIONS.values()):
            return os.path.splitext(stem)[1]
        return suffix


class Stream:
    """An open file: `raw` is the seekable stored bytes, and `read` gives them decompressed."""

    def __init__(self, file: File, raw: Any) -> None:
        self.raw = raw
        self._file = file
        start = raw.read(16)
        raw.seek(0)
        self.compression = next((name for name, kind in _COMPRESSIONS.items() if re.match(kind.magic, start)), None)
        self._content = _COMPRESSIONS[self.compression].open(raw) if self.compression else raw

    def read(self, size: int) -> bytes:
        try:
            return bytes(self._content.read(size))
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            # The decompressors raise OSError too, but only the storage's has an error number.
            if self.compression is None or getattr(error, "errno", None) or isinstance(error, StreamshardError):
                raise
            reason = f"the {self.compression} data is damaged or cut short ({error}). Fetch or write the file again."
            raise InputError(reason, file=self._file.name) from error


@contextmanager
def opened(file: File) -> Iterator[Stream]:
    with _reaching(file.name):
        raw = _raw(file)
    try:
        with raw:
            yield Stream(file, raw)
    except Exception as error:
        # The caller's own errors pass through here too, and say nothing about the storage.
        frames = traceback.walk_tb(error.__traceback__)
        if not isinstance(error, OSError) and not any(isinstance(f.f_locals.get("self"), type(raw)) for f, _ in frames):
            raise
        with _reaching(file.name):
            raise


def _raw(file: File) -> Any:
    def plainly(filesystem: Any, path: str) -> Any:
        return filesystem.open(path, "rb", cache_type="none")

    if not _is_remote(file.url):
        return plainly(*fsspec.core.url_to_fs(file.url))
    remote = Remote(file.url, file.storage_options)
    if remote.backend.direct:
        return remote.call("", plainly)
    return RemoteFile(remote, file.name, file.size, file.version)


@contextmanager
def seekable(file: File, local: bool = False) -> Iterator[Any]:
    """The content as a binary file that can seek. `local` asks for one on this machine, where small reads are cheap."""
    with opened(file) as stream:
        if stream.compression or (local and _is_remote(file.url)):
            with spooled(stream, file) as copy:
                yield copy
        else:
            yield stream.raw


@contextmanager
def spooled(source: Any, file: File) -> Iterator[Any]:
    """The rest of what `source` reads, in a temporary file that has no name and so never outlives the process."""
    with tempfile.TemporaryFile() as copy:
        while piece := source.read(_COPY_BYTES):
            try:
                copy.write(piece)
                copy.flush()
            except OSError as error:
                where = tempfile.gettempdir()
                reason = f"{file.name} cannot be unpacked in {where}: {error}. Set TMPDIR to a folder with more room."
                raise StorageError(reason) from error
        copy.seek(0)
        yield copy


def read_up_to(source: Any, size: int) -> bytes:
    """`size` bytes, or all that are left. A size that a damaged file claims takes no more memory than the file has."""
    pieces = []
    while size > 0 and (piece := source.read(min(size, _COPY_BYTES))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def read_whole(files: Sequence[File]) -> list[bytes]:
    """The stored bytes of each. A remote file's time is mostly waiting, so many are fetched at once."""
    # Files inside one archive share its position.
    if len(files) > 1 and _is_remote(files[0].url) and "::" not in files[0].url:
        over = threading.Event()
        with ThreadPoolExecutor(_CONCURRENT_READS, initializer=group_failed.set, initargs=(over,)) as pool:
            try:
                return list(pool.map(_whole, files))
            finally:
                over.set()  # After a failure or Ctrl-C, the rest stop retrying.
    return [_whole(file) for file in files]


def _whole(file: File) -> bytes:
    with _reaching(file.name):
        if _is_remote(file.url):
            with _raw(file) as raw:
                content = bytes(raw.read())
        else:
            with open(file.url, "rb", buffering=0) as raw:
                content = raw.readall()
    if len(content) != file.size:
        raise InputError("it changed while it was being converted. Run the command again.", file=file.name)
    return content


def head(file: File) -> bytes:
    """The first few KiB of the content, to recognise it by."""
    with opened(file) as stream:
        return stream.read(_HEAD_BYTES)


def find(name: str, storage_options: Mapping[str, Any] | None = None, output: str | None = None) -> list[File]:
    """The files that a file name, a folder or a glob stands for, sorted by name, less those inside `output`."""
    options = options_for(name, storage_options)
    with _reaching(shown(name)):
        if _is_remote(name):
            files = Remote(name, options).call("", functools.partial(_find, name, options, output))
        else:
            files = _find(name, options, output, *fsspec.core.url_to_fs(name))
    if not files:
        raise InputError("no file is there. Check the name, folder or glob.", file=shown(name))
    return files


def _find(name: str, options: dict[str, Any], output: str | None, filesystem: Any, path: str) -> list[File]:
    # A listing cached by an earlier call would miss new files and give old sizes.
    filesystem.invalidate_cache()
    # A name that exists is taken as it is, so that "data[1].jsonl" needs no escaping.
    about = _about(filesystem, path) if _is_remote(name) else None
    if filesystem.isfile(path) if about is None else about.get("type") == "file":
        return [_file(filesystem, name, name if _is_remote(name) else path, path, about or {}, options)]
    if filesystem.isdir(path) if about is None else about:
        found = _inside(filesystem, path)
    else:
        found = {}
        hidden_too = path.rsplit("/", 1)[-1].startswith(".")
        for match, details in filesystem.glob(path, detail=True).items():
            if match.rsplit("/", 1)[-1].startswith(".") and not hidden_too:
                continue
            if details["type"] != "directory":
                found[match] = details
            elif "**" not in path:
                found.update(_inside(filesystem, match))
    files, remote, left_out = [], _is_remote(name), output and _folder(output)
    as_it_is, shorter = remote or os.path.isabs(name), functools.cache(os.path.relpath)
    for match in sorted(found):
        url = filesystem.unstrip_protocol(match) if remote else match
        if "::" in name:
            url += name[name.index("::") :]
        if not left_out or not url.startswith(left_out):
            folder, _, base = url.rpartition("/")
            label = url if as_it_is else f"{shorter(folder or '/')}/{base}".removeprefix("./")
            files.append(_file(filesystem, label, url, match, found.pop(match), options))
    return files


def _about(filesystem: Any, path: str) -> dict[str, Any]:
    """Empty if nothing is there. fsspec's `isfile` and `isdir` would take a fault for a no."""
    try:
        return dict(filesystem.info(path))
    except OSError as error:
        # A glob is no file, and its folder may be listed by someone who may not ask for it by name.
        failure = classify(error, local=False)
        if failure is Failure.MISSING or (failure is Failure.DENIED and "*" in path):
            return {}
        raise


def relative(name: str, files: list[File]) -> dict[str, File]:
    """The files that `find` gave for a name, by their paths below the folder, or below the fixed start of the glob."""
    paths = [file.url.split("::")[0] for file in files]
    given = name.split("::")[0] if _is_remote(name) else str(fsspec.core.strip_protocol(name))
    if paths == [given]:
        return {posixpath.basename(shown(given)): files[0]}
    shared = posixpath.commonprefix([given.rstrip("/") + "/", *paths])
    return {path[shared.rfind("/") + 1 :]: file for path, file in zip(paths, files, strict=True)}


def options_for(url: str, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """One set of options serves a whole conversion, and a local path has no use for a bucket's keys."""
    return dict(storage_options or {}) if _is_remote(url) else {}


def _is_remote(url: str) -> bool:
    return "://" in url and not url.startswith(("file://", "local://"))


def _folder(url: str) -> str:
    return (url if _is_remote(url) else str(fsspec.core.strip_protocol(url))).rstrip("/") + "/"


def _inside(filesystem: Any, folder: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for path, details in _walk(filesystem, folder):
        if path.endswith("/") or _NOT_DATA.fullmatch(path[len(folder) :].lstrip("/")):
            continue
        linked_folder = details.get("islink") and filesystem.isdir(path)
        found.update(_inside(filesystem, path + "/") if linked_folder else {path: details})
    return found


def _walk(filesystem: Any, folder: str) -> Iterator[tuple[str, Any]]:
    """Each file with its details. fsspec's own walk of a local folder is slow, and passes over what it may not read."""
    if not isinstance(filesystem, LocalFileSystem):
        yield from filesystem.find(folder, detail=True).items()
        return
    with os.scandir(folder) as listing:
        for entry in listing:
            path = f"{folder.rstrip('/')}/{entry.name}"
            if entry.is_dir(follow_symlinks=False):
                yield from () if entry.name.startswith(".") or entry.name == "lost+found" else _walk(filesystem, path)
            elif entry.is_file():
                about = entry.stat()
                yield path, {"type": "file", "size": about.st_size, "mtime": about.st_mtime}
            else:
                yield path, {"islink": entry.is_symlink()}


def _file(filesystem: Any, name: str, url: str, path: str, listed: Mapping[str, Any], options: dict[str, Any]) -> File:
    name = shown(name)
    # A listing gives a link's own size, not its target's.
    details = listed if listed.get("type") == "file" and not listed.get("islink") else filesystem.info(path)
    if details.get("size") is None:
        raise InputError("its server does not tell its size. Download it and convert the copy.", file=name)
    if details["type"] != "file":
        raise InputError("it is not a regular file. Save its content to a file and convert that.", file=name)
    # Where nothing shows a change, the file counts as changed.
    version = next((details[key] for key in _VERSIONS if details.get(key)), None) or uuid.uuid4()
    return File(name, url, int(details["size"]), options, str(version))


@contextmanager
def _reaching(name: str) -> Iterator[None]:
    """Each fsspec backend has exceptions of its own; callers get ours."""
    try:
        yield
    except NoBucketError:
        raise
    except FileNotFoundError as error:
        raise InputError("no file is there. Check the name, folder or glob.", file=name) from error
    except (StreamshardError, MemoryError):
        raise
    except Exception as error:
        raise StorageError(f"{name} cannot be read: {error}. Check the address and your access to it.") from error
