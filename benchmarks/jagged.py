"""The jagged section: the rate and the bytes of batches of histories, most of them short and a few very long."""

import tempfile
import time
from typing import Any

import numpy as np

from benchmarks.report import markdown_table
from benchmarks.rounds import medians

USERS = 50_000
BATCH_SIZE = 1024
LONGEST = 4096


def jagged_table(rounds: int) -> str:
    from torch.utils.data import DataLoader

    import streamshard as ss

    generator = np.random.default_rng(0)
    lengths = generator.lognormal(3, 1.4, USERS).astype(np.int64).clip(1, LONGEST)
    histories: Any = np.split(generator.integers(0, 1_000_000, lengths.sum()), lengths.cumsum()[:-1])
    with tempfile.TemporaryDirectory() as folder:
        url = f"{folder}/users"
        with ss.Writer(url) as writer:
            for history in histories:
                writer.write({"history": history})
        loaders = {
            "jagged": ss.Loader(ss.Dataset(url, batch_size=BATCH_SIZE, pad={"history": None})),
            "padded": ss.Loader(ss.Dataset(url, batch_size=BATCH_SIZE)),
            "DataLoader, jagged by a collate, from memory": DataLoader(histories, BATCH_SIZE, True, collate_fn=_joined),
        }
        results = medians(loaders, rounds, lambda name: _time_epochs(loaders[name]))
    rows = [[name, f"{own['rate'] / 1e3:,.0f}", f"{own['bytes'] / 1e6:.2f}"] for name, own in results.items()]
    caption = f"Histories of {lengths.mean():.0f} ids on average, in batches of {BATCH_SIZE:,}. Rounds: {rounds}."
    return f"{caption}\n\n{markdown_table(['batches', 'thousands of samples a second', 'MB a batch'], rows)}"


def _joined(histories: list[np.ndarray]) -> dict[str, Any]:
    import torch

    offsets = np.cumsum([0, *map(len, histories)])
    return {"history": torch.from_numpy(np.concatenate(histories)), "history_offsets": torch.from_numpy(offsets)}


def _time_epochs(loader: Any, epochs: int = 3) -> dict[str, float]:
    """Times some epochs, after one that measures the batches and warms up."""
    sizes = [sum(tensor.nbytes for tensor in batch.values()) for batch in loader]
    started = time.perf_counter()
    for _ in range(epochs):
        for _ in loader:
            pass
    return {"rate": epochs * USERS / (time.perf_counter() - started), "bytes": float(np.mean(sizes))}
