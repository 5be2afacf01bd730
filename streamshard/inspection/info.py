"""What `streamshard info` says about a stored dataset, as values that strict JSON can hold."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from streamshard.format import moments
from streamshard.format.nested import VALUES, Path, is_record, is_tensor, numpy_type
from streamshard.format.numbers import innermost
from streamshard.format.schema import BIG_INTEGER
from streamshard.format.summary import Summary, stacks
from streamshard.inspection import counting
from streamshard.order.settings import NEWEST_ORDER
from streamshard.source.stored_dataset import StoredDataset
from streamshard.storage import input_folders


def facts_of(stored: StoredDataset) -> dict[str, Any]:
    """What `streamshard info --json` prints."""
    contents = stored.manifest
    summary = contents.summary
    raw_bytes = int(contents.all_raw_sizes.sum()) - contents.bytes_in_place
    in_blocks = sum(int(file.blocks["size"].sum()) for file in contents.files if not file.inputs)
    return {
        "samples": contents.samples,
        "shards": len(contents.shards),
        "blocks": len(contents.blocks),
        "bytes": contents.stored_bytes,
        "raw_bytes": raw_bytes,
        "compression": raw_bytes / in_blocks if contents.samples else None,
        "fingerprint": contents.fingerprint,
        "order": NEWEST_ORDER,
        "schema": {field.name: _type_name(field.type) for field in summary.type},
        "fields": [one for top in summary.type for one in _fields(summary, top.type, (top.name,), top.name)],
        "length": contents.indexing.length,
        "length_scale": contents.indexing.length_scale,
        "further_lengths": list(contents.indexing.further_lengths),
        "unscaled": list(contents.indexing.unscaled),
        "index": list(contents.index_fields),
        "groups": [
            {
                "fields": list(group.fields),
                "index": list(group.index),
                "added": group.added,
                "bytes": sum(one.groups[number].size for one in contents.shards),
            }
            for number, group in enumerate(contents.groups)
        ],
        **({"in_place": _in_place(stored)} if contents.input_folders else {}),
        **({"limit": contents.limit} if contents.limit else {}),
        "tokenizer": dataclasses.asdict(contents.tokenizer) if contents.tokenizer else None,
        "classes": list(contents.classes),
        "lengths": counting.count_lengths(stored) if contents.samples else None,
        "counts": counting.count_classes(stored) if contents.samples else {},
        "stats": {
            ".".join(path): {**_figures(one.stats), "overall": _figures(moments.pooled(one.stats))}
            for path, one in summary.fields.items()
            if one.stats is not None
        },
    }


def _in_place(stored: StoredDataset) -> dict[str, Any]:
    """Which fields stay in the input files, the folder of those, and their bytes there."""
    contents = stored.manifest
    folder = input_folders.holding_all(stored.store.location, contents.input_folders)
    return {"fields": list(contents.groups[0].fields), "inputs": str(folder), "bytes": contents.bytes_in_place}


def _fields(summary: Summary, kind: pa.DataType, path: Path, name: str) -> Iterator[dict[str, Any]]:
    """The innermost fields, with [] in a name where the way leads through a list."""
    inner = kind
    lists = ""
    while pa.types.is_list(inner):
        inner = inner.value_type
        lists += "[]"
    if is_record(inner) and inner.num_fields:
        for field in inner:
            yield from _fields(summary, field.type, (*path, field.name), f"{name}{lists}.{field.name}")
        return
    known = summary.fields.get(path)
    nulls = None if known is None else summary.samples - known.present
    if known is not None and known.present and stacks(kind, known):
        shape = [[low, high] for low, high in zip(known.smallest, known.largest, strict=True)]
        yield {"name": name, "type": _number_name(kind), "shape": shape, "nulls": nulls}
    else:
        yield {"name": name, "type": _type_name(kind), "shape": None, "nulls": nulls}


def _number_name(kind: pa.DataType) -> str:
    """The name of the type of an array's numbers."""
    return kind[1].name[1:] if is_tensor(kind) and kind[1].name != VALUES else _type_name(innermost(kind))


def _type_name(kind: pa.DataType) -> str:
    """A type as `info` spells it, such as list<int32>."""
    if is_tensor(kind):
        return f"array<{_number_name(kind)}>"
    if is_record(kind):
        return f"struct<{', '.join(f'{field.name}: {_type_name(field.type)}' for field in kind)}>"
    if pa.types.is_map(kind):
        return f"map<{_type_name(kind.key_type)}, {_type_name(kind.item_type)}>"
    if pa.types.is_list(kind):
        return f"list<{_type_name(kind.value_type)}>"
    if pa.types.is_floating(kind):
        return numpy_type(kind).name
    return {pa.binary(): "bytes", BIG_INTEGER: "big integer"}.get(kind, str(kind))


def _figures(stats: moments.Stats) -> dict[str, Any]:
    """A field's count, mean, std, min and max as JSON values, with None for what is not finite."""

    def plain(values: ArrayLike) -> Any:
        return np.where(np.isfinite(values) & (stats.count > 0), values, np.array(None)).tolist()

    measures = {name: plain(getattr(stats, name)) for name in ("mean", "std", "min", "max")}
    return {"count": stats.count.astype(np.int64).tolist(), **measures}
