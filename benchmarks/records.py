"""A sample as one byte string, for the peers that store nothing else. No encoding is cheaper to take apart."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.workloads import Workload

_HEAD = struct.Struct("<qq")
_TYPES = {"tokens": np.uint16, "x": np.float32}


def encoded(workload: Workload) -> Iterator[bytes]:
    for table in workload.tables():
        heads = map(_HEAD.pack, table["id"].to_pylist(), table["label"].to_pylist())
        for head, value in zip(heads, table[workload.field], strict=True):
            yield head + (value.as_py() if pa.types.is_binary(value.type) else value.values.to_numpy().tobytes())


def decode(field: str, record: bytes) -> dict[str, Any]:
    sample_id, label = _HEAD.unpack_from(record)
    value = record[_HEAD.size :] if field == "data" else np.frombuffer(record, _TYPES[field], offset=_HEAD.size)
    return {"id": sample_id, "label": label, field: value}
