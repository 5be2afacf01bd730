"""Runs over datasets that a release stored, through the public interface alone."""

import numpy as np
from torch.utils.data import DataLoader

import streamshard as ss
from tests.golden.conversions import RAW, draws, with_draws
from tests.golden.pins import FIRST, SECOND, digest


def stored(name):
    return ss.open(FIRST / name if (FIRST / name).exists() else SECOND / name)


def three():
    return [stored("tokens"), stored("books"), stored("phrases").where("label", "==", 3)]


def long():
    """Short samples would fill every row exactly, and `pack_whole` would then change nothing."""
    return stored("tokens").where("_length", ">", 20)


def planned_view(talks):
    """The view whose plans are saved beside `talks`."""
    return talks.where("score", ">", 0.2).exclude([1, 5, 8]).split(0.2, by="speaker")[0]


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
    # `datasets.py` describes the datasets of the second release.
    "talks": lambda: stored("talks"),
    "long talks": lambda: stored("talks").where("_length", ">", 20),
    "pairs": lambda: stored("pairs"),
    "novels": lambda: stored("novels"),
    "videos": lambda: stored("videos"),
    "masked": lambda: stored("talks").select("tokens", "loss_mask"),
    "one group": lambda: stored("talks").select("frames", "blob"),
    "fields of each group": lambda: stored("talks").select("tokens", "meta.good", "frames", "score", "words"),
    "added index": lambda: stored("talks").where("score", "!=", None).where("lang", "in", ["de", "fr"]),
    "balanced by an added index": lambda: stored("talks").balanced("lang"),
    "subset": lambda: stored("talks").subset([n * n % 239 for n in range(200)]),
    "exclude": lambda: stored("talks").exclude(np.arange(240) % 7 < 2),
    "subset of draws": lambda: long().balanced("label").subset(range(0, 180, 2)),
    "split by speaker": lambda: stored("talks").split(0.6, seed=3, by="speaker")[1],
    "split by text": lambda: stored("talks").split(0.5, seed=2, by="lang")[0],
    "saved plan": lambda: planned_view(stored("talks")),
    "truncated": lambda: stored("talks").truncate(20).where("_length", ">", 2),
    "truncated novels": lambda: stored("novels").truncate(500),
    "named mix": lambda: ss.mix({"a": long(), "b": stored("books")}, {"b": 1, "a": 4}, size=200),
    "truncated mix": lambda: ss.mix([long(), stored("books").truncate(64)], [1, 1], by="tokens", size=9000),
    "repeating mix": lambda: ss.mix([long(), stored("books").where("label", "==", 0)], [1, 1], size=240),
    "few": lambda: stored("talks").subset([3, 100, 200]),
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
    "single samples": ({}, {"batch_size": 2}),
    "small batches": ({"batch_size": 2}, {"batch_size": 3}),
    "large batches": ({"batch_size": 64}, {"batch_size": 20}),
    "small budget": ({"max_tokens": 256}, {"max_tokens": 192}),
    "large budget": ({"max_tokens": 20_000}, {"max_tokens": 12_000}),
    "two budgets": ({"max_tokens": {"source": 400, "target": 150}}, {"max_tokens": {"source": 300, "target": 200}}),
    "budget on a field": ({"max_tokens": {"source": 500, "frames": 900}}, {"max_tokens": 300}),
    "grouped": ({"batch_size": 8, "group_by": "lang"}, {"batch_size": 5}),
    "grouped budget": ({"max_tokens": 256, "group_by": "label"}, {"group_by": "lang"}),
    "grouped by source": ({"batch_size": 10, "bucket": True, "group_by": "_source"}, {"batch_size": 6}),
    "few rows": ({"batch_size": 8}, {"batch_size": [3, 5, 4]}),
    "short rows": ({"batch_size": 4, "pack": 48}, {"batch_size": 3}),
    "short whole rows": ({"batch_size": 4, "pack": 48, "pack_whole": True}, {"batch_size": 3}),
    "long rows": ({"batch_size": 3, "pack": 1024}, {"batch_size": 2}),
    "long whole rows": ({"batch_size": 3, "pack": 1024, "pack_whole": True}, {"batch_size": 2}),
}
# A source and a batching, and any of the `EXTRAS`.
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
EXTRAS = {
    "small buffer": {"buffer_size": 12_000},  # So small that there are many pools.
    "medium buffer": {"buffer_size": 100_000},
    "large buffer": {"buffer_size": "4MiB"},
    "order 1": {"order": 1},
    "order 2": {"order": 2},
    "in order": {"shuffle": False},
    "by length": {"bucket": True},
    "drop": {"tail": "drop"},
    "uneven": {"tail": "uneven"},
    "mixed": {"step_lengths": "mixed"},
    "alike": {"step_lengths": "alike"},
    "rounded": {"pad_to_multiple_of": 16},
    "own padding": {"pad": {"tokens": -1, "frames": 0.5, "weight": -2}},
    "six ranks": {"virtual_ranks": 6},
}

QUICK_2 = [
    "talks, few rows, small buffer",
    "talks, short rows, small buffer",
    "pairs, two budgets, small buffer",
    "novels, long rows, medium buffer",
    "videos, small batches, medium buffer",
    "tokens, bucketed, small buffer, order 2",
]
VIEWS_2 = [
    *("fields of each group", "added index", "balanced by an added index", "subset", "exclude"),
    *("split by speaker", "split by text", "saved plan", "truncated"),
]
RUNS_2 = [
    *QUICK_2,
    *(f"{run}, order 2" for run in RUNS if f"{run}, order 2" not in QUICK_2),
    *(f"talks, few rows, {extra}" for extra in ("order 1", "in order", "rounded", "own padding")),
    *(f"exclude, few rows, {extra}" for extra in ("drop", "uneven", "by length, drop")),
    *(f"talks, few rows, by length, {extra}" for extra in ("mixed", "rounded")),
    *(f"talks, small budget, {extra}" for extra in ("alike", "in order", "uneven", "rounded", "six ranks")),
    *(f"talks, short rows, {extra}" for extra in ("in order", "drop", "uneven", "own padding", "six ranks")),
    *(f"talks, {how}" for how in ("single samples", "grouped", "grouped, small buffer", "grouped budget, rounded")),
    "talks, virtual ranks",
    "long talks, short whole rows",
    "truncated novels, packed whole",
    *(f"{view}, {how}" for view in VIEWS_2 for how in ("small budget", "short rows")),
    *(f"pairs, {how}" for how in ("fixed", "budget", "budget on a field", "two budgets, rounded")),
    *(f"novels, {how}, medium buffer" for how in ("small batches", "large budget", "long whole rows")),
    *(f"videos, {how}" for how in ("small batches, by length", "small budget, medium buffer", "short rows")),
    *(f"{view}, fixed, order 2" for view in ("balanced", "weighted", "sampled", "repeating mix")),
    "one group, few rows",
    "subset of draws, few rows",
    "truncated novels, packed, small buffer",
    "named mix, grouped by source",
    "truncated mix, packed",
    "truncated mix, budget, small buffer",
    "phrases, large batches, medium buffer, order 2",
]
LONG_RUNS_2 = [f"{run}, order 2" for run in [*LONG_RUNS, "large mix, large batches, large buffer"]]
# A run, its world size and other options. These have filler, ranks without a batch, or a batch size for each rank.
ODD_RANKS = {
    "filler": ("few, small batches", 4, {}),
    "packed filler": ("few, short rows", 7, {}),
    "ranks without a batch": ("few, small batches, uneven", 4, {}),
    "a size for each rank": ("talks, few rows, small buffer", 3, {"batch_size": [11, 3, 7]}),
}


def datasets(run, world_size, resuming=False, **changes):
    """A Dataset for each rank. It asks for its release's order and packing, unless a cursor will bring them."""
    source, how, *extras = run.split(", ")
    options = {"seed": 5, "with_ids": True} | BATCHING[how][0]
    if run in RUNS + LONG_RUNS and not resuming:
        options["order"] = 1
    if "pack" in options and not resuming:
        options.setdefault("pack_whole", False)
    for more in [*map(EXTRAS.get, extras), changes]:
        options |= more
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


def odd_ranks(name):
    run, world_size, changes = ODD_RANKS[name]
    return batches(datasets(run, world_size, **changes), epochs=1)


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
    dataset = datasets(run, 2, resuming=True)[0]
    dataset.load_state_dict({"cursor": cursor})
    return ids(dataset, first=5)


def cursor_of_three_legs(run):
    """Two steps on two ranks, one on three with other batches, and two on a single rank."""
    state = None
    for world_size, changes, steps in ((2, {}, 2), (3, BATCHING[run.split(", ")[1]][1], 1), (1, {}, 2)):
        loader = ss.Loader(datasets(run, world_size, resuming=bool(state), **changes)[0])
        if state:
            loader.load_state_dict(state)
        loader.seek(loader.step + steps)
        state = loader.state_dict()
    return state["cursor"]


def rest_of_epoch(run, cursor):
    return batches(datasets(run, 2, resuming=True), cursor, epochs=1)


def converted_anew(url):
    """A Dataset over a new conversion, which has the fingerprint that the release gave it."""
    ss.convert(RAW / "lines.txt", url, tokenizer="bytes", block_size=1000, workers=0, overwrite=True)
    return ss.Dataset(url, batch_size=4, bucket=True, buffer_size=4000, seed=5, rank=1, world_size=2)


def sample_draws(sample):
    return {"id": sample["id"], "sample draws": np.array(draws())}


def collate_draws(batch):
    return {**batch, "collate draws": draws()}


def collator_draws(samples):
    return {"ids": [sample["id"] for sample in samples], "collator draws": draws()}


def dropped_by_chance(sample):
    return sample_draws(sample) if draws()[0] % 4 else None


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
DRAWS_2 = {f"{name}, order 2": (options | {"order": 2}, loader) for name, (options, loader) in DRAWS.items()} | {
    "collate": ({"batch_size": 4, "order": 2, "collate": collator_draws, "transform": with_draws}, {}),
    "skipping": ({"batch_size": 2, "order": 2, "sample_transform": dropped_by_chance, "on_error": "skip"}, {}),
}


def drawn(name, workers=0, stock=False):
    """A digest of two epochs of rank 1, of which the second begins at step 2."""
    options, loader_options = (DRAWS | DRAWS_2)[name]
    options = {"order": 1} | options
    dataset = ss.Dataset(stored("tokens").where("label", "==", 2), seed=5, rank=1, world_size=2, **options)
    if stock:
        loader = DataLoader(dataset, batch_size=None, num_workers=workers, collate_fn=dict)
    else:
        loader = ss.Loader(dataset, num_workers=workers, **loader_options)
    first = list(loader)
    dataset.set_epoch(1)
    dataset.seek(2)
    return digest([first, list(loader)])


def varlen_without_use_cache():
    """The pin has no `use_cache`, without which a model lets the samples of a row attend to each other."""

    def checked(batch):
        assert batch.pop("use_cache") is False
        return batch

    return [ss.transforms.causal_lm(mask="loss_mask", varlen=True), checked]


# A run, and the ready-made transform of its batches.
MODEL_INPUTS = {
    "causal_lm": ("masked, few rows", lambda: ss.transforms.causal_lm(mask="loss_mask", shift=True)),
    "causal_lm, packed": ("masked, short rows", lambda: ss.transforms.causal_lm(mask="loss_mask", keep_apart=True)),
    "causal_lm, varlen": ("masked, small budget", varlen_without_use_cache),
    "seq2seq": ("pairs, fixed", lambda: ss.transforms.seq2seq("source", "target")),
    "preference": ("pairs, fixed", lambda: ss.transforms.preference("source", "target")),
}


def model_inputs(name):
    run, transform = MODEL_INPUTS[name]
    return batches(datasets(run, 1, transform=transform(), with_ids=False), epochs=1)
