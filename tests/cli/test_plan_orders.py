import json
from pathlib import Path

import numpy as np
import pytest

import streamshard as ss
from tests.cli.running import output, run
from tests.cli.test_plan import plan
from tests.datasets import write_pairs, write_tokens
from tests.golden.pins import SECOND

RELEASED = Path(__file__).parents[1] / "golden/version-1/tokens"
SIZES = np.random.default_rng(0).integers(1, 100, (3, 600))


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    pairs, tokens = tmp_path_factory.mktemp("pairs"), tmp_path_factory.mktemp("tokens")
    return {"pairs": write_pairs(pairs, *SIZES), "tokens": write_tokens(tokens, SIZES[0]), "released": RELEASED}


@pytest.mark.parametrize(
    ("name", "flags", "arguments"),
    [
        ("pairs", "--max-tokens 900", {"max_tokens": 900}),
        ("pairs", "--max-tokens source=900", {"max_tokens": {"source": 900}}),
        (
            "pairs",
            "--max-tokens target=900 --max-tokens frames=700 --pad-to-multiple-of 16 --step-lengths alike",
            {"max_tokens": {"target": 900, "frames": 700}, "pad_to_multiple_of": 16, "step_lengths": "alike"},
        ),
        ("pairs", "--batch-size 8 --group-by kind", {"batch_size": 8, "group_by": "kind"}),
        ("tokens", "--max-tokens 900 --pad-to-multiple-of 16", {"max_tokens": 900, "pad_to_multiple_of": 16}),
        ("tokens", "--max-tokens 900 --order 1", {"max_tokens": 900, "order": 1}),
        ("released", "--batch-size 4 --bucket", {"batch_size": 4, "bucket": True}),
        ("released", "--batch-size 4 --bucket --order 2", {"batch_size": 4, "bucket": True, "order": 2}),
    ],
)
def test_flags_and_cursors_give_the_run_in_either_order(urls, name, flags, arguments):
    url = urls[name]
    dataset = ss.Dataset(url, rank=1, world_size=2, **arguments)
    cursor, ids = dataset.state_dict(step=3)["cursor"], dataset.ids(5)
    for given in (f"{flags} --ranks 2", f"--cursor {cursor}"):
        told = plan(url, f"{given} --step 5")
        assert (told["steps"], told["ranks"][1]["ids"]) == (len(dataset), ids)
        assert ss.Dataset(url, rank=1, **told["arguments"]).ids(5) == ids
    column = "budget" if "max_tokens" in arguments else "bucketed" if "bucket" in arguments else "fixed"
    assert plan(url, f"--cursor {cursor}")["plans"][column]["steps"] == len(dataset)
    told = json.loads(output("cursor", cursor, url, "--json"))
    (leg,) = told["legs"]
    assert (told["steps"], told["order"]) == (len(dataset), arguments.get("order", 2))
    step = leg.pop("steps")
    assert ss.Dataset(url, rank=1, **told["settings"], **leg).state_dict(step=step)["cursor"] == cursor


def test_each_column_takes_the_new_flags_that_apply(urls):
    flags = "--group-by kind --step-lengths alike --max-tokens source=900 --max-tokens target=800"
    plans = plan(urls["pairs"], flags)["plans"]
    assert [one["arguments"].get("group_by") for one in plans.values()] == ["kind", "kind", "kind", None]
    text = output("plan", urls["pairs"], *flags.split())
    assert "max_tokens={'source': 900, 'target': 800}" in text and max(map(len, text.splitlines())) <= 80
    plans = plan(urls["pairs"], "--order 1")["plans"]
    assert plans["fixed"]["order"] == 1 and "needs order 2" in plans["budget"]["problem"]


def test_padding_counts_the_rounding(urls):
    for name, told in plan(urls["tokens"], "--pad-to-multiple-of 48 --batch-size 32")["plans"].items():
        if name != "packed":
            dataset = ss.Dataset(urls["tokens"], **told["arguments"])
            batches = (SIZES[0][dataset.ids(step)] for step in range(len(dataset)))
            slots = sum(len(sizes) * -(-sizes.max() // 48) * 48 for sizes in batches)
            assert told["padding"] == pytest.approx(1 - SIZES[0].sum() / slots)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-tokens 900 --max-tokens 800", "takes one value"),
        ("--max-tokens 900 --max-tokens target=800", "takes one value"),
        ("--max-tokens target=900 --max-tokens target=800", "takes one value"),
        ("--max-tokens target=many", "not a valid integer"),
        ("--max-tokens typo=900", "neither a stored length"),
        ("--group-by typo", "not in the index"),
        ("--group-by kind --order 1", "needs order 2"),
        ("--max-tokens 900 --save", "Nothing was saved"),
    ],
)
def test_new_flags_that_cannot_work_get_a_clear_message(urls, flags, message):
    result = run("plan", urls["pairs"], *flags.split())
    assert result.exit_code and message in result.stderr and not list(Path(urls["pairs"]).glob("plan-*"))


def test_a_cursor_refuses_another_order():
    cursor = ss.Dataset(RELEASED, batch_size=4, order=1).state_dict(step=1)["cursor"]
    for more in ([], ["--step", 1]):
        result = run("plan", RELEASED, "--cursor", cursor, "--order", 2, *more)
        assert result.exit_code == 1 and "order" in result.stderr


def test_plan_packs_chats_whole_as_a_dataset_does_unless_a_flag_or_a_cursor_cuts_them():
    url, options = SECOND / "chats", ["--pack", 115, "--batch-size", 1]
    cutting = ss.Dataset(url, pack=115, batch_size=1, pack_whole=False)
    whole, *cut = (
        json.loads(output("plan", url, *options, *more, "--json"))["plans"]["packed"]
        for more in ([], ["--no-pack-whole"], ["--cursor", cutting.state_dict(step=1)["cursor"]])
    )
    assert (whole["steps"], whole["cut"]) == (len(ss.Dataset(url, pack=115, batch_size=1)), 0)
    assert all(one["steps"] == len(cutting) and one["cut"] > 0 for one in cut)


def test_plan_and_cursor_count_a_recipe_of_chats_as_its_loader_does(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text(f"sources: {{chats: '{SECOND / 'chats'}'}}\nphases: [{{steps: 9}}, {{steps: 40, pack: 200}}]\n")
    loader = ss.Loader(ss.Dataset(ss.Recipe.load(path), pack=115, batch_size=2))
    tokens = [int(batch["tokens_lengths"].sum()) for batch in loader]
    told = json.loads(output("plan", path, "--pack", 115, "--batch-size", 2, "--json"))
    assert [phase["tokens"] for phase in told["phases"]] == [sum(tokens[:9]), sum(tokens[9:])]
    told = json.loads(output("cursor", loader.dataset.state_dict(step=5)["cursor"], path, "--json"))
    assert told["sources"]["chats"]["tokens"] == sum(tokens[:5])
