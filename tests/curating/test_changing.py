"""Joins by id, partial joins, and replacing or dropping added fields."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.cli.running import output
from tests.curating.conftest import COUNT, documents, values_of

IDS = list(range(COUNT))
GOLDEN = Path(__file__).parents[1] / "golden" / "version-3" / "replaced"


def ids_of(dataset):
    return [id for batch in dataset for id in batch["id"].tolist()]


@pytest.mark.parametrize("keys", [["_id"], ["_id", "_filler"]])
def test_the_outputs_of_shuffled_ranks_land_on_their_samples(url, keys):
    source = ss.open(url).select("id")
    ranks = [ss.Dataset(source, batch_size=1, with_ids=True, rank=rank, world_size=7) for rank in range(7)]
    batches = [batch for dataset in ranks for batch in dataset]
    columns = {key: torch.cat([batch[key] for batch in batches]) for key in ["id", *keys]}
    assert len(columns["id"]) > COUNT
    columns["score"] = columns.pop("id") * 2
    with pytest.raises(ss.InputError, match='on="_id"'):
        ss.add_fields(url, columns)
    assert ss.add_fields(url, columns, on="_id").fields == ("score",)
    assert values_of(url, "score") == [2 * id for id in IDS]


def test_the_index_of_a_dataframe_can_be_the_key_and_is_never_a_field(url):
    pandas = pytest.importorskip("pandas")
    table = pandas.DataFrame({"_id": IDS, "key": [f"{id:04}" for id in IDS], "x": IDS}).sample(frac=1, random_state=0)
    with pytest.raises(ss.InputError, match='on="_id"'):
        ss.add_fields(url, table.set_index("_id")[["x"]])
    for values, key in [
        (table[["_id", "x"]], "_id"),
        (table.set_index("_id")[["x"]], "_id"),
        (table.set_index("key", drop=False)[["key", "x"]], "key"),
        (table.set_index(["key", table.index])[["x"]], "key"),
    ]:
        assert ss.add_fields(url, values, on=key, replace=True).fields == ("x",)
        assert values_of(url, "x") == IDS


def test_keep_does_not_hide_the_ids_of_a_file(url, tmp_path):
    path = tmp_path / "scores.jsonl"
    path.write_text("".join(json.dumps({"_id": id, "x": id, "y": 0}) + "\n" for id in reversed(IDS)))
    with pytest.raises(ss.InputError, match='on="_id"'):
        ss.add_fields(url, path, keep="x", workers=0)
    ss.add_fields(url, path, keep="x", on="_id", workers=0)
    assert values_of(url, "x") == IDS


@pytest.mark.parametrize(("stored", "keys"), [("_id", [7, 99, None, 2]), ("key", ["0007", "7", None, "0002"])])
def test_a_partial_join_gives_nulls(url, stored, keys):
    values = {"doc": keys, "x": [1, 2, 3, 4], "grid": np.ones((4, 2, 2))}
    ss.add_fields(url, values, on=(stored, "doc"), missing="null", index="x")
    assert values_of(url, "x") == [{7: 1, 2: 4}.get(id) for id in IDS]
    assert [id for id, grid in enumerate(values_of(url, "grid")) if grid is not None] == [2, 7]
    assert ss.open(url).stats["x"].mean == 2.5


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"_id": IDS[1:], "x": IDS[1:]}, {"on": "_id"}, 'no row for 1 .*missing="null"'),
        ({"_id": [-1, *IDS, -2], "x": [0, 0, *IDS]}, {"on": "_id"}, "key of 1 .*row 61, with _id=-2"),
        ({"_id": [3, 3], "x": [0, 1]}, {"on": "_id", "missing": "null"}, "rows 0 and 1"),
        ({"_id": [99], "x": [0]}, {"on": "_id", "missing": "null"}, "No row"),
        ({"_id": [0.5], "x": [0]}, {"on": "_id"}, "ids are integers"),
        ({"_id": IDS, "_source": IDS, "x": IDS}, {"on": "_id"}, "several datasets"),
        ({"x": IDS}, {"missing": "null"}, "needs on="),
        ({"x": IDS}, {"on": ["a", "b", "c"]}, "on takes one name"),
        ({"id": IDS}, {"replace": True}, "only added"),
    ],
)
def test_a_doubtful_join_or_replacement_is_refused(url, values, options, message):
    with pytest.raises((ss.InputError, ss.SettingsError), match=message):
        ss.add_fields(url, values, **options)


@pytest.mark.parametrize("values", [{"x": [-id / 2 for id in IDS]}, lambda sample: {"x": -sample["x"] / 2}])
def test_a_replaced_field_is_new_everywhere_but_in_an_open_source(place, tmp_path, values):
    url, options = place
    ss.add_fields(url, {"x": IDS, "y": IDS}, index=["x", "y", "id"], **options)
    cached = {"cache_dir": tmp_path / "cache", **options}
    before = ss.open(url, **options)
    ss.Dataset(before.where("x", "<", 5), batch_size=4).save_plan()
    assert values_of(url, "x", **cached) == IDS
    with pytest.raises(ss.InputError, match="replace=True"):
        ss.add_fields(url, values, workers=0, **options)
    ss.add_fields(url, values, replace=True, workers=0, **options)
    after = ss.open(url, **options)
    assert values_of(url, "x", **cached) == [-id / 2 for id in IDS]
    assert (len(after.where("x", "<", 5)), after.stats["x"].max) == (COUNT, 0)
    assert len(after.where("y", "<", 5).where("id", ">", 0)) == 4
    assert [sample["x"] for sample in before.where("x", "<", 5)] == IDS[:5]


def test_the_commands_replace_and_drop_and_clean_frees_the_files(url, tmp_path):
    stored = set(Path(url).glob("*.zst"))
    ss.add_fields(url, {"x": IDS, "y": [{"z": id} for id in IDS]})
    ss.add_fields(url, index=["x", "y.z"], workers=0)
    (tmp_path / "new.csv").write_text("row,x\n5,9\n")
    output("add", url, tmp_path / "new.csv", "--on", "_id", "--on", "row", "--missing", "null", "--replace")
    assert [sample["id"] for sample in ss.open(url).where("x", "==", 9)] == [5]
    output("verify", url)
    for name, message in {"id": "only added", "y.z": "alone", "w": "no field"}.items():
        with pytest.raises(ss.SettingsError, match=message):
            ss.drop_fields(url, ["x", name])
    before = ss.open(url)
    output("drop", url, "x", "y")
    assert before[5]["y"] == {"z": 5}
    with pytest.raises(ss.SettingsError, match="was dropped"):
        ss.open(url).where("x", "==", 9)
    output("clean", url)
    assert set(Path(url).glob("*.zst")) == stored
    documents(url, COUNT, mode="append")
    assert values_of(url, "id") == list(range(2 * COUNT))


def recipe_of(source):
    return ss.Recipe({"a": source}, [ss.Phase(weights={"a": 1}, steps=8)])


RUNS = {
    "where": lambda source: ss.Dataset(source.where("x", ">", 1), batch_size=4),
    "split": lambda source: ss.Dataset(source.split(0.4, by="x")[0], batch_size=4),
    "balanced": lambda source: ss.Dataset(source.balanced("x"), batch_size=4),
    "group_by": lambda source: ss.Dataset(source, batch_size=4, group_by="x"),
    "budget": lambda source: ss.Dataset(source, max_tokens={"x": 20}),
    "recipe": lambda source: ss.Dataset(recipe_of(source.where("x", ">", 1)), batch_size=4),
    "recipe with a budget": lambda source: ss.Dataset(recipe_of(source), max_tokens={"x": 20}),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_cursor_is_refused_once_the_values_that_ordered_it_are_gone(url, name):
    def resumed(state):
        dataset = RUNS[name](ss.open(url).select("id"))
        dataset.load_state_dict(state)
        return ids_of(dataset)

    x = np.arange(COUNT) % 7 + 1
    ss.add_fields(url, {"x": x, "y": x}, index=["x", "y"])
    state = RUNS[name](ss.open(url).select("id")).state_dict(step=1)
    rest = resumed(state)
    ss.add_fields(url, {"x": x, "y": -x}, replace=True)
    ss.drop_fields(url, "y")
    assert resumed(state) == rest
    ss.add_fields(url, {"x": x[::-1].copy()}, replace=True)
    with pytest.raises(ss.CursorMismatchError, match='"x", whose values have been replaced'):
        resumed(state)
    assert resumed(RUNS[name](ss.open(url).select("id")).state_dict(step=1))


def test_the_golden_dataset_with_a_replaced_field_keeps_its_values_and_cursors(tmp_path):
    pinned = json.loads(GOLDEN.with_suffix(".json").read_text())
    url = shutil.copytree(GOLDEN, tmp_path / "data")
    assert values_of(url, "score") == pinned["score"]
    dataset = ss.Dataset(ss.open(url).where("score", ">", 0), batch_size=2, group_by="score")
    with pytest.raises(ss.CursorMismatchError, match="replaced"):
        dataset.load_state_dict(pinned["before"])
    dataset.load_state_dict(pinned["after"])
    assert ids_of(dataset) == pinned["rest"]
