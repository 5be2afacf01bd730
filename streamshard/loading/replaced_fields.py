"""Why a cursor cannot go on after an index field that decided its order was replaced or dropped."""

from __future__ import annotations

from collections.abc import Iterable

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


def likely_cause(view: View) -> str:
    """What to add to the message that a cursor has another view, if a replaced or dropped field would explain it."""
    if view.replaced:
        return f". This view reads {_listed(view.replaced)}, whose values have been replaced. {_ADVICE}"
    stored = (part.manifest for part in view.stored)
    if names := [name for dataset in stored for name in dataset.replaced]:
        return f". That view may have read {_listed(names)}, whose values have been replaced or dropped"
    return ""


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in dict.fromkeys(names))
