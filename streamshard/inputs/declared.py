"""`--type FIELD=TYPE`: reading a field as the type that the user names.

`declared_values` defines what each value becomes. A column takes Arrow's cast only where that gives the same.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types as kinds

from streamshard.errors import InputError, SettingsError
from streamshard.format import nested
from streamshard.format.nested import SHAPE, VALUES, Path, join_list, join_struct, null_mask, split_list
from streamshard.format.schema import MAX_DEPTH, canonical, with_row
from streamshard.format.values import JsonObject, to_values
from streamshard.inputs.declared_values import JSON, NAMES, JsonText, Spelled, convert, mark, without_lists
from streamshard.inputs.unreadable import Unreadable, raising_faults

Types = Mapping[str, pa.DataType]
Samples = Sequence[Mapping[str, Any]]

_PLAIN_INTEGER = r"^-?[0-9]+$"
_PLAIN_FLOAT = r"^-?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?$"


def parse(given: Mapping[str, str] | Iterable[str] | str | None) -> dict[str, pa.DataType]:
    """The types by field, from "FIELD=TYPE", a list of those, or a dict."""
    types: dict[str, pa.DataType] = {}
    for field, name in _fields_and_type_names(given):
        if not field or not isinstance(field, str):
            raise SettingsError(f"--type takes FIELD=TYPE, such as id=string, not {field or name!r}.")
        kind = _type_named(str(getattr(name, "__name__", name)))
        if types.setdefault(field, kind) != kind:
            raise SettingsError(f'--type gives "{field}" two types. Leave one out.')
    return dict(sorted(types.items()))


def _fields_and_type_names(given: Mapping[str, str] | Iterable[str] | str | None) -> Iterator[tuple[str, str]]:
    """Yields each field with the name of its type, in whichever form they were given. Neither is checked yet."""
    if isinstance(given, Mapping):
        yield from given.items()
        return
    if isinstance(given, str) or not isinstance(given, Iterable | None):
        given = [given]
    for item in given or ():
        field, _, name = str(item).rpartition("=")
        yield field, name


def _type_named(name: str) -> pa.DataType:
    """The Arrow type for a name in `--type`, such as "int32" or "list<float>"."""
    name = name.strip().lower()
    list_of = re.fullmatch(r"list<(.*)>", name)
    if list_of and name.count("<") < MAX_DEPTH:
        return pa.list_(_type_named(list_of[1]))
    if name not in NAMES:
        raise SettingsError(
            f"--type knows no type {name!r}. Use string, int, float, bool, bytes, json, a width such as int32, "
            "uint16 or float32, or list<TYPE>."
        )
    return NAMES[name]


def on_values(samples: Samples, types: Types) -> Samples:
    """Copies of the samples with each declared field converted. `on_table` later gives numbers their widths."""
    return _change_fields(samples, types, convert)


def settled(samples: Samples, types: Types) -> Samples:
    """Samples taken from a result of `on_table`, marked so that `on_values` does not quote their JSON text again."""
    json_types = {name: kind for name, kind in types.items() if without_lists(kind) == JSON}
    return _change_fields(samples, json_types, mark)


def on_json_sample(sample: Any, types: Types) -> Any:
    """A JSON sample in which each declared field has its type, or is `Unreadable` if it does not fit."""
    sample = _change_fields([sample], types, _as_from_table)[0]
    return _unspelled(sample) if types and keeps_spelling(types) else sample


def _as_from_table(value: Any, kind: pa.DataType, field: str) -> Any:
    """A value in its declared type, as reading it from a table would give it, or else an `Unreadable`."""
    try:
        with raising_faults():
            value = convert(value, kind, field)
    except InputError as fault:
        return Unreadable(fault)
    leaf = without_lists(kind)
    if not nested.is_number(leaf) or leaf in (pa.int64(), pa.float64(), pa.bool_()):
        return value
    return to_values(pa.array([value], _stored_type(kind, wide=True)).cast(kind))[0]


def _unspelled(value: Any, depth: int = 0) -> Any:
    """A copy of a JSON value in which each `Spelled` is a plain float."""
    if type(value) is list and depth <= MAX_DEPTH:
        return [_unspelled(item, depth + 1) for item in value]
    if type(value) is JsonObject and depth <= MAX_DEPTH:
        return JsonObject({key: _unspelled(item, depth + 1) for key, item in value.items()})
    return float(value) if type(value) is Spelled else value


def _change_fields(samples: Samples, types: Types, change: Callable[..., Any]) -> Samples:
    """The samples with `change` applied to each declared field. An `InputError` has the row at fault."""
    if not types:
        return samples
    changes = [(name, functools.partial(change, kind=kind, field=name)) for name, kind in types.items()]
    result = []
    for row, sample in enumerate(samples):
        try:
            for name, one in changes:
                sample = _change_at(sample, name, one)
        except InputError as error:
            error.row = row
            raise
        result.append(sample)
    return result


def _change_at(value: Any, name: str, change: Callable[[Any], Any], depth: int = 0) -> Any:
    """A copy of the value with `change` applied at a dotted name, which may lead through lists."""
    if type(value) is Unreadable:
        return value
    if isinstance(value, list | tuple) and depth < MAX_DEPTH:
        return [_change_at(item, name, change, depth + 1) for item in value]
    if not isinstance(value, Mapping):
        return value
    copy = JsonObject if type(value) is JsonObject else dict
    if name in value:
        return value if type(value[name]) is Unreadable else copy({**value, name: change(value[name])})
    for dot in re.finditer(r"\.", name):
        key = name[: dot.start()]
        if key in value:
            changed = _change_at(value[key], name[dot.end() :], change, depth + 1)
            value = copy({**value, key: changed})
    return value


def keeps_spelling(types: Types) -> bool:
    """Whether a declared type needs floats as they were written, as a string needs "1.10" and not "1.1"."""
    return any(not nested.is_number(without_lists(kind)) for kind in types.values())


def needs_values(table: pa.Table, types: Types) -> bool:
    """Whether a table parsed from JSON has lost what a declared type keeps: 1 from 1.0, or a missing key from null."""
    rows = pa.struct(table.schema)
    for name, kind in types.items():
        path = nested.find(rows, name)
        leaf = without_lists(kind)
        if path and not nested.is_number(leaf):
            found = without_lists(nested.type_at(rows, path))
            if not kinds.is_null(found) and (leaf == JSON or kinds.is_floating(found) or kinds.is_struct(found)):
                return True
    return False


def on_table(table: pa.Table, types: Types) -> pa.Table:
    """The table with its declared fields cast. A text column that is declared as JSON holds JSON text already."""
    try:
        return _on_table(table, types)
    except InputError as error:
        raise with_row(error, len(table), lambda count: _on_table(table.slice(0, count), types)) from None


def _on_table(table: pa.Table, types: Types) -> pa.Table:
    """Casts each declared field of a table, at the top level or nested."""
    for name, kind in types.items():
        names = table.column_names
        for position, column in enumerate(names):
            if name == column or (name not in names and name.startswith(f"{column}.")):
                array = canonical(table.column(position).combine_chunks(), (column,))
                path = () if name == column else nested.find(array.type, name[len(column) + 1 :])
                if path is not None:
                    table = table.set_column(position, column, _cast_inside(array, path, kind, name))
    return table


def _cast_inside(array: pa.Array, path: Path, kind: pa.DataType, field: str) -> pa.Array:
    """The array with its nested field at `path` cast to the type."""
    if not path:
        return _cast(array, kind, field)
    if kinds.is_list(array.type):
        lengths, items = split_list(array)
        return join_list(lengths, _cast_inside(items, path, kind, field), null_mask(array))
    children = nested.children_of(array)
    children[path[0]] = _cast_inside(children[path[0]], path[1:], kind, field)
    return join_struct(children, len(array), null_mask(array))


def _cast(array: pa.Array, kind: pa.DataType, field: str) -> pa.Array:
    """A column cast to its declared type. A value that does not fit raises `InputError`."""
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), _stored_type(kind))
    if kinds.is_list(kind) and kinds.is_list(array.type):
        lengths, items = split_list(array)
        return join_list(lengths, _cast(items, kind.value_type, field), null_mask(array))
    numbers = kinds.is_list(kind) and nested.is_number(without_lists(kind))
    if numbers and nested.is_tensor(array.type) and array.type[1].name == VALUES:
        shapes, values = array.flatten()
        children = {SHAPE: shapes, VALUES: _cast(values, pa.list_(without_lists(kind)), field)}
        return join_struct(children, len(array), null_mask(array))
    if (quick := _quick_cast(array, kind)) is not None:
        return quick
    values = to_values(array)
    if kind == JSON and kinds.is_string(array.type):
        values = [JsonText.checked(value, field) for value in values]
    values = [convert(value, kind, field, whole=True) for value in values]
    return pa.array(values, _stored_type(kind, wide=True)).cast(_stored_type(kind))


def _quick_cast(array: pa.Array, kind: pa.DataType) -> pa.Array | None:
    """Arrow's cast of the column, or None where that might differ from converting each value in Python."""
    try:
        if kinds.is_string(array.type) and (kinds.is_integer(kind) or kinds.is_floating(kind)):
            array = pc.if_else(pc.equal(array, ""), None, array)
            plain = _PLAIN_INTEGER if kinds.is_integer(kind) else _PLAIN_FLOAT
            if pc.match_substring_regex(array, plain).false_count:
                return None
            if kinds.is_integer(kind):
                return array.cast(kind)
            array = array.cast(pa.float64())
            if pc.is_inf(array).true_count:
                return None
        source = array.type
        if kinds.is_floating(kind) and (kinds.is_integer(source) or kinds.is_floating(source)):
            wide = array.cast(pa.float64(), safe=False)
            result = wide.cast(kind, safe=False)
            return result if pc.is_inf(result.cast(pa.float64())).true_count == pc.is_inf(wide).true_count else None
        if kinds.is_integer(source) and (kinds.is_integer(kind) or kinds.is_string(kind)):
            return array.cast(kind)
        if {source, kind} == {pa.string(), pa.binary()}:
            return array.cast(kind)
    except pa.ArrowException:
        pass
    return None


def _stored_type(kind: pa.DataType, wide: bool = False) -> pa.DataType:
    """The Arrow type that stores a declared type: text for JSON, and if `wide` float64 for any float."""
    if kinds.is_list(kind):
        return pa.list_(_stored_type(kind.value_type, wide))
    if kind == JSON:
        return pa.string()
    return pa.float64() if wide and kinds.is_floating(kind) else kind
