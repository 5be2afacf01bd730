"""A worker's share of a conversion: reading a task, and storing it a segment at a time.

A segment is the unit of finished work. Most tasks are one segment. A file that cannot be entered in the middle, such as
a gzip, has many: several workers then read all of it, and each stores its own segments.
"""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from streamshard.errors import SettingsError
from streamshard.format import summary
from streamshard.format.field_groups import FieldGroup
from streamshard.format.indexing import Indexing
from streamshard.format.schema import concat
from streamshard.format.summary import Summary
from streamshard.inputs.interface import BadRow, Chunk
from streamshard.inputs.listed.row_values import check_linked_files
from streamshard.inputs.options import CHUNK_BYTES
from streamshard.inputs.splitting import Reader, Task
from streamshard.order.hashing import key_of
from streamshard.storage.store import Store
from streamshard.writing import skipped, sparse_structs
from streamshard.writing.agreement import without_tokens
from streamshard.writing.audio_length import default_length
from streamshard.writing.groups import lacking
from streamshard.writing.in_place import Staying, check_unchanged, staying_fields
from streamshard.writing.journal import Segment
from streamshard.writing.pipeline import Pipeline
from streamshard.writing.reading import ReadChunk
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
    segment_bytes: int
    skip: bool
    seed: int = 0
    groups: tuple[FieldGroup, ...] = ()
    staying: Staying | None = None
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
    """A job has stored segment `number` of its task."""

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
    segment = _SegmentWriter(setup, job)
    chunks = bytes_read = 0
    try:
        for position, (name, slice) in enumerate(job.task.slices):
            reader = setup.readers[name]
            segment.parsed = reader.parsed
            for count, chunk in enumerate(setup.pipeline.chunks(reader.read, slice, segment)):
                if chunk:
                    samples = segment.add(chunk, key_of(setup.seed, job.number, position, count))
                    yield Advanced(job.number, bytes_read + chunk.done, samples)
                # A slice's first chunk does not count, so that many small files make one segment.
                if count > 0:
                    chunks += 1
                if chunks * CHUNK_BYTES // setup.segment_bytes > segment.number:
                    yield from segment.finish(last=False)
                    if segment.number + 1 >= job.wanted.stop:
                        return
                    segment.begin(segment.number + 1)
            bytes_read += slice.size
        yield from segment.finish(last=True)
    except Exception as error:
        unfinished = next(number for number in job.wanted if number >= segment.number and number not in job.done)
        yield Failed(job.number, unfinished, job.wanted.step, error)


class _SegmentWriter:
    """The `Sink` of a job. It writes one segment after another, and passes over those that are not the job's."""

    def __init__(self, setup: Setup, job: ConversionJob) -> None:
        self._setup = setup
        self._job = job
        self._samples = 0
        self.parsed = False  # Whether the floats that come next were parsed from text.
        self.begin(0)

    def begin(self, number: int) -> None:
        """Starts segment `number`. Its rows are wanted only if it is this job's and not finished already."""
        setup = self._setup
        self.number = number
        self.wants_rows = number in self._job.wanted and number not in self._job.done
        self._fields: dict[str, None] = {}
        self._skipped: list[bytes] = []
        self._spelling = 0
        self._shards = ShardWriter(
            setup.store,
            self._job.name,
            setup.indexing,
            self._job.types,
            length_required=setup.length_required,
            block_size=setup.block_size,
            shard_size=setup.shard_size,
            declared=tuple(setup.pipeline.stored.types),
            groups=setup.groups,
            staying=setup.staying,
        )

    @property
    def types(self) -> Summary:
        return self._shards.types

    def add(self, chunk: ReadChunk, seed: int) -> int:
        """Puts a chunk through the pipeline, and returns how many samples it became."""
        before = self._samples
        self._fields.update(dict.fromkeys(self._setup.pipeline.process(chunk, seed, self)))
        return self._samples - before

    def store(self, chunk: Chunk, table: pa.Table, spelling: int) -> None:
        """Checks the samples made from a chunk, and adds them to the segment's shards."""
        rows = concat(list(as_rows(table)))
        check_linked_files(rows)
        if chunk.placed and len(rows):
            pipeline = self._setup.pipeline
            staying = list(filter(pipeline.stored.wants, self._setup.groups[0].fields))
            check_unchanged(
                chunk.placed, rows, staying, compare=bool(pipeline.uses_python_values or pipeline.stored.types)
            )
        # A table's own structs have the keys of its schema, however few of them hold values.
        had_keys = chunk.objects or self._setup.pipeline.uses_python_values or isinstance(chunk.table, list)
        fill = sparse_structs.count(rows, with_top=chunk.objects) if had_keys else None
        self._shards.add(rows, self.parsed, fill, chunk.placed, chunk.wide_types)
        self._samples += len(table)
        self._spelling += spelling

    def reject(self, bad_row: BadRow) -> None:
        """Raises a bad row's error, or under `skip` keeps it for the report."""
        if not self.wants_rows:
            return
        if not self._setup.skip:
            raise bad_row.error
        self._skipped.append(skipped.entry(bad_row.error, bad_row.record))

    def finish(self, last: bool) -> Iterator[Finished]:
        """Stores the segment's last shard and its skipped records, and yields its `Finished` event."""
        if not self.wants_rows:
            return
        if self._skipped:
            self._setup.store.write(skipped.name_of(self._job.name, self.number), b"".join(self._skipped))
        written = tuple(self._shards.finish())
        segment = Segment(written, self.types, tuple(self._fields), len(self._skipped), last, spelling=self._spelling)
        yield Finished(self._job.number, self.number, segment)


@dataclass
class _Probe:
    """A `Sink` that notes the first samples and their types, and stores nothing."""

    setup: Setup
    types: Summary
    found: list[pa.Array] = field(default_factory=list)
    wants_rows: bool = True
    staying: set[str] = field(default_factory=set)  # The fields that these would leave in place.

    def store(self, chunk: Chunk, table: pa.Table, spelling: int) -> None:
        """Notes these samples and their types. Refuses them if they lack a field that an append needs."""
        setup = self.setup
        rows = concat(list(as_rows(table)))
        if len(rows) and (reason := lacking(rows.type, setup.groups)):
            raise SettingsError(f"Cannot append to {setup.store.url}: {reason}")
        if len(rows) and (absent := [name for name in setup.required if name not in table.column_names]):
            raise without_tokens(absent[0], f"append to {setup.store.url}")
        self.types = summary.merge(self.types, summary.summarize_types(rows))
        if chunk.wide_types:
            self.types = summary.merge(self.types, chunk.wide_types)
        if chunk.placed and len(rows):
            self.staying.update(staying_fields(chunk.placed, rows))
        self.found.append(rows)

    def reject(self, bad_row: BadRow) -> None:
        if not self.setup.skip:
            raise bad_row.error


def probe(setup: Setup, task: Task, types: Summary) -> Segment | None:
    """The types and the default length field of a task's first samples, if it has any. Bad records wait for later.

    Its `fields` are those to leave in place.
    """
    sink = _Probe(setup, types)
    for chunk in _probed_chunks(setup, task, sink):
        setup.pipeline.process(chunk, setup.seed, sink)
        if sink.found and (sink.staying or not setup.staying):
            length = None
            if setup.indexing.length is None:
                length = default_length(concat(sink.found), setup.pipeline.stored.fields.drop)
            return Segment((), sink.types, tuple(sorted(sink.staying)), 0, True, length)
    return None


def _probed_chunks(setup: Setup, task: Task, sink: _Probe) -> Iterator[ReadChunk]:
    """A task's chunks. Where samples are costly to make, the first few of each chunk come by themselves."""
    pipeline = setup.pipeline
    # The first few rows may all be skipped, or be dropped by a transform, and then the rest are needed.
    row_limits: list[int | None] = [] if setup.skip else [_PROBED]
    if setup.skip or pipeline.transforms:
        row_limits.append(None)
    for row_limit, (name, slice) in itertools.product(row_limits, task.slices):
        for chunk in filter(None, pipeline.chunks(setup.readers[name].read, slice, sink, row_limit)):
            if pipeline.transforms or pipeline.tokens.tokenizer:
                yield replace(chunk, table=chunk.table[: min(_PROBED, len(chunk.table))])
                yield _rows_from(chunk, _PROBED)
            else:
                yield chunk


def _rows_from(chunk: ReadChunk, first: int) -> ReadChunk:
    """The chunk without its rows before `first`."""
    file_of = chunk.file_of
    return replace(
        chunk,
        table=chunk.table[first:],
        line_of=lambda row: chunk.line_of(row + first),
        file_of=(lambda row: file_of(row + first)) if file_of else None,
        placed=chunk.placed and chunk.placed.take(range(first, len(chunk.table))),
    )


def _picklable(error: BaseException | None) -> BaseException | None:
    """The error, or a RuntimeError with its repr if it cannot be sent to another process."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))
    return error


def _failed(task: int, number: int, stride: int, error: Exception, cause: BaseException | None) -> Failed:
    """Rebuilds a pickled `Failed` event, with its error's cause, which pickling would drop."""
    error.__cause__ = cause
    return Failed(task, number, stride, error)
