"""What happens to a chunk between its format and its shard: the transform, the tokenizer and the choice of fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format.values import to_values
from streamshard.inputs import declared, records
from streamshard.inputs.parts import Chunk, Request
from streamshard.order.seeding import seeded
from streamshard.writing.shards import as_rows
from streamshard.writing.tokenize import FIELD, Tokenizer

SampleTransform = Callable[[Any], Mapping[str, Any]]
_TRANSFORMED_AT_ONCE = 256  # A transform may turn a file's name into its content.


@dataclass(frozen=True)
class Pipeline:
    """`stored` says which fields to store, and how to read."""

    transforms: tuple[SampleTransform, ...]
    tokenizer: Tokenizer | None
    stored: Request

    @property
    def needed(self) -> Request:
        """The text is read even if it is not stored."""
        if self.tokenizer is None:
            return self.stored
        keep, drop, text = self.stored.keep, self.stored.drop, self.tokenizer.record.field
        return replace(self.stored, keep=None if keep is None else keep | {text}, drop=drop - {text}, text=text)

    @property
    def reading(self) -> Request:
        """A transform sees every field."""
        everything = replace(self.needed, keep=None, drop=frozenset(), unstored=self.stored.drop)
        return everything if self.transforms else self.needed

    def run(self, chunk: Chunk, request: Request, key: int, store: Callable[[pa.Table], None]) -> Sequence[str]:
        """Hands the chunk's samples to `store`, and the bad ones to `request.reject`. Returns the fields met."""

        def reject(row: int, error: InputError) -> None:
            error.row = row
            located = chunk.locate(error, records.advice(error))
            located.__cause__ = error.__cause__
            request.reject(located, _sample_at(chunk, row))

        if not self.transforms and not isinstance(chunk.table, list):
            self._finish(chunk.table, range(len(chunk.table)), reject, store)
            return chunk.fields
        fields: dict[str, None] = {}
        step = _TRANSFORMED_AT_ONCE if self.transforms else max(1, len(chunk.table))
        with seeded(key):
            for start in range(0, len(chunk.table), step):
                samples = self._transformed(chunk.table[start : min(start + step, len(chunk.table))], start, reject)
                fields.update(dict.fromkeys(name for sample in samples.values() for name in sample))
                self._store_values(samples, request, reject, store)
        return list(fields)

    def _transformed(self, given: Any, first: int, reject: records.Reject) -> dict[int, Mapping[str, Any]]:
        samples = {}
        if not isinstance(given, list):
            table, given = given, []

            def attempt(start: int, stop: int) -> None:
                types = self.stored.options.types
                given.extend(declared.settled(_samples(declared.on_table(table[start:stop], types)), types))

            rows = records.sift(len(table), attempt, lambda row, error: reject(first + row, error))
        else:
            rows = list(range(len(given)))
        for place, sample in zip(rows, given, strict=True):
            row = first + place
            try:
                samples[row] = self._transform(sample)
            except InputError as error:
                reject(row, error)
        return samples

    def _transform(self, sample: Any) -> Mapping[str, Any]:
        try:
            for transform in self.transforms:
                sample = transform(dict(sample) if type(sample) is dict else sample)
        except Exception as error:
            raise InputError(f"sample_transform raised {error!r}.") from error
        if not isinstance(sample, Mapping):
            what = "sample_transform returned" if self.transforms else "the sample is of type"
            raise InputError(f"{what} {type(sample).__name__}. Give a sample_transform that returns a dict.")
        return sample

    def _store_values(
        self,
        samples: Mapping[int, Mapping[str, Any]],
        request: Request,
        reject: records.Reject,
        store: Callable[[pa.Table], None],
    ) -> None:
        rows, values, wants = list(samples), list(samples.values()), self.needed.wants
        if self.stored.keep is not None or self.stored.drop:
            values = [{name: value for name, value in sample.items() if wants(name)} for sample in values]
        table, kept = records.to_table(values, request, lambda row, error: reject(rows[row], error))
        self._finish(table, [rows[row] for row in kept], reject, store)

    def _finish(
        self, table: pa.Table, rows: Sequence[int], reject: records.Reject, store: Callable[[pa.Table], None]
    ) -> None:
        def attempt(start: int, stop: int) -> None:
            some = declared.on_table(table.slice(start, stop - start), self.stored.options.types)
            if self.tokenizer:
                some, text = self.tokenizer.add_tokens(some), self.tokenizer.record.field
                some = some if self.stored.wants(text) else some.drop_columns(text)
            store(some)

        records.sift(len(rows), attempt, lambda row, error: reject(rows[row], error))


def _samples(table: pa.Table) -> list[dict[str, Any]]:
    return [sample for rows in as_rows(table) for sample in to_values(rows)]


def _sample_at(chunk: Chunk, row: int) -> object:
    try:
        return chunk.table[row] if isinstance(chunk.table, list) else _samples(chunk.table.slice(row, 1))[0]
    except InputError:
        return str(chunk.table[row : row + 1])


def stored_fields(keep: list[str], drop: list[str], indexed: list[str], tokenizing: bool) -> Request:
    """Which of the input's fields to store. Those that `length` and `index` name need no `keep`."""
    # A dotted name may be a field's own, or reach into a nested one.
    roots = {name.rsplit(".", cuts)[0] for name in indexed for cuts in range(name.count(".") + 1)}
    for name in drop:
        if name in {*keep, *roots} and not (tokenizing and name == FIELD):
            raise SettingsError(f"--drop {name} removes a field that --keep, --length or --index names. Leave one out.")
    kept = {*keep, *roots} - ({FIELD} if tokenizing else set())
    return Request(frozenset(kept) if keep else None, frozenset(drop))
