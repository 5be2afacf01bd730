import itertools
import json

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import streamshard as ss
from tests.cli.running import report
from tests.internals.writing import tokenize_each_text_alone
from tests.specified import manifest_of

ROWS = [{"text": "to be", "label": 1, "seconds": 0.25}, {"text": "or nót", "label": 0, "seconds": 1.0001}]
VOCABULARY = {"[UNK]": 0, "<s>": 1, "</s>": 2, "to": 3, "be": 4, "or": 5, "[STOP]": 6}


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(plain, value))
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def stored(url, **options):
    return plain(list(ss.open(url, **options)))


@pytest.fixture
def raw(tmp_path):
    return write(tmp_path / "raw.jsonl", ROWS)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def tokenizer(tmp_path):
    """A word-level tokenizer that was saved with truncation and padding on."""
    pytest.importorskip("tokenizers")
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    padding = {"direction": "Right", "pad_to_multiple_of": None, "pad_id": 0, "pad_type_id": 0, "pad_token": "[UNK]"}
    definition = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 9}, **padding},
        "added_tokens": [
            {"id": VOCABULARY[name], "content": name, "special": True, **flags} for name in ("<s>", "</s>")
        ],
        "normalizer": None,
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "post_processor": {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]},
        "decoder": None,
        "model": {"type": "WordLevel", "vocab": VOCABULARY, "unk_token": "[UNK]"},
    }
    path = tmp_path / "model" / "tokenizer.json"
    path.parent.mkdir()
    path.write_text(json.dumps(definition))
    return path


def test_gsm8k_reads_back_equal(shared_data, out):
    path = shared_data / "corpora/gsm8k-train.jsonl"
    assert ss.convert(path, out).samples == 7473
    assert stored(out) == [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize(
    ("name", "count"), [("corpora/tinyshakespeare.txt", 32_777), ("formats/text/bom-crlf-auto-repair.txt", 26)]
)
def test_real_text_reads_back_equal(shared_data, out, name, count):
    assert ss.convert(shared_data / name, out).samples == count
    assert stored(out) == [{"text": line} for line in (shared_data / name).read_text("utf-8-sig").split("\n") if line]


def test_parquet_from_other_writers_reads_back_equal(shared_data, tmp_path):
    paths = sorted(shared_data.glob("formats/parquet/*.parquet"))
    assert paths
    for path in paths:
        ss.convert(path, tmp_path / path.stem)
        assert stored(tmp_path / path.stem) == pq.read_table(path).to_pylist(), path.name


def test_inputs_of_any_format_are_stored_in_the_order_given(tmp_path, out):
    (tmp_path / "z.txt").write_text("one\n")
    pq.write_table(pa.table({"text": ["two"]}), tmp_path / "y.parquet")
    write(tmp_path / "x1.jsonl", [{"text": "four"}])
    write(tmp_path / "x0.jsonl", [{"text": "three"}])
    reports = []
    done = ss.convert([tmp_path / "z.txt", tmp_path / "y.parquet", f"{tmp_path}/x*"], out, progress=reports.append)
    assert [sample["text"] for sample in stored(out)] == ["one", "two", "three", "four"]
    assert sorted({report.samples for report in reports}) == [1, 2, 3, 4]
    assert reports[-1] == done
    assert (done.files, done.input_bytes) == (4, sum(path.stat().st_size for path in tmp_path.glob("[xyz]*")))


def test_types_widen_across_files_in_any_order(tmp_path):
    rows = [{"v": 1, "tags": []}, {"v": 0.5, "tags": [{"k": "a"}]}, {"v": None, "tags": [{"k": "b"}]}]
    paths = [write(tmp_path / f"{number}.jsonl", [row]) for number, row in enumerate(rows)]
    for order in itertools.permutations(range(3)):
        ss.convert([paths[number] for number in order], tmp_path / "out", overwrite=True)
        assert stored(tmp_path / "out") == [rows[number] for number in order]


@pytest.mark.parametrize("values", [(0.5, 2**53 + 1), (2**53 + 1, 0.5)])
def test_widening_across_files_never_loses_digits(tmp_path, out, values):
    paths = [write(tmp_path / f"{number}.jsonl", [{"v": value}]) for number, value in enumerate(values)]
    with pytest.raises(ss.InputError, match=r'1.jsonl line 1: "v"'):
        ss.convert(paths, out)


@pytest.mark.parametrize("rows", [[], [{}, {}]])
def test_no_samples_and_empty_samples_are_stored_as_such(tmp_path, out, rows):
    ss.convert(write(tmp_path / "a.jsonl", rows), out)
    assert len(ss.open(out)) == len(rows)
    assert stored(out) == rows


@pytest.mark.parametrize(
    ("bad", "options", "field"),
    [
        ({"label": "n/a"}, {}, "label"),
        ({"label": 1}, {"length": "text"}, "text"),
        ({"text": "a"}, {"index": "label"}, "label"),
        ({"label": 1}, {"tokenizer": "bytes"}, "text"),
    ],
)
def test_a_bad_sample_names_file_line_and_field_and_publishes_nothing(tmp_path, raw, out, bad, options, field):
    second = tmp_path / "second.jsonl"
    second.write_text(f'\n{{"text": "a", "label": {"2" if options else "null"}}}\n\n{json.dumps(bad)}\n')
    with pytest.raises(ss.InputError, match=f'second.jsonl line 4: .*"{field}"') as caught:
        ss.convert([raw, second], out, **options)
    assert (caught.value.file, caught.value.line, caught.value.field) == (str(second), 4, field)
    with pytest.raises(ss.NotFoundError):
        ss.open(out)


def test_a_dataset_is_replaced_only_on_request(tmp_path, raw, out):
    ss.convert(raw, out)
    other = write(tmp_path / "other.jsonl", ROWS[:1])
    with pytest.raises(ss.ExistsError, match="--overwrite"):
        ss.convert(other, out)
    assert stored(out) == ROWS
    ss.convert(other, out, overwrite=True)
    assert stored(out) == ROWS[:1]


def test_notes_in_a_folder_do_not_become_samples(tmp_path, raw, out):
    (tmp_path / "notes.txt").write_text("collected in May")
    with pytest.raises(ss.InputError, match="several formats"):
        ss.convert(tmp_path, out)


def test_length_and_index_reach_the_dataset(raw, out):
    ss.convert(raw, out, length="seconds", length_scale=1000, index=["label"])
    assert ss.open(out).lengths.tolist() == [250, 1001]
    assert manifest_of(out).indexing.fields == ["label"]


@pytest.mark.parametrize(
    ("options", "fields"),
    [
        ({"keep": "label"}, ["label"]),
        ({"drop": ["label", "seconds"]}, ["text"]),
        ({"keep": "text", "index": "label"}, ["text", "label"]),
        ({"tokenizer": "bytes", "keep": "tokens"}, ["tokens"]),
        ({"tokenizer": "bytes", "keep": "label"}, ["label", "tokens"]),
        ({"tokenizer": "bytes", "drop": "text"}, ["label", "seconds", "tokens"]),
    ],
)
def test_keep_and_drop_choose_the_fields(raw, out, options, fields):
    ss.convert(raw, out, **options)
    assert ss.open(out).schema.names == fields


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "lable"}, '"lable".*text, label, seconds'),
        ({"drop": "lable"}, '"lable"'),
        ({"drop": "label", "index": "label"}, "--drop label"),
        ({"eos": True}, "--tokenizer"),
        ({"tokenizer": "bytes", "text": "label"}, "not text"),
        ({"tokenizer": "./missing.json"}, "missing.json"),
        ({"format": "docx"}, "--format arrays.*arrow.*jsonl"),
    ],
)
def test_options_that_cannot_work_are_refused(raw, out, options, message):
    with pytest.raises(ss.StreamshardError, match=message):
        ss.convert(raw, out, **options)
    with pytest.raises(ss.NotFoundError):
        ss.open(out)


@pytest.mark.parametrize("end", [[], [256]])
def test_byte_tokens_are_the_utf8_of_the_text(tmp_path, out, end):
    texts = ["é", "", "", "a😀"]
    ss.convert(write(tmp_path / "a.jsonl", [{"q": q} for q in texts]), out, text="q", tokenizer="bytes", eos=bool(end))
    source = ss.open(out)
    assert [sample["tokens"] for sample in stored(out)] == [[*text.encode(), *end] for text in texts]
    assert source.schema.field("tokens").type == pa.list_(pa.int64())
    assert source.lengths.tolist() == [len(text.encode()) + len(end) for text in texts]
    assert report("info", out)["tokenizer"]["vocabulary"] == 256 + len(end)


@pytest.mark.parametrize(
    ("options", "tokens", "eos"),
    [
        ({}, [[1, 3, 4, 2], [1, 5, 0, 2]], None),
        ({"eos": True}, [[1, 3, 4, 2], [1, 5, 0, 2]], 2),
        ({"eos_token": "[STOP]"}, [[1, 3, 4, 2, 6], [1, 5, 0, 2, 6]], 6),
        ({"special_tokens": False}, [[3, 4], [5, 0]], None),
        ({"no_special_tokens": True, "eos": True}, [[3, 4, 2], [5, 0, 2]], 2),
    ],
)
def test_a_tokenizer_file_gives_whole_unpadded_tokens(raw, out, tokenizer, options, tokens, eos, monkeypatch):
    tokenize_each_text_alone(monkeypatch)
    ss.convert(raw, out, tokenizer=tokenizer, **options)
    assert [sample["tokens"] for sample in stored(out)] == tokens
    record = report("info", out)["tokenizer"]
    assert (record["eos"], record["vocabulary"]) == (eos, len(VOCABULARY))


def test_the_end_token_named_beside_the_tokenizer_wins(raw, out, tokenizer):
    tokenizer.with_name("tokenizer_config.json").write_text('{"eos_token": {"content": "[STOP]"}}')
    ss.convert(raw, out, tokenizer=tokenizer.parent, eos=True)
    assert stored(out)[0]["tokens"] == [1, 3, 4, 2, 6]


def test_existing_tokens_are_replaced_only_on_request(tmp_path, out):
    path = write(tmp_path / "a.jsonl", [{"text": "a", "tokens": ["a"]}])
    with pytest.raises(ss.InputError, match="--drop tokens"):
        ss.convert(path, out, tokenizer="bytes")
    ss.convert(path, out, tokenizer="bytes", drop="tokens")
    assert stored(out) == [{"text": "a", "tokens": [97]}]


def test_sample_transform_sees_every_field_and_runs_before_the_tokenizer(raw, out):
    ss.convert(raw, out, lambda sample: {"text": str(sample["label"])}, tokenizer="bytes", keep="tokens")
    assert stored(out) == [{"tokens": [ord("1")]}, {"tokens": [ord("0")]}]


def test_a_failing_sample_transform_names_the_line(raw, out):
    with pytest.raises(ss.InputError, match=r"raw.jsonl line 2: .*ZeroDivisionError") as caught:
        ss.convert(raw, out, lambda sample: {"inverse": 1 / sample["label"]})
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_inputs_and_output_may_be_remote(s3, raw, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS[::-1]), tmp_path / "b.parquet")
    filesystem = fsspec.filesystem("s3", **s3.options)
    filesystem.pipe_file(f"{s3.url}/lines/a.jsonl", raw.read_bytes())
    filesystem.pipe_file(f"{s3.url}/b.parquet", (tmp_path / "b.parquet").read_bytes())
    ss.convert([f"{s3.url}/lines", f"{s3.url}/*.parquet", raw], f"{s3.url}/out", storage_options=s3.options)
    assert stored(f"{s3.url}/out", storage_options=s3.options) == ROWS + ROWS[::-1] + ROWS


@pytest.mark.parametrize("transform", [None, dict])
@pytest.mark.parametrize("order", [1, -1])
def test_codes_in_one_csv_file_keep_the_column_text_in_all(tmp_path, out, order, transform):
    (tmp_path / "a.csv").write_text("id,n,text\n1,1,1.50\n2,2,2\n")
    (tmp_path / "b.csv").write_text("id,n,text\n007,3,3\n")
    ss.convert([tmp_path / "a.csv", tmp_path / "b.csv"][::order], out, transform, tokenizer="bytes")
    stored = {(one["id"], one["n"], bytes(one["tokens"].tolist())) for one in ss.open(out)}
    assert stored == {("1", 1, b"1.50"), ("2", 2, b"2"), ("007", 3, b"3")}
