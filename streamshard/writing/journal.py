"""The record of finished work, from which a conversion that was stopped goes on.

It lies beside the shards, in a folder that readers never look at. A record's name is a digest of the options and of its
input, so one that no longer applies is simply not found.
"""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Collection
from dataclasses import dataclass

from streamshard._proto import format_pb2, journal_pb2
from streamshard.errors import NotFoundError
from streamshard.format import manifest, shard, summary
from streamshard.storage.store import Store, meant_as
from streamshard.writing.shards import Written

FOLDER = "unfinished"


@dataclass(frozen=True)
class Segment:
    written: tuple[Written, ...]
    types: summary.Summary
    fields: tuple[str, ...]
    skipped: int
    last: bool
    length: str | None = None

    @property
    def samples(self) -> int:
        return sum(one.summary.samples for one in self.written)


class Journal:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._found = {name: entry.size for folder in ("", FOLDER) for name, entry in store.listing(folder).items()}
        self._records: dict[str, list[int]] = {}
        for name in self._found:
            folder, _, file = name.partition("/")
            task, _, number = file.removesuffix(".pb").rpartition("-")
            if folder == FOLDER and file.endswith(".pb") and number.isdigit():
                self._records.setdefault(task, []).append(int(number))

    def segments(self, task: str) -> dict[int, Segment]:
        """A task's finished segments, less any whose record is damaged or whose files are gone."""
        found = {}
        for number in self._records.get(task, ()):
            name = f"{FOLDER}/{task}-{number}"
            segment = self._read(f"{name}.pb")
            if segment is None or (segment.skipped and f"{name}.jsonl" not in self._found):
                continue
            if all(self._found.get(one.shard.name) == one.shard.size for one in segment.written):
                found[number] = segment
        return found

    def record(self, task: str, number: int, segment: Segment) -> None:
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
        ).SerializeToString()
        self._store.write(f"{FOLDER}/{task}-{number}.pb", body + zlib.crc32(body).to_bytes(4, "little"))

    def announce(self, run: str, dataset: manifest.Manifest, report: bytes) -> None:
        """Notes the manifest that is about to be published, so that a restart will not append the samples twice."""
        self._store.write(_announcement(run), hashlib.sha256(manifest.encode(dataset)).digest() + report)

    def published(self, run: str) -> bytes | None:
        """The report that was announced, if this conversion was stopped only after it had published."""
        if _announcement(run) not in self._found or manifest.NAME not in self._found:
            return None
        note = self._store.read(_announcement(run))
        return note[32:] if note[:32] == hashlib.sha256(self._store.read(manifest.NAME)).digest() else None

    def clear(self, run: str, tasks: Collection[str], dataset: manifest.Manifest, abandoned_too: bool) -> None:
        """Removes this conversion's records and, if `abandoned_too`, the work that others had left when it began."""
        needed, own = {one.name for one in dataset.shards}, set(tasks)
        records = [
            name
            for name in self._store.listing(FOLDER)
            if name.removeprefix(f"{FOLDER}/").lstrip(".")[: len(run)] in own or (abandoned_too and name in self._found)
        ]
        stale = (self._read(name) for name in records if abandoned_too and name in self._found and name.endswith(".pb"))
        shards = {one.shard.name for segment in stale if segment for one in segment.written} - needed
        halves = [name for name in self._found if (meant := meant_as(name)) and (abandoned_too or meant in needed)]
        self._store.remove([*shards, *halves, *records])
        self._store.remove([_announcement(run)])

    def _read(self, name: str) -> Segment | None:
        try:
            data = self._store.read(name)
        except NotFoundError:
            return None
        if len(data) < 5 or zlib.crc32(data[:-4]) != int.from_bytes(data[-4:], "little"):
            return None
        message = journal_pb2.Segment.FromString(data[:-4])
        written = tuple(Written(shard.from_message(s.shard), summary.from_message(s.summary)) for s in message.shards)
        types = summary.from_message(message.types)
        return Segment(written, types, tuple(message.fields), message.skipped, message.last, message.length or None)


def _announcement(run: str) -> str:
    return f"{FOLDER}/{run}.published"
