"""A `max_passes` that a run is first given when it resumes."""

import pytest

import streamshard as ss
from tests.datasets import write_tokens

KINDS = {"fixed": {"batch_size": 4}, "bucketed": {"batch_size": 4, "bucket": True}, "budget": {"max_tokens": 40}}


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """Gives a Loader at `step`, in a run of 150 steps of 4 samples. A pass over "small" takes 100 of them."""
    folder = tmp_path_factory.mktemp("sources")
    sources = {name: write_tokens(folder / name, [10] * size) for name, size in [("small", 400), ("large", 4000)]}

    def resumed(weights, kind, step, before=None, max_passes=None):
        recipe = ss.Recipe(
            sources, [ss.Phase(steps=150 if before is None else 300, weights=weights)], "tokens", max_passes
        )
        loader = ss.Loader(ss.Dataset(recipe, **KINDS[kind]))
        if before is not None:
            loader.load_state_dict(before.state_dict())
        loader.seek(step)
        return loader

    return resumed


@pytest.mark.parametrize("kind", ["bucketed", "budget"])
def test_it_holds_for_the_round_that_an_edit_must_finish(resumed, kind):
    before = resumed({"small": 1}, kind, 80)
    with pytest.raises(ss.SettingsError, match=r"'small' would exceed max_passes=1 in the round .* at step 150"):
        resumed({"large": 1}, kind, 80, before, max_passes=1)
    assert resumed({"large": 1}, kind, 300, before, max_passes=1.5).consumed()["small"]["passes"] == 1.5


@pytest.mark.parametrize("kind", KINDS)
def test_a_source_that_is_past_it_and_gives_no_more_is_no_obstacle(resumed, kind):
    before = resumed({"small": 1}, kind, 150)
    assert resumed({"large": 1}, kind, 300, before, max_passes=1).consumed()["small"]["passes"] == 1.5


@pytest.mark.parametrize("kind", KINDS)
def test_it_counts_what_came_before_an_earlier_edit(resumed, kind):
    weights = {"small": 1, "large": 3}
    edited = resumed(weights, kind, 160, resumed({"small": 1}, kind, 150))
    with pytest.raises(ss.SettingsError, match=r"'small' would exceed max_passes=1\.6 at step 190"):
        resumed(weights, kind, 160, edited, max_passes=1.6)
    assert resumed(weights, kind, 300, edited, max_passes=2).consumed()["small"]["passes"] == pytest.approx(1.875, 0.01)


def test_sources_that_share_samples_count_together_in_that_round_too(tmp_path):
    small, large = (write_tokens(tmp_path / str(size), [10] * size) for size in (400, 4000))

    def dataset(steps, weights, max_passes=None):
        phases = [ss.Phase(steps=steps, weights=weights)]
        recipe = ss.Recipe({"small": small, "copy": small, "large": large}, phases, max_passes=max_passes)
        return ss.Dataset(recipe, max_tokens=40)

    state = dataset(150, {"small": 1, "copy": 1}).state_dict(step=10)
    with pytest.raises(ss.SettingsError, match="'copy', 'small' share samples"):
        dataset(300, {"large": 1}, max_passes=1).load_state_dict(state)
    dataset(300, {"large": 1}, max_passes=2).load_state_dict(state)
