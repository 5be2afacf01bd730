"""Running jobs on a Ray cluster, whose nodes must all reach the inputs and the output."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Generator, Iterator
from typing import Any

import ray

from streamshard.errors import StreamshardError
from streamshard.frameworks import start_ray_on_loopback
from streamshard.writing.engines import Work

_ATTEMPTS = 5


def run(work: Work, setup: Any, jobs: Iterator[Any], workers: int | None) -> Generator[Any, None, None]:
    """Runs `work(setup, job)` for each job as a Ray task, and yields the events."""
    started = not ray.is_initialized()
    if started:
        _connect()
    running: list[Any] = []
    try:
        # A job gives the same events each time, so Ray can run it again when its worker dies.
        remote = ray.remote(max_retries=_ATTEMPTS - 1)(work)
        shared = ray.put(setup)
        while True:
            room = (workers or int(ray.cluster_resources().get("CPU", 0)) + 1) - len(running)
            running += [remote.remote(shared, job) for job in itertools.islice(jobs, max(room, 0))]
            if not running:
                return
            for events in ray.wait(running)[0]:
                if (event := next(events, None)) is None:
                    running.remove(events)
                else:
                    yield ray.get(event)
    except ray.exceptions.RayError as error:
        advice = "Finished work is kept: run the same command again."
        raise StreamshardError(f"Ray could not run a task: {str(error).strip().splitlines()[-1]} {advice}") from error
    finally:
        for events in running:
            with contextlib.suppress(ray.exceptions.RayError):
                ray.cancel(events)
        if started:
            ray.shutdown()


def _connect() -> None:
    """Joins the cluster that RAY_ADDRESS names or that runs here, or else starts one that only this machine reaches."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address = os.environ.get("RAY_ADDRESS")
    try:
        if address != "local":
            ray.init(address or "auto")
            return
    except ConnectionError as error:
        if address:
            raise StreamshardError(f"There is no Ray cluster at RAY_ADDRESS={address}: {error}") from None
    start_ray_on_loopback(ray)
