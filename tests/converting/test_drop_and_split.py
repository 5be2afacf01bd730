import json

import pytest

import streamshard as ss
from tests.specified import manifest_of


def convert(tmp_path, transform, count=100, **options):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"n": n, "text": "ab"}) + "\n" for n in range(count)))
    done = ss.convert(tmp_path / "a.jsonl", tmp_path / "out", transform, workers=0, **options)
    source = ss.open(tmp_path / "out")
    return done, source, [source[n]["n"] for n in range(len(source))]


def test_the_last_transform_may_drop_or_split_a_record(tmp_path):
    transforms = [dict, lambda sample: None if sample["n"] < 96 else [sample] * (sample["n"] % 3)]
    done, _, numbers = convert(tmp_path, transforms, tokenizer="bytes", type="n=int")
    assert (numbers, done.samples, done.skipped) == ([97, 98, 98], 3, 0)
    assert manifest_of(tmp_path / "out").indexing.length == "tokens"


def test_an_error_after_dropped_records_names_its_line(tmp_path):
    with pytest.raises(ss.InputError, match="line 51: sample_transform returned a list with int"):
        convert(tmp_path, lambda sample: None if sample["n"] < 50 else [sample, 1])


def test_a_record_with_several_bad_pieces_is_skipped_once(tmp_path):
    pieces = [{"n": 1}, {"n": "x"}, {"n": "y"}]
    done, _, numbers = convert(tmp_path, lambda sample: pieces if sample["n"] else sample, 2, on_error="skip")
    assert (numbers, done.skipped) == ([0, 1], 1)


def test_a_transform_that_returns_nothing_at_all_is_an_error(tmp_path):
    with pytest.raises(ss.InputError, match="dropped every record"):
        convert(tmp_path, lambda sample: None)


@pytest.mark.parametrize(("shift", "classes"), [(0, ["cat", "dog"]), (1, [])])
def test_class_names_are_kept_unless_a_piece_gets_another_label(tmp_path, shift, classes):
    for name in ("cat/1.jpg", "dog/1.jpg", "dog/2.jpg"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(name.encode())

    def split(sample):
        return None if sample["data"] == b"dog/2.jpg" else [sample, {**sample, "label": sample["label"] + shift}]

    assert ss.convert(tmp_path / "in", tmp_path / "out", split, workers=0).samples == 4
    assert list(ss.open(tmp_path / "out").classes) == classes
