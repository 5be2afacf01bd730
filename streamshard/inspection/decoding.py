"""Turning a dataset's tokens back into text."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pyarrow as pa

from streamshard.errors import SettingsError
from streamshard.format.nested import is_tensor
from streamshard.format.numbers import innermost
from streamshard.source.stored_dataset import StoredDataset
from streamshard.writing.tokenize import FIELD, Tokenizer, load_tokenizer

_NO_HOST_OF_THEIR_OWN = {"", "file", "memory", "s3", "s3a", "gs", "gcs", "hf"}


@dataclass(frozen=True)
class TokenDecoder:
    fields: tuple[str, ...]
    tokenizer: Tokenizer

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        return {**sample, **{name: self._text(sample[name]) for name in self.fields}}

    def _text(self, ids: Any) -> Any:
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list):
            return None if ids is None else self._text([ids])
        if any(hasattr(item, "__len__") for item in ids):
            return [self._text(item) for item in ids]
        # A tokenizer leaves out the ids that it lacks, and those may be just what is being looked for.
        ids = [None if id is None else int(id) for id in ids]
        return "".join(
            self.tokenizer.decode(list(run)) if known else "".join(f"<{id}>" for id in run)
            for known, run in itertools.groupby(ids, self.tokenizer.knows)
        )


def decoder_of(
    stored: StoredDataset, name: str | None, storage_options: Mapping[str, Any] | None = None
) -> TokenDecoder:
    """Makes a decoder for the fields of tokens, or else the length field, from the named or the recorded tokenizer."""
    url, contents = stored.store.url, stored.manifest
    holders = {field.name for field in contents.summary.type if _holds_ids(field.type)}
    made = contents.tokenizer.token_fields if contents.tokenizer else [FIELD]
    fields = tuple(one for one in made if one in holders) or tuple(holders & {contents.indexing.length})
    if not fields:
        raise SettingsError(f'{url} has no tokens to decode: neither "{FIELD}" nor its length field has lists of ids.')
    if name is not None:
        return TokenDecoder(fields, load_tokenizer(name, fields[0], storage_options=storage_options))
    advice = "Name it with --tokenizer bytes|NAME|FILE."
    if (record := contents.tokenizer) is None:
        raise SettingsError(f"{url} does not record its tokenizer. {advice}")
    if not _may_follow(record.name, url):
        raise SettingsError(f"The tokenizer of {url} is at {record.name}, which is fetched only on request. {advice}")
    try:
        tokenizer = load_tokenizer(record.name, fields[0], storage_options=storage_options)
    except SettingsError as error:
        raise SettingsError(f"{error} Use --tokenizer to override the name that the dataset records.") from error
    if record.name != "bytes" and (size := tokenizer.record.vocabulary) != record.vocabulary:
        reason = f'"{record.name}" has {size:,} ids now, and the tokenizer of {url} had {record.vocabulary:,}.'
        raise SettingsError(f"{reason} {advice}")
    return TokenDecoder(fields, tokenizer)


def _holds_ids(kind: pa.DataType) -> bool:
    return bool((is_tensor(kind) or pa.types.is_list(kind)) and pa.types.is_integer(innermost(kind)))


def _may_follow(name: str, url: str) -> bool:
    """A manifest must not be able to send the user's storage options, which hold keys, to a host of its choice."""
    place = urlsplit(name)
    return "::" not in place.path and (place.scheme in _NO_HOST_OF_THEIR_OWN or place[:2] == urlsplit(url)[:2])
