"""Adding fields of tokens, from UTF-8 bytes or with a Hugging Face tokenizer."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError
from streamshard.format.manifest import Tokenizing
from streamshard.format.nested import Ints, array_of, join_list
from streamshard.writing.encoders import Encoded, Encoder, library_of

FIELD = "tokens"

BYTES_EOS = 256

# The library's result takes about 100 bytes a token, so a chunk goes to it in batches of this much text.
_BATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class TokenFraming:
    """The ids that go `before` and `after` each text.

    With `start_once`, a text that begins with the first of them does not get it again. `end_once` is the same for the
    last.
    """

    before: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    start_once: bool = False
    end_once: bool = False

    def apply(self, encoded: Encoded) -> Encoded:
        """The encoded texts with the framing ids inserted before and after each."""
        ids, counts = encoded
        if not (frame := [*self.before, *self.after]):
            return encoded
        ends = np.cumsum(counts)
        starts = ends - counts
        places = np.stack([starts] * len(self.before) + [ends] * len(self.after), axis=1)
        wanted = np.ones(places.shape, bool)
        filled = counts > 0
        if self.before and self.start_once:
            wanted[filled, 0] = ids[starts[filled]] != frame[0]
        if self.after and self.end_once:
            wanted[filled, -1] = ids[ends[filled] - 1] != frame[-1]
        added = np.broadcast_to(frame, places.shape)
        return np.insert(ids, places[wanted], added[wanted]), counts + wanted.sum(axis=1)


@dataclass(frozen=True)
class Tokenizer:
    """A loaded tokenizer with its settings. For bytes it has no `definition`, which is JSON, and no `encoder`."""

    record: Tokenizing
    framing: TokenFraming
    definition: str | None = None
    encoder: Encoder | None = None
    fields: dict[str, str] = field(default_factory=dict)  # For each field of text, that of its tokens.
    specials: tuple[str, ...] = field(default=(), repr=False)
    undecided: tuple[str, ...] = field(default=(), repr=False)  # The flags that matter here and were left out.

    def id_of(self, token: str) -> int | None:
        """A token's id, or None if the vocabulary lacks it."""
        return None if self.definition is None else self._library.token_to_id(token)

    def knows(self, id: int | None) -> bool:
        """Whether this id is in the vocabulary."""
        if id is None or not 0 <= id < 1 << 32:
            return False
        return id <= BYTES_EOS if self.definition is None else self._library.id_to_token(id) is not None

    def decode(self, ids: list[int]) -> str:
        """The text of known ids, with its special tokens."""
        if self.definition is None:
            data = b"".join(b"<eos>" if id == BYTES_EOS else bytes([id]) for id in ids)
            return data.decode(errors="backslashreplace")
        return str(self._library.decode(ids, skip_special_tokens=False))

    @property
    def _library(self) -> Any:
        return library_of(self.definition, self.record.literal_specials)

    def count_spelling(self, table: pa.Table) -> int:
        """How many of the samples have text that spells a special token. It is 0 if a flag has settled those."""
        if "literal-specials" not in self.undecided:
            return 0
        pattern = "|".join(map(re.escape, self.specials))
        spelling = np.zeros(len(table), bool)
        for text in self.fields:
            texts = _texts(table, text)
            # Most chunks have none, and one search of all their bytes is quicker than one for each row.
            if pc.match_substring_regex(_as_one(texts), pattern)[0].as_py():
                spelling |= pc.match_substring_regex(texts, pattern).to_numpy(zero_copy_only=False)
        return int(spelling.sum())

    def add_tokens(self, table: pa.Table) -> pa.Table:
        """The table with a column of tokens for each field of text. An `InputError` has the row at fault."""
        for text, name in self.fields.items():
            if name in table.column_names:
                raise already_there(name, max(pc.index(table[name].is_valid(), True).as_py(), 0))
            ids, counts = self.framing.apply(self._encode(_texts(table, text)))
            table = table.append_column(name, join_list(counts, array_of(ids).cast(pa.int64())))
        return table

    def _encode(self, texts: pa.LargeStringArray) -> Encoded:
        """The ids of all the texts end to end, and the count of each text's."""
        offsets = _offsets(texts)
        if self.encoder is None or not len(texts):
            data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
            return data[offsets[0] : offsets[-1]].astype(np.uint16), np.diff(offsets)
        cuts = np.flatnonzero(np.diff(offsets[:-1] // _BATCH_BYTES)) + 1
        batches = []
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(texts)]):
            try:
                batches.append(self.encoder.encode(texts[start:stop].to_pylist()))
            except InputError as error:
                error.row = start + (error.row or 0)
                raise
        ids, counts = zip(*batches, strict=True)
        return np.concatenate(ids), np.concatenate(counts)


def _offsets(texts: pa.LargeStringArray) -> Ints:
    """Where each text starts among the array's bytes, and then where the last one ends."""
    return np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]


def _as_one(texts: pa.LargeStringArray) -> pa.LargeStringArray:
    """All the texts as a single one, without a copy."""
    return pa.LargeStringArray.from_buffers(1, pa.py_buffer(_offsets(texts)[[0, -1]]), texts.buffers()[2])


def already_there(name: str, row: int | None = None) -> InputError:
    """The error for a sample that already has a field which tokenizing would add."""
    reason = f'there is a field "{name}" already. Pass --drop {name} to replace it, or leave out --tokenizer.'
    return InputError(reason, field=name, row=row)


def _texts(table: pa.Table, field: str) -> pa.LargeStringArray:
    """A table's column of text to tokenize. Refuses one that is missing or is not text."""
    advice = "Name the field to tokenize with --text, or that of a conversation with --chat."
    if field not in table.column_names:
        others = f" The fields are {', '.join(table.column_names)}." if table.column_names else ""
        raise InputError(f'there is no field "{field}".{others} {advice}', field=field, row=0)
    column = table[field].chunk(0) if table[field].num_chunks == 1 else table[field].combine_chunks()
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.null_count:
        row = pc.index(column.is_null(), True).as_py()
        raise InputError(
            f'"{field}" is missing or null, so it cannot be tokenized. Give it text.', field=field, row=row
        )
    if column.type in (pa.binary(), pa.large_binary()):
        # Some Parquet writers do not mark their strings as text.
        for row, value in enumerate(column.to_pylist()):
            try:
                value.decode()
            except UnicodeDecodeError:
                raise InputError(f'"{field}" holds bytes that are not UTF-8. {advice}', field=field, row=row) from None
    elif column.type not in (pa.string(), pa.large_string(), pa.string_view()):
        raise InputError(f'"{field}" is {column.type}, not text. {advice}', field=field, row=0)
    return column.cast(pa.large_string())
