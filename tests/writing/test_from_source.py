import pytest

import streamshard as ss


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
    assert ss.open(tmp_path).tokenizer == (source.tokenizer if tokenizer else None)


def test_a_new_tokenizer_and_classes_from_give_the_records(labelled, tmp_path):
    options = {"tokenizer": "bytes", "text": "path", "drop": "tokens", "classes_from": labelled}
    ss.convert(ss.open(labelled), tmp_path, dict, workers=0, **options)
    assert (ss.open(tmp_path).classes, ss.open(tmp_path).tokenizer.eos) == (["cat", "dog"], None)
