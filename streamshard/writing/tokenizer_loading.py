"""Loading a tokenizer from a folder, a URL or the Hugging Face Hub."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import pathlib
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from streamshard.errors import InputError, NotFoundError, SettingsError, StorageError
from streamshard.format.manifest import Tokenizing
from streamshard.storage.chained_urls import split_query
from streamshard.storage.redaction import scrubbed, shown
from streamshard.storage.store import Store
from streamshard.writing.encoders import Encoder
from streamshard.writing.tokenize import BYTES_EOS, TokenFraming, Tokenizer
from streamshard.writing.tokenizer_definition import Definition, digest_of, framing_of, without_spellings

USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")


def load_tokenizer(
    name: str,
    text: str,
    *,
    eos: bool = False,
    eos_token: str | None = None,
    special_tokens: bool | None = False,
    literal_specials: bool | None = False,
    storage_options: Mapping[str, Any] | None = None,
    in_place_of_file: str | None = None,
) -> Tokenizer:
    """Loads the tokenizer `name`: "bytes", a tokenizer.json or its folder, or a model on the Hugging Face Hub.

    None for `special_tokens` or `literal_specials` means that the user has left the flag out, and so it is on.
    `in_place_of_file` is JSON to use instead of the tokenizer.json.
    """
    if name == "bytes":
        if special_tokens or eos_token is not None:
            raise SettingsError(f"--tokenizer bytes has no special tokens. Its --eos appends {BYTES_EOS}.")
        framing = TokenFraming(after=(BYTES_EOS,) if eos else ())
        record = Tokenizing(name, text, BYTES_EOS if eos else None, 256 + eos, digest=name, after=framing.after)
        return Tokenizer(record, framing)

    fetch = locate(name, storage_options)
    with _loading(name, storage_options):
        definition = _definition(in_place_of_file or fetch("tokenizer.json"))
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


def _definition(content: str | bytes) -> Definition:
    """A parsed tokenizer.json, with truncation, padding and dropout switched off."""
    definition: dict[str, Any] = json.loads(content)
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
    except FileNotFoundError:
        named = None
    except Exception as error:
        # Guessing after any other failure could give another token than the last conversion got.
        reason = f"tokenizer_config.json cannot be read ({error}). Name the end token with --eos-token."
        raise SettingsError(reason) from error
    if named:
        return str(named["content"] if isinstance(named, dict) else named)
    usual = [token["content"] for token in definition.get("added_tokens", ()) if token["content"] in USUAL_END_TOKENS]
    if len(usual) != 1:
        doubt = f"may be {' or '.join(usual)}" if usual else "is not marked"
        raise SettingsError(f"The tokenizer's end token {doubt}. Name it with --eos-token TOKEN.")
    return str(usual[0])


def locate(name: str, storage_options: Mapping[str, Any] | None) -> Callable[[str], bytes]:
    """A function that fetches one of the tokenizer's files by its usual name, or raises `FileNotFoundError`."""
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not name.endswith(".json") and not os.path.exists(name):
        return functools.partial(_from_hub, name)
    store = Store(name, storage_options)
    if store.local:
        is_folder = os.path.isdir(store.remote.path())
    else:
        is_folder = not name.partition("?")[0].endswith(".json") and store.exists("tokenizer.json")

    def beside(file: str, files: Any, path: str) -> bytes:
        place, query = split_query(path)
        return bytes(files.cat_file(posixpath.join(posixpath.dirname(place), file) + query))

    def fetch(file: str) -> bytes:
        if is_folder:
            return store.read(file)
        return store.read("") if file == "tokenizer.json" else store.call("", functools.partial(beside, file))

    return fetch


def _from_hub(name: str, file: str) -> bytes:
    """The bytes of one file of a model on the Hugging Face Hub, or `FileNotFoundError`."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        path = hf_hub_download(name, file)
    except EntryNotFoundError as error:
        raise FileNotFoundError(str(error)) from error
    return pathlib.Path(path).read_bytes()
