"""What the golden files hold. `python -m tests.golden.cases` adds what is missing, and never changes what is there."""

import dataclasses
import datetime
import decimal
import hashlib
import json
from pathlib import Path

import numpy as np
import torch

import streamshard as ss
from tests.datasets import plain, write_samples, write_tokens
from tests.internals.order import Epoch, Layout, Settings, Source

FOLDER = Path(__file__).parent / "version-1"
PINS = FOLDER / "pins.json"


def lengths_of(ids):
    """Long-tailed, and free of any generator that a library might change."""
    return 1 + (ids * 7919 % 101) ** 3 // 9000


KINDS = [
    {
        "int": n * 2**40 - 5,
        "big": 2**70 + n,
        "float": n / 3 if n else None,
        "bool": n % 2 == 0,
        "text": "é" * n,
        "bytes": bytes(range(n)),
        "list": list(range(n)),
        "nested": {"words": ["a"] * n, "pairs": [{"x": n}]},
        "vector": np.full(3, n, np.float16),
        "image": np.full((n + 1, 2, 2), n, np.uint8),
        "bfloat16": torch.full((2,), n / 2, dtype=torch.bfloat16),
        "day": datetime.date(2026, 1, n + 1),
        "price": decimal.Decimal(n) / 4,
    }
    for n in range(4)
]
VIEWS = {
    "whole": lambda source: source,
    "where": lambda source: source.where("label", "<", 7).where("_length", ">", 1),
    "split": lambda source: source.split(0.3, seed=1)[0].split(0.5, by="block")[1],
    "balanced": lambda source: source.where("_length", ">", 30).balanced("label"),
    "weighted": lambda source: source.weighted(np.arange(len(source)) % 5, size=500),
    "sampled": lambda source: source.sampled([n * n % 300 for n in range(400)]),
    "mix": lambda source: ss.mix([source, source.where("label", "==", 0)], [2, 1], size=500),
    "mix by tokens": lambda source: ss.mix([source, source.where("label", "==", 0)], [1, 1], by="tokens"),
}
OPTIONS = {
    "fixed": {"batch_size": 7},
    "small buffer": {"batch_size": 7, "buffer_size": 8000},
    "in order": {"batch_size": 7, "shuffle": False, "tail": "uneven"},
    "bucketed": {"batch_size": 7, "bucket": True, "tail": "drop"},
    "budget": {"max_tokens": 400},
    "virtual ranks": {"batch_size": 3, "virtual_ranks": 6},
    "packed": {"batch_size": 2, "pack": 96},
    "packed whole": {"batch_size": 2, "pack": 96, "pack_whole": True},
}
RUNS = [f"whole, {name}" for name in OPTIONS] + [
    f"{name}, {how}" for name in list(VIEWS)[1:] for how in ("fixed", "budget")
]

# Orders with many pools, planned without files: samples, samples a block, bytes a sample, settings and legs.
PLANS = {
    "lanes": (3_000_000, 400, 600, Settings(1), [Layout(3, (32, 32, 16))]),
    "large samples": (60_000, 10, 100_000, Settings(2), [Layout(2, (32,) * 2)]),
    "bucketed": (3_000_000, 400, 600, Settings(3, bucket=True), [Layout(2, (32,) * 2), Layout(5, (8,) * 5)]),
    "budget": (1_000_000, 400, 600, Settings(4, bucket=True), [Layout(2, (0,) * 2, 4096), Layout(3, (0,) * 3, 2048)]),
    "packed": (1_000_000, 400, 600, Settings(5, pack=512), [Layout(2, (8,) * 2), Layout(3, (4,) * 3)]),
    "huge budget": (3_000_000, 4, 100, Settings(6, bucket=True), [Layout(n, (0,) * n, 256, 3 << 20) for n in (64, 48)]),
}
# Pinned in order 2 alone. A sixth item gives the samples' lengths.
PLANS_2 = PLANS | {
    "large batches": (3_000_000, 400, 600, Settings(7), [Layout(2, (256,) * 2), Layout(3, (64,) * 3)]),
    "stored by length": (
        *(1_000_000, 400, 600, Settings(8, bucket=True), [Layout(2, (32,) * 2), Layout(3, (0,) * 3, 4096)]),
        lambda ids: 1 + ids // 2000,
    ),
    "long documents": (
        *(40_000, 4, 60_000, Settings(9, pack=4096), [Layout(n, (4,) * n, 0, 32 << 20) for n in (2, 3)]),
        lambda ids: 1000 * lengths_of(ids),
    ),
    "packed whole": (100_000, 400, 600, Settings(10, pack=128, pack_whole=True), [Layout(2, (8,) * 2)]),
}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def loader(run, rank, world_size, cursor):
    view, how = run.split(", ")
    source = VIEWS[view](ss.open(FOLDER / "tokens"))
    order = {} if cursor else {"order": 1}
    one = ss.Loader(ss.Dataset(source, seed=11, rank=rank, world_size=world_size, **OPTIONS[how], **order))
    if cursor:
        one.load_state_dict({"cursor": cursor})
    return one


def batches(run, world_size, cursor=None):
    """Each rank's batches until the end of epoch 1, by content."""
    ranks = []
    for rank in range(world_size):
        one, seen = loader(run, rank, world_size, cursor), []
        while one.epoch < 2:
            seen += [dict(sorted(plain(batch).items())) for batch in one]
        ranks.append(seen)
    return digest(ranks)


def cursor_after(run, world_size, steps, cursor=None):
    one = loader(run, 0, world_size, cursor)
    one.seek(one.step + steps)
    return one.state_dict()["cursor"]


def planned(name, order=1):
    samples, block, size, settings, layouts, *lengths = PLANS_2[name]
    settings = dataclasses.replace(settings, order=order)
    source = Source.stored(np.arange(0, samples + 1, block), *lengths or [lengths_of], samples * size)
    legs = [(layout, 101) for layout in layouts[:-1]]
    epoch = Epoch([source], settings, 2, layouts[-1], legs)
    steps = np.linspace(epoch.first_step, epoch.length(0) - 1, 5).astype(int).tolist()
    ids = [epoch.ids(step, rank).tolist() for step in steps for rank in (0, layouts[-1].world_size - 1)]
    return {"steps": epoch.length(0), "first": ids[0][:4], "batches": digest(ids)}


def _pin_run(run):
    first = cursor_after(run, 2, 3)
    second = cursor_after(run, 3, 2, first)
    resumes = [[cursor, size, batches(run, size, cursor)] for cursor, size in ((first, 2), (first, 3), (second, 1))]
    return {"batches": batches(run, 2), "resumes": resumes}


def _add_missing():
    pins = json.loads(PINS.read_text()) if PINS.exists() else {}
    if not (FOLDER / "kinds").exists():
        write_samples(FOLDER / "kinds", KINDS, index=["bool", "text"], length="list")
    if not (url := FOLDER / "tokens").exists():
        write_tokens(url, lengths_of(np.arange(400)), block_size=1500, shard_size=20_000)
        pins["before the append"] = cursor_after("whole, fixed", 1, 5)
        write_tokens(url, lengths_of(np.arange(400, 500)), first_id=400, block_size=1500, mode="append")
        pins["after the append"] = batches("whole, fixed", 1, pins["before the append"])
    pins |= {run: _pin_run(run) for run in RUNS if run not in pins}
    pins |= {name: planned(name) for name in PLANS if name not in pins}
    PINS.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in pins.items()) + "\n}\n")


if __name__ == "__main__":
    _add_missing()
