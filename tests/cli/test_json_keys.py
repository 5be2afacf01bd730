"""Scripts rely on the keys that docs/commands.md gives for `--json`."""

import pytest

import streamshard as ss
from tests.cli.running import report
from tests.datasets import long_tailed, write_tokens

RECIPE = "sources: {web: web}\nphases: [{steps: 12}]"


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("keys") / "web", long_tailed(200, longest=100), apart=["id"])


def lacking(printed, keys):
    return [key for key in keys.split() if key not in printed]


def test_info(url):
    printed = report("info", url)
    assert not lacking(printed, "samples shards blocks fingerprint bytes raw_bytes compression schema order")
    assert not lacking(printed, "length length_scale index tokenizer classes further_lengths unscaled")
    assert not lacking(printed["fields"][0], "name type shape nulls")
    assert not lacking(printed["groups"][0], "fields index added bytes")
    assert not lacking(printed["lengths"], "exact measured total mean min p1 p25 median p75 p90 p99 max histogram")
    assert not lacking(printed["counts"]["label"], "exact measured values")
    assert not lacking(printed["counts"]["label"]["values"][0], "value name samples")
    for figures in (printed["stats"]["label"], printed["stats"]["label"]["overall"]):
        assert not lacking(figures, "count mean std min max")


def test_the_plan_and_the_cursor_of_an_epoch(url):
    plans = report("plan", url)["plans"]
    assert list(plans) == ["fixed", "bucketed", "budget", "packed"]
    for plan in plans.values():
        assert not lacking(plan, "arguments assumed problem order steps filler dropped memory_bytes")
        assert not lacking(plan, "samples_per_batch tokens_per_batch largest_batch padding fill cut")
        assert not lacking(plan, "rank_balance shuffle_quality sampled measured_ranks measured_steps")

    printed = report("cursor", ss.Dataset(url, batch_size=4).state_dict(step=2)["cursor"], url)
    assert not lacking(printed, "epoch step steps progress order settings legs data notes")
    assert not lacking(printed["ranks"][0]["blocks"][0], "shard offset bytes")


def test_the_plan_the_cursor_and_find_of_a_recipe(url):
    file = f"{url}.yaml"
    with open(file, "w") as opened:
        opened.write(RECIPE)
    printed = report("plan", file)
    assert not lacking(printed, "steps tokens by arguments assumed")
    assert not lacking(printed["phases"][0], "phase first_step steps ramp tokens batching")
    assert not lacking(printed["phases"][0]["sources"]["web"], "share samples tokens passes passes_so_far")

    cursor = ss.Dataset(ss.Recipe.load(file), batch_size=4).state_dict(step=2)["cursor"]
    printed = report("cursor", cursor, file)
    assert not lacking(printed, "step steps phase arguments last_edit exact unchanged")
    assert not lacking(printed["sources"]["web"], "samples tokens passes edits left_over")

    printed = report("find", file, "--id", 3, "--cursor", cursor)
    assert not lacking(printed, "id source arguments steps cursor_step seen first_step seen_before_edit")
