"""Runs over datasets that the release stored, through the public interface alone."""

import numpy as np
from torch.utils.data import DataLoader

import streamshard as ss
from tests.golden.conversions import RAW, draws, with_draws
from tests.golden.pins import FOLDER, digest


def stored(name):
    return ss.open(FOLDER / name)


def three():
    return [stored("tokens"), stored("books"), stored("phrases").where("label", "==", 3)]


def long():
    """Short samples would fill every row exactly, and `pack_whole` would then change nothing."""
    return stored("tokens").where("_length", ">", 20)


# `tokens` has 500 long-tailed samples, `books` has 60 that span several rows, and `phrases` has 9,000 short ones.
SOURCES = {
    "books": lambda: stored("books"),
    "phrases": lambda: stored("phrases"),
    "tokens": lambda: stored("tokens"),
    "where": long,
    "split": lambda: stored("phrases").split(0.4, seed=2, by="block")[1].split(0.2)[0],
    "balanced": lambda: long().balanced("label"),
    "weighted": lambda: long().weighted(np.arange(len(long())) % 4, size=250),
    "sampled": lambda: long().sampled([n * n % 190 for n in range(200)]),
    "mix": lambda: ss.mix(three(), [6, 0.5, 4], size=500),
    "mix by tokens": lambda: ss.mix(three(), [3, 2, 1], by="tokens", size=12_000),
    "mix as stored": lambda: ss.mix(three()),
    "long mix": lambda: ss.mix([long(), stored("books")], [9, 1], size=180),
    "long mix by tokens": lambda: ss.mix([long(), stored("books")], [3, 1], by="tokens", size=12_000),
    "large mix": lambda: ss.mix([stored("phrases"), stored("tokens")], [9, 1], size=30_000),
    "view of a mix": lambda: ss.mix(three(), [6, 0.5, 4], size=700).where("label", "<", 6),
}
# The options of the run, and what takes their place in the second of a cursor's legs.
BATCHING = {
    "fixed": ({"batch_size": 24}, {"batch_size": [9, 5, 7]}),
    "bucketed": ({"batch_size": 24, "bucket": True}, {"batch_size": 10}),
    "budget": ({"max_tokens": 600}, {"max_tokens": 400}),
    "budget with a row limit": ({"max_tokens": 600, "batch_size": 120}, {"batch_size": 60}),
    "packed": ({"batch_size": 6, "pack": 96}, {"batch_size": 4}),
    "packed whole": ({"batch_size": 6, "pack": 96, "pack_whole": True}, {"batch_size": 4}),
    "packed in order": ({"batch_size": 6, "pack": 96, "shuffle": False, "tail": "drop"}, {"batch_size": 4}),
    "virtual ranks": ({"batch_size": 8, "bucket": True, "virtual_ranks": 6}, {}),
}
# A source and a batching, and whether the buffer is so small that there are many pools.
QUICK = ["weighted, packed whole", "mix by tokens, packed, small buffer", "tokens, budget, small buffer"]
RUNS = [
    *QUICK,
    *(f"{source}, packed" for source in ("where", "split", "balanced", "weighted", "sampled", "mix", "view of a mix")),
    *(f"{source}, packed whole" for source in ("where", "balanced", "sampled", "long mix by tokens")),
    *(f"{source}, packed, small buffer" for source in ("books", "phrases")),
    *(f"{source}, packed whole, small buffer" for source in ("phrases", "long mix")),
    *(f"tokens, {how}, small buffer" for how in ("bucketed", "packed in order", "virtual ranks")),
    *(f"phrases, {how}, small buffer" for how in ("budget", "budget with a row limit")),
    *(f"mix, {how}, small buffer" for how in ("fixed", "bucketed")),
    "mix, budget",
    "mix as stored, fixed",
    "mix by tokens, fixed",
    "mix by tokens, budget, small buffer",
]
# Runs whose pools lie in several lanes. They are long, so only some of their ids are pinned.
LONG_RUNS = [f"large mix, {how}, large buffer" for how in ("fixed", "bucketed", "budget with a row limit", "packed")]
BUFFERS = {"small buffer": 12_000, "large buffer": "4MiB"}


def datasets(run, world_size, **changes):
    """A Dataset for each rank."""
    source, how, *buffer = run.split(", ")
    options = (
        {"seed": 5, "with_ids": True, "buffer_size": BUFFERS[buffer[0]] if buffer else None}
        | BATCHING[how][0]
        | changes
    )
    return [ss.Dataset(SOURCES[source](), rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def batches(ranks, cursor=None, epochs=2):
    """A digest of what these Datasets deliver, from the cursor or the start until that many epochs have ended."""
    seen = []
    for loader in map(ss.Loader, ranks):
        if cursor:
            loader.load_state_dict({"cursor": cursor})
        while loader.epoch < epochs:
            seen.append(list(loader))
    return digest(seen)


def ids(dataset, first=0):
    steps = range(first, len(dataset))
    if len(steps) > 100:  # Each call may plan a pool, so a long run gives a few steps from all over.
        steps = [*steps[:2], *steps[len(steps) // 2 :][:2], steps[-1]]
    return [len(dataset), digest([dataset.ids(step, rank) for step in steps for rank in (0, 1)])]


def planned(run):
    """The `len` of a later epoch, and a digest of its `ids`."""
    dataset = datasets(run, 2)[0]
    dataset.set_epoch(3)
    return ids(dataset)


def planned_after(run, cursor):
    """The same for what is left after a cursor of three legs."""
    dataset = datasets(run, 2)[0]
    dataset.load_state_dict({"cursor": cursor})
    return ids(dataset, first=5)


def cursor_of_three_legs(run):
    """Two steps on two ranks, one on three with other batches, and two on a single rank."""
    state = None
    for world_size, changes, steps in ((2, {}, 2), (3, BATCHING[run.split(", ")[1]][1], 1), (1, {}, 2)):
        loader = ss.Loader(datasets(run, world_size, **changes)[0])
        if state:
            loader.load_state_dict(state)
        loader.seek(loader.step + steps)
        state = loader.state_dict()
    return state["cursor"]


def rest_of_epoch(run, cursor):
    return batches(datasets(run, 2), cursor, epochs=1)


def converted_anew(url):
    """A Dataset over a new conversion, which has the fingerprint that the release gave it."""
    ss.convert(RAW / "lines.txt", url, tokenizer="bytes", block_size=1000, workers=0, overwrite=True)
    return ss.Dataset(url, batch_size=4, bucket=True, buffer_size=4000, seed=5, rank=1, world_size=2)


def sample_draws(sample):
    return {"id": sample["id"], "sample draws": np.array(draws())}


def collate_draws(batch):
    return {**batch, "collate draws": draws()}


# The options of the Dataset and of the Loader.
DRAWS = {
    "sample_transform": ({"batch_size": 4, "sample_transform": sample_draws}, {}),
    "transform": ({"batch_size": 4, "transform": with_draws}, {}),
    "collate_fn": ({"batch_size": 4}, {"collate_fn": collate_draws}),
    "single samples": ({"sample_transform": sample_draws, "transform": with_draws}, {}),
    "packed": ({"batch_size": 2, "pack": 64, "transform": with_draws}, {}),
    "virtual ranks": ({"batch_size": 2, "virtual_ranks": 4, "transform": with_draws}, {}),
    "all three": (
        {"max_tokens": 200, "sample_transform": sample_draws, "transform": with_draws},
        {"collate_fn": collate_draws},
    ),
}


def drawn(name, workers=0, stock=False):
    """A digest of two epochs of rank 1, of which the second begins at step 2."""
    options, loader_options = DRAWS[name]
    dataset = ss.Dataset(stored("tokens").where("label", "==", 2), seed=5, rank=1, world_size=2, **options)
    if stock:
        loader = DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=dict)
    else:
        loader = ss.Loader(dataset, num_workers=workers, **loader_options)
    first = list(loader)
    dataset.set_epoch(1)
    dataset.seek(2)
    return digest([first, list(loader)])
