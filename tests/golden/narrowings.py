"""Runs whose view was narrowed twice, the second time by replacing the first filter."""

import streamshard as ss
from tests.golden.orders import stored
from tests.golden.pins import digest
from tests.golden.recipes import loaders

BATCHING = {
    "fixed": ("tokens", {"batch_size": 7}),
    "budget": ("books", {"max_tokens": 800}),
    "packed": ("books", {"pack": 128, "batch_size": 2}),
    "whole": ("chats", {"pack": 128, "batch_size": 2}),
}
RUNS = {f"{kind} in {way}": (way, *run) for kind, run in BATCHING.items() for way in ("epochs", "a recipe")}


def ranks(name, removed, world_size, cursor):
    way, dataset, options = RUNS[name]
    view = stored(dataset).select("tokens").exclude(range(1, 1 + 3 * removed, 3))
    data = view if way == "epochs" else ss.Recipe({"text": view}, [ss.Phase(steps=50)])
    return loaders(lambda: data, options, world_size, cursor)


def rest(name, cursor):
    """Digests of what follows on two ranks in the cursor's view, and on three in a narrower one."""
    return [digest(list(map(list, ranks(name, removed, count, cursor)))) for removed, count in ((8, 2), (12, 3))]


def pin(name):
    cursor = None
    for step, removed, world_size in ((2, 0, 2), (3, 4, 3), (4, 8, 2)):
        cursor = ranks(name, removed, world_size, cursor)[0].dataset.state_dict(step=step)["cursor"]
    return {"cursor": cursor, "rest": rest(name, cursor)}
