"""The record of finished work, from which a conversion that was stopped goes on.

It lies beside the shards, in a folder that readers never look at. A record's name is a digest of the options and of its
input, so one that no longer applies is simply not found. A function of the user's is the exception: it may read the
environment or a file, so nothing shows whether it has changed, and the user decides with `resume`.

That folder, `unfinished/`, has these files:

- `TASK-N.pb` and `.jsonl`: a finished `Segment` with its CRC-32, and its skipped records.
- `TASK.FIRST-END.rows`: what a function of `add_fields` gave for these ids, as an Arrow IPC stream and its CRC-32.
- `RUN.published`: 16 bytes that identify the manifest about to be written, the result as JSON, and a CRC-32.
- `RUN.running`: empty, for an append or an overwrite that began in a folder with no dataset.
- `OWNER.SHARD.claim`: empty, written before the shard and removed after the manifest, so that `clean` spares the shard.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import pickle
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from streamshard._proto import format_pb2, journal_pb2
from streamshard.errors import CorruptDataError, NotFoundError, SettingsError, StorageError
from streamshard.format import manifest, shard, summary
from streamshard.format.checksums import passes_checksum, with_checksum
from streamshard.format.nested import batch_of, rows_of
from streamshard.storage.local import meant_as
from streamshard.storage.store import Store
from streamshard.writing import claims
from streamshard.writing.claims import FOLDER
from streamshard.writing.clean import is_being_written, remove_unneeded
from streamshard.writing.shards import Written

_HALF = 16  # hex digits
_CHECKPOINT = re.compile(rf"{FOLDER}/([0-9a-f]+)\.(\d+)-(\d+)\.rows")
_Digests = dict[int, tuple[Any, bytes]]  # By id, each value that was hashed already and its digest.


@dataclass(frozen=True)
class Segment:
    """The unit of finished work: the shards made of a task, or of some of it. `last` ends the task."""

    written: tuple[Written, ...]
    types: summary.Summary
    fields: tuple[str, ...]
    skipped: int
    last: bool
    length: str | None = None
    spelling: int = 0

    @property
    def samples(self) -> int:
        return sum(one.summary.samples for one in self.written)


def digest(*values: Any) -> str:
    """32 hex digits for plain values, collections and dataclasses. A field that is not in its repr does not count."""
    return _digest(values, {}).hex()[:32]


def _digest(value: Any, seen: _Digests) -> bytes:
    """The SHA-256 of a value's type and content. `seen` remembers those of the containers hashed so far."""
    kind = type(value).__qualname__.encode() + b":"
    if value is None or isinstance(value, str | int | float | pa.DataType):
        return hashlib.sha256(kind + ascii(value).encode()).digest()
    if id(value) not in seen:
        # Many slices share one detail. Keeping the value alive stops another from getting its id.
        seen[id(value)] = value, hashlib.sha256(kind + _content(value, seen)).digest()
    return seen[id(value)][1]


def _content(value: Any, seen: _Digests) -> bytes:
    """The bytes that stand for a value in its hash: its items' digests, or else its pickle."""
    if isinstance(value, Set):
        return b"".join(sorted(_digest(item, seen) for item in value))
    if isinstance(value, Mapping):
        items = [side for pair in value.items() for side in pair]
    elif isinstance(value, list | tuple):
        items = list(value)
    elif dataclasses.is_dataclass(value):
        items = [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    else:
        return pickle.dumps(value)
    return b"".join(_digest(item, seen) for item in items)


def task_name(task: object, details: object = None) -> str:
    """The name of a task's work. Its first half stands for the task alone, by which `Journal.settle` finds it."""
    return digest(task)[:_HALF] + digest(details)[:_HALF]


def undecided(function: str, work: str) -> SettingsError:
    """The error that asks for `resume=`, since an earlier attempt did this `work` with the user's `function`."""
    return SettingsError(
        f"An earlier attempt {work}, and nothing shows whether {function} still gives the same values. Pass "
        "resume=True to keep that work, or resume=False to do it again."
    )


class Journal:
    """The records that were in the store when it was opened, and the writing and removing of records."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._found = store.listing() | store.listing(FOLDER)
        self._records: dict[str, list[int]] = {}
        self._checkpoints: dict[str, list[range]] = {}
        for name in self._found:
            if match := _CHECKPOINT.fullmatch(name):
                self._checkpoints.setdefault(match[1], []).append(range(int(match[2]), int(match[3])))
            folder, _, file = name.partition("/")
            task, _, number = file.removesuffix(".pb").rpartition("-")
            if folder == FOLDER and file.endswith(".pb") and number.isdigit():
                self._records.setdefault(task, []).append(int(number))

    def segments(self, task: str) -> dict[int, Segment]:
        """A task's finished segments, less any whose record is damaged or whose files are gone."""
        found = {}
        for number in self._records.get(task, ()):
            name = f"{FOLDER}/{task}-{number}"
            segment = self._read_segment(f"{name}.pb")
            if segment is None or (segment.skipped and f"{name}.jsonl" not in self._found):
                continue
            if all(self._found.get(file.name) == file.size for one in segment.written for file in one.shard.files):
                found[number] = segment
        return found

    def settle(self, names: Iterable[str], resume: bool | None, function: str) -> None:
        """Keeps or forgets the earlier work on these tasks, whatever its details. None refuses if there is any."""
        if resume:
            return
        halves = {name[:_HALF] for name in names}
        earlier = [task for task in {*self._records, *self._checkpoints} if task[:_HALF] in halves]
        if resume is None and (samples := sum(map(self._finished_samples, earlier))):
            raise undecided(function, f"finished {samples:,} samples at {self._store.url}")
        # If this attempt stops too, the next must not find the work of both.
        for task in earlier:
            self._store.remove([_checkpoint_name(task, ids) for ids in self._checkpoints.pop(task, ())])
            self._store.remove([f"{FOLDER}/{task}-{number}.pb" for number in self._records.pop(task, ())])

    def _finished_samples(self, task: str) -> int:
        """How many samples a task has saved, in finished segments or else in checkpoints."""
        return sum(one.samples for one in self.segments(task).values()) or sum(map(len, self.checkpoints(task)))

    def checkpoints(self, task: str) -> list[range]:
        """The spans of ids, in rising order, for which a task has saved the values of new fields."""
        return sorted(self._checkpoints.get(task, ()), key=lambda ids: ids.start)

    def record(self, task: str, number: int, segment: Segment) -> None:
        """Stores the record that segment `number` of this task is finished."""
        shards = [
            format_pb2.ShardIndex(shard=shard.to_message(one.shard), summary=summary.to_message(one.summary))
            for one in segment.written
        ]
        body = journal_pb2.Segment(
            last=segment.last,
            shards=shards,
            types=summary.to_message(segment.types),
            fields=segment.fields,
            skipped=segment.skipped,
            length=segment.length,
            spelling=segment.spelling,
        ).SerializeToString()
        self._store.write(f"{FOLDER}/{task}-{number}.pb", with_checksum(body))

    def announce(self, conversion: str, receipt: bytes, report: bytes) -> None:
        """Notes what is about to be published, so that a restart will not append the samples twice."""
        self._store.write(_announcement_name(conversion), with_checksum(receipt + report))

    def announced(self, conversion: str) -> tuple[bytes, bytes] | None:
        """The receipt and the report, if this conversion was stopped while it published, or just after."""
        name = _announcement_name(conversion)
        note = self._read_record(name) if name in self._found else None
        if note is None:
            return None
        return note[:16], note[16:]

    @contextlib.contextmanager
    def mark_running(self, conversion: str) -> Iterator[None]:
        """Tells a conversion that creates the dataset meanwhile that this one can still publish after it."""
        self._store.write(f"{FOLDER}/{conversion}.running", b"")
        try:
            yield
        except BaseException:
            with contextlib.suppress(StorageError):
                self._store.remove([f"{FOLDER}/{conversion}.running"])
            raise

    def clear(self, conversion: str, tasks: Collection[str], abandoned_too: bool) -> None:
        """Removes this conversion's records and, if `abandoned_too`, the work that others had left when it began.

        That is for one that has created the dataset, since no other that was to create it can publish now.
        """
        store = self._store
        owners = {*tasks, conversion}
        work = {name: owner for name in store.listing(FOLDER) if (owner := claims.owner_of(name))}
        others_may_publish = any(
            name.endswith(".running") or owner.startswith(claims.WRITER) for name, owner in work.items()
        )
        if abandoned_too and not others_may_publish:
            owners |= {owner for name, owner in work.items() if name in self._found}
        records = [name for name, owner in work.items() if owner in owners]
        shards = claims.claimed(records)
        if abandoned_too:
            remove_unneeded(store, sorted(shards), owners)
        half_written = [name for name in self._found if (meant := meant_as(name)) in shards or meant == manifest.NAME]
        store.remove([name for name in half_written if not is_being_written(store, name)])
        store.remove([name for name in records if name != _announcement_name(conversion)])
        store.remove([_announcement_name(conversion)])

    def _read_record(self, name: str) -> bytes | None:
        """A journal file's bytes without their checksum, or None if it is missing or damaged."""
        try:
            return self._store.read_checked(name, _without_checksum)
        except (NotFoundError, CorruptDataError):
            return None

    def _read_segment(self, name: str) -> Segment | None:
        """The segment in this journal file, or None if the file is missing or damaged."""
        if (body := self._read_record(name)) is None:
            return None
        message = journal_pb2.Segment.FromString(body)
        written = tuple(Written(shard.from_message(s.shard), summary.from_message(s.summary)) for s in message.shards)
        types = summary.from_message(message.types)
        length = message.length or None
        return Segment(written, types, tuple(message.fields), message.skipped, message.last, length, message.spelling)


def save_checkpoint(store: Store, task: str, first: int, rows: pa.Array) -> None:
    """Saves the new fields of the samples from id `first` on, before their shard's file can be made."""
    batch = batch_of(rows)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    store.write(_checkpoint_name(task, range(first, first + len(rows))), with_checksum(sink.getvalue().to_pybytes()))


def read_checkpoint(store: Store, task: str, ids: range) -> pa.Array:
    """The rows that were saved for these ids. A damaged checkpoint is removed, for the next attempt to make anew."""
    name = _checkpoint_name(task, ids)
    try:
        return rows_of(pa.ipc.open_stream(store.read_checked(name, _without_checksum)).read_all())
    except (NotFoundError, CorruptDataError):
        store.remove([name])
        raise StorageError(
            f"{store.url_of(name)} was removed or damaged, so nothing was added. Run the add again with resume=True."
        ) from None


def _checkpoint_name(task: str, ids: range) -> str:
    """The name of the file with a task's saved values for these ids."""
    return f"{FOLDER}/{task}.{ids.start}-{ids.stop}.rows"


def _without_checksum(data: bytes) -> bytes:
    """A journal file's bytes without the checksum at their end, which must match."""
    if len(data) <= 4 or not passes_checksum(data):
        raise CorruptDataError("the record does not match its checksum")
    return data[:-4]


def _announcement_name(conversion: str) -> str:
    """The name of the file that says what a conversion was about to publish."""
    return f"{FOLDER}/{conversion}.published"
