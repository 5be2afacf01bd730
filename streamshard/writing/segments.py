"""A worker's part of a conversion: reading a task, and storing it a segment at a time.

A segment is the unit of finished work. Most tasks are one segment. A file that cannot be entered in the middle, such as
a gzip, has many: several workers then read all of it, and each stores its own segments.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format import summary
from streamshard.format.field_groups import FieldGroup
from streamshard.format.indexing import Indexing
from streamshard.format.schema import concat
from streamshard.format.summary import Summary
from streamshard.inputs.interface import CHUNK_BYTES, Chunk
from streamshard.inputs.listed.linked import check_linked_files
from streamshard.inputs.splitting import Reader, Task
from streamshard.order.hashing import key_of
from streamshard.storage.store import Store
from streamshard.writing import skipped, sparse_structs
from streamshard.writing.agreement import without_tokens
from streamshard.writing.audio_length import default_length
from streamshard.writing.groups import lacking
from streamshard.writing.journal import Segment
from streamshard.writing.pipeline import Pipeline
from streamshard.writing.shards import ShardWriter, as_rows

_PROBED = 32  # Samples that go through a transform to show what it makes.


@dataclass(frozen=True)
class Setup:
    """What all jobs of a conversion share. The fields in its repr are those that decide the result."""

    readers: Mapping[str, Reader] = field(repr=False)
    store: Store = field(repr=False)
    pipeline: Pipeline
    indexing: Indexing
    length_required: bool
    block_size: int
    shard_size: int
    part_bytes: int
    skip: bool
    seed: int = 0
    groups: tuple[FieldGroup, ...] = ()
    required: tuple[str, ...] = field(default=(), repr=False)  # The fields of tokens that an append must bring.
    max_skipped: float = field(default=1, repr=False)  # The share of bad records beyond which nothing is published.


@dataclass(frozen=True)
class ConversionJob:
    """The segments of a task whose numbers are in `wanted` and not in `done`. `types` are those of earlier samples."""

    number: int
    name: str
    task: Task
    types: Summary
    wanted: range
    done: frozenset[int] = frozenset()


@dataclass(frozen=True)
class Advanced:
    """A job has `read` this many bytes of its task, and has stored so many more `samples`."""

    task: int
    read: int
    samples: int


@dataclass(frozen=True)
class Finished:
    task: int
    number: int
    segment: Segment


@dataclass(frozen=True)
class Failed:
    """The job ends without this segment. Its next would have been `stride` later."""

    task: int
    number: int
    stride: int
    error: Exception

    def __reduce__(self) -> tuple[Any, ...]:
        return _failed, (self.task, self.number, self.stride, _picklable(self.error), _picklable(self.error.__cause__))


Event = Advanced | Finished | Failed


def work(setup: Setup, job: ConversionJob) -> Iterator[Event]:
    """Does a job, and yields what happens. An error becomes the last event."""
    reader = _JobReader(setup, job)
    try:
        yield from reader.run()
    except Exception as error:
        later = job.wanted[max(0, -((job.wanted.start - reader.number) // job.wanted.step)) :]
        yield Failed(job.number, next(one for one in later if one not in job.done), job.wanted.step, error)


class _JobReader:
    def __init__(self, setup: Setup, job: ConversionJob) -> None:
        self.setup, self.job = setup, job
        self._begin(0)

    def run(self) -> Iterator[Event]:
        setup, job = self.setup, self.job
        request = replace(
            setup.pipeline.needed,
            reject=self._reject,
            skipping=lambda: not self.wanted,
            known=lambda: self.shards.types,
        )
        chunks = read = 0
        for position, (name, part) in enumerate(job.task.parts):
            self.parsed = setup.readers[name].parsed
            for count, chunk in enumerate(setup.pipeline.chunks(setup.readers[name].read, part, request)):
                if self.wanted:
                    self.samples, key = 0, key_of(setup.seed, job.number, position, count)
                    store = functools.partial(self._store, chunk)
                    self.fields.update(dict.fromkeys(setup.pipeline.run(chunk, request, key, store)))
                    yield Advanced(job.number, read + chunk.done, self.samples)
                # A part's first chunk does not count, so that many small files make one segment.
                chunks += count > 0
                if chunks * CHUNK_BYTES // (2 * setup.part_bytes) > self.number:
                    yield from self._end(last=False)
                    if self.number + 1 >= job.wanted.stop:
                        return
                    self._begin(self.number + 1)
            read += part.size
        yield from self._end(last=True)

    def _begin(self, number: int) -> None:
        setup = self.setup
        self.number, self.wanted = number, number in self.job.wanted and number not in self.job.done
        self.fields: dict[str, None] = {}
        self.skipped: list[bytes] = []
        self.spelling = 0
        self.shards = ShardWriter(
            setup.store,
            self.job.name,
            setup.indexing,
            self.job.types,
            length_required=setup.length_required,
            block_size=setup.block_size,
            shard_size=setup.shard_size,
            declared=tuple(setup.pipeline.stored.options.types),
            groups=setup.groups,
        )

    def _store(self, chunk: Chunk, table: pa.Table, spelling: int) -> None:
        rows = concat(list(as_rows(table)))
        check_linked_files(rows)
        # A table's own structs have the keys of its schema, however few of them hold values.
        had_keys = chunk.objects or self.setup.pipeline.by_sample or isinstance(chunk.table, list)
        self.shards.add(rows, self.parsed, sparse_structs.count(rows, with_top=chunk.objects) if had_keys else None)
        self.samples += len(table)
        self.spelling += spelling

    def _reject(self, error: InputError, record: object) -> None:
        if self.wanted and not self.setup.skip:
            raise error
        if self.wanted:
            self.skipped.append(skipped.entry(error, record))

    def _end(self, last: bool) -> Iterator[Finished]:
        if self.wanted:
            if self.skipped:
                self.setup.store.write(skipped.name_of(self.job.name, self.number), b"".join(self.skipped))
            written = tuple(self.shards.finish())
            segment = Segment(
                written, self.shards.types, tuple(self.fields), len(self.skipped), last, spelling=self.spelling
            )
            yield Finished(self.job.number, self.number, segment)


def probe(setup: Setup, task: Task, types: Summary) -> Segment | None:
    """The types and the default length field of a task's first samples, if it has any. Bad records wait for later."""
    pipeline, found = setup.pipeline, list[pa.Array]()

    def note(table: pa.Table, spelling: int) -> None:
        nonlocal types
        rows = concat(list(as_rows(table)))
        if len(rows) and (reason := lacking(rows.type, setup.groups)):
            raise SettingsError(f"Cannot append to {setup.store.url}: {reason}")
        if len(rows) and (absent := [name for name in setup.required if name not in table.column_names]):
            raise without_tokens(absent[0], f"append to {setup.store.url}")
        types = summary.merge(types, summary.summarize_types(rows))
        found.append(rows)

    def reject(error: InputError, record: object) -> None:
        if not setup.skip:
            raise error

    request = replace(pipeline.needed, reject=reject, known=lambda: types)
    # When bad samples are skipped, the first few may all be bad, and the rest are needed. So too if they are dropped.
    for enough in [None] if setup.skip else [_PROBED, None] if pipeline.transforms else [_PROBED]:
        request = replace(request, enough=enough)
        for name, part in task.parts:
            for chunk in pipeline.chunks(setup.readers[name].read, part, request):
                for some in _first_few(chunk) if pipeline.transforms or pipeline.tokens.tokenizer else [chunk]:
                    pipeline.run(some, request, setup.seed, note)
                    if found:
                        is_open = setup.indexing.length is None
                        length = default_length(concat(found), pipeline.stored.drop) if is_open else None
                        return Segment((), types, (), 0, True, length)
    return None


def _first_few(chunk: Chunk) -> Iterator[Chunk]:
    yield replace(chunk, table=chunk.table[: min(_PROBED, len(chunk.table))])
    file_of = chunk.file_of
    yield replace(
        chunk,
        table=chunk.table[_PROBED:],
        line_of=lambda row: chunk.line_of(row + _PROBED),
        file_of=(lambda row: file_of(row + _PROBED)) if file_of else None,
    )


def _picklable(error: BaseException | None) -> BaseException | None:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return error


def _failed(task: int, number: int, stride: int, error: Exception, cause: BaseException | None) -> Failed:
    error.__cause__ = cause
    return Failed(task, number, stride, error)
