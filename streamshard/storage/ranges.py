"""Reading many byte ranges at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from streamshard.errors import CorruptDataError
from streamshard.storage.local_ranges import SharedFile
from streamshard.storage.store import Store
from streamshard.storage.threads import REMOTE_THREADS, cores, run_all

T = TypeVar("T")
_LOCAL_THREADS = max(1, min(4, cores() - 1))
_LOCAL_SHARE = 256 << 10  # The fewest bytes that are worth a thread.
_LARGEST_READ = 2 << 20  # From a disk. A server is asked for more at once if there is much to fetch.
_LARGEST_REQUEST = 16 << 20
_FEWEST_REQUESTS = 4  # At once, since one connection to S3 is much slower than the network.
_BYTES_IN_FLIGHT = _FEWEST_REQUESTS * _LARGEST_REQUEST  # For each call.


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
    keys: Sequence[Range] = (),
) -> list[T]:
    """`use(position, data)` for each range, as soon as it arrives. Ranges up to `gap` apart share a request.

    `use` checks the bytes, and raises `CorruptDataError` before it has any effect. The range is then fetched again by
    itself. If it stays bad, the error is raised with its place, or `damaged` gives the result instead.
    The store's cache is asked first, and gets each fetched range that `use` has accepted. It knows the ranges by
    their `keys`, if there are any.
    """
    if (cache := store.cache) is None:
        return _fetch(store, ranges, use, gap, damaged)
    keys = keys or ranges
    found: dict[int, T] = {}

    def serve(position: int) -> None:
        """Gives a range's cached bytes to `use`, and drops them from the cache if they are damaged."""
        if (data := cache.get(keys[position])) is not None:
            try:
                found[position] = use(position, memoryview(data))
            except CorruptDataError:
                cache.drop(keys[position])

    def keep(number: int, data: memoryview) -> T:
        """Gives a fetched range to `use`, and caches it once that has accepted it."""
        result = use(missing[number], data)
        cache.put(keys[missing[number]], data)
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
    """Does `read_ranges` without the cache."""
    results: list[Any] = [None] * len(ranges)
    requests = _join(ranges, gap, _LARGEST_READ if store.local else _largest_request(ranges))
    spans = [Range(*ranges[positions[0]][:2], ranges[positions[-1]].end) for positions in requests]
    files = _shared_files(store, spans) if store.local else []

    def request(number: int) -> None:
        """Makes one request, and hands each of its ranges on."""
        positions = requests[number]
        (_, start, _) = spans[number]
        try:
            data = memoryview(
                store.read_from(files[number], *spans[number]) if files else store.read_range(*spans[number])
            )
        except CorruptDataError:
            data = None
        for position in positions:
            _, first, end = ranges[position]
            results[position] = settle(position, data and data[first - start : end - start])

    def settle(position: int, data: memoryview | None) -> T:
        """Gives one range's bytes to `use`, and fetches them again if they are missing or damaged."""
        place = ranges[position]

        def read(again: bool) -> T:
            """Gives `use` the bytes at hand, or fetches them if there are none or this is a further try."""
            if data and not again:
                return use(position, data)
            return use(position, memoryview(store.read_range(*place, again=again)))

        try:
            return store.remote.retry_damaged(read)
        except CorruptDataError as error:
            reason = error.reason
        failure = CorruptDataError(f"{reason}. {store.advice}", shard=store.url_of(place.name), offset=place.start)
        if damaged is None:
            raise failure
        return damaged(position, failure)

    try:
        run_all(request, range(len(requests)), store.read_threads or _threads(store, spans))
    finally:
        for file in set(files):
            file.close()
    return results


def _largest_request(ranges: Sequence[Range]) -> int:
    """Chooses the most bytes in one remote request, so that adjoining ranges spread over a few connections."""
    sizes = [end - start for _, start, end in ranges]
    share = sum(sizes) // _FEWEST_REQUESTS + max(sizes, default=0) - 1
    return min(max(_LARGEST_READ, share), _LARGEST_REQUEST)


def _threads(store: Store, requests: Sequence[Range]) -> int:
    """How many requests to run at once: on a disk more for more bytes, and remotely as many as fit in flight."""
    sizes = [end - start for _, start, end in requests]
    if store.local:
        return min(_LOCAL_THREADS, 1 + sum(sizes) // _LOCAL_SHARE)
    largest_first = itertools.accumulate(sorted(sizes, reverse=True)[:REMOTE_THREADS])
    return max(_FEWEST_REQUESTS, sum(total <= _BYTES_IN_FLIGHT for total in largest_first))


def _shared_files(store: Store, requests: Sequence[Range]) -> list[SharedFile]:
    """The file of each request. Only consecutive requests share one, so few are open at once."""
    files: list[SharedFile] = []
    for name, same in itertools.groupby(request.name for request in requests):
        reads = len(list(same))
        files += [SharedFile(store.remote.path(name), reads)] * reads
    return files


def _join(ranges: Sequence[Range], gap: int, largest: int) -> list[range]:
    """Groups ranges that are at most `gap` apart into requests, and returns each as a range of their positions."""
    requests = []
    first = 0
    for position in range(1, len(ranges) + 1):
        if position < len(ranges):
            this, before = ranges[position], ranges[position - 1]
            near = this.name == before.name and 0 <= this.start - before.end <= gap
            if near and this.end - ranges[first].start <= largest:
                continue
        requests.append(range(first, position))
        first = position
    return requests
