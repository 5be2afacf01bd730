"""Recipes over the stored datasets, run whole or edited on the way."""

import streamshard as ss
from tests.golden.conversions import with_draws
from tests.golden.orders import stored
from tests.golden.pins import SECOND, digest

SOURCES = {
    "web": lambda: stored("tokens"),
    "books": lambda: stored("books"),
    "short": lambda: stored("phrases").where("label", "==", 3),
    "rare": lambda: stored("tokens").where("label", "==", 1).truncate(40),
    "phrases": lambda: stored("phrases"),
    "talks": lambda: stored("talks").where("score", ">", 0.5),
    "other talks": lambda: stored("talks").where("score", "<=", 0.5),
}


def recipe(*phases, by="tokens", listed=("web", "books", "short", "rare")):
    return lambda: ss.Recipe({name: SOURCES[name]() for name in listed}, [ss.Phase(**one) for one in phases], by=by)


def three_phases(by="tokens", **batching):
    """The second phase ramps to other weights and has its own batching, and the third keeps both."""
    return recipe(
        {"steps": 10, "weights": {"web": 6, "books": 3, "short": 1}},
        {"steps": 16, "weights": {"web": 1, "short": 2, "rare": 3}, "ramp": 10, **batching},
        {"tokens": 2000},
        by=by,
    )


def steady(steps, by="tokens", **weights):
    return recipe({"steps": steps, "weights": weights}, by=by, listed=weights)


PACKED, FIXED, BUDGET = {"pack": 48, "batch_size": 4}, {"batch_size": 8}, {"max_tokens": 600}
SMALL = {"buffer_size": 12_000}  # So that a run has many rounds.
# A recipe and the options of its Dataset.
RUNS = {
    "packed": (three_phases(pack=96, batch_size=3), PACKED | SMALL),
    "packed by samples": (three_phases("samples"), PACKED),
    "fixed": (three_phases("samples", batch_size=12), FIXED | SMALL),
    "fixed by tokens": (three_phases(), FIXED),
    "bucketed": (three_phases("samples", batch_size=12), FIXED | {"bucket": True}),
    "budget": (three_phases(max_tokens=400), BUDGET | SMALL),
    "budget by samples": (three_phases("samples"), BUDGET | {"pad_to_multiple_of": 8, "step_lengths": "alike"}),
    "grouped": (three_phases("samples"), FIXED | {"group_by": "_source"}),
    "virtual ranks": (three_phases(), PACKED | {"virtual_ranks": 4}),
    "weights by size": (recipe({"steps": 20}), PACKED),
    "many passes": (steady(120, rare=5, books=1), PACKED | SMALL),
    "many rows": (steady(90, "samples", phrases=9, web=1), {"batch_size": 64}),
    "field groups": (steady(20, **{"talks": 2, "other talks": 1}), PACKED),
    "draws": (three_phases(), PACKED | {"transform": with_draws}),
    "YAML": (lambda: ss.Recipe.load(SECOND / "recipe.yaml"), {"pack": 32, "batch_size": 4}),
}


def edits(options, changed, by):
    """The weights change, then the world size, then a source gives way to another, and at last it returns."""
    reweighted = steady(30, by, web=1, books=2, short=1)
    return [
        (steady(24, by, web=6, books=3, short=1), options, 2, 5),
        (reweighted, options, 2, 9),
        (reweighted, options, 3, 14),
        # A round under a budget or bucketing outlasts an edit, and needs its sources to be listed.
        (recipe({"steps": 34, "weights": {"web": 1, "rare": 1}}, by=by), options | changed, 1, 22),
        (recipe({"steps": 24}, {"steps": 12, "weights": {"books": 1}, "ramp": 8}, by=by), options, 2, 27),
    ]


# For each leg: a recipe, the options of its Dataset, the world size, and the step at which its cursor is taken.
EDITS = {
    "packed, edited": edits(PACKED | SMALL, {"pack": 80}, "tokens"),
    "packed, edited in one round": edits(PACKED, {"batch_size": 6}, "tokens"),
    "fixed, edited": edits(FIXED | SMALL, {"batch_size": 5}, "samples"),
    "bucketed, edited": edits(FIXED | SMALL | {"bucket": True}, {"batch_size": 5}, "samples"),
    "budget, edited": edits(BUDGET | SMALL, {"max_tokens": 800}, "tokens"),
    "a source dropped and listed again": [
        (steady(10, web=1, books=1), PACKED, 2, 4),
        (steady(10, web=1), PACKED, 2, 10),
        (steady(20, books=3, web=1), PACKED, 3, 15),
    ],
}


def loaders(make, options, world_size, cursor=None):
    options = {"seed": 5, "with_ids": True, "world_size": world_size} | options
    ranks = [ss.Loader(ss.Dataset(make(), rank=rank, **options)) for rank in range(world_size)]
    for loader in ranks * bool(cursor):
        loader.load_state_dict({"cursor": cursor})
    return ranks


def to_the_end(ranks):
    """What these loaders have consumed before and after the rest of their run, and a digest of its batches."""
    first = ranks[0]
    facts = {"from": first.step, "steps": len(first), "before": first.consumed()}
    return facts | {"batches": digest([list(loader) for loader in ranks]), "after": first.consumed()}


def whole_run(name):
    ranks = loaders(*RUNS[name], 2)
    dataset = ranks[0].dataset
    ids = [dataset.ids(step, rank, with_source=True) for step in (0, 13, len(dataset) - 1) for rank in (0, 1)]
    source, sample = ids[2][0]
    return {"ids": digest(ids), "steps of a sample": digest(dataset.steps_of(sample, source)), **to_the_end(ranks)}


def cursors(name):
    """The cursor at the end of each leg."""
    taken = [None]
    for make, options, world_size, step in EDITS[name]:
        loader = loaders(make, options, world_size, taken[-1])[0]
        loader.seek(step)
        taken.append(loader.state_dict()["cursor"])
    return taken[1:]


def resumed(name, leg, cursor):
    """The rest of the run from a leg's cursor, with the next leg's recipe, or with its own if it is the last."""
    return to_the_end(loaders(*EDITS[name][min(leg + 1, len(EDITS[name]) - 1)][:3], cursor))


def edited_run(name):
    return [{"cursor": cursor, "rest": resumed(name, leg, cursor)} for leg, cursor in enumerate(cursors(name))]
