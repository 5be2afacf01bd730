import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import streamshard as ss

SAMPLES = [{"text": "ab", "n": 2, "meta": {"id": 1}}, {"text": "c", "n": 3, "meta": {"id": 2}}]


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw")
    (root / "a.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in SAMPLES))
    (root / "a.csv").write_text("title\ntext;n\nd;4\n")
    pyarrow.parquet.write_table(pa.Table.from_pylist(SAMPLES), root / "a.parquet")
    return root


def converted(inputs, out, **options):
    ss.convert(inputs, out, **{"workers": 0, **options})
    return ss.open(out)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, "false") for name in ("eos", "special_tokens", "append", "overwrite", "no_header")),
        *((name, value) for name in ("workers", "skip_lines") for value in (True, 1.5, "1", -1)),
        *(
            (name, ["text", "n"])
            for name in ("tools", "prompt", "chat_template", "format", "eos_token", "tokenizer", "classes_from")
        ),
        *((name, ["a"]) for name in ("encoding", "delimiter", "quote", "decimal", "proto", "message", "records")),
        *((name, {"text": False}) for name in ("keep", "drop", "index", "on_error", "engine", "text_by")),
        *(
            (name, [0])
            for name in ("length", "keep", "drop", "index", "sample_transform", "block_size", "shard_size", "type")
        ),
        *(("length_scale", value) for value in (True, "1000", 0, float("nan"))),
        ("sample_transform", "upper"),
        ("progress", True),
        ("engine", "ray"),
        ("storage_options", '{"anon": true}'),
        ("quote", "''"),
        ("type", ["n=int", "n=string"]),
    ],
)
def test_convert_names_an_argument_that_it_cannot_take(raw, tmp_path, name, value):
    with pytest.raises(ss.SettingsError, match=name):
        converted(raw / "a.csv", tmp_path / "out", **{"tokenizer": "bytes", "length": "n", name: value})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"url": None},
        {"url": ""},
        {"length": {"a", "b"}},
        {"index": {"a": False}},
        {"mode": True},
        {"length_scale": 1000},
        {"storage_options": "anon"},
    ],
    ids=lambda options: next(iter(options)),  # The text of a set differs between the processes that run tests.
)
def test_a_writer_names_an_argument_that_it_cannot_take(tmp_path, options):
    with pytest.raises(ss.SettingsError, match=next(iter(options))):
        ss.Writer(**{"url": tmp_path, **options})


def test_merge_refuses_what_it_would_misread(tmp_path):
    a, b = tmp_path / "a", tmp_path / "b"
    source = converted(SAMPLES, a)
    converted(SAMPLES[:1], b)
    for urls in ({a: 0.9, b: 0.1}, [source], source, 3):
        with pytest.raises(ss.SettingsError, match=r"takes a path or URL.* not (dict|Source|int)"):
            ss.merge(urls, tmp_path / "out")
    with pytest.raises(ss.SettingsError, match="overwrite must be True or False"):
        ss.merge([a], b, overwrite="no")
    assert len(ss.open(b)) == 1
    assert ss.merge(iter([a, str(a)]), b, append=np.True_, overwrite=0) == 5


def test_numpy_values_and_any_collection_of_names_take_effect(raw, tmp_path):
    options = {"skip_lines": np.int64(1), "no_header": np.False_, "workers": np.int32(0), "eos": 1}
    names = {"keep": {"n": 0}.keys(), "index": np.array(["n", "n"]), "type": ["n=int", "n=int"], "drop": None}
    lengths = {"length": "n", "length_scale": np.float32(2)}
    source = converted(raw / "a.csv", tmp_path, tokenizer="bytes", **options, **names, **lengths)
    assert (source[0]["n"], source[0]["tokens"].tolist(), source.lengths.tolist()) == (4, [100, 256], [8])


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        ("a.parquet", "delimiter", ";"),
        ("a.parquet", "encoding", "latin-1"),
        ("a.parquet", "quote", "none"),
        ("a.jsonl", "text_by", "file"),
        ("a.jsonl", "no_header", True),
        ("a.jsonl", "skip_lines", 1),
        ("a.jsonl", "decimal", ","),
        ("a.csv", "records", "items"),
        (None, "format", "jsonl"),
        (None, "encoding", "latin-1"),
    ],
)
def test_a_flag_that_no_input_can_follow_is_refused(raw, tmp_path, file, name, value):
    with pytest.raises(ss.SettingsError, match=rf"--{name.replace('_', '-')} .*[Ll]eave it out"):
        converted(raw / file if file else SAMPLES, tmp_path, **{name: value})


def test_a_flag_is_taken_if_one_input_follows_it_or_it_changes_nothing(raw, tmp_path):
    assert len(converted([raw / "a.parquet", raw / "a.csv"], tmp_path / "a", delimiter=";", skip_lines=1)) == 3
    defaults = {"text_by": "line", "no_header": False, "encoding": "UTF8", "skip_lines": 0, "delimiter": None}
    assert len(converted(raw / "a.parquet", tmp_path / "b", **defaults)) == 2


def test_a_scale_for_a_length_that_is_no_number_is_refused(tmp_path):
    with pytest.raises(ss.SettingsError, match='the length of "text" is its size'):
        converted(SAMPLES, tmp_path, length="text", length_scale=0.25, on_error="skip")
    with pytest.raises(ss.SettingsError, match='the length of "audio" is its size'):
        ss.Writer(tmp_path, "audio", length_scale=1 / 16).write({"audio": np.zeros(160)})


def renamed(sample):
    return {"count": sample["n"], "id": sample["meta"]["id"]}


@pytest.mark.parametrize(
    "options",
    [
        {"type": "typo=int"},
        {"type": "meta.typo=int"},
        {"type": "text.typo=int"},
        {"type": "typo=int", "sample_transform": renamed},
        {"keep": "typo"},
        {"drop": "typo"},
        {"index": "typo"},
        {"length": "typo"},
        {"text": "typo", "tokenizer": "bytes"},
    ],
    ids=lambda options: " ".join(options),
)
def test_a_field_that_no_sample_has_is_named(raw, tmp_path, options):
    with pytest.raises(ss.InputError, match="typo") as caught:
        converted(raw / "a.jsonl", tmp_path, **options)
    assert "\0" not in str(caught.value)


def test_a_type_may_name_what_a_transform_uses_up_or_makes(raw, tmp_path):
    types = ["n=string", "meta.id=int", "id=float"]
    source = converted(raw / "a.jsonl", tmp_path / "a", sample_transform=renamed, type=types)
    assert source[0] == {"count": "2", "id": 1.0}
    source = converted(raw / "a.jsonl", tmp_path / "b", type="meta.id=string", drop="meta")
    assert source.schema.names == ["text", "n"]
