"""Reading many byte ranges at once."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from streamshard.errors import CorruptDataError
from streamshard.storage.store import Store
from streamshard.storage.threads import REMOTE_THREADS, run_all

T = TypeVar("T")
_LOCAL_THREADS = max(1, min(4, (os.cpu_count() or 1) - 1))
_LARGEST_REQUEST = 2 << 20


class Range(NamedTuple):
    name: str
    start: int
    end: int


def read_ranges(
    store: Store,
    ranges: Sequence[Range],
    use: Callable[[int, memoryview], T],
    gap: int = 0,
    damaged: Callable[[int, CorruptDataError], T] | None = None,
) -> list[T]:
    """`use(position, data)` for each range, as soon as it arrives. Ranges up to `gap` apart share a request.

    `use` checks the bytes, and raises `CorruptDataError` before it has any effect. The range is then fetched again by
    itself. If it stays bad, the error is raised with its place, or `damaged` gives the result instead.
    The store's cache is asked first, and gets each fetched range that `use` has accepted.
    """
    if (cache := store.cache) is None:
        return _fetch(store, ranges, use, gap, damaged)
    found: dict[int, T] = {}

    def serve(position: int) -> None:
        if (data := cache.get(ranges[position])) is not None:
            try:
                found[position] = use(position, memoryview(data))
            except CorruptDataError:
                cache.drop(ranges[position])

    def keep(number: int, data: memoryview) -> T:
        result = use(missing[number], data)
        cache.put(ranges[missing[number]], data)
        return result

    run_all(serve, range(len(ranges)), store.read_threads or _LOCAL_THREADS)
    missing = [position for position in range(len(ranges)) if position not in found]
    store.count("cache_hits", len(found))
    store.count("cache_misses", len(missing))
    instead = (lambda number, error: damaged(missing[number], error)) if damaged else None
    found.update(zip(missing, _fetch(store, [ranges[one] for one in missing], keep, gap, instead), strict=True))
    return [found[position] for position in range(len(ranges))]


def _fetch(
    store: Store,
    ranges: Sequence[Range],
    use: Callable[[int, memoryview], T],
    gap: int,
    damaged: Callable[[int, CorruptDataError], T] | None,
) -> list[T]:
    results: list[Any] = [None] * len(ranges)

    def request(positions: range) -> None:
        name, start, _ = ranges[positions[0]]
        try:
            data = memoryview(store.read_range(name, start, ranges[positions[-1]].end))
        except CorruptDataError:
            data = None
        for position in positions:
            _, first, end = ranges[position]
            results[position] = settle(position, data and data[first - start : end - start])

    def settle(position: int, data: memoryview | None) -> T:
        place = ranges[position]
        for tries in range(store.fetches):
            try:
                return use(position, data or memoryview(store.read_range(*place, again=tries > 0)))
            except CorruptDataError as error:
                reason, data = error.reason, None
        advice = "Restore the shard from a copy, or convert again."
        failure = CorruptDataError(f"{reason}. {advice}", shard=store.url_of(place.name), offset=place.start)
        if damaged is None:
            raise failure
        return damaged(position, failure)

    run_all(request, _join(ranges, gap), store.read_threads or (_LOCAL_THREADS if store.local else REMOTE_THREADS))
    return results


def _join(ranges: Sequence[Range], gap: int) -> list[range]:
    requests, first = [], 0
    for position in range(1, len(ranges) + 1):
        if position < len(ranges):
            this, before = ranges[position], ranges[position - 1]
            near = this.name == before.name and 0 <= this.start - before.end <= gap
            if near and this.end - ranges[first].start <= _LARGEST_REQUEST:
                continue
        requests.append(range(first, position))
        first = position
    return requests
