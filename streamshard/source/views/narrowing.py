"""Finding the wider views with which a run began, beneath the one that it has now.

A cursor knows each by its digest. One that the user has since replaced, such as an `exclude` of fewer samples, is made
again: from the ids that the cursor holds, or from as many of the list's first ids as leave the count that it holds.
"""

from __future__ import annotations

import itertools
import weakref
import zlib
from collections.abc import Callable, Container, Iterable, Iterator

import numpy as np

from streamshard.errors import CursorMismatchError, SettingsError
from streamshard.format.nested import Ints, distinct
from streamshard.order.id_set import AT_ONCE, Bools, IdSet, as_array
from streamshard.source.views.filter import Filter
from streamshard.source.views.mix import Mix
from streamshard.source.views.subset import Subset
from streamshard.source.views.view import View

ROOM = 16 << 10  # The bytes of a cursor that may hold ids.
FIRST_ROOM = 256  # The same for a view that has not been narrowed, since most never are.
_IDS_A_BYTE = 16  # More ids than this for each byte of room are not even tried.
_MOST_BYTES = 1 << 25  # More than zlib can make of all that room.
ADVICE = (
    "To remove samples, keep the view as it was, with each filter that the run has had, and add one on top, as in "
    "source.exclude(first).exclude(second), or on top of the whole ss.mix. Its positions count in the view beneath it. "
    "Or append the new ids to the last list, as in source.exclude([*first, *second])"
)
Counts = tuple[int, ...]  # How many different samples a view has of each of its parts.
_MADE = weakref.WeakKeyDictionary[View, dict[Counts, View]]()  # One load looks for each wider view several times.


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


def widened(view: View, numbers: Container[int], around: View | None = None) -> tuple[View, tuple[int, ...]]:
    """Makes a view again with only some of its filters. Returns it, and the numbers of the filters that it has kept.

    Filters are numbered from the lowest up. One is kept if it is among the `numbers`, and every sample of `around`
    passes it. A list counts positions in the view beneath it, so it is left out as soon as any filter there is.
    """
    made, *above = reversed(list(_chain_of(view)))
    kept: list[int] = []
    number = 0
    for one in above:
        assert one.rule
        is_intact = len(kept) == number  # No filter beneath has been left out.
        if not one.rule.narrows:
            made = one if is_intact else View([made], one.rule)
            continue
        if number in numbers and (is_intact or not one.rule.is_list):
            filtered = one if is_intact else View([made], one.rule)
            if around is None or _lies_within(around, filtered):
                made = filtered
                kept.append(number)
        number += 1
    return made, tuple(kept)


def without(view: View, ids: Ints) -> View | None:
    """Returns the view less the samples with these ids, or None if that leaves none."""
    try:
        return View([view], Without(view, ids))
    except SettingsError:
        return None


def counts_of(view: View) -> Counts:
    """Counts the different samples that a view has of each part."""
    return tuple(portion.count for portion in view.portions)


def can_be_remade(view: View) -> bool:
    """Whether a view has a list that may grow, or a mix whose sources may be narrowed."""
    return any(one.rule and (one.rule.is_list or isinstance(one.rule, Mix)) for one in _chain_of(view))


def find(view: View, is_sought: Callable[[View], bool], left_out: Ints, counts: Counts) -> View | None:
    """Finds the wider view that `is_sought` accepts: one beneath this, or one that is made again.

    `left_out` are ids that it lacked, and `counts` are its own, or empty if the cursor does not tell.
    """
    for one in beneath(view):
        if _may_have_counts(one, counts) and is_sought(one):
            return one
    known = _MADE.setdefault(view, {})
    if counts in known and is_sought(known[counts]):
        return known[counts]
    for one in filter(is_sought, _remade(view, left_out, counts)):
        if _lies_within(view, one):
            known[counts] = one
            return one
    return None


def _may_have_counts(view: View, counts: Counts) -> bool:
    """Whether a view has these counts, or they are empty because the cursor does not tell them."""
    return not counts or counts_of(view) == counts


def _remade(view: View, left_out: Ints, counts: Counts) -> Iterator[View]:
    """Yields views with these counts that the user may have replaced by this one."""
    for one in beneath(view):
        for made in _with_other_ids(one, left_out, sum(counts)):
            if made and _may_have_counts(made, counts):
                yield made
    *_, widest = beneath(view)
    if len(counts) == len(view.parts) and (mix := _with_wider_sources(widest, left_out, counts)):
        yield mix


def _with_other_ids(view: View, left_out: Ints, count: int) -> Iterator[View | None]:
    """Yields up to three guesses at an earlier view of `count` samples, with None for one that would be empty.

    They are the view less the ids `left_out`, the view with those ids in place of its last list, and the view with only
    the beginning of that list.
    """
    if len(left_out) and sum(counts_of(view)) > count:
        yield without(view, left_out)
    unlisted = view.unlisted
    if unlisted is None:
        return
    excluded = sum(counts_of(unlisted)) - count
    if excluded < 0:
        return
    yield without(unlisted, left_out)
    if count:
        rule = next(one.rule for one in _chain_of(view) if isinstance(one.rule, Subset))
        yield without(unlisted, np.sort(rule.excluded_in_order(unlisted)[:excluded]))


def _with_wider_sources(view: View, left_out: Ints, counts: Counts) -> View | None:
    """Returns a mix as it was when its sources had these counts, or None if the view is no such mix."""
    if view.rule and view.rule.changes_lengths:
        mix = _with_wider_sources(view.parents[0], left_out, counts)
        return mix and View([mix], view.rule)
    if not isinstance(view.rule, Mix):
        return None
    parents = []
    first = 0
    for parent in view.parents:
        end = first + len(parent.parts)
        own = counts[first:end]
        ids = left_out[left_out >= view.first_ids[first]] - view.first_ids[first]
        wider = itertools.chain(beneath(parent), _remade(parent, ids, own))
        found = next((one for one in wider if counts_of(one) == own), None)
        if found is None:
            return None
        parents.append(found)
        first = end
    return View(parents, view.rule)


def _chain_of(view: View) -> Iterator[View]:
    """Yields a view and then its ancestors, down to the first that is neither a filter nor a change to lengths."""
    yield view
    while view.rule and (view.rule.narrows or view.rule.changes_lengths):
        view = view.parents[0]
        yield view


def encode_ids(ids: Ints) -> bytes:
    """Compresses rising ids for a cursor. Their gaps compress best with all first bytes together, and so on."""
    gaps = np.diff(ids, prepend=0).astype("<i8")
    planes = gaps.view(np.uint8).reshape(-1, 8).T
    return zlib.compress(planes.tobytes()) if len(ids) else b""


def decode_ids(records: Iterable[bytes], known: Ints | None = None) -> Ints:
    """Returns the rising ids in some results of `encode_ids`, together with any that are `known`."""
    found = [np.zeros(0, np.int64) if known is None else known]
    for record in filter(None, records):
        try:
            raw = zlib.decompressobj().decompress(record, _MOST_BYTES)
            planes = np.frombuffer(raw, np.uint8).reshape(8, -1)
        except (zlib.error, ValueError):
            raise CursorMismatchError("The cursor is damaged: its list of removed samples cannot be read.") from None
        gaps = planes.T.copy().view("<i8")
        found.append(np.cumsum(gaps))
    return distinct(*found)


def record_of(view: View, earlier: Iterable[bytes], room: int, lists_only: bool = False) -> bytes:
    """Encodes the ids that a view's last list and last filter leave out, less those in the `earlier` records.

    A filter whose ids do not fit in the `room` is passed over.
    """
    known = decode_ids(earlier)
    record = b""
    for first, own in _last_filters(view, lists_only):
        wider = own.parents[0]
        if sum(counts_of(wider)) - sum(counts_of(own)) > _IDS_A_BYTE * room + len(known):
            continue
        pairs = zip(_only_in(wider, own), own.first_ids, strict=False)
        ids = np.concatenate([first + start + as_array(lost) for lost, start in pairs])
        with_recorded = decode_ids([record], ids)
        longer = encode_ids(np.setdiff1d(with_recorded, known, assume_unique=True))
        if len(longer) <= room:
            record = longer
    return record


def _last_filters(view: View, lists_only: bool) -> Iterator[tuple[int, View]]:
    """Yields the views that the last list and the last filter made, each with its first id in this view.

    A mix with no filter on top has those of its sources.
    """
    chain = list(_chain_of(view))
    filters = [one for one in chain if one.rule and one.rule.narrows]
    lists = [one for one in filters if one.rule and one.rule.is_list]
    for one in dict.fromkeys(lists[:1] if lists_only else lists[:1] + filters[:1]):
        yield 0, one
    if not filters and isinstance(chain[-1].rule, Mix):
        first = 0
        for parent in chain[-1].parents:
            yield from ((first + start, one) for start, one in _last_filters(parent, lists_only))
            first += int(parent.first_ids[-1])


def _lies_within(view: View, other: View) -> bool:
    """Whether the other view has every sample of this one."""
    return not any(map(len, _only_in(view, other)))


def _only_in(view: View, other: View) -> Iterator[IdSet]:
    """Yields, for each part, the samples that a view has and the other lacks."""
    for own, theirs in zip(view.portions, other.portions, strict=True):
        yield own.within(~marks for marks in theirs.marks())
