"""Samples from Python: a map-style dataset, which the workers index, or any iterable, which is sent to them."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from streamshard.errors import InputError
from streamshard.format.snapshot import snapshot
from streamshard.inputs.files import File
from streamshard.inputs.parts import Chunk, Part, Request
from streamshard.inputs.tasks import TASKS, Inputs, Reader, Task

_NAME = "python"
_NO_FILE = File("", "", 0)
_FIRST_TASK = 256  # Samples. Later tasks of an iterable grow, since its length is unknown.
_TASK_BYTES = 64 << 20
_CHUNK_SAMPLES = 16_384


def is_map_style(inputs: object) -> bool:
    # torch's IterableDataset inherits a __getitem__ that only raises.
    streams = any(kind.__name__ == "IterableDataset" for kind in type(inputs).__mro__)
    return (
        hasattr(inputs, "__len__")
        and hasattr(inputs, "__getitem__")
        and not streams
        and not isinstance(inputs, Mapping)
    )


def of_dataset(dataset: Any) -> Inputs:
    count = len(dataset)
    step = max(_FIRST_TASK, -(-count // TASKS))
    spans = [(start, min(start + step, count)) for start in range(0, count, step)]
    tasks = [Task(((_NAME, Part(_NO_FILE, start, stop, stop - start)),)) for start, stop in spans]
    return Inputs(tasks, {_NAME: Reader(functools.partial(_read_dataset, dataset), False)}, count)


def of_iterable(samples: Iterable[Any]) -> Inputs:
    return Inputs(_tasks(iter(samples)), {_NAME: Reader(_read_sent, False)}, 0)


def _tasks(samples: Iterator[Any]) -> Iterator[Task]:
    start = 0
    while some := _take(samples, max(_FIRST_TASK, start // 4), _TASK_BYTES):
        yield Task(((_NAME, Part(_NO_FILE, start, start + len(some), len(some), some)),))
        start += len(some)


def _take(samples: Iterator[Any], most: int, most_bytes: int) -> list[Any]:
    """Copies, since a generator may fill the same buffer again."""
    taken, total = [], 0
    for sample in samples:
        copy, size, _ = snapshot(sample)
        taken.append(tuple(copy) if type(sample) is tuple else sample if isinstance(sample, tuple) else copy)
        total += size
        if len(taken) == most or total >= most_bytes:
            break
    return taken


def _read_dataset(dataset: Any, part: Part, request: Request) -> Iterator[Chunk]:
    def samples() -> Iterator[Any]:
        for position in range(part.start, part.stop):
            try:
                yield dataset[position]
            except Exception as error:
                failure = InputError(f"the dataset raised {error!r}.", line=position, unit="sample")
                failure.__cause__ = error
                yield failure

    return _chunks(samples(), part, request)


def _read_sent(part: Part, request: Request) -> Iterator[Chunk]:
    return _chunks(iter(part.detail), part, request)


def _chunks(samples: Iterator[Any], part: Part, request: Request) -> Iterator[Chunk]:
    done = 0
    # The first chunk is small, because the default length field is chosen from it before the work begins.
    while some := _take(samples, _CHUNK_SAMPLES if done or part.start else 32, request.chunk_bytes):
        rows = [row for row, sample in enumerate(some) if not isinstance(sample, InputError)]
        for sample in some:
            if isinstance(sample, InputError):
                request.reject(sample, b"")
        places = [part.start + done + row for row in rows]
        done += len(some)
        yield Chunk([some[row] for row in rows], "", places.__getitem__, "sample", (), done)
