"""Turning a dataset's tokens back into text."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa

from streamshard.errors import SettingsError
from streamshard.format.nested import is_tensor
from streamshard.format.numbers import innermost
from streamshard.inputs.processor import load_processor
from streamshard.inspection import sample_reading
from streamshard.source.stored_dataset import StoredDataset
from streamshard.writing.chats.tokens import MASK
from streamshard.writing.tokenize import FIELD, Tokenizer
from streamshard.writing.tokenizer_loading import load_tokenizer

_NO_HOST_OF_THEIR_OWN = {"", "file", "memory", "s3", "s3a", "gs", "gcs", "hf"}
_STRETCHES_SHOWN = 6
_EDGE_SHOWN = 48  # Characters at each end of a long stretch.


@dataclass(frozen=True)
class TokenDecoder:
    """Shows these `fields` of a sample, which hold tokens, as text."""

    fields: tuple[str, ...]
    tokenizer: Tokenizer

    def __call__(self, sample: Mapping[str, Any]) -> dict[str, Any]:
        """The sample with text in place of its tokens, and the learned texts in place of each loss mask."""
        decoded = dict(sample)
        for name in self.fields:
            decoded[name] = self._text(sample[name])
            if stretches := self.stretches(sample, name):
                decoded[_mask_of(name)] = [text for is_learned, text in stretches if is_learned]
        return decoded

    def stretches(self, sample: Mapping[str, Any], name: str) -> list[tuple[bool, str]]:
        """A field's text, cut where its loss mask changes, with whether each stretch is learned. Empty with no mask."""
        ids, mask = sample[name], sample.get(_mask_of(name))
        if not _is_flat(ids) or not _is_flat(mask) or len(ids) != len(mask):
            return []
        stretches = itertools.groupby(zip(ids, mask, strict=True), lambda pair: bool(pair[1]))
        return [(is_learned, self._text([id for id, _ in pairs])) for is_learned, pairs in stretches]

    def _text(self, ids: Any) -> Any:
        """Token ids as text, or nested lists of them as lists of texts.

        An id that the tokenizer lacks stays visible.
        """
        ids = ids.tolist() if hasattr(ids, "tolist") else ids
        if not isinstance(ids, list):
            return None if ids is None else self._text([ids])
        if any(hasattr(item, "__len__") for item in ids):
            return [self._text(item) for item in ids]
        # A tokenizer leaves out the ids that it lacks, and those may be just what is being looked for.
        ids = [None if id is None else int(id) for id in ids]
        text = ""
        for known, stretch in itertools.groupby(ids, self.tokenizer.knows):
            some = list(stretch)
            text += self.tokenizer.decode(some) if known else "".join(f"<{id}>" for id in some)
        return text


def decoder_of(
    stored: StoredDataset, name: str | None, storage_options: Mapping[str, Any] | None = None
) -> TokenDecoder:
    """Makes a decoder for the fields of tokens, or else the length field, from the named or the recorded tokenizer."""
    url = stored.store.url
    contents = stored.manifest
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
        definition = load_processor(record.name).definition if record.processor else None
        tokenizer = load_tokenizer(record.name, fields[0], storage_options=storage_options, in_place_of_file=definition)
    except SettingsError as error:
        raise SettingsError(f"{error} Use --tokenizer to override the name that the dataset records.") from error
    if not record.same_tokenizer(tokenizer.record):
        size = tokenizer.record.vocabulary
        reason = f'"{record.name}" has {size:,} ids now, and the tokenizer of {url} had {record.vocabulary:,}.'
        if size == record.vocabulary:
            reason = f'"{record.name}" has changed since it made the tokens of {url}.'
        raise SettingsError(f"{reason} {advice}")
    return TokenDecoder(fields, tokenizer)


def learned_preview(
    stored: StoredDataset, id: int, tokenizer: str, storage_options: Mapping[str, Any] | None = None
) -> Iterator[str]:
    """Lines that show the start of each chat in one sample, and say of each stretch whether it is learned."""
    decoder = decoder_of(stored, tokenizer, storage_options)
    (rows,) = sample_reading.read_ids(stored, np.array([id], np.int64))
    (sample,) = sample_reading.as_dicts(rows)
    for name in decoder.fields:
        if stretches := decoder.stretches(sample, name):
            yield f'What a model learns from "{name}" of sample {id:,} (cat --decode shows all of it):'
        for is_learned, text in stretches[:_STRETCHES_SHOWN]:
            if len(text) > 3 * _EDGE_SHOWN:
                text = f"{text[:_EDGE_SHOWN]} ... {text[-_EDGE_SHOWN:]}"
            yield f"  {'learned' if is_learned else 'context'} | {text}"
        if len(stretches) > _STRETCHES_SHOWN:
            yield "  ..."


def _mask_of(name: str) -> str:
    """The name of the loss mask that goes with a field of tokens."""
    return name.removesuffix(FIELD) + MASK if name.endswith(FIELD) else MASK


def _is_flat(value: Any) -> TypeGuard[Sequence[Any]]:
    """Whether the value is a list or an array of numbers."""
    return isinstance(value, list | np.ndarray) and all(isinstance(item, int | np.generic) for item in value)


def _holds_ids(kind: pa.DataType) -> bool:
    """Whether a type is an array or a list of integers."""
    return bool((is_tensor(kind) or pa.types.is_list(kind)) and pa.types.is_integer(innermost(kind)))


def _may_follow(name: str, url: str) -> bool:
    """Whether the URL of a tokenizer that a manifest names is on the dataset's own host, or needs no host.

    A manifest must not be able to send the user's storage options, which hold keys, to a host of its choice.
    """
    place = urlsplit(name)
    return "::" not in place.path and (place.scheme in _NO_HOST_OF_THEIR_OWN or place[:2] == urlsplit(url)[:2])
