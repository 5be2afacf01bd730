"""Finding the wider views with which a run began, beneath the one that it has now.

A cursor knows each by its digest. One that the user has since replaced, such as an `exclude` of fewer samples, is made
again from the ids that the cursor holds.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.format.nested import Ints
from streamshard.order.id_set import AT_ONCE, Bools, IdSet, as_array
from streamshard.source.views.filter import Filter
from streamshard.source.views.view import View

ROOM = 16 << 10  # The bytes of a cursor that may hold ids.
_MOST_IDS = 1 << 18  # That one view may add to them.
_MOST_BYTES = 1 << 25  # More than zlib can make of all that room.
ADVICE = (
    "To remove samples, keep the view as it was, with each filter that the run has had, and add one on top, as in "
    "source.exclude(first).exclude(second). Its positions count in the view beneath it"
)


class Without(Filter):
    """Leaves out the samples with these rising ids, which number the parts' samples end to end."""

    def __init__(self, parent: View, ids: Ints) -> None:
        self._ids = [ids[ids >= first] - first for first in parent.first_ids[:-1].tolist()]

    def passing(self, view: View, part: int) -> Iterator[Bools]:
        samples = view.parts[part].manifest.samples
        unwanted = IdSet.of_ids(self._ids[part][self._ids[part] < samples], samples)
        return (~unwanted.marks(start, min(start + AT_ONCE, samples)) for start in range(0, samples, AT_ONCE))


def beneath(view: View) -> Iterator[View]:
    """Yields a view, and then each wider one that is left as its last filter is taken off."""
    found: View | None = view
    while found:
        yield found
        found = found.wider


def without(view: View, ids: Ints) -> View | None:
    """Returns the view less the samples with these ids, or None if that leaves none."""
    try:
        return View([view], Without(view, ids))
    except SettingsError:
        return None


def find(view: View, is_sought: Callable[[View], bool], left_out: Ints) -> View | None:
    """Finds the wider view that `is_sought` accepts: one beneath this, as it is or less the `left_out` ids."""
    if found := next(filter(is_sought, beneath(view)), None):
        return found
    made = (without(one, left_out) for one in beneath(view) if len(left_out))
    return next((one for one in made if one and is_sought(one) and not any(map(len, _only_in(view, one)))), None)


def encode_ids(ids: Ints) -> bytes:
    """Compresses rising ids for a cursor. Their gaps compress best with all first bytes together, and so on."""
    gaps = np.diff(ids, prepend=0).astype("<i8")
    return zlib.compress(gaps.view(np.uint8).reshape(-1, 8).T.tobytes()) if len(ids) else b""


def decode_ids(records: Iterable[bytes], known: Ints | None = None) -> Ints:
    """Returns the rising ids in some results of `encode_ids`, together with any that are `known`."""
    found = [np.zeros(0, np.int64) if known is None else known]
    for record in filter(None, records):
        try:
            planes = np.frombuffer(zlib.decompressobj().decompress(record, _MOST_BYTES), np.uint8).reshape(8, -1)
        except (zlib.error, ValueError):
            raise CursorMismatchError("The cursor is damaged: its list of removed samples cannot be read.") from None
        found.append(np.cumsum(planes.T.copy().view("<i8")))
    return np.unique(np.concatenate(found))


def record_of(view: View, earlier: Iterable[bytes], room: int) -> bytes:
    """Encodes the ids that a view's last filter leaves out, less those in the `earlier` records.

    Returns no bytes if they would take more than `room`.
    """
    known = decode_ids(earlier)
    if not (wider := view.wider) or wider.size - view.size > _MOST_IDS + len(known):
        return b""
    ids = [as_array(own) + first for own, first in zip(_only_in(wider, view), view.first_ids, strict=False)]
    record = encode_ids(np.setdiff1d(np.concatenate(ids), known))
    return record if len(record) <= room else b""


def _only_in(view: View, other: View) -> Iterator[IdSet]:
    """Yields, for each part, the samples that a view has and the other lacks."""
    for own, theirs in zip(view.portions, other.portions, strict=True):
        yield own.within(~marks for marks in theirs.marks())
