"""Where a stored dataset's episodes begin, and which neighbours the windows of some samples need."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints, Path, spans, take
from streamshard.format.schema import concat
from streamshard.source.stored_dataset import StoredDataset


@dataclass(frozen=True, eq=False)
class Windowing:
    """The windows over one stored dataset. `starts` has the id of each episode's first sample, and then the total."""

    offsets: Mapping[Path, tuple[int, ...]]
    by: str | None
    starts: Ints

    def __repr__(self) -> str:
        """The text that goes into a view's digest, and so into cursors."""
        return repr((sorted(self.offsets.items()), self.by))

    @property
    def reach(self) -> tuple[int, ...]:
        """The offsets of all fields together with 0, rising."""
        return tuple(sorted({0}.union(*self.offsets.values())))

    def offsets_at(self, path: Path | None) -> tuple[int, ...]:
        """The offsets of a field, or of the one that it is nested in. A field without a window has none."""
        return next((own for root, own in self.offsets.items() if path and path[: len(root)] == root), ())


def episode_starts(part: StoredDataset, by: str | None) -> Ints:
    """Returns each episode's first id, and then the number of samples. Raises if an episode is in two places."""
    samples = part.manifest.samples
    if by is None or not samples:
        return np.array([0, samples])
    if by not in part.manifest.index_fields:
        raise SettingsError(
            f"windows takes as `by` an index field, and {by!r} is none in {part.store.url}, which has: "
            f"{', '.join(part.manifest.index_fields) or 'none'}. Run `streamshard add URL --index {by}`, or convert "
            f"with --index {by}. If all samples are one sequence, pass by=None."
        )
    starts_by_chunk = []
    names_by_chunk = []
    done = 0
    for column in part.column_in_chunks(by):
        changes = _changes(_codes(column))
        starts_by_chunk.append(done + changes)
        names_by_chunk.append(take(column, changes))
        done += len(column)
    starts = np.concatenate(starts_by_chunk)
    names = concat(names_by_chunk)
    codes = _codes(names)
    changes = _changes(codes)
    # Values are numbered as they first come, so one that comes back is out of step.
    if len(repeated := changes[codes[changes] != np.arange(len(changes))]):
        again = int(repeated[0])
        raise SettingsError(
            f"The samples with {by} = {names[again].as_py()!r:.80} do not adjoin in {part.store.url}: they begin at id "
            f"{starts[np.argmax(codes == codes[again])]:,}, and again at id {starts[again]:,}. Sort the data by "
            "episode and time before converting, or give each episode a value of its own."
        )
    return np.append(starts[changes], samples)


def centres_of(starts: Ints, ids: Ints) -> Ints:
    """Returns a table with three ids for each sample: its own, and the first and the last of its episode."""
    episodes = np.searchsorted(starts, ids, "right")
    return np.stack([ids, starts[episodes - 1], starts[episodes] - 1], 1)


def with_neighbours(starts: Ints, ids: Ints, offsets: Iterable[int]) -> Ints:
    """Returns the rising ids of these samples and of their neighbours at these offsets, within each episode."""
    own, first, last = centres_of(starts, np.sort(ids)).T
    steps = np.array(sorted({0, *offsets}))
    ranges = np.split(steps, np.flatnonzero(np.diff(steps) > 1) + 1)
    by_range = [_merged(np.clip(own + one[0], first, last), np.clip(own + one[-1], first, last)) for one in ranges]
    lows, highs = np.concatenate(by_range, 1)
    order = np.argsort(lows)
    lows, highs = _merged(lows[order], np.maximum.accumulate(highs[order]))
    return spans(lows, highs + 1 - lows)


def _merged(lows: Ints, highs: Ints) -> Ints:
    """Merges sorted ranges of ids that touch or overlap, and returns their first ids and their last ids."""
    gaps = lows[1:] > highs[:-1] + 1
    return np.stack([lows[np.append(True, gaps)], highs[np.append(gaps, True)]])


def _codes(column: pa.Array) -> Ints:
    """Numbers a column's different values in the order in which they first come."""
    return np.asarray(column.dictionary_encode().indices)


def _changes(codes: Ints) -> Ints:
    """Returns the positions at which a code differs from the one before, beginning with 0."""
    return np.flatnonzero(np.diff(codes, prepend=-1))
