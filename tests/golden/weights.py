"""Recipes whose weights are set in the loop."""

from tests.golden.recipes import BUDGET, FIXED, PACKED, SMALL, loaders, three_phases, to_the_end

CALLS = {3: {"web": 1, "books": 4}, 4: {"web": 9, "rare": 1}, 12: {"books": 1, "short": 1}, 15: {"web": 2, "short": 1}}
RUNS = {
    "packed": (three_phases(pack=96, batch_size=3), PACKED),
    "fixed": (three_phases("samples", batch_size=12), FIXED | SMALL),
    "budget": (three_phases(max_tokens=400), BUDGET | SMALL),
    "virtual ranks": (three_phases(), PACKED | {"virtual_ranks": 6}),
}


def cursors(name):
    """The cursor one step after each call, on two ranks."""
    loader = loaders(*RUNS[name], 2)[0]
    for step, weights in CALLS.items():
        loader.seek(step)
        loader.set_weights(weights)
        loader.seek(step + 1)
        yield loader.state_dict()["cursor"]


def resumed(name, cursor):
    """The rest of the run on the same ranks, and on three."""
    return [to_the_end(loaders(*RUNS[name], world_size, cursor)) for world_size in (2, 3)]


def pin(name):
    return [{"cursor": cursor, "rest": resumed(name, cursor)} for cursor in cursors(name)]
