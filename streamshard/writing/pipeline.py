"""What happens to a chunk between its format and its shard: the transform, the tokenizer and the choice of fields."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import Path
from streamshard.format.values import JsonObject, from_samples, to_values
from streamshard.inputs import bad_records, declared, key_paths
from streamshard.inputs.interface import BadRow, Chunk, Read, Slice
from streamshard.inputs.options import FieldChoice, Options
from streamshard.inputs.unreadable import Needed
from streamshard.seeding import seeded
from streamshard.writing.chats.tokens import Chats
from streamshard.writing.field_order import Transformed, in_file_order
from streamshard.writing.reading import ReadChunk, Sink, read_tables, read_values, values_of
from streamshard.writing.shards import as_rows
from streamshard.writing.token_fields import TokenFields

SampleTransform = Callable[[Any], Any]
Reject = Callable[[int, InputError], None]  # Takes a bad row of a chunk. It raises, or else the row is left out.
DROPPED = "\0dropped"  # Among the fields met, it says that the transform has dropped a record.
_TRANSFORMED_AT_ONCE = 256  # A transform may turn a file's name into its content.
_JSON_VALUE = re.compile(r"((?:.*?\.)??json)\.(.+)", re.DOTALL)  # A member such as "json" or "meta.json", and a key.


@dataclass(frozen=True)
class Pipeline:
    """The steps from a chunk to stored samples. `stored` says which fields to store, and how to read the input."""

    transforms: tuple[SampleTransform, ...] = field(repr=False)  # No digest can tell whether they have changed.
    tokens: TokenFields
    stored: Options
    json_values: tuple[str, ...] = ()  # Names such as json.width, to be taken out of a WebDataset's members.

    @property
    def uses_python_values(self) -> bool:
        """Whether the samples become Python values. A chat must, since a table would give its objects further keys."""
        return bool(self.transforms or self.tokens.chats)

    @property
    def needed(self) -> Options:
        """The options for reading: the stored fields, and those to be tokenized even if they are not stored."""
        stored = self.stored.fields
        texts = frozenset(self.tokens.reads)
        keep = None if stored.keep is None else stored.keep | texts
        return self.stored.with_fields(keep=keep, drop=stored.drop - texts, texts=texts)

    def chunks(self, read: Read, slice: Slice, sink: Sink, row_limit: int | None = None) -> Iterator[ReadChunk | None]:
        """Reads a slice for `process`. A chunk that the sink does not want is None."""
        options = replace(self.needed, row_limit=row_limit)
        if self.uses_python_values:
            return read_values(read, slice, options, self.stored.fields.drop, sink)
        return read_tables(read, slice, options, sink)

    def process(self, chunk: ReadChunk, seed: int, sink: Sink) -> Sequence[str]:
        """Hands the chunk's samples and bad rows to the sink. Returns the fields met."""
        is_table = not self.uses_python_values and not isinstance(chunk.table, list)
        rejected: set[int] = set()

        def reject(row: int, error: InputError) -> None:
            if error in chunk.unread.values():
                raise error  # It has its own place, and the whole field is missing.
            if row in rejected:
                return  # A record counts once, however many of the samples that it was split into are bad.
            rejected.add(row)
            error.row = row
            located = chunk.locate(error, bad_records.advice(error, chunk.objects or not is_table))
            located.__cause__ = error.__cause__
            sink.reject(BadRow(located, _sample_at(chunk, row)))

        if is_table:
            for row, error in self._store_table(chunk.table, range(len(chunk.table)), chunk, sink):
                reject(row, error)
            return chunk.fields
        # A field that the transform has used up or dropped may still be named by --drop.
        fields = dict.fromkeys(name for name in chunk.fields if name in self.stored.fields.drop)
        batches = self._batches(chunk, reject, fields)
        if chunk.objects:
            batches = in_file_order(batches, chunk.table, self.stored.types)
        with seeded(seed):
            for samples in batches:
                for row, error in self._store_values(samples, chunk, sink):
                    reject(row, error)
        return list(fields)

    def _batches(self, chunk: ReadChunk, reject: Reject, fields: dict[str, None]) -> Iterator[Transformed]:
        """The transformed samples, a few at a time, with the fields that are needed. Notes all that they had."""
        paths: set[Path] = set()
        wants = self.needed.wants
        step = _TRANSFORMED_AT_ONCE if self.uses_python_values else max(1, len(chunk.table))
        for start in range(0, len(chunk.table), step):
            samples = self._transformed(chunk, start, start + step, reject, fields)
            fields.update(dict.fromkeys(name for _, sample in samples for name in sample))
            if self.stored.fields.keep is not None or self.stored.fields.drop:
                samples = [(row, {k: v for k, v in sample.items() if wants(k)}) for row, sample in samples]
            if chats := self.tokens.chats:
                samples = list(_with_chats(samples, chats, not isinstance(chunk.table, list), reject))
            if chunk.objects or chunk.json_columns:
                try:
                    key_paths.count_keys([sample for _, sample in samples], self.stored.types, paths)
                except InputError as error:
                    error.row = samples[error.row or 0][0]
                    raise chunk.locate(error) from None
            yield samples

    def _transformed(
        self, chunk: ReadChunk, start: int, stop: int, reject: Reject, fields: dict[str, None]
    ) -> Transformed:
        """Runs the transforms on rows `start` to `stop` of a chunk, and returns the samples.

        Bad rows go to `reject`.
        """
        samples: Transformed = []
        for row, given in enumerate(values_of(chunk, start, stop, self.stored.types), start):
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
            kind = f"a list with {others[0]}" if is_several else others[0]
            raise InputError(f"{what} {kind}. Give a sample_transform that returns a dict.")
        return made

    def _store_values(self, samples: Transformed, chunk: Chunk, sink: Sink) -> bad_records.Failures:
        """Stores Python samples, and yields the chunk's rows whose samples are bad."""
        rows = [row for row, _ in samples]
        builder = bad_records.TableBuilder(sink.types, self.stored.types)
        for place, error in builder.add_values([sample for _, sample in samples]):
            yield rows[place], error
        table = builder.table()
        kept = [rows[place] for place in builder.kept]
        for place, error in self._store_table(table, kept, chunk, sink):
            yield kept[place], error

    def _store_table(self, table: pa.Table, rows: Sequence[int], chunk: Chunk, sink: Sink) -> bad_records.Failures:
        """Tokenizes and stores a table that was made from these `rows` of the chunk, and yields its bad rows."""

        def attempt(start: int, stop: int) -> None:
            types = self.stored.types
            some = _with_json_values(table.slice(start, stop - start), self.json_values, types)
            some = declared.on_table(some, types)
            spelling = 0
            if tokenizer := self.tokens.tokenizer:
                some = tokenizer.add_tokens(some)
                spelling = tokenizer.count_spelling(some)
                unstored = [name for name in self.tokens.reads if not self.stored.wants(name)]
                some = some.drop_columns([name for name in unstored if name in some.column_names])
            own = replace(chunk, placed=chunk.placed.take(rows[start:stop])) if chunk.placed else chunk
            sink.store(own, some, spelling)

        return bad_records.sift(len(table), attempt)


def _with_chats(
    samples: Transformed, chats: Chats, from_table: bool, reject: Reject
) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """Yields each sample, with its row, once its chats are tokenized. Bad rows go to `reject`."""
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


def _sample_at(chunk: ReadChunk, row: int) -> object:
    """What is saved of a skipped sample. JSON is parsed again, since the transform may have changed its values."""
    if isinstance(chunk.table, list):
        given = chunk.table[row]
        if not chunk.objects:
            return given
        return given.data if given.faults else json.loads(given.data)
    try:
        return to_values(next(as_rows(chunk.table.slice(row, 1))))[0]
    except InputError:
        return str(chunk.table[row : row + 1])


def stored_fields(keep: list[str], drop: list[str], indexed: list[str], made: list[str]) -> FieldChoice:
    """Which of the input's fields to store. Those that `length` and `index` name need no `keep`."""
    # A dotted name may be a field's own, or reach into a nested one.
    roots = {name.rsplit(".", cuts)[0] for name in indexed for cuts in range(name.count(".") + 1)}
    for name in drop:
        if name in {*keep, *roots} and name not in made:
            raise SettingsError(f"--drop {name} removes a field that --keep, --length or --index names. Leave one out.")
    kept = {*keep, *roots} - set(made)
    return FieldChoice(frozenset(kept) if keep else None, frozenset(drop))


def _with_json_values(table: pa.Table, names: Iterable[str], types: declared.Types) -> pa.Table:
    """Adds a column for each name such as `json.width`, from inside a WebDataset sample's JSON member."""
    parsed: dict[str, list[Any]] = {}
    for found in filter(None, map(_JSON_VALUE.fullmatch, names)):
        name, member = found.group(0, 1)
        fields = table.column_names
        if name in fields or member not in fields or table[member].type not in (pa.binary(), pa.string()):
            continue
        if member not in parsed:
            parsed[member] = [_parsed_member(text, member, row) for row, text in enumerate(table[member].to_pylist())]
        values = [{name: _value_inside(value, name[len(member) + 1 :])} for value in parsed[member]]
        table = table.append_column(name, from_samples(declared.on_values(values, types))[name])
    return table


def _parsed_member(text: bytes | str | None, member: str, row: int) -> Any:
    """The value of a WebDataset sample's JSON member. An `InputError` has its row."""
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        reason = f'"{member}" cannot be read as JSON ({error!s:.200}). Fix the sample, or pass --on-error skip.'
        raise InputError(reason, field=member, row=row) from None


def _value_inside(value: Any, name: str) -> Any:
    """The value at a dotted name, or None. A key may have dots of its own."""
    if not isinstance(value, dict):
        return None
    if name in value:
        return value[name]
    key = next((name[: dot.start()] for dot in re.finditer(r"\.", name) if name[: dot.start()] in value), None)
    return None if key is None else _value_inside(value[key], name[len(key) + 1 :])
