import pytest

import streamshard as ss
from tests.cli.running import failure, output, report
from tests.datasets import write_samples


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    root = tmp_path_factory.mktemp("source")
    for name in ("cat", "dog"):
        (root / "raw" / name).mkdir(parents=True)
        (root / "raw" / name / "1.jpg").write_bytes(b"x")
    ss.convert(root / "raw", root / "data", text="path", tokenizer="bytes", eos=True, workers=0)
    return root / "data"


@pytest.mark.parametrize(
    ("fields", "options", "classes", "tokenizer"),
    [
        ((), {}, True, True),
        (("label",), {}, True, False),
        ((), {"drop": "label"}, False, True),
        ((), {"keep": "label"}, True, False),
        ((), {"type": "label=string"}, False, True),
        ((), {"sample_transform": lambda sample: {"label": 1 - sample["label"], "tokens": [7]}}, False, False),
    ],
)
def test_a_source_keeps_the_records_of_its_unchanged_fields(labelled, tmp_path, fields, options, classes, tokenizer):
    source = ss.open(labelled)
    ss.convert(source.select(*fields) if fields else source, tmp_path, workers=0, **options)
    assert ss.open(tmp_path).classes == (["cat", "dog"] if classes else [])
    assert report("info", tmp_path)["tokenizer"] == (report("info", labelled)["tokenizer"] if tokenizer else None)


def test_a_new_tokenizer_and_classes_from_give_the_records(labelled, tmp_path):
    options = {"tokenizer": "bytes", "text": "path", "drop": "tokens", "classes_from": labelled}
    ss.convert(ss.open(labelled), tmp_path, dict, workers=0, **options)
    assert (ss.open(tmp_path).classes, report("info", tmp_path)["tokenizer"]["eos"]) == (["cat", "dog"], None)


def test_a_path_to_a_dataset_converts_as_the_opened_one(labelled, tmp_path):
    ss.convert(ss.open(labelled), tmp_path / "opened", drop="data", workers=0)
    ss.convert(labelled, tmp_path / "path", drop="data", workers=0)
    assert "Wrote 2 samples" in output("convert", labelled, "-o", tmp_path / "command", "--drop", "data")
    urls = [tmp_path / name for name in ("opened", "path", "command")]
    facts = [report("info", url) for url in urls]
    for key in ("fingerprint", "tokenizer"):
        assert facts[0][key] == facts[1][key] == facts[2][key]
    assert [ss.open(url).classes for url in urls] == [["cat", "dog"]] * 3


def test_several_datasets_are_read_in_turn_from_any_storage(s3, tmp_path):
    write_samples(s3.url, [{"text": "a"}, {"text": "b"}], storage_options=s3.options)
    inputs = [s3.url, write_samples(tmp_path / "empty", []), write_samples(tmp_path / "local", [{"text": "c"}])]
    ss.convert(inputs, tmp_path / "out", tokenizer="bytes", storage_options=s3.options, workers=2)
    assert [sample["tokens"].tolist() for sample in ss.open(tmp_path / "out")] == [[97], [98], [99]]


def test_datasets_whose_ids_differ_are_not_joined(labelled, tmp_path):
    ss.convert(labelled, tmp_path / "other", text="path", tokenizer="bytes", drop="tokens", workers=0)
    assert "--eos" in failure("convert", labelled, tmp_path / "other", "-o", tmp_path / "out")
    output("convert", labelled, tmp_path / "other", "-o", tmp_path / "out", "--drop", "tokens")


def test_a_dataset_beside_raw_files_is_refused(labelled, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"label": 1}')
    assert "--append" in failure("convert", tmp_path / "a.jsonl", labelled, "-o", tmp_path / "out")


def test_a_conversion_of_a_dataset_goes_on_unless_that_has_changed(tmp_path):
    def failing(sample):
        return {"inverse": 1 / (sample["id"] - 600)}

    data = write_samples(tmp_path / "data", [{"id": n} for n in range(700)])
    for out in "ab":
        with pytest.raises(ss.InputError, match="data sample 600"):
            ss.convert(data, tmp_path / out, failing, workers=0)
    assert ss.convert(data, tmp_path / "a", dict, resume=True, workers=0).reused == 512
    write_samples(data, [{"id": -n} for n in range(700)], mode="overwrite")
    assert ss.convert(data, tmp_path / "b", dict, resume=True, workers=0).reused == 0
