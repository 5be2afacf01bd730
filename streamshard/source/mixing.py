"""Blending sources, after checking that their samples can share a batch."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, cast

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from streamshard.arguments import is_real
from streamshard.errors import InputError, SettingsError
from streamshard.format.nested import leaves
from streamshard.format.schema import widen
from streamshard.source import source
from streamshard.source.source import Source
from streamshard.source.views.arguments import as_weights
from streamshard.source.views.mix import Mix
from streamshard.source.views.view import View
from streamshard.storage.store import Url
from streamshard.storage.threads import concurrently


def mix(
    sources: Iterable[Source | Url] | Mapping[str, Source | Url],
    weights: ArrayLike | Mapping[str, float] | None = None,
    by: str = "samples",
    size: int | None = None,
) -> Source:
    """A blend in which each source has its weight's share of the samples or tokens, all through the epoch.

    `size` counts what `by` names, and is the sources' total by default. Without weights each keeps its own share.
    """
    names = list(sources) if isinstance(sources, Mapping) else []
    values = sources.values() if isinstance(sources, Mapping) else ()
    if (
        isinstance(sources, Set)
        or not all(isinstance(name, str) for name in names)
        or any(isinstance(one, numbers.Real) for one in values)
    ):
        raise SettingsError(
            "mix takes its sources and their weights apart: mix([a, b], weights=[9, 1]), or by name, "
            'mix({"a": a, "b": b}, weights={"a": 9, "b": 1}).'
        )
    if isinstance(sources, Source | str) or not isinstance(sources, Iterable) or not (given := list(values or sources)):
        raise SettingsError("mix takes a list of at least one source.")
    if names and isinstance(weights, Mapping):
        weights = weights_by_name(weights, names)
    opened = _without_unshared_additions(open_all(given))
    rule = Mix(len(opened), cast("ArrayLike | None", weights), by, size, names)
    labels = [*map(repr, names)] or range(len(opened))
    # Not every source records a tokenizer or class names, so the first that does is compared too.
    recorded = ([one.tokenizer is not None for one in opened], [bool(one.classes) for one in opened])
    for first in sorted({0, *(found.index(True) for found in recorded if any(found))}):
        for number in range(first + 1, len(opened)):
            if problem := _disagreement(opened[first], opened[number]):
                reason = f"The schemas of sources {labels[first]} and {labels[number]} of the mix disagree: {problem}."
                raise SettingsError(f"{reason} Use select() to keep only fields that agree.")
    mixed = Source(View([one.view for one in opened], rule), [field.name for field in opened[0].fields], is_mix=True)
    unknown = [part.store.url for part in mixed.view.parts if part.manifest.tokenizer is None]
    if unknown and mixed.tokenizer and set(mixed.tokenizer.token_fields) & set(mixed.schema.names):
        warnings.warn(
            f"This mix has tokens of the tokenizer {mixed.tokenizer.name}, but {unknown[0]} does not record which "
            "tokenizer made its own. Make sure that it was the same, or convert its text with --tokenizer.",
            stacklevel=2,
        )
    if by == "tokens":
        mixed.require_one_length("Mixing by tokens")
    return mixed


def open_all(sources: Iterable[Source | Url], storage_options: Mapping[str, Any] | None = None) -> list[Source]:
    """A Source for each of these, with all the URLs among them opened at once."""
    return concurrently(
        lambda one: one if isinstance(one, Source) else source.open(one, storage_options=storage_options), sources
    )


def weights_by_name(weights: Mapping[str, float], names: Sequence[str]) -> NDArray[np.float64]:
    """A weight for each name, which is 0 for one that is left out."""
    if not isinstance(weights, Mapping):
        raise SettingsError(f'weights must be a dict by name, such as {{"{names[0]}": 3}}, not {weights!r:.80}.')
    for name, weight in weights.items():
        if name not in names:
            raise SettingsError(f"weights names {name!r}, which is no source. The sources are: {', '.join(names)}.")
        if not is_real(weight) or not 0 <= float(weight) < np.inf:
            raise SettingsError(
                f"The weight of {name!r} is {weight!r:.80}. Weights must be finite numbers, and not negative."
            )
    return as_weights([weights.get(name, 0) for name in names], len(names), "sources")


def _without_unshared_additions(sources: list[Source]) -> list[Source]:
    """Leaves out each added field that a source lacks, so that adding one to a dataset stops no job that mixes it."""
    shared = set.intersection(*(set(one.schema.names) for one in sources))

    def narrowed(one: Source) -> Source:
        added = {name for part in one.view.parts for name in part.manifest.added_fields}
        kept = [field.name for field in one.fields if field.name in shared or field.path[0] not in added]
        return one.select(*kept) if 0 < len(kept) < len(one.fields) else one

    return list(map(narrowed, sources))


def _disagreement(first: Source, second: Source) -> str | None:
    ours, theirs = ({field.name: field for field in one.fields} for one in (first, second))
    if extra := sorted(ours.keys() ^ theirs.keys()):
        return f"only one has {', '.join(map(repr, extra))}"
    for name, field in ours.items():
        if not _alike(field.type, theirs[name].type) or len(field.shape) != len(theirs[name].shape):
            return f"{name!r} is {field.type} in one and {theirs[name].type} in the other"
    if first.tokenizer and second.tokenizer and first.tokenizer.vocabulary != second.tokenizer.vocabulary:
        for name in sorted(ours.keys() & {*first.tokenizer.token_fields, *second.tokenizer.token_fields}):
            return f"{name!r} comes from the tokenizer {first.tokenizer.name} and from {second.tokenizer.name}"
    if "label" in ours and first.classes and second.classes and first.classes != second.classes:
        return "'label' numbers other classes in each; convert one with --classes-from the other"
    return None


def _alike(first: pa.DataType, second: pa.DataType) -> bool:
    """Whether two types can share a batch. Widths may differ, but integers must not turn into floats."""
    try:
        widen(first, second)
    except InputError:
        return False
    ours, theirs = (dict(leaves(pa.nulls(0, kind))) for kind in (first, second))
    pairs = ((ours[path].type, theirs[path].type) for path in ours.keys() & theirs.keys())
    return not any(pa.types.is_integer(a) and pa.types.is_floating(b) for pair in pairs for a, b in (pair, pair[::-1]))
