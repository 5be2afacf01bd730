"""Adding fields of tokens, from UTF-8 bytes or with a Hugging Face tokenizer."""

from __future__ import annotations

import importlib.util
import itertools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError, NotFoundError, SettingsError, StorageError
from streamshard.format.manifest import Tokenizing
from streamshard.format.nested import array_of, join_list
from streamshard.storage.redaction import scrubbed, shown
from streamshard.writing.encoders import Encoded, Encoder
from streamshard.writing.tokenizer_files import is_missing, locate

FIELD = "tokens"

_BYTES_EOS = 256
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

# The library's result takes about 100 bytes a token, so a chunk goes to it in batches of this much text.
_BATCH_BYTES = 1 << 20


@dataclass(frozen=True)
class Tokenizer:
    record: Tokenizing
    append: int | None
    encoder: Encoder | None = None  # None for bytes
    fields: dict[str, str] = field(default_factory=dict)  # For each field of text, that of its tokens.

    def id_of(self, token: str) -> int | None:
        return None if self.encoder is None else self.encoder.reference.token_to_id(token)

    def knows(self, id: int | None) -> bool:
        if id is None or not 0 <= id < 1 << 32:
            return False
        return id <= _BYTES_EOS if self.encoder is None else self.encoder.reference.id_to_token(id) is not None

    def decode(self, ids: list[int]) -> str:
        """The text of known ids, with its special tokens."""
        if self.encoder is None:
            data = b"".join(b"<eos>" if id == _BYTES_EOS else bytes([id]) for id in ids)
            return data.decode(errors="backslashreplace")
        return str(self.encoder.reference.decode(ids, skip_special_tokens=False))

    def add_tokens(self, table: pa.Table) -> pa.Table:
        """The table with a column of tokens for each field of text. An `InputError` has the row at fault."""
        for text, name in self.fields.items():
            if name in table.column_names:
                raise already_there(name, max(pc.index(table[name].is_valid(), True).as_py(), 0))
            ids, counts = self._encode(_texts(table, text))
            if self.append is not None:
                ids, counts = np.insert(ids, np.cumsum(counts), self.append), counts + 1
            table = table.append_column(name, join_list(counts, array_of(ids).cast(pa.int64())))
        return table

    def _encode(self, texts: pa.LargeStringArray) -> Encoded:
        offsets = np.frombuffer(texts.buffers()[1], np.int64)[texts.offset : texts.offset + len(texts) + 1]
        if self.encoder is None or not len(texts):
            data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
            return data[offsets[0] : offsets[-1]].astype(np.int64), np.diff(offsets)
        cuts, batches = np.flatnonzero(np.diff(offsets[:-1] // _BATCH_BYTES)) + 1, []
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(texts)]):
            try:
                batches.append(self.encoder.encode(texts[start:stop].to_pylist()))
            except InputError as error:
                error.row = start + (error.row or 0)
                raise
        ids, counts = zip(*batches, strict=True)
        return np.concatenate(ids), np.concatenate(counts)


def already_there(name: str, row: int | None = None) -> InputError:
    reason = f'there is a field "{name}" already. Pass --drop {name} to replace it, or leave out --tokenizer.'
    return InputError(reason, field=name, row=row)


def load_tokenizer(
    name: str,
    text: str,
    *,
    eos: bool = False,
    eos_token: str | None = None,
    special_tokens: bool = False,
    literal_specials: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Loads the tokenizer `name`: "bytes", a tokenizer.json or its folder, or a model on the Hugging Face Hub."""
    if name == "bytes":
        if special_tokens or eos_token is not None:
            raise SettingsError(f"--tokenizer bytes has no special tokens. Its --eos appends {_BYTES_EOS}.")
        end = _BYTES_EOS if eos else None
        return Tokenizer(Tokenizing(name, text, end, 256 + eos), end)
    if importlib.util.find_spec("tokenizers") is None:
        raise SettingsError(f"--tokenizer {shown(name)} needs a library: pip install 'streamshard[tokenizers]'.")
    fetch = locate(name, storage_options)
    try:
        definition = json.loads(fetch("tokenizer.json"))
        # A tokenizer saved during training carries that job's settings, which would cut, pad or vary the tokens.
        definition.update(truncation=None, padding=None)
        if definition["model"].get("dropout"):
            definition["model"]["dropout"] = None
        encoder = Encoder(json.dumps(definition), special_tokens, literal_specials)
        library = encoder.reference
    except Exception as error:  # the libraries raise plain Exception, among others
        if isinstance(error, StorageError) and not isinstance(error, NotFoundError):
            raise
        detail = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise SettingsError(
            f'The tokenizer "{shown(name)}" cannot be loaded ({scrubbed(detail, name, storage_options or {})}). '
            "Pass bytes, the path of a tokenizer.json, or the name of a Hugging Face model that has one."
        ) from error
    end = append = None
    if eos or eos_token is not None:
        token = _end_token(definition, fetch) if eos_token is None else eos_token
        end = append = library.token_to_id(token)
        if end is None:
            raise SettingsError(f'The tokenizer has no token "{token}". Name its end token with --eos-token.')
        plain, marked = (library.encode("0", add_special_tokens=special).ids for special in (False, special_tokens))
        if marked[-1:] == [end] != plain[-1:]:
            append = None
    record = Tokenizing(shown(name), text, end, max(library.get_vocab().values()) + 1)
    return Tokenizer(record, append, encoder)


def _end_token(definition: Mapping[str, Any], fetch: Callable[[str], bytes]) -> str:
    """Finds the token that ends a text, in tokenizer_config.json or else by its name. tokenizer.json does not say."""
    try:
        named = json.loads(fetch("tokenizer_config.json")).get("eos_token")
    except Exception as error:
        # Guessing after any other failure could give another token than the last conversion got.
        if not is_missing(error):
            reason = f"tokenizer_config.json cannot be read ({error}). Name the end token with --eos-token."
            raise SettingsError(reason) from error
        named = None
    if named:
        return str(named["content"] if isinstance(named, dict) else named)
    usual = [token["content"] for token in definition.get("added_tokens", ()) if token["content"] in _USUAL_END_TOKENS]
    if len(usual) != 1:
        doubt = f"may be {' or '.join(usual)}" if usual else "is not marked"
        raise SettingsError(f"The tokenizer's end token {doubt}. Name it with --eos-token TOKEN.")
    return str(usual[0])


def _texts(table: pa.Table, field: str) -> pa.LargeStringArray:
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
