"""Narrowed views that mix, repeat or join samples, and recipes that were changed in every way at once."""

import streamshard as ss
from tests.golden.appends import GROWN
from tests.golden.appends import RUNS as RECIPES
from tests.golden.orders import stored
from tests.golden.pins import THIRD, digest
from tests.golden.recipes import loaders, to_the_end
from tests.internals.source import as_it_was_with


def short(view, level):
    return view.where("_length", "<=", 18 - 3 * level) if level else view


def with_books(source):
    return ss.mix([source.select("tokens"), stored("books").select("tokens")], [3, 1], size=150)


def windows():
    return stored("talks").select("id", "label").windows({"id": [-1, 0, 2]}, by="label")


# Each gives a view that is the narrower, the higher its level.
VIEWS = {
    "a mix": lambda level: short(with_books(ss.open(GROWN)), level),
    "a source of a mix": lambda level: with_books(short(ss.open(GROWN), level)),
    "a balanced view": lambda level: short(ss.open(GROWN).balanced("label"), level),
    "a list that grows": lambda level: ss.open(GROWN).exclude(range(30 - 10 * level, 40 + 10 * level, 2)),
    "windows": lambda level: short(windows(), level),
}


def scored():
    return ss.open(THIRD / "replaced").where("score", "<", 2)


def limited(level, other, max_passes):
    """A source that is the narrower, the higher its level, beside one with the `other` label."""
    source = ss.open(GROWN).exclude([0, 1])
    own = source.where("label", "==", 0)
    sources = {"own": own.exclude([4]) if level else own, "other": source.where("label", "==", other)}
    return ss.Recipe(sources, [ss.Phase(steps=8)], max_passes=max_passes)


# Their cursors note replaced fields, or which sources share samples. Each gives a view or recipe for level 0 and 1.
NOTED = {
    "a filter on a replaced field": lambda level: scored().exclude([5]) if level else scored(),
    "a recipe on a replaced field": lambda level: ss.Recipe({"own": scored()}, [ss.Phase(steps=8 + level)]),
    "sources that are apart": lambda level: limited(level, other=1, max_passes=1),
    "sources that share samples": lambda level: limited(level, other=0, max_passes=9),
}
RUNS = [*VIEWS, *NOTED, *RECIPES]


def view_ranks(name, level, world_size, cursor):
    return loaders(lambda: VIEWS[name](level), {"batch_size": 5}, world_size, cursor)


def recipe_ranks(name, shards, world_size, cursor):
    """With each append, both sources also lose some more samples."""
    source = as_it_was_with(shards, GROWN)
    sources = {"few": source.where("label", "==", 0), "many": source.where("label", "!=", 0)}
    for longest in (17, 14)[: shards - 1]:
        sources = {key: view.where("_length", "<=", longest) for key, view in sources.items()}
    return loaders(lambda: ss.Recipe(sources, [ss.Phase(steps=60)], max_passes=99), RECIPES[name], world_size, cursor)


def view_cursors(name):
    """The cursors before and after a narrowing."""
    before = view_ranks(name, 0, 2, None)[0].dataset.state_dict(step=2)["cursor"]
    return [before, view_ranks(name, 1, 3, before)[0].dataset.state_dict(step=3)["cursor"]]


def recipe_cursors(name):
    """The cursor after each append, narrowing and change of weights."""
    cursor = None
    for shards, world_size in enumerate((2, 3, 1), 1):
        loader = recipe_ranks(name, shards, world_size, cursor)[0]
        loader.seek(4 * shards)
        loader.set_weights({"few": shards, "many": 2})
        loader.seek(4 * shards + 1)
        cursor = loader.state_dict()["cursor"]
        yield cursor


def noted_ranks(name, level, cursor):
    return loaders(lambda: NOTED[name](level), {"batch_size": 1}, 2, cursor)


def noted_cursors(name):
    """The cursors before and after a change."""
    before = noted_ranks(name, 0, None)[0].dataset.state_dict(step=1)["cursor"]
    return [before, noted_ranks(name, 1, before)[0].dataset.state_dict(step=2)["cursor"]]


def rest(name, cursor):
    if name in NOTED:
        return digest(list(map(list, noted_ranks(name, 1, cursor))))
    if name in VIEWS:
        return digest(list(map(list, view_ranks(name, 1, 2, cursor))))
    return to_the_end(recipe_ranks(name, 3, 2, cursor))


def pin(name):
    cursors_of = dict.fromkeys(VIEWS, view_cursors) | dict.fromkeys(NOTED, noted_cursors)
    return [{"cursor": cursor, "rest": rest(name, cursor)} for cursor in cursors_of.get(name, recipe_cursors)(name)]
