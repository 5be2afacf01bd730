"""Blending sources."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from streamshard.arguments import is_real
from streamshard.errors import SettingsError
from streamshard.source import source
from streamshard.source.agreement import in_agreement
from streamshard.source.source import Source
from streamshard.source.views.arguments import as_weights
from streamshard.source.views.mix import Mix
from streamshard.source.views.view import View
from streamshard.storage.store import Url
from streamshard.storage.threads import concurrently

MOST_SOURCES = 1000  # In a recipe, whose cursor has an entry for each.


def mix(
    sources: Iterable[Source | Url] | Mapping[str, Source | Url],
    weights: ArrayLike | Mapping[str, float] | None = None,
    by: str = "samples",
    size: int | None = None,
) -> Source:
    """Blends sources into one Source, in which each keeps its share all through the epoch.

    Text and chats can be mixed: a source without a loss mask, or without labels, learns every token.

    Args:
        sources: A list of Sources or URLs, or a dict of them by name.
        weights: Each source's weight, as a list or by name. By default they are in proportion to size.
        by: What the weights and `size` count: "samples" or "tokens".
        size: The size of an epoch. By default the sources' total, so a small source may repeat.

    Example:
        mixed = ss.mix({"web": "data/web", "code": "data/code"}, weights={"web": 7, "code": 3}, by="tokens")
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
    rule = Mix(len(given), cast("ArrayLike | None", weights), by, size, names)
    opened = in_agreement(open_all(given), [repr(title) for title in names or range(len(given))])
    view = View([one.view for one in opened], rule)
    supplied = [fields for one in opened for fields in one.catalog.supplied]
    mixed = Source(view, [field.name for field in opened[0].fields], is_mix=True, supplied=supplied)
    if by == "tokens":
        mixed.require_one_length("Mixing by tokens")
    return mixed


def open_all(sources: Iterable[Source | Url], storage_options: Mapping[str, Any] | None = None) -> list[Source]:
    """Opens all the URLs among these at once, and returns a Source for each item."""
    return concurrently(
        lambda one: one if isinstance(one, Source) else source.open(one, storage_options=storage_options), sources
    )


def weights_by_name(weights: Mapping[str, float], names: Sequence[str]) -> NDArray[np.float64]:
    """Checks a dict of weights, and returns them in the order of the names, with 0 for one that is left out."""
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
