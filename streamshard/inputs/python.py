"""Samples from Python: a map-style dataset, which the workers index, or any iterable, which is sent to them."""

from __future__ import annotations

import functools
import io
import itertools
import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from streamshard.errors import CorruptDataError, InputError, StorageError
from streamshard.format.snapshot import snapshot
from streamshard.format.values import is_torch_tensor
from streamshard.inputs.files import File
from streamshard.inputs.interface import BadRow, Chunk, Item, Slice
from streamshard.inputs.options import Options
from streamshard.inputs.splitting import TASKS, Inputs, Reader, Task
from streamshard.order.hashing import key_of
from streamshard.seeding import seeded

_NAME = "python"
_NO_FILE = File("", "", 0)
_FIRST_TASK = 256  # Samples. Later tasks of an iterable grow, since its length is unknown.
_TASK_BYTES = 64 << 20
_CHUNK_SAMPLES = 16_384
_FETCHED_AT_ONCE = 32


class _Held(NamedTuple):
    """A copy of a sample, since its maker may fill the same object again, and about its size."""

    value: Any
    size: int
    pickled: bool = False

    def sample(self) -> Any:
        """A fresh copy of the sample that is held."""
        return pickle.loads(self.value) if self.pickled else _copied(self.value).value


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickles a torch tensor as a snapshot of its values, and anything else as usual."""
        # A row of a tensor would take the whole tensor along.
        return snapshot(value)[0].__reduce_ex__(4) if is_torch_tensor(value) else NotImplemented


def is_map_style(inputs: object) -> bool:
    """Whether the inputs are a dataset that is read by index, with `len()` and `[]`."""
    # torch's IterableDataset inherits a __getitem__ that only raises.
    streams = any(kind.__name__ == "IterableDataset" for kind in type(inputs).__mro__)
    return (
        hasattr(inputs, "__len__")
        and hasattr(inputs, "__getitem__")
        and not streams
        and not isinstance(inputs, Mapping)
    )


def of_dataset(dataset: Any, limit: int | None = None) -> Inputs:
    """The tasks that read a map-style dataset, or its first `limit` samples, in ranges of indices."""
    count = len(dataset) if limit is None else min(len(dataset), limit)
    step = max(_FIRST_TASK, -(-count // TASKS))
    spans = [(start, min(start + step, count)) for start in range(0, count, step)]
    tasks = [Task(((_NAME, Slice(_NO_FILE, start, stop, stop - start)),)) for start, stop in spans]
    return Inputs(tasks, {_NAME: Reader(functools.partial(_read_dataset, dataset), False)}, count)


def of_iterable(samples: Iterable[Any]) -> Inputs:
    """The tasks for an iterable of samples, which are made as it is read."""
    return Inputs(_tasks(map(_pickled, samples)), {_NAME: Reader(_read_sent, False)}, 0)


def _tasks(samples: Iterator[_Held]) -> Iterator[Task]:
    """Gathers an iterable's samples into tasks, which grow as the iterable goes on."""
    start = 0
    while some := _take(samples, max(_FIRST_TASK, start // 4), _TASK_BYTES):
        yield Task(((_NAME, Slice(_NO_FILE, start, start + len(some), len(some), some)),))
        start += len(some)


def _pickled(sample: Any) -> _Held:
    """Holds a sample as a pickle, or as a copy if it cannot be pickled."""
    try:
        _Pickler(buffer := io.BytesIO(), 4).dump(sample)
    except Exception:
        return _copied(sample)
    return _Held(buffer.getvalue(), 200 + buffer.tell(), True)


def _copied(sample: Any, least: int = 0) -> _Held:
    """Holds a copy of a sample, whose size counts as at least `least` bytes."""
    copy, size, _ = snapshot(sample)
    if isinstance(sample, tuple):
        copy = getattr(sample, "_make", tuple)(copy)
    return _Held(copy, max(size, least))


def _take(samples: Iterator[_Held], most: int, most_bytes: int) -> list[_Held]:
    """The next samples, until there are `most` of them or they have `most_bytes`."""
    taken, total = [], 0
    for sample in samples:
        taken.append(sample)
        total += sample.size
        if len(taken) == most or total >= most_bytes:
            break
    return taken


def _read_dataset(dataset: Any, slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of a map-style dataset's samples with the slice's indices."""

    def samples() -> Iterator[_Held]:
        for start in range(slice.start, slice.stop, _FETCHED_AT_ONCE):
            fetched = _fetched(dataset, range(start, min(start + _FETCHED_AT_ONCE, slice.stop)))
            first = next(fetched)
            # Only a pickle shows the size of an object such as a decoded image.
            usual = _pickled(first).size
            yield from (_copied(sample, usual) for sample in itertools.chain([first], fetched))

    return _chunks(samples(), slice, options)


def _fetched(dataset: Any, positions: range) -> Iterator[Any]:
    """Each sample, or the error that stands for it."""
    try:
        together = dataset.__getitems__(list(positions))
    except Exception:
        together = None
    if isinstance(together, list) and len(together) == len(positions):
        yield from together
        return
    for position in positions:
        try:
            yield dataset[position]
        except (StorageError, CorruptDataError):
            raise  # A fault of the storage is no bad record to skip.
        except Exception as error:
            failure = InputError(f"the dataset raised {error!r}.", line=position, unit="sample")
            failure.__cause__ = error
            yield failure


def _read_sent(slice: Slice, options: Options) -> Iterator[Item]:
    """Yields the chunks of the samples that were sent to the worker inside the slice."""
    return _chunks((_Held(held.sample(), held.size) for held in slice.detail), slice, options)


def _chunks(samples: Iterator[_Held], slice: Slice, options: Options) -> Iterator[Item]:
    """Gathers a slice's samples into chunks. Each chunk is fetched under a random seed of its own."""
    done = 0
    while done < slice.size:
        # Forked workers would all draw the same numbers for a dataset that augments its samples.
        with seeded(key_of(slice.start + done)):
            # The first chunk is small, because the default length field is chosen from it before the work begins.
            most = _CHUNK_SAMPLES if done or slice.start else 32
            some = [held.value for held in _take(samples, most, options.chunk_bytes)]
        rows = [row for row, sample in enumerate(some) if not isinstance(sample, InputError)]
        for sample in some:
            if isinstance(sample, InputError):
                yield BadRow(sample, b"")
        places = [slice.start + done + row for row in rows]
        done += len(some)
        yield Chunk([some[row] for row in rows], "", places.__getitem__, "sample", (), done)
