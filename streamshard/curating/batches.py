"""Computing new fields from a Loader's batches, on all ranks.

Each rank takes an equal span of the samples that have no values yet, and stores its values as it goes. Then the
ranks make the files of the shards that several ranks or attempts shared, and rank 0 publishes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from streamshard.curating.computing import Computation, compute
from streamshard.curating.group_files import bounds_of
from streamshard.curating.saving import Outputs, place_of
from streamshard.errors import InputError
from streamshard.training import host_columns
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader
from streamshard.training.lockstep import Lockstep
from streamshard.writing import engines
from streamshard.writing.journal import Journal, digest
from streamshard.writing.shards import Written


def compute_in_batches(
    setup: Computation,
    resume: bool | None,
    report: Callable[[int, int], None],
    publish: Callable[[list[Written]], Any],
) -> Any:
    """Runs the function on this rank's share of the batches, stores the files, and publishes them on rank 0.

    Every rank returns what `publish` has returned there, which must be JSON.
    """
    assert setup.batching
    owners = setup.owners()
    ranks = Lockstep(setup.batching.world_size)
    ranks.join(digest(owners, setup.batching.size, resume))
    spans = ranks.on_first(lambda: _spans_left(setup, owners, resume))
    total = setup.stored.manifest.samples
    reused = total - sum(end - start for start, end in spans)
    report(reused, reused)

    def count(samples: int) -> None:
        report(reused + ranks.count(samples), reused)

    def store_files(shards: Sequence[int]) -> list[Written]:
        """Makes these shards' files from the saved values, or finds them in the journal."""
        own = {number: owners[number] for number in shards}
        return compute(setup, own, engines.named("local", 0), 0, lambda *_: None)

    every = range(len(owners))
    mask = _share(spans, total, setup.batching.size, ranks)
    ranks.gather(lambda: _run(setup, owners, mask, count))
    ranks.gather(lambda: len(store_files(every[ranks.rank :: ranks.world_size])))
    report(total, reused)
    return ranks.on_first(lambda: publish(store_files(every)))


def _spans_left(setup: Computation, owners: Sequence[str], resume: bool | None) -> list[tuple[int, int]]:
    """The spans of ids that have no values, once `resume` has decided about the earlier work."""
    journal = Journal(setup.stored.store)
    journal.settle(owners, resume, "the function")
    spans = []
    for number, owner in enumerate(owners):
        if journal.segments(owner):
            continue
        start, *_, end = bounds_of(setup.stored.manifest, number)
        for saved in (*journal.checkpoints(owner), range(end, end)):
            if start < saved.start:
                spans.append((start, saved.start))
            start = max(start, saved.stop)
    return spans


def _share(spans: Sequence[Sequence[int]], total: int, batch_size: int, ranks: Lockstep) -> np.ndarray[Any, Any]:
    """A mask of this rank's samples. They are whole batches, so that the world size changes no batch."""
    batches = -(-sum(end - start for start, end in spans) // batch_size)
    first, last = (batches * rank // ranks.world_size * batch_size for rank in (ranks.rank, ranks.rank + 1))
    mask = np.zeros(total, bool)
    passed = 0
    for start, end in spans:
        mask[start:end][max(0, first - passed) : max(0, last - passed)] = True
        passed += end - start
    return mask


def _run(setup: Computation, owners: Sequence[str], mask: np.ndarray[Any, Any], count: Callable[[int], None]) -> None:
    """Calls the function on the batches of these samples, and saves what it returns."""
    assert setup.batching and setup.function
    if not mask.any():
        return
    dataset = Dataset(
        setup.source if mask.all() else setup.source.subset(mask),
        batch_size=setup.batching.size,
        decode=setup.batching.decode,
        shuffle=False,
        tail="uneven",
        with_ids=True,
        world_size=1,
    )
    loader = Loader(dataset, device=setup.batching.device)
    with Outputs(setup, owners, mask, count) as outputs, contextlib.closing(iter(loader)) as batches:  # type: ignore[type-var]
        for batch in batches:
            ids = np.asarray(host_columns.copied(batch["_id"]))
            try:
                made = setup.function(batch)
            except Exception as error:
                raise InputError(f"the function raised {error!r}.").at(place_of(ids), None) from error
            outputs.add(ids, made)
