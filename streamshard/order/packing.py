"""Packing samples into rows of one width: best fit, longest first, on the histogram of their lengths."""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.format.nested import Ints, distinct, offsets_of, spans


@dataclass(frozen=True, eq=False)
class Pieces:
    """Whole or cut samples, row after row: each one's sample, its first token there, its length and its row."""

    samples: Ints
    starts: Ints
    lengths: Ints
    rows: Ints

    def __getitem__(self, chosen: Any) -> Pieces:
        return Pieces(*(array[chosen] for array in vars(self).values()))

    @staticmethod
    def none() -> Pieces:
        """Returns no pieces at all."""
        return Pieces(*[np.zeros(0, np.int64)] * 4)

    @staticmethod
    def joined(several: list[Pieces]) -> Pieces:
        """Concatenates several `Pieces`."""
        return Pieces(*map(np.concatenate, zip(*(vars(one).values() for one in several), strict=True)))


def clipped(pieces: Pieces, start: int, end: int) -> Pieces:
    """Returns the pieces between two positions, as if laid end to end from 0. Those at the edges are cut."""
    bounds = offsets_of(pieces.lengths)
    inside = bounds.clip(start, end)
    cut = Pieces(pieces.samples, pieces.starts + (inside - bounds)[:-1], np.diff(inside), pieces.rows)
    return cut[cut.lengths > 0]


def pack(lengths: Ints, width: int, whole: bool, vary: bool = False) -> Pieces:
    """Packs every token into a row. The `samples` of the result are positions in `lengths`.

    A sample that is longer than a row fills rows by itself, and its end is placed like a short sample. With `whole`,
    rows are added as needed. Otherwise there are just enough for the tokens, and samples that find no room are cut to
    fill the gaps. With `vary`, the first samples each start a row, so that the same lengths in another order regroup.
    """
    fewest = -(-int(lengths.sum()) // width)
    fulls, ends = np.divmod(lengths, width)
    full = int(fulls.sum())
    long = np.repeat(np.arange(len(lengths)), fulls)
    alone = Pieces(long, spans(np.zeros_like(fulls), fulls) * width, np.full(full, width), np.arange(full))

    items = np.flatnonzero(ends)
    spare = max(0, fewest - full - int((2 * ends > width).sum())) // 2 if vary else 0
    leading = np.flatnonzero(2 * ends[items] <= width)[:spare]
    starters = items[leading]
    items = np.delete(items, leading)
    items = items[np.argsort((-ends[items]).astype(np.min_scalar_type(-width)), kind="stable")]
    room = len(items) if whole else fewest - full - len(starters)
    rows = np.concatenate([np.arange(len(starters)), _best_fit(ends[items], width - ends[starters], room, width)])
    items = np.concatenate([starters, items])
    short = Pieces(items, fulls[items] * width, ends[items], rows + full)

    placed = Pieces.joined([alone, short[rows >= 0]])
    if (rows < 0).any():
        gaps = width - np.bincount(placed.rows, placed.lengths, fewest).astype(np.int64)
        placed = Pieces.joined([placed, _cut_to_fit(short[rows < 0], gaps)])
    return placed[np.argsort(placed.rows.astype(np.min_scalar_type(len(placed.rows))), kind="stable")]


def _best_fit(falling: Ints, started: Ints, empty: int, width: int) -> Ints:
    """Puts each of the `falling` lengths in the row with the smallest gap that holds it. Returns its row, or -1.

    `started` are the gaps of rows that are begun, and `empty` more rows may be used. Rows with equal gaps are filled
    together, as are samples of equal length.
    """
    rows_by_gap: dict[int, list[tuple[int, int]]] = {width: [(len(started), empty)]} if empty else {}
    for row, gap in enumerate(started.tolist()):
        rows_by_gap.setdefault(gap, []).append((row, 1))
    gaps = sorted(rows_by_gap)
    moves = [0, 0, 0]
    firsts = np.flatnonzero(np.diff(falling, prepend=0))
    for length, left in zip(falling[firsts].tolist(), np.diff(firsts, append=len(falling)).tolist(), strict=True):
        while left:
            place = bisect.bisect_left(gaps, length)
            if place == len(gaps):
                moves += (-1, 1, left)
                break
            gap = gaps[place]
            alike = rows_by_gap[gap]
            row, count = alike.pop()
            each = gap // length if gap < left * length else left
            used = count if count * each <= left else left // each
            moves += (row, used, each)
            left -= used * each
            if used < count:
                alike.append((row + used, count - used))
            elif not alike:
                del gaps[place], rows_by_gap[gap]
            gap -= each * length
            if gap in rows_by_gap:
                rows_by_gap[gap].append((row, used))
            elif gap:
                rows_by_gap[gap] = [(row, used)]
                bisect.insort(gaps, gap)
    first_rows, used_rows, per_row = np.array(moves, np.int64).reshape(-1, 3).T
    return np.repeat(spans(first_rows, used_rows), np.repeat(per_row, used_rows))


def _cut_to_fit(left: Pieces, gaps: Ints) -> Pieces:
    """Cuts the samples that found no room, so that they fill the rows' gaps, the widest first."""
    rows = np.argsort(-gaps, kind="stable")
    sample_starts = offsets_of(left.lengths)
    gap_starts = offsets_of(gaps[rows])
    cuts = distinct(sample_starts, gap_starts[gap_starts < sample_starts[-1]])
    which = np.searchsorted(sample_starts, cuts[:-1], "right") - 1
    starts = left.starts[which] + cuts[:-1] - sample_starts[which]
    return Pieces(left.samples[which], starts, np.diff(cuts), rows[np.searchsorted(gap_starts, cuts[:-1], "right") - 1])
