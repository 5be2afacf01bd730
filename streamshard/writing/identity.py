"""A digest of options and transforms that is the same in the next process, and changes when they do."""

from __future__ import annotations

import copyreg
import dataclasses
import dis
import functools
import hashlib
import importlib.util
import io
import logging
import pathlib
import re
import sys
import threading
import types
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from streamshard.format.values import is_torch_tensor

_LIBRARIES = re.compile(r"site-packages|dist-packages|[/\\]lib[/\\]python|<frozen")
_WITHOUT_EFFECT = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
_Seen = dict[int, tuple[Any, bytes]]


def digest(*values: Any) -> str:
    try:
        return _digest(values, {}).hex()[:32]
    except Exception:
        # Nothing shows that it is the same as last time, so the work is done again.
        return uuid.uuid4().hex


def _digest(value: Any, seen: _Seen) -> bytes:
    kind = type(value).__qualname__.encode() + b":"
    if value is None or isinstance(value, str | int | float | pa.DataType):
        return hashlib.sha256(kind + ascii(value).encode()).digest()
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(kind + value).digest()
    if id(value) not in seen:
        seen[id(value)] = value, kind  # Ends a cycle, and keeps the value alive, so that no other gets its id.
        if isinstance(value, set | frozenset):
            parts = sorted(_digest(item, seen) for item in value)
        else:
            parts = [_digest(part, seen) for part in _parts(value)]
        seen[id(value)] = value, hashlib.sha256(kind + b"".join(parts)).digest()
    return seen[id(value)][1]


def _parts(value: Any) -> list[Any]:
    """What a value's digest is made of: for the user's code, its bytecode and values, and for a library's, its name."""
    if isinstance(value, list | tuple):
        return list(value)
    if type(value) in (dict, types.MappingProxyType):
        return [part for item in value.items() for part in item]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, types.FunctionType):
        return _function(value)
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.ModuleType):
        return [value.__name__, _own_source(vars(value).get("__file__"))]
    if isinstance(value, type):
        return [value.__module__, value.__qualname__, *(_members(kind) for kind in value.__mro__ if _is_own(kind))]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, staticmethod | classmethod) or hasattr(type(value), "cache_info"):
        return [value.__wrapped__]
    if isinstance(value, _WITHOUT_EFFECT) or (isinstance(value, io.IOBase) and not value.readable()):
        return []
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()]
    if is_torch_tensor(value):  # Its pickle holds its address.
        plain = value.detach().cpu()
        return [str(plain.dtype), (plain.double() if plain.is_floating_point() else plain).numpy()]
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("streamshard."):
        return [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    # What a pickle would hold, except that functions inside count by their code, and sets in no order.
    reduce = copyreg.dispatch_table.get(type(value))
    made: Any = reduce(value) if reduce else value.__reduce_ex__(4)
    if isinstance(made, str):
        return [made]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in made)]


def _function(function: types.FunctionType) -> list[Any]:
    empty = types.CellType()
    cells = [cell.cell_contents for cell in function.__closure__ or () if cell != empty]
    if _LIBRARIES.search(function.__code__.co_filename):
        return [function.__module__, function.__qualname__, function.__code__, cells]
    codes = list(_codes(function.__code__))
    names = [name for code in codes for name in code.co_names]
    steps = [(step.opname, step.argval) for code in codes for step in dis.get_instructions(code)]
    used = [function.__globals__.get(name) for step, name in steps if step in ("LOAD_GLOBAL", "LOAD_NAME")]
    imported = [_imported(name) for step, name in steps if step == "IMPORT_NAME" and name]
    reached = [_reached(one, names, set()) for one in (*used, *cells) if isinstance(one, types.ModuleType)]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, cells, used, imported, reached]


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for inner in code.co_consts:
        yield from _codes(inner) if isinstance(inner, types.CodeType) else ()


def _reached(module: types.ModuleType, names: list[str], visited: set[str]) -> list[Any]:
    """What code with these names can take from one of the user's modules, as in `helpers.text.clean`."""
    own = not _LIBRARIES.search(vars(module).get("__file__") or "") and module.__name__ not in sys.builtin_module_names
    if module.__name__ in visited or not own:
        return []
    visited.add(module.__name__)
    found = [vars(module)[name] for name in names if name in vars(module)]
    return [_reached(one, names, visited) if isinstance(one, types.ModuleType) else one for one in found]


def _imported(name: str) -> bytes:
    """The source of a module that a function imports only when it runs."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return b""
    return _own_source(spec.origin if spec else None)


def _own_source(file: str | None) -> bytes:
    return pathlib.Path(file).read_bytes() if file and file.endswith(".py") and not _LIBRARIES.search(file) else b""


def _is_own(kind: type) -> bool:
    module = sys.modules.get(kind.__module__)
    file = getattr(module, "__file__", None)
    return not _LIBRARIES.search(file) if file else kind.__module__ == "__main__"


def _members(kind: type) -> Mapping[str, Any]:
    """Methods and constants, less what Python keeps there for itself."""
    return {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, types.FunctionType)
        or not (name.startswith(("__", "_abc_")) or isinstance(member, types.MemberDescriptorType))
    }
