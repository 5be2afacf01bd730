"""The counters behind `Loader.metrics`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from streamshard.loading.skipping import Skips
from streamshard.loading.stream import Tally
from streamshard.source.source import Source


@dataclass(eq=False)
class Metrics:
    """A Loader's counters. The loop has `waited` these seconds for batches, and `stepped` these working on them."""

    skips: Skips
    steps: int = 0
    waited: float = 0
    stepped: float = 0
    tally: Tally = field(default_factory=Tally)

    def report(self, source: Source) -> dict[str, float]:
        """These counters by their public names, with those of the source's storage."""
        storage: Counter[str] = Counter()
        for store in source.catalog.stores:
            storage.update(store.counters)
        return {
            "steps": self.steps,
            "wait_seconds": self.waited,
            "wait_fraction": self.waited / (self.waited + self.stepped) if self.steps else 0.0,
            "padding": 1 - self.tally.real / self.tally.padded if self.tally.padded else 0.0,
            "skipped_samples": self.skips.count,
            **storage,
        }
