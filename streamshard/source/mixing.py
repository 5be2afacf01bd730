"""Blending sources, after checking that their samples can share a batch."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping, Set

import pyarrow as pa
from numpy.typing import ArrayLike

from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import leaves
from streamshard.format.schema import widen
from streamshard.source import source
from streamshard.source.source import Source
from streamshard.source.views.mix import Mix
from streamshard.source.views.view import View
from streamshard.storage.store import Url
from streamshard.storage.threads import concurrently


def mix(
    sources: Iterable[Source | Url], weights: ArrayLike | None = None, by: str = "samples", size: int | None = None
) -> Source:
    """A blend in which each source has its weight's share of the samples or tokens, all through the epoch.

    `size` counts what `by` names, and is the sources' total by default. Without weights each keeps its own share.
    """
    if isinstance(sources, Mapping | Set):
        raise SettingsError("mix takes a list of sources and a list of their weights: mix([a, b], weights=[0.9, 0.1]).")
    if isinstance(sources, Source | str) or not isinstance(sources, Iterable) or not (given := list(sources)):
        raise SettingsError("mix takes a list of at least one source.")
    opened = concurrently(lambda one: one if isinstance(one, Source) else source.open(one), given)
    rule = Mix(len(opened), weights, by, size)
    # Not every source records a tokenizer or class names, so the first that does is compared too.
    recorded = ([one.tokenizer is not None for one in opened], [bool(one.classes) for one in opened])
    for first in sorted({0, *(found.index(True) for found in recorded if any(found))}):
        for number in range(first + 1, len(opened)):
            if problem := _disagreement(opened[first], opened[number]):
                reason = f"The schemas of sources {first} and {number} of the mix disagree: {problem}."
                raise SettingsError(f"{reason} Use select() to keep only fields that agree.")
    mixed = Source(View([one.view for one in opened], rule), [field.name for field in opened[0].fields], is_mix=True)
    unknown = [part.store.url for part in mixed.view.parts if part.manifest.tokenizer is None]
    if unknown and mixed.tokenizer and "tokens" in mixed.schema.names:
        warnings.warn(
            f"This mix has tokens of the tokenizer {mixed.tokenizer.name}, but {unknown[0]} does not record which "
            "tokenizer made its own. Make sure that it was the same, or convert its text with --tokenizer.",
            stacklevel=2,
        )
    if by == "tokens":
        mixed.require_one_length("Mixing by tokens")
    return mixed


def _disagreement(first: Source, second: Source) -> str | None:
    ours, theirs = ({field.name: field for field in one.fields} for one in (first, second))
    if extra := sorted(ours.keys() ^ theirs.keys()):
        return f"only one has {', '.join(map(repr, extra))}"
    for name, field in ours.items():
        if not _alike(field.type, theirs[name].type) or len(field.shape) != len(theirs[name].shape):
            return f"{name!r} is {field.type} in one and {theirs[name].type} in the other"
    if "tokens" in ours and first.tokenizer and second.tokenizer:  # noqa: SIM102
        if first.tokenizer.vocabulary != second.tokenizer.vocabulary:
            return f"'tokens' comes from the tokenizer {first.tokenizer.name} and from {second.tokenizer.name}"
    if "label" in ours and first.classes and second.classes and first.classes != second.classes:
        return "'label' numbers other classes in each; convert one with --classes-from the other"
    return None


def _alike(first: pa.DataType, second: pa.DataType) -> bool:
    """Widths may differ, but integers must not turn into floats."""
    try:
        widen(first, second)
    except InputError:
        return False
    ours, theirs = (dict(leaves(pa.nulls(0, kind))) for kind in (first, second))
    pairs = ((ours[path].type, theirs[path].type) for path in ours.keys() & theirs.keys())
    return not any(pa.types.is_integer(a) and pa.types.is_floating(b) for pair in pairs for a, b in (pair, pair[::-1]))
