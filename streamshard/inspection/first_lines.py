"""The few lines of Python that read a dataset, fitted to its fields."""

from __future__ import annotations

import json
from collections.abc import Sequence

from streamshard.inputs.media import kind_by_content
from streamshard.source.source import Source

_DECODERS = {
    "image": "ss.decode.Image(224)",
    "audio": "ss.decode.Audio(16_000)",
    "video": "ss.decode.Video(frames=8, size=224)",
}
_ROW_TOKENS = 2048


def reading_lines(source: Source, url: str, processor: str | None = None) -> list[str]:
    """A program that prints the keys of the first batch. `processor` names the one that tokenized its chats."""
    selected, arguments = _language_model_arguments(source, processor) or _plain_arguments(source)
    opening = f"ss.open({_literal(url)})"
    if selected and len(selected) < len(source.fields):
        opening += f".select({', '.join(map(_literal, selected))})"
    return [
        "import streamshard as ss",
        f"source = {opening}",
        f"dataset = ss.Dataset(source, {', '.join(arguments)})",
        "for batch in ss.Loader(dataset):",
        "    print(list(batch))",
        "    break",
    ]


def _language_model_arguments(source: Source, processor: str | None) -> tuple[Sequence[str], list[str]] | None:
    """The fields and the arguments for a language model, if the samples are documents or chats."""
    fields = {field.name: field for field in source.fields}
    tokens = fields.get("tokens")
    if not tokens or tokens.nullable or tokens.dtype is None or tokens.dtype.kind not in "iu" or len(tokens.shape) != 1:
        return None
    if processor:
        return (), [
            "batch_size=4",
            "bucket=True",
            f"transform=ss.transforms.causal_lm(processor={_literal(processor)})",
        ]
    # With a label for each sample, or with media, the tokens are not all that a model is to learn.
    if source.length_field != "tokens" or "label" in fields or _decoders(source):
        return None
    transform = "transform=ss.transforms.causal_lm()"
    masks = [name for name in ("loss_mask", "attention_mask") if name in fields]
    if masks:
        return ["tokens", *masks], ["batch_size=8", "bucket=True", transform]
    return None if "labels" in fields else (["tokens"], ["batch_size=8", f"pack={_ROW_TOKENS}", transform])


def _plain_arguments(source: Source) -> tuple[Sequence[str], list[str]]:
    """The fields to select, which are none, and a Dataset's arguments for plain batches with decoded media."""
    decoders = _decoders(source)
    arguments = ["batch_size=32"]
    if source.length_field == "duration_ms" or (source.length_field or "").endswith("tokens"):
        arguments.append("bucket=True")
    if decoders:
        pairs = (f"{_literal(name)}: {decoder}" for name, decoder in decoders.items())
        arguments.append(f"decode={{{', '.join(pairs)}}}")
    return (), arguments


def _decoders(source: Source) -> dict[str, str]:
    """A decoder for each field that all samples have, and that holds a media file in the last."""
    sample = source[len(source) - 1]  # After an append, the inputs of earlier samples may be out of reach.
    files = [field.name for field in source.fields if not field.nullable and isinstance(sample.get(field.name), bytes)]
    return {name: _DECODERS[kind] for name in files if (kind := kind_by_content(sample[name])) in _DECODERS}


def _literal(text: str) -> str:
    """A Python string, in ASCII, so that no terminal changes it. Plain ones get double quotes."""
    return json.dumps(text) if text.isascii() else ascii(text)
