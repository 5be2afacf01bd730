"""What happens to a chunk between its format and its shard: the transform, the tokenizer and the choice of fields."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import Path
from streamshard.format.summary import Summary
from streamshard.format.values import JsonObject, to_values
from streamshard.inputs import bad_records, declared, json_members, key_paths, transform_input
from streamshard.inputs.interface import Chunk, Part, Read, Request
from streamshard.inputs.unreadable import Needed
from streamshard.seeding import seeded
from streamshard.writing.chats.tokens import Chats
from streamshard.writing.field_order import Transformed, in_file_order
from streamshard.writing.shards import as_rows
from streamshard.writing.token_fields import TokenFields

SampleTransform = Callable[[Any], Any]
Sink = Callable[[pa.Table, int], None]  # Takes samples, and how many of them have text that spells a special token.
DROPPED = "\0dropped"  # Among the fields met, it says that the transform has dropped a record.
_TRANSFORMED_AT_ONCE = 256  # A transform may turn a file's name into its content.


@dataclass(frozen=True)
class Pipeline:
    """The steps from a chunk to stored samples. `stored` says which fields to store, and how to read the input."""

    transforms: tuple[SampleTransform, ...] = field(repr=False)  # No digest can tell whether they have changed.
    tokens: TokenFields
    stored: Request
    json_values: tuple[str, ...] = ()  # Names such as json.width, to be taken out of a WebDataset's members.

    @property
    def by_sample(self) -> bool:
        """Whether the samples become Python values. A chat must, since a table would give its objects further keys."""
        return bool(self.transforms or self.tokens.chats)

    @property
    def needed(self) -> Request:
        """What to read: the stored fields, and those to be tokenized even if they are not stored."""
        keep, drop, texts = self.stored.keep, self.stored.drop, frozenset(self.tokens.reads)
        return replace(self.stored, keep=None if keep is None else keep | texts, drop=drop - texts, texts=texts)

    def chunks(self, read: Read, part: Part, request: Request) -> Iterator[Chunk]:
        """Reads a part for `run`. A transform sees every field, and the stored types say nothing about those."""
        if not self.by_sample:
            return read(part, request)
        everything = replace(request, keep=None, drop=frozenset(), unstored=self.stored.drop, for_transform=True)
        return transform_input.read(read, part, replace(everything, known=Summary), request)

    def run(self, chunk: Chunk, request: Request, key: int, store: Sink) -> Sequence[str]:
        """Hands the chunk's samples to `store`, and the bad ones to `request.reject`. Returns the fields met."""
        is_table, rejected = not self.by_sample and not isinstance(chunk.table, list), set[int]()

        def reject(row: int, error: InputError) -> None:
            if error in chunk.unread.values():
                raise error  # It has its own place, and the whole field is missing.
            if row in rejected:
                return  # A record counts once, however many of the samples that it was split into are bad.
            rejected.add(row)
            error.row = row
            located = chunk.locate(error, bad_records.advice(error, chunk.objects or not is_table))
            located.__cause__ = error.__cause__
            request.reject(located, _sample_at(chunk, row))

        if is_table:
            self._finish(chunk.table, range(len(chunk.table)), reject, store)
            return chunk.fields
        # A field that the transform has used up or dropped may still be named by --drop.
        fields = dict.fromkeys(name for name in chunk.fields if name in self.stored.drop)
        slices = self._slices(chunk, reject, fields)
        if chunk.objects:
            slices = in_file_order(slices, chunk.table, self.stored.options.types)
        with seeded(key):
            for samples in slices:
                self._store_values(samples, request, reject, store)
        return list(fields)

    def _slices(self, chunk: Chunk, reject: bad_records.Reject, fields: dict[str, None]) -> Iterator[Transformed]:
        """The transformed samples, a few at a time, with the fields that are needed. Notes all that they had."""
        paths, wants = set[Path](), self.needed.wants
        step = _TRANSFORMED_AT_ONCE if self.by_sample else max(1, len(chunk.table))
        for start in range(0, len(chunk.table), step):
            samples = self._transformed(chunk, start, start + step, reject, fields)
            fields.update(dict.fromkeys(name for _, sample in samples for name in sample))
            if self.stored.keep is not None or self.stored.drop:
                samples = [(row, {k: v for k, v in sample.items() if wants(k)}) for row, sample in samples]
            if chats := self.tokens.chats:
                samples = list(_with_chats(samples, chats, not isinstance(chunk.table, list), reject))
            if chunk.objects or chunk.json_columns:
                try:
                    key_paths.count_keys([sample for _, sample in samples], self.stored.options.types, paths)
                except InputError as error:
                    error.row = samples[error.row or 0][0]
                    raise chunk.locate(error) from None
            yield samples

    def _transformed(
        self, chunk: Chunk, start: int, stop: int, reject: bad_records.Reject, fields: dict[str, None]
    ) -> Transformed:
        samples: Transformed = []
        for row, given in enumerate(transform_input.of_chunk(chunk, start, stop, self.stored.options.types), start):
            # What Python's parser allows and a dataset does not, such as a key given twice, is refused if it is stored.
            faults = chunk.table[row].faults if chunk.objects else {}
            before = {name: _shown(given[name]) for name in faults if self.needed.wants(name)}
            try:
                made = self._transform(given, JsonObject if chunk.objects else dict)
                for name, shown in before.items():
                    if any(name in sample and _shown(sample[name]) == shown for sample in made):
                        raise faults[name]
                samples += [(row, sample) for sample in made]
                if not made:
                    fields[DROPPED] = None
            except InputError as error:
                reject(row, error)
        return samples

    def _transform(self, sample: Any, copy: Callable[[Any], Any]) -> list[Mapping[str, Any]]:
        """The samples that a record becomes. The last transform may drop it with None, or split it with a list."""
        try:
            for transform in self.transforms:
                sample = transform(copy(sample) if type(sample) in (dict, JsonObject) else sample)
            is_several = self.transforms and isinstance(sample, list | None)
            made = (sample or []) if is_several else [sample]
            others = [type(one).__name__ for one in made if not isinstance(one, Mapping)]
        except Needed as needed:
            raise needed.args[0] from None
        except Exception as error:
            raise InputError(f"sample_transform raised {error!r}.") from error
        if others:
            what = "sample_transform returned" if self.transforms else "the sample is of type"
            raise InputError(
                f"{what} {'a list with ' * bool(is_several)}{others[0]}. Give a sample_transform that returns a dict."
            )
        return made

    def _store_values(self, samples: Transformed, request: Request, reject: bad_records.Reject, store: Sink) -> None:
        rows, values = [row for row, _ in samples], [sample for _, sample in samples]
        table, kept = bad_records.to_table(values, request, lambda row, error: reject(rows[row], error))
        self._finish(table, [rows[row] for row in kept], reject, store)

    def _finish(self, table: pa.Table, rows: Sequence[int], reject: bad_records.Reject, store: Sink) -> None:
        def attempt(start: int, stop: int) -> None:
            types = self.stored.options.types
            some = json_members.with_values(table.slice(start, stop - start), self.json_values, types)
            some = declared.on_table(some, types)
            spelling = 0
            if tokenizer := self.tokens.tokenizer:
                some = tokenizer.add_tokens(some)
                spelling = tokenizer.count_spelling(some)
                unstored = [name for name in self.tokens.reads if not self.stored.wants(name)]
                some = some.drop_columns([name for name in unstored if name in some.column_names])
            store(some, spelling)

        bad_records.sift(len(rows), attempt, lambda row, error: reject(rows[row], error))


def _with_chats(
    samples: Transformed, chats: Chats, from_table: bool, reject: bad_records.Reject
) -> Iterator[tuple[int, Mapping[str, Any]]]:
    results = chats.tokenize([sample for _, sample in samples], from_table)
    for (row, _), tokenized in zip(samples, results, strict=True):
        if isinstance(tokenized, InputError):
            reject(row, tokenized)
        else:
            yield row, tokenized


def _shown(value: object) -> str | None:
    """Text by which to tell whether a transform has changed a value."""
    try:
        return repr(value)
    except (Needed, RecursionError):
        return None


def _sample_at(chunk: Chunk, row: int) -> object:
    """What is saved of a skipped sample. JSON is parsed again, since the transform may have changed its values."""
    if isinstance(chunk.table, list):
        given = chunk.table[row]
        return given if not chunk.objects else given.data if given.faults else json.loads(given.data)
    try:
        return to_values(next(as_rows(chunk.table.slice(row, 1))))[0]
    except InputError:
        return str(chunk.table[row : row + 1])


def stored_fields(keep: list[str], drop: list[str], indexed: list[str], made: list[str]) -> Request:
    """Which of the input's fields to store. Those that `length` and `index` name need no `keep`."""
    # A dotted name may be a field's own, or reach into a nested one.
    roots = {name.rsplit(".", cuts)[0] for name in indexed for cuts in range(name.count(".") + 1)}
    for name in drop:
        if name in {*keep, *roots} and name not in made:
            raise SettingsError(f"--drop {name} removes a field that --keep, --length or --index names. Leave one out.")
    kept = {*keep, *roots} - set(made)
    return Request(frozenset(kept) if keep else None, frozenset(drop))
