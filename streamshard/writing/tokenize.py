"""Adding fields of tokens, from UTF-8 bytes or with a Hugging Face tokenizer."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from streamshard.errors import InputError, NotFoundError, SettingsError, StorageError
from streamshard.format.manifest import Tokenizing
from streamshard.format.nested import Ints, array_of, join_list
from streamshard.storage.redaction import scrubbed, shown
from streamshard.writing.encoders import Encoded, Encoder, library_of
from streamshard.writing.framing import TokenFraming
from streamshard.writing.tokenizer_definition import Definition, digest_of, framing_of, without_spellings
from streamshard.writing.tokenizer_files import is_missing, locate

FIELD = "tokens"

_BYTES_EOS = 256
USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")

# The library's result takes about 100 bytes a token, so a chunk goes to it in batches of this much text.
_BATCH_BYTES = 1 << 20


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
        return None if self.definition is None else self._library.token_to_id(token)

    def knows(self, id: int | None) -> bool:
        if id is None or not 0 <= id < 1 << 32:
            return False
        return id <= _BYTES_EOS if self.definition is None else self._library.id_to_token(id) is not None

    def decode(self, ids: list[int]) -> str:
        """The text of known ids, with its special tokens."""
        if self.definition is None:
            data = b"".join(b"<eos>" if id == _BYTES_EOS else bytes([id]) for id in ids)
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
        offsets = _offsets(texts)
        if self.encoder is None or not len(texts):
            data = np.frombuffer(texts.buffers()[2] or b"", np.uint8)
            return data[offsets[0] : offsets[-1]].astype(np.uint16), np.diff(offsets)
        cuts, batches = np.flatnonzero(np.diff(offsets[:-1] // _BATCH_BYTES)) + 1, []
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
    reason = f'there is a field "{name}" already. Pass --drop {name} to replace it, or leave out --tokenizer.'
    return InputError(reason, field=name, row=row)


def load_tokenizer(
    name: str,
    text: str,
    *,
    eos: bool = False,
    eos_token: str | None = None,
    special_tokens: bool | None = False,
    literal_specials: bool | None = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Tokenizer:
    """Loads the tokenizer `name`: "bytes", a tokenizer.json or its folder, or a model on the Hugging Face Hub.

    None for `special_tokens` or `literal_specials` means that the user has left the flag out, and so it is on.
    """
    if name == "bytes":
        if special_tokens or eos_token is not None:
            raise SettingsError(f"--tokenizer bytes has no special tokens. Its --eos appends {_BYTES_EOS}.")
        framing = TokenFraming(after=(_BYTES_EOS,) * eos)
        record = Tokenizing(name, text, _BYTES_EOS if eos else None, 256 + eos, digest=name, after=framing.after)
        return Tokenizer(record, framing)

    fetch = locate(name, storage_options)
    with _loading(name, storage_options):
        definition = _definition(fetch)
        specials = [one["content"] for one in definition.get("added_tokens", ()) if one["special"]]
        literal = bool(specials) and literal_specials is not False
        encoder = Encoder(json.dumps(definition), literal)
        library = encoder.reference
        vocabulary = max(library.get_vocab().values()) + 1
        before, after = framing_of(definition, vocabulary)
        digest = digest_of(definition)
    undecided = ["special-tokens"] if special_tokens is None and (before or after) else []
    undecided += ["literal-specials"] if literal_specials is None and specials else []

    if special_tokens is False:
        before = after = ()
    # Where spellings become tokens, a text may bring its own start or end token, as a rendered chat does.
    start_once = end_once = not literal and special_tokens is None
    end = None
    if eos or eos_token is not None:
        token = _end_token(definition, fetch) if eos_token is None else eos_token
        end = library.token_to_id(token)
        if end is None:
            raise SettingsError(f'The tokenizer has no token "{token}". Name its end token with --eos-token.')
        after = after if after[-1:] == (end,) else (*after, end)
        end_once = not literal and token in specials
    framing = TokenFraming(before, after, start_once, end_once)

    record = Tokenizing(shown(name), text, end, vocabulary, digest, before, after, literal)
    for_text = _keeping_text(encoder, definition, specials) if literal else encoder
    return Tokenizer(record, framing, encoder.definition, for_text, {}, tuple(specials), tuple(undecided))


@contextlib.contextmanager
def _loading(name: str, storage_options: Mapping[str, Any] | None) -> Iterator[None]:
    """Turns whatever goes wrong with a tokenizer's file into an error that says what to pass."""
    if importlib.util.find_spec("tokenizers") is None:
        raise SettingsError(f"--tokenizer {shown(name)} needs a library: pip install 'streamshard[tokenizers]'.")
    try:
        yield
    except Exception as error:  # the libraries raise plain Exception, among others
        if isinstance(error, StorageError) and not isinstance(error, NotFoundError):
            raise
        detail = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise SettingsError(
            f'The tokenizer "{shown(name)}" cannot be loaded ({scrubbed(detail, name, storage_options or {})}). '
            "Pass bytes, the path of a tokenizer.json, or the name of a Hugging Face model that has one."
        ) from error


def _definition(fetch: Callable[[str], bytes]) -> Definition:
    definition: dict[str, Any] = json.loads(fetch("tokenizer.json"))
    # A tokenizer saved during training carries that job's settings, which would cut, pad or vary the tokens.
    definition.update(truncation=None, padding=None)
    if definition["model"].get("dropout"):
        definition["model"]["dropout"] = None
    return definition


def _keeping_text(encoder: Encoder, definition: Definition, specials: Sequence[str]) -> Encoder:
    """An encoder that gives no special token for its spelling, even where the model itself would."""
    reached = []
    for token in specials:
        # A single character, and a word that the model lacks, have no other token to become.
        if len(token) > 1 and token != definition["model"].get("unk_token"):
            with contextlib.suppress(InputError):
                if encoder.reference.token_to_id(token) in encoder.encode([token])[0]:
                    reached.append(token)
    return Encoder(json.dumps(without_spellings(definition, reached)), True) if reached else encoder


def _end_token(definition: Definition, fetch: Callable[[str], bytes]) -> str:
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
    usual = [token["content"] for token in definition.get("added_tokens", ()) if token["content"] in USUAL_END_TOKENS]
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
