"""The training loops that the targets section times. Each is for a fresh process."""

import itertools
import sys
import time
import warnings
from typing import Any

from benchmarks.workloads import BATCH_SIZE

# Named here, so that torch is imported before any clock starts.
from streamshard import Dataset, Loader

_HEAVY_STEPS = 300
_STEP_SECONDS = 0.005


def _unchanged(batch: dict[str, Any]) -> dict[str, Any]:
    return batch


def _heavy(batch: dict[str, Any]) -> dict[str, Any]:
    """A fixed amount of Python, some milliseconds long."""
    return batch | {"work": sum(number * number for number in range(150_000))}


def _loader(folder: str, buffer_size: int, workers: int, **options: Any) -> Loader:
    """With a transform if there are workers, since none starts without one."""
    dataset = Dataset(folder, batch_size=BATCH_SIZE, buffer_size=buffer_size, transform=_unchanged if workers else None)
    return Loader(dataset, num_workers=workers, **options)


def heavy_rate(folder: str, workers: int) -> float:
    batches = iter(Loader(Dataset(folder, batch_size=BATCH_SIZE, transform=_heavy), num_workers=workers))
    ids = next(batches)["id"].tolist()
    began = time.perf_counter()
    for batch in itertools.islice(batches, _HEAVY_STEPS):
        ids += batch["id"].tolist()
    seconds = time.perf_counter() - began
    if len(set(ids)) != (_HEAVY_STEPS + 1) * BATCH_SIZE:
        sys.exit("Samples were repeated or missing.")
    return _HEAVY_STEPS * BATCH_SIZE / seconds


def waiting_share(folder: str, buffer_size: int, epochs: int, workers: int, persistent: bool) -> float:
    """The share of the time after the first second that a loop spends outside its steps."""
    loader, clock = _loader(folder, buffer_size, workers, persistent_workers=persistent), time.perf_counter
    counted_from, steps = clock() + 1, []
    for _ in range(epochs):
        for _ in loader:
            given = clock()
            time.sleep(_STEP_SECONDS)
            steps.append((given, clock()))
    if len(steps) != epochs * len(loader):
        sys.exit(f"Expected {epochs} epochs of {len(loader)} steps; got {len(steps)} steps.")
    stepped = sum(max(0, end - max(start, counted_from)) for start, end in steps)
    return 1 - stepped / (steps[-1][1] - counted_from)


def first_batch(folder: str, late: dict[str, Any] | None) -> tuple[float, dict[str, Any]]:
    """The seconds that it takes, and the state and ids at 99% of the epoch, from which a later call may resume."""
    began = time.perf_counter()
    loader = Loader(Dataset(folder, batch_size=BATCH_SIZE))
    if late:
        loader.load_state_dict(late["state"])
    batch = next(batches := iter(loader))
    seconds = time.perf_counter() - began
    del batches  # Only now, since closing it waits for the pools that are loading.
    if late and batch["id"].tolist() != late["ids"]:
        sys.exit("The resumed epoch began with the wrong batch.")
    step = len(loader) * 99 // 100
    return seconds, {"state": loader.dataset.state_dict(step=step), "ids": loader.dataset.ids(step)}


def read_when_told(folder: str, buffer_size: int, workers: int, steps: int) -> None:
    """Says that its imports are done, and waits for a line, so that its memory can be measured from outside."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(flush=True)
    sys.stdin.readline()
    batches = itertools.chain.from_iterable(itertools.repeat(_loader(folder, buffer_size, workers)))
    for _ in itertools.islice(batches, steps):
        pass
