"""`ids` and `steps_of` tell what an epoch delivers, and a mix may name its sources."""

from collections import defaultdict

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import long_tailed, plain, write_tokens
from tests.full import FULL

KINDS = {
    "fixed": {"batch_size": 5},
    "dropped": {"batch_size": 7, "tail": "drop", "shuffle": False},
    "bucketed": {"batch_size": 5, "bucket": True},
    "budget": {"max_tokens": 300},
    "packed": {"batch_size": 2, "pack": 64},
    "whole": {"batch_size": 2, "pack": 64, "pack_whole": True},
}
VIEWS = {
    "plain": lambda a, b: a,
    "repeats": lambda a, b: a.where("label", ">", 4).weighted(np.arange(60) % 4, size=150),
    "mix": lambda a, b: ss.mix({"a": a, "b": b}, weights={"b": 1, "a": 1}, by="tokens"),
}
LEGS = {
    "one": [{"world_size": 2}],
    "virtual": [{"world_size": 2, "virtual_ranks": 4}],
    "three": [{"world_size": 2, "virtual_ranks": 4}, {"world_size": 3}, {"world_size": 1}],
}
CASES = [(kind, view, legs, order) for kind in KINDS for view in VIEWS for legs in LEGS for order in (1, 2)]


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    return [ss.open(write_tokens(folder / str(n), long_tailed(n, n, 150), block_size=1500)) for n in (120, 17)]


@pytest.mark.filterwarnings("ignore:Batches will fill")
@pytest.mark.parametrize(("kind", "view", "legs", "order"), CASES[:: 5 if FULL else 23])
def test_ids_and_steps_of_agree_with_the_delivered_batches(pair, kind, view, legs, order):
    source, state, delivered = VIEWS[view](*pair), None, {}
    names = ["a", "b"] if view == "mix" else [0]
    for layout in LEGS[legs]:
        for rank in range(layout["world_size"]):
            options = {"order": order, "seed": 3, "buffer_size": 12_000, **KINDS[kind], **layout}
            dataset = ss.Dataset(source, rank=rank, with_ids=True, **options)
            if state:
                dataset.load_state_dict(state)
            else:
                dataset.set_epoch(1)
            first = 3 * LEGS[legs].index(layout)
            steps = range(first, len(dataset) if layout is LEGS[legs][-1] else first + 3)
            for step, batch in zip(steps, dataset, strict=False):
                ids = np.ravel(batch["_id"])
                parts = np.ravel(batch["_source"]) if "_source" in batch else 0 * ids
                delivered[step, rank] = [(names[part], int(n)) for part, n in zip(parts, ids, strict=True) if n >= 0]
        state = dataset.state_dict(step=steps.stop) if layout is not LEGS[legs][-1] else None

    places = defaultdict(list)
    for place, pairs in sorted(delivered.items()):
        assert [one for one in dataset.ids(*place, with_source=True) if one[1] >= 0] == pairs
        for one in set(pairs):
            places[one].append(place)
    assert len(places) > 30
    for name, stored in zip(names, pair, strict=False):
        for sample in range(0, len(stored), 3):
            assert dataset.steps_of(sample, name) == places[name, sample]


def test_a_mix_by_name_is_the_mix_of_the_list(pair):
    a, b = pair
    named, listed = ss.mix({"z": a, "b": b}, weights={"b": 3, "z": 7}), ss.mix([a, b], weights=[7, 3])
    named, listed = (ss.Dataset(one, batch_size=9, with_ids=True) for one in (named, listed))
    assert named.steps_of(4, "b") == named.steps_of(4, 1) == listed.steps_of(4, 1) != []
    assert plain(list(named)) == plain(list(listed))
    assert named.state_dict() == listed.state_dict()
    resting = ss.Dataset(ss.mix({"a": a, "b": b}, weights={"b": 1}), batch_size=9)
    assert {name for name, _ in resting.ids(0, with_source=True)} == {"b"}
    assert resting.steps_of(0, "a") == []


def test_an_unknown_name_or_id_is_refused(pair):
    sources = dict(zip("ab", pair, strict=True))
    with pytest.raises(ss.SettingsError, match="names 'c'"):
        ss.mix(sources, weights={"c": 1})
    dataset = ss.Dataset(ss.mix(sources), batch_size=4)
    for arguments, message in [((0,), "one of a, b"), ((0, "c"), "one of a, b"), ((17, "b"), "from 0 to 16")]:
        with pytest.raises(ss.SettingsError, match=message):
            dataset.steps_of(*arguments)
