"""Ranks that go through the stages of one job together, with or without a process group."""

from __future__ import annotations

import functools
import json
import os
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch.distributed import HashStore, PrefixStore, rendezvous  # type: ignore[attr-defined]

from streamshard import frameworks
from streamshard.errors import SettingsError, StreamshardError
from streamshard.training.ranks import find_rank, in_process_group

_JOIN_SECONDS = 600
_POLL_SECONDS = 0.02
_ALONE = "For work that one rank does alone, pass world_size=1."


class Lockstep:
    """The ranks talk through torch's key-value store. A collective would time out while one waits for a slow rank."""

    def __init__(self, world_size: int | None) -> None:
        self.rank, self.world_size = find_rank(None, world_size)
        self._store: Any = _store_of_job(self.rank, self.world_size) if self.world_size > 1 else HashStore()
        self._stages = 0

    def join(self, job: str) -> None:
        """Waits for all ranks, and raises unless they describe their `job` alike."""
        if len(set(self.gather(lambda: job, _JOIN_SECONDS))) > 1:
            raise SettingsError(f"The ranks share this work, but their datasets or arguments differ. {_ALONE}")

    def gather(self, work: Callable[[], Any], seconds: float = float("inf")) -> list[Any]:
        """Every rank's result of `work`, which must be JSON. If one rank raises, so do the others."""
        self._stages += 1
        keys = [f"{self._stages}/{rank}" for rank in range(self.world_size)]
        try:
            self._store.set(keys[self.rank], json.dumps(work()))
            self._wait(keys, seconds)
        except BaseException as error:
            self._store.compare_set("failure", "", f"Rank {self.rank} has failed: {error!r}")
            raise
        results = [json.loads(self._store.get(key)) for key in keys]
        # Rank 0 may be the store's server, so it must not exit before the others have read.
        if self.rank:
            self._store.set(f"{keys[self.rank]}/read", "")
        else:
            self._wait([f"{key}/read" for key in keys[1:]], _JOIN_SECONDS)
        return results

    def on_first(self, work: Callable[[], Any]) -> Any:
        """The result of `work`, which only rank 0 runs."""
        return self.gather(lambda: None if self.rank else work())[0]

    def count(self, amount: int) -> int:
        """Adds to a sum that the ranks share, and returns it. Raises if another rank has failed."""
        self._check()
        return int(self._store.add("count", amount))

    def _check(self) -> None:
        """Raises the failure that any rank has reported."""
        if self._store.check(["failure"]):
            raise StreamshardError(self._store.get("failure").decode())

    def _wait(self, keys: list[str], seconds: float) -> None:
        """Waits until the store has all these keys. Raises if a rank fails or the time runs out."""
        deadline = time.monotonic() + seconds
        while keys and not self._store.check(keys):
            self._check()
            if time.monotonic() > deadline:
                raise SettingsError(f"All {self.world_size} ranks must make this call, and some have not. {_ALONE}")
            time.sleep(_POLL_SECONDS)


def _store_of_job(rank: int, world_size: int) -> Any:
    """A store with keys of its own, since torchrun's outlasts both this call and a restart of the ranks."""
    shared = frameworks.default_store() if in_process_group() else _rendezvous_store(rank, world_size)
    prefix = f"streamshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    calls = shared.add(f"{prefix}/calls/{rank}", 1)
    return PrefixStore(f"{prefix}/{calls}", shared)


@functools.cache
def _rendezvous_store(rank: int, world_size: int) -> Any:
    """The key-value store at MASTER_ADDR, for ranks that have no process group."""
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        raise SettingsError(
            f"This process is rank {rank} of {world_size}, and cannot reach the others to share the work. Use "
            f"torchrun, start a process group, or set MASTER_ADDR and MASTER_PORT. {_ALONE}"
        )
    store, _, _ = next(rendezvous("env://", rank, world_size, timeout=timedelta(seconds=_JOIN_SECONDS)))
    return store
