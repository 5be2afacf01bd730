"""Recipes whose source is appended to twice in mid-run."""

import contextlib

import numpy as np

import streamshard as ss
from tests.datasets import write_samples
from tests.golden.pins import THIRD
from tests.golden.recipes import loaders, to_the_end
from tests.internals.order import no_room_for_marks
from tests.internals.source import as_it_was_with

GROWN = THIRD / "grown"
RUNS = {
    "fixed": {"batch_size": 3},
    "packed": {"pack": 24, "batch_size": 1},
    "packed whole": {"pack": 24, "batch_size": 1, "pack_whole": True},
    "budget": {"max_tokens": 40, "buffer_size": 1500},
}
# An append ends these rounds, which hold several passes.
ENDED_RUNS = {"ended budget": {"max_tokens": 60}, "ended buckets": {"batch_size": 4, "bucket": True}}
# The same, with the rounds in the cursor in place of their marks.
STORED_RUNS = {f"{name}, stored": options for name, options in ENDED_RUNS.items()}
ALL_RUNS = RUNS | ENDED_RUNS | STORED_RUNS
LEGS = [(2, 9), (3, 11), (1, 13)]  # The world size and the last step with each version of the dataset.


def write():
    for first in (0, 40, 80):
        samples = ({"tokens": 100 * n + np.arange(1 + n * 7 % 19), "label": n % 3} for n in range(first, first + 40))
        write_samples(GROWN, samples, index=["label"], block_size=600, mode="append" if first else "create")


def ranks(name, shards, world_size, cursor):
    source = as_it_was_with(shards, GROWN).where("label", "!=", 1)
    return loaders(lambda: ss.Recipe({"grown": source}, [ss.Phase(steps=90)]), ALL_RUNS[name], world_size, cursor)


def cursor_of(name):
    cursor = None
    for shards, (world_size, step) in enumerate(LEGS, 1):
        with no_room_for_marks() if name in STORED_RUNS else contextlib.nullcontext():
            loader = ranks(name, shards, world_size, cursor)[0]
        loader.seek(step)
        cursor = loader.state_dict()["cursor"]
    return cursor


def rest(name, cursor):
    return to_the_end(ranks(name, len(LEGS), 2, cursor))


def pin(name):
    cursor = cursor_of(name)
    return {"cursor": cursor, "rest": rest(name, cursor)}
