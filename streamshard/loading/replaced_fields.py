"""Why a cursor cannot go on after an index field that decided its order was replaced or dropped."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from streamshard.errors import CursorMismatchError
from streamshard.order.settings import Leg
from streamshard.source.views.view import View

_ADVICE = "Load no cursor and start anew, and give new values a new name while a run needs the old ones"


def check_legs(view: View, legs: Iterable[Leg]) -> None:
    """Refuses steps that were batched by values which are gone, since nothing tells which samples those steps had."""
    for layout in (leg.layout for leg in legs):
        names = view.replaced_among(layout.index_fields)
        if len(names) != layout.replacements:
            raise CursorMismatchError(
                f"The cursor does not belong to this run: its batches were formed by "
                f"{_listed(names or layout.index_fields)}, whose values have been replaced or dropped since. {_ADVICE}."
            )


def counts_in(view: View) -> tuple[int, ...]:
    """Counts, for each dataset of a view, how often an index field has been replaced or dropped."""
    return tuple(len(part.manifest.replaced) for part in view.stored)


def likely_cause(view: View, counts_then: Sequence[int]) -> str:
    """What to add to the message that a cursor has another view, if this one reads a field that was replaced since."""
    pairs = zip(view.stored, itertools.chain(counts_then, itertools.repeat(0)), strict=False)
    names = [name for part, count in pairs for name in part.manifest.replaced[count:] if name in view.replaced]
    if not names:
        return ""
    return f". This view reads {_listed(names)}, whose values have been replaced since. {_ADVICE}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in dict.fromkeys(names))
