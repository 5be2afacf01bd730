"""Fields added from values at hand, by position or by key."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import streamshard as ss
from tests.cli.running import failure, fingerprint_of, output
from tests.curating.conftest import COUNT, values_of
from tests.datasets import plain, write_samples, write_tokens
from tests.full import slow
from tests.internals.writing import hold_added_values_in_small_pieces


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_every_kind_of_column_comes_back_beside_the_stored_fields(url):
    numbers, before = np.arange(COUNT), ss.open(url)
    columns = {
        "list": [None if n % 4 else f"text {n}" for n in range(COUNT)],
        "numpy": numbers.astype(">f4"),
        "masked": np.ma.masked_less(numbers, 3),
        "words": numbers.astype(str),
        "matrix": np.arange(COUNT * 6, dtype=np.float16).reshape(COUNT, 2, 3),
        "tensor": torch.arange(COUNT, dtype=torch.bfloat16),
        "rows": torch.arange(COUNT * 2.0, requires_grad=True).view(COUNT, 2),
        "scalars": list(torch.arange(COUNT)),
        "arrow": pa.chunked_array([numbers[:7], numbers[7:]]),
    }
    fingerprint = fingerprint_of(url)
    done = ss.add_fields(url, columns, index=["scalars", "list"])
    assert (done.fields, done.samples) == (tuple(columns), COUNT)
    expected = plain(columns | {"arrow": numbers})
    assert plain(list(ss.open(url))) == [
        plain(sample) | {name: values[n] for name, values in expected.items()} for n, sample in enumerate(before)
    ]
    assert ss.open(url)[1]["matrix"].dtype == np.float16
    assert fingerprint_of(url) == fingerprint
    assert len(ss.open(url).where("scalars", "<", 9)) == 9
    assert len(ss.open(url).where("list", "==", None)) == 45
    output("verify", url)


@slow
@pytest.mark.parametrize("index", [(), "id"])
def test_a_table_is_joined_by_a_stored_key(place, index, monkeypatch):
    hold_added_values_in_small_pieces(monkeypatch)
    url, options = place
    if index:
        ss.add_fields(url, index=index, workers=0, **options)
    order = np.random.default_rng(0).permutation(COUNT)
    table = pa.table({"id": order.astype(np.uint8), "twice": 2 * order})
    table = pa.concat_tables([table[:13], table[13:]])
    ss.add_fields(url, table, on="id", **options)
    assert values_of(url, "twice", **options) == list(range(0, 2 * COUNT, 2))


def test_the_command_reads_files_as_convert_does(url, tmp_path):
    rows = "".join(f"{n:04};{n},5;x\n" for n in reversed(range(COUNT)))
    (tmp_path / "scores.csv").write_text(f"key;score;note\n{rows}")
    said = output("add", url, tmp_path / "scores.csv", "--on", "key", "--keep", "score", "--decimal", ",")
    assert "Added score to 60 samples" in said
    pq.write_table(pa.table({"exact": np.arange(COUNT) / 3}), tmp_path / "more.parquet")
    output("add", url, tmp_path / "more.parquet", "--index", "exact")
    assert values_of(url, "score") == [n + 0.5 for n in range(COUNT)]
    batch = next(iter(ss.Dataset(url, batch_size=2)))
    assert (batch["score"].dtype, batch["exact"].dtype, "note" in batch) == (torch.float32, torch.float64, False)
    (tmp_path / "bad.jsonl").write_text("".join(json.dumps({"x": n or "no"}) + "\n" for n in range(COUNT)))
    assert "bad.jsonl line 2" in failure("add", url, tmp_path / "bad.jsonl")
    assert "Give values" in failure("add", url)


def test_a_stored_field_is_indexed_afterwards(url):
    assert "Indexed meta.lang in 60 samples" in output("add", url, "--index", "meta.lang", "--workers", 0)
    assert [one["id"] for one in ss.open(url).where("meta.lang", "==", "de")] == list(range(1, COUNT, 3))
    ss.add_fields(url, {"odd": np.arange(COUNT) % 2}, index="id")
    ss.add_fields(url, index="odd", workers=0)
    assert [one["id"] for one in ss.open(url).where("odd", "==", 1).where("id", "<", 6)] == [1, 3, 5]
    output("verify", url)


IDS, ZEROS = list(range(COUNT)), [0] * COUNT


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        ({"x": ZEROS[1:]}, {}, "59 values.* 60 samples"),
        ({"x": [*ZEROS, 0]}, {}, "61 values.* 60 samples"),
        ({"x": ZEROS, "y": [0]}, {}, '"x" has 60, "y" has 1'),
        ({"x": [*ZEROS[1:], "a"]}, {}, 'value 59: "x" holds text'),
        ({"x": 0.5}, {}, "a value for each sample"),
        (ZEROS, {}, "a dict of columns"),
        ({}, {}, "no new field"),
        ({"id": IDS}, {"on": "id"}, "no new field"),
        ({"key": ZEROS}, {}, 'already has the field "key"'),
        ({"meta.lang": ZEROS}, {}, 'already has the field "meta.lang"'),
        ({"_id": ZEROS}, {}, 'Batches need the key "_id"'),
        ({"tokens_lengths": ZEROS}, {}, 'Batches need the key "tokens_lengths"'),
        ({"x": [None, *ZEROS[1:]], "x_valid": ZEROS}, {}, 'Batches need the key "x_valid"'),
        ({"x": ZEROS}, {"index": "y"}, 'no field "y"'),
        ({"x": [[0]] * COUNT}, {"index": "x"}, "Only numbers and text"),
        (None, {"index": "tokens"}, "Only numbers and text"),
        ({"x": ZEROS}, {"on": "id"}, 'values have no field "id"'),
        ({"x": ZEROS, "y": ZEROS}, {"on": "x"}, 'no field "x"'),
        ({"id": IDS[1:], "x": ZEROS[1:]}, {"on": "id"}, "no row for 1 of the 60 samples.* id=0"),
        ({"id": [*IDS, 99], "x": [*ZEROS, 0]}, {"on": "id"}, "No sample has the key of 1 .* row 60, with id=99"),
        ({"id": [*IDS, 3], "x": [*ZEROS, 0]}, {"on": "id"}, "rows 3 and 60 of the values both have id=3"),
        ({"id": [None, *IDS[1:]], "x": ZEROS}, {"on": "id"}, "null in row 0 of the values"),
        ({"meta.lang": ["en"], "x": [0]}, {"on": "meta.lang"}, "null in sample 2 of the dataset"),
        ({"key": IDS, "x": ZEROS}, {"on": "key"}, "text in the dataset, but integers"),
        ({"x": ZEROS}, {"reads": "id"}, "reads applies only to a function"),
        ({"x": ZEROS}, {"delimiter": ";"}, "delimiter applies only to files"),
        (lambda sample: {"x": 0}, {"on": "id"}, "on applies only to"),
        (lambda sample: {"x": 0}, {"reads": "text"}, 'no field "text"'),
        (lambda sample: {"x": 1 / sample["id"]}, {}, "sample 0: the function raised ZeroDivisionError"),
        (lambda sample: sample | {"x": 0}, {}, 'already has the field "id"'),
        (lambda sample: 0.5, {}, "sample 0: the function returned float"),
    ],
)
def test_bad_input_changes_nothing_and_says_why(url, tmp_path, values, options, message):
    before = files_in(tmp_path)
    with pytest.raises((ss.InputError, ss.SettingsError), match=message):
        ss.add_fields(url, values, **options, workers=0)
    assert files_in(tmp_path) == before


def test_a_key_that_two_samples_share_is_refused(tmp_path):
    url = write_samples(tmp_path, [{"key": key} for key in "aba"])
    with pytest.raises(ss.InputError, match="samples 0 and 2 of the dataset both have key='a'"):
        ss.add_fields(url, {"key": ["a", "b"], "x": [1, 2]}, on="key")


@pytest.mark.parametrize("run", [pytest.param("order 1", marks=slow), "order 2", pytest.param("recipe", marks=slow)])
def test_a_running_job_is_not_disturbed_and_its_cursor_goes_on_with_the_new_field(tmp_path, run):
    url = write_tokens(tmp_path, 1 + np.arange(120) % 30, block_size=300, shard_size=6000)

    def loader():
        settings = {"batch_size": 8, "seed": 3, "buffer_size": 4000}
        if run == "recipe":
            return ss.Loader(ss.Dataset(ss.Recipe({"web": url}, [ss.Phase(steps=20)]), **settings))
        return ss.Loader(ss.Dataset(url, order=int(run[-1]), **settings))

    expected, running = plain(list(loader())), loader()
    batches = iter(running)
    first = [next(batches) for _ in range(5)]
    state = running.state_dict()
    ss.add_fields(url, {"wide": np.arange(120)[:, None].repeat(500, 1)})
    ss.add_fields(url, index="id", workers=0)
    output("clean", url)
    assert plain([*first, *batches]) == expected
    resumed = loader()
    resumed.load_state_dict(state)
    assert plain(list(resumed)) == [one | {"wide": [[n] * 500 for n in one["id"]]} for one in expected[5:]]


def test_adding_a_float_to_samples_of_a_kibibyte_writes_under_two_percent(tmp_path):
    random = np.random.default_rng(0)
    with ss.Writer(tmp_path) as writer:
        writer.write_table(pa.table({"data": [random.bytes(1024) for _ in range(4000)]}))
    before = files_in(tmp_path)
    ss.add_fields(tmp_path, {"score": random.random(4000)})
    written = sum(len(data) for path, data in files_in(tmp_path).items() if before.get(path) != data)
    assert 8 * 4000 * 0.8 < written < 0.02 * 4000 * 1024
