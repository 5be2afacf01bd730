"""Fetching the values that have stayed in the input files, for blocks whose places are known."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
from google.protobuf.message import DecodeError

from streamshard.errors import CorruptDataError, StreamshardError
from streamshard.format import conformance, places
from streamshard.format.places import InputSpan, Places
from streamshard.inputs.in_place.kinds import KINDS
from streamshard.storage.input_store import InputStore
from streamshard.storage.ranges import Range, read_ranges
from streamshard.storage.store import Store
from streamshard.storage.threads import run_all

Damaged = Callable[[int, CorruptDataError], None]


class BlockInPlace(NamedTuple):
    """The `places` of so many `samples`, in the folder that the manifest calls `inputs`."""

    inputs: str
    places: Places
    samples: int


class InputReader:
    """Reads a dataset's values from its input files, and checks them against the `types` of the fields in place."""

    def __init__(self, dataset: Store, types: conformance.Types) -> None:
        self._dataset = dataset
        self._types = types
        self.store_of = functools.cache(functools.partial(InputStore, dataset))

    def read(
        self, blocks: Sequence[BlockInPlace], use: Callable[[int, pa.Array], None], damaged: Damaged | None = None
    ) -> None:
        """Fetches each block's values, and calls `use(position, values)` on several threads.

        A file that has changed raises, unless there is a `damaged` callback to report it to.
        """
        arrived: list[dict[InputSpan, memoryview]] = [{} for _ in blocks]
        needed = [len(set(block.places.spans)) for block in blocks]
        users: dict[str, dict[InputSpan, list[int]]] = {}
        for position, block in enumerate(blocks):
            if block.places.kind not in KINDS:
                raise StreamshardError(
                    f"{self._dataset.url} has {block.places.kind!r:.40} in place. Upgrade streamshard to read it."
                )
            for span in dict.fromkeys(block.places.spans):
                users.setdefault(block.inputs, {}).setdefault(span, []).append(position)
        finished = set[int]()
        lock = threading.Lock()

        def finish(position: int) -> None:
            """Passes on the values of a block whose spans have all arrived."""
            use(position, self._values(blocks[position], arrived[position]))
            finished.add(position)
            arrived[position] = {}  # Not sooner, since a span that `use` refuses is fetched again.

        def take(positions: list[int], span: InputSpan, data: memoryview) -> None:
            """Gives a fetched span to the blocks that need it, and finishes those that are then complete."""
            for position in positions:
                with lock:
                    if position in finished:
                        continue
                    arrived[position][span] = data
                    is_whole = len(arrived[position]) == needed[position]
                if is_whole:
                    finish(position)

        for position in (position for position, count in enumerate(needed) if not count):
            finish(position)
        for inputs, own in users.items():
            _fetch(self.store_of(inputs), own, take, damaged)

    def check(self, inputs: str, spans: Sequence[InputSpan], damaged: Damaged) -> None:
        """Fetches these spans of one block, only to report those that have changed."""
        _fetch(self.store_of(inputs), {span: [0] for span in spans}, lambda *_: None, damaged)

    def _values(self, block: BlockInPlace, data: dict[InputSpan, memoryview]) -> pa.Array:
        """Decodes a block's values from its fetched spans, and checks them against the index and the schema."""
        kind, spans, layout = block.places
        with _reading_layout():
            rows = KINDS[kind].values(layout, spans, [data[span] for span in spans], block.samples)
            rows.validate(full=True)
        if len(rows) != block.samples:
            raise CorruptDataError(f"it gives {len(rows)} samples, but the index says {block.samples}")
        self._types.check(rows)
        return rows


def selected(whole: Places, fields: Collection[str] | None) -> Places:
    """A block's places without those of other top-level fields than these, if its kind can fetch fields apart."""
    kind = KINDS.get(whole.kind)
    if fields is None or not kind or not kind.select:
        return whole
    with _reading_layout():
        return kind.select(whole, fields)


@contextlib.contextmanager
def _reading_layout() -> Iterator[None]:
    """A context in which the errors that a kind raises for a wrong layout count as damage."""
    try:
        yield
    except (ValueError, LookupError, OverflowError, OSError, DecodeError, pa.ArrowException) as error:
        raise CorruptDataError(f"the dataset's account of these bytes is damaged ({error})") from None


def _fetch(
    store: InputStore,
    users: dict[InputSpan, list[int]],
    take: Callable[[list[int], InputSpan, memoryview], None],
    damaged: Damaged | None,
) -> None:
    """Fetches and checks each span, and calls `take` with the blocks that use it, the span and its bytes.

    Only local files have their sizes checked first, since on a server that would double the requests.
    """
    changed: dict[str, CorruptDataError] = {}

    def check(file: tuple[str, int]) -> None:
        try:
            store.check(*file)
        except CorruptDataError as error:
            if damaged is None:
                raise
            changed[file[0]] = error

    def give_up(span: InputSpan, error: CorruptDataError) -> None:
        """Reports every block that uses a span as damaged."""
        if damaged:
            for position in users[span]:
                damaged(position, error)

    if store.local:
        run_all(check, list(dict.fromkeys(span[:2] for span in users)), store.read_threads or 1)
    for span in (span for span in users if span.file in changed):
        give_up(span, changed[span.file])
    spans = [span for span in users if span.file not in changed]
    ranges = [Range(span.file, span.start, span.end) for span in spans]
    # Unlike a shard's name, an input's does not tell its content.
    keys = [Range(f"{span.file} {span.checksum}", *place[1:]) for span, place in zip(spans, ranges, strict=True)]
    read_ranges(
        store,
        ranges,
        lambda number, data: take(users[spans[number]], spans[number], places.checked_values(spans[number], data)),
        places.LARGEST_GAP,
        (lambda number, error: give_up(spans[number], error)) if damaged else None,
        keys,
    )
