"""Every sample, counted as what its decoders deliver."""

from __future__ import annotations

from collections.abc import Sequence

from streamshard.source.counted_dataset import CountedDataset, Counts
from streamshard.source.stored_dataset import StoredDataset
from streamshard.source.views.truncate import measured_again
from streamshard.source.views.view import Draw, Portions, Rule, View


class Counted(Rule):
    needs_order_2 = True

    def __init__(self, counts: Sequence[Counts]) -> None:
        self._counts = counts

    def describe(self, view: View) -> str:
        return f"counted {[part.counted for part in view.parts]}"

    def parts(self, inherited: Sequence[StoredDataset]) -> Sequence[StoredDataset]:
        pairs = zip(inherited, self._counts, strict=True)
        return [CountedDataset(part, counts) if counts else part for part, counts in pairs]

    def apply(self, view: View, draw: Draw) -> Portions:
        return measured_again(view, draw)
