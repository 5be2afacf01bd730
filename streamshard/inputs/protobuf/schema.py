"""The user's protobuf schema: from `--proto`, `--message` and `--records` to descriptors."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import os
import posixpath
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.message import DecodeError

from streamshard.errors import InputError, SettingsError, StorageError
from streamshard.inputs.files import find, opened
from streamshard.storage.store import Url

_MAX_BYTES = 64 << 20
_IMPORT = re.compile(rb"""\bimport\s*(?:public|weak|option)?\s*["']([\w\-./ ]+)["']""")
_WELL_KNOWN = re.compile(r"google/protobuf/(\w+)\.proto")


def load(
    proto: Url | None, message: str | None, records: str | None, storage_options: Mapping[str, Any] | None
) -> bytes | None:
    """Loads `--proto` as a serialized FileDescriptorSet, and checks that it has the `message` and its `records`."""
    if proto is None:
        if message is not None:
            raise SettingsError("--message needs a schema. Add --proto with a .proto file.")
        return None
    name = os.fspath(proto)
    try:
        content = _content(name, storage_options)
    except InputError as error:
        raise SettingsError(f"--proto {error}") from None
    descriptors = content if _is_descriptor_set(content) else _compiled(name, content, storage_options)
    route(descriptors, message, records)
    return descriptors


def _content(name: str, storage_options: Mapping[str, Any] | None) -> bytes:
    """The bytes of the one file that `--proto` names."""
    files = find(name, storage_options)
    if len(files) > 1 or files[0].size > _MAX_BYTES:
        raise InputError("give one .proto file or descriptor set. The files that it imports are found.", file=name)
    with opened(files[0]) as stream:
        return stream.read(_MAX_BYTES)


def _is_descriptor_set(content: bytes) -> bool:
    """Whether these bytes are a compiled FileDescriptorSet, and not the text of a .proto file."""
    try:
        files = descriptor_pb2.FileDescriptorSet.FromString(content).file
    except DecodeError:
        return False
    return any(file.name and file.message_type for file in files)


def _compiled(name: str, source: bytes, storage_options: Mapping[str, Any] | None) -> bytes:
    """Compiles the text of a .proto file with protoc into a serialized FileDescriptorSet."""
    if b"\0" in source:
        raise SettingsError(f"--proto {name} is neither the text of a .proto file nor a descriptor set.")
    if importlib.util.find_spec("grpc_tools"):
        compiler = [sys.executable, "-m", "grpc_tools.protoc"]
    elif protoc := shutil.which("protoc"):
        compiler = [protoc]
    else:
        raise SettingsError(
            f"--proto {name} needs a compiler: pip install 'streamshard[proto]'. Or give a descriptor set, from "
            "protoc --include_imports --descriptor_set_out=FILE."
        )
    main = os.path.basename(name.split("?")[0])
    with tempfile.TemporaryDirectory() as folder:
        sources = Path(folder, "sources")
        for path, text in _with_imports(name, main, source, storage_options).items():
            (sources / path).parent.mkdir(parents=True, exist_ok=True)
            (sources / path).write_bytes(text)
        command = [*compiler, "-Isources", "--include_imports", "--descriptor_set_out=set", f"sources/{main}"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if done.returncode:
            said = " ".join(line.removeprefix("sources/") for line in done.stderr.splitlines()[:4])
            raise SettingsError(
                f"--proto {name} does not compile: {said} Imports are looked for beside the file and in the folders "
                "above it. Fix the file, or give a descriptor set."
            )
        return Path(folder, "set").read_bytes()


def _with_imports(name: str, main: str, source: bytes, storage_options: Mapping[str, Any] | None) -> dict[str, bytes]:
    """The compiler reads only local files, and has to be told the root that imports start from."""
    scheme, mark, place = name.rpartition("://")
    folders = [posixpath.dirname(place if mark else os.path.abspath(place))]
    while (above := posixpath.dirname(folders[-1])) not in ("", folders[-1]):
        folders.append(above)
    sources, waiting = {main: source}, [source]
    while waiting:
        for path in map(bytes.decode, _IMPORT.findall(waiting.pop())):
            if path in sources or _WELL_KNOWN.fullmatch(path) or {"", ".."} & set(path.split("/")):
                continue
            for folder in folders:
                try:
                    sources[path] = _content(scheme + mark + posixpath.join(folder, path), storage_options)
                except (InputError, StorageError):
                    continue
                waiting.append(sources[path])
                break
    return sources


@functools.lru_cache(8)
def route(descriptors: bytes | None, message: str | None, records: str | None) -> tuple[Any, tuple[Any, ...]]:
    """The type of a file's messages, and the fields that lead from it to the samples."""
    if descriptors is None:
        raise SettingsError("Protobuf files do not hold their schema. Pass --proto FILE and --message NAME.")
    root = kind = _message(_files(descriptors), message)
    path = [] if records is None else records.split(".")
    fields = []
    for name in path:
        field = kind.fields_by_name.get(name)
        if field is None or field.type != field.TYPE_MESSAGE:
            others = _listed(one.name for one in kind.fields if one.type == one.TYPE_MESSAGE)
            advice = f"It has: {others}." if others else "Leave --records out, and each message is a sample."
            raise SettingsError(f'--records {records}: {kind.full_name} has no field "{name}" of messages. {advice}')
        fields.append(field)
        kind = field.message_type
    if fields and not any(map(is_repeated, fields)):
        raise SettingsError(f"--records {records} is not a repeated field. Name one, or leave --records out.")
    return root, tuple(fields)


def _files(descriptors: bytes) -> list[Any]:
    """The file descriptors in a serialized FileDescriptorSet, with their imports resolved."""
    given = {file.name: file for file in descriptor_pb2.FileDescriptorSet.FromString(descriptors).file}
    pool, added = descriptor_pool.DescriptorPool(), set()

    def add(name: str) -> None:
        if name not in added:
            added.add(name)
            file = given[name] if name in given else _well_known(name)
            for dependency in file.dependency:
                add(dependency)
            pool.AddSerializedFile(file.SerializeToString())

    try:
        for name in given:
            add(name)
        return [pool.FindFileByName(name) for name in given]
    except (TypeError, KeyError, UnicodeError) as error:
        raise SettingsError(f"--proto is not a valid descriptor set ({error}). Compile it again.") from None


def _well_known(name: str) -> descriptor_pb2.FileDescriptorProto:
    """The descriptor of an import that comes with protobuf, such as timestamp.proto. Any other is refused."""
    match = _WELL_KNOWN.fullmatch(name)
    if not match or not importlib.util.find_spec(module := f"google.protobuf.{match[1]}_pb2"):
        raise SettingsError(f"--proto lacks the imported file {name}. Compile it with protoc --include_imports.")
    return descriptor_pb2.FileDescriptorProto.FromString(importlib.import_module(module).DESCRIPTOR.serialized_pb)


def _message(files: list[Any], name: str | None) -> Any:
    """The message type that `--message` names, or without a name the schema's only one."""
    kinds = [kind for file in files for kind in _nested(file.message_types_by_name.values())]
    own = [kind for kind in kinds if not _WELL_KNOWN.fullmatch(kind.file.name)]
    if name is None:
        found = own if len(own) == 1 else []
    else:
        found = [kind for kind in kinds if kind.full_name == name.removeprefix(".")]
        for some in (own, kinds):
            found = found or [kind for kind in some if kind.full_name.endswith(f".{name}")]
    if len(found) == 1:
        return found[0]
    problem = f'has {len(found) or "no"} messages named "{name}"' if name else f"has {len(own)} messages"
    raise SettingsError(f"--proto {problem}. Give --message one of: {_listed(one.full_name for one in found or own)}.")


def _nested(kinds: Iterable[Any]) -> Iterator[Any]:
    """These message types and all that are declared inside them, except the entries of maps."""
    for kind in kinds:
        if not kind.GetOptions().map_entry:
            yield kind
            yield from _nested(kind.nested_types)


def _listed(names: Iterable[str]) -> str:
    """Up to 30 of the names, sorted and joined for a message."""
    ordered = sorted(names)
    shown = ", ".join(ordered[:30])
    return shown if len(ordered) <= 30 else f"{shown} and {len(ordered) - 30} more"


def is_repeated(field: Any) -> bool:
    # Protobuf 7 has no `label`, and protobuf 5 no `is_repeated`.
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


@functools.cache
def fields_of(kind: Any) -> dict[str, Any]:
    """A message's fields by name, then its extensions by full name."""
    extensions = sorted(kind.file.pool.FindAllExtensions(kind), key=lambda field: field.number)
    return {field.name: field for field in kind.fields} | {field.full_name: field for field in extensions}


@functools.cache
def fields_by_number(kind: Any) -> dict[int, Any]:
    return {field.number: field for field in fields_of(kind).values()}


@functools.cache
def is_recursive(kind: Any) -> bool:
    """Whether a message type can contain itself."""
    reached, waiting = set[Any](), [kind]
    while waiting:
        inside = {field.message_type for field in fields_of(waiting.pop()).values()} - {None} - reached
        reached |= inside
        waiting += inside
    return kind in reached


@functools.cache
def width(kind: Any) -> int:
    """How many values a message takes in a table, even if it is empty."""
    inside = (None if is_repeated(field) else field.message_type for field in fields_of(kind).values())
    return 1 + sum(width(one) if one and not is_recursive(one) else 1 for one in inside)
