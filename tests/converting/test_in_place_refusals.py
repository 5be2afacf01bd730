"""What cannot stay in place is refused with a way that works."""

import gzip
import json
import shlex

import pytest

import streamshard as ss
from tests.cli.running import failure, output
from tests.converting.raw_files import content, write_tar, write_tars
from tests.media_files import picture


def test_a_copy_merges_with_a_dataset_in_place_as_the_refusal_says(tmp_path, tars):
    datasets = [tmp_path / "index", tmp_path / "copy"]
    options = {"type": "cls=int64", "index": "cls", "workers": 0, "overwrite": True}
    ss.convert(tmp_path / "raw", tmp_path / "copy", **options)
    with pytest.raises(ss.SettingsError, match="same --apart"):
        ss.merge(datasets, tmp_path / "merged")
    ss.convert(tmp_path / "raw", tmp_path / "copy", apart=["jpg", "npy"], **options)
    ss.merge(datasets, tmp_path / "merged")
    assert list(ss.open(tmp_path / "merged")) == tars * 2


def test_a_dataset_as_the_input_is_refused_as_one(tmp_path, tars):
    with pytest.raises(ss.SettingsError, match=r"it is a dataset.* without --in-place"):
        ss.convert(tmp_path / "index", tmp_path / "other", in_place=True, workers=0)


def test_what_cannot_stay_is_refused_with_what_works(tmp_path):
    raw = tmp_path / "raw" / "a.tar"
    write_tar(raw, range(50))
    (tmp_path / "a.tar.gz").write_bytes(gzip.compress(raw.read_bytes()))
    (tmp_path / "a.jsonl").write_text('{"path": "raw/a.tar"}\n')
    (tmp_path / "raw" / "up.jsonl").write_text(json.dumps({"path": "../a.jpg"}) + "\n")
    (tmp_path / "a.jpg").write_bytes(picture(8, 8))
    for inputs, options, reason in [
        (tmp_path / "a.tar.gz", {}, "gzip"),
        (tmp_path / "a.jsonl", {}, "jsonl"),
        ([{"a": b"a"}], {}, "Python"),
        (raw, {"sample_transform": lambda one: one | {"jpg": one["jpg"][one["__key__"] == "00045" :]}}, "changes"),
        (raw, {"sample_transform": lambda one: {"image": one["jpg"]}}, "under that name"),
        (raw, {"apart": "__key__"}, "__key__"),
        (raw, {"keep": "__key__"}, "none of the fields"),
        (tmp_path / "raw" / "up.jsonl", {"file": "path"}, "--root"),
    ]:
        with pytest.raises(ss.SettingsError, match=f"{reason}.* without --in-place"):
            ss.convert(inputs, tmp_path / "index", in_place=True, resume=False, workers=0, **options)
        assert not (tmp_path / "index" / "manifest.pb").exists()
    ss.convert(raw, tmp_path / "index", workers=0)
    with pytest.raises(ss.SettingsError, match="without --in-place"):
        ss.convert(raw, tmp_path / "index", in_place=True, append=True, workers=0)


def test_a_transform_that_takes_the_field_from_later_samples_is_refused(tmp_path):
    def without_later(sample):
        return sample if sample["__key__"] < "00040" else {"__key__": sample["__key__"]}

    with pytest.raises(ss.SettingsError, match="changes it"):
        ss.convert(write_tars(tmp_path / "raw"), tmp_path / "index", without_later, in_place=True, workers=0)


def test_the_command_that_a_refusal_gives_works(tmp_path):
    write_tar(tmp_path / "a.tar", range(5))
    (tmp_path / "a b.tgz").write_bytes(gzip.compress((tmp_path / "a.tar").read_bytes()))
    flags = "--in-place", "--keep", "jpg", "--keep", "cls", "--overwrite", "--workers", 0
    refusal = failure("convert", tmp_path / "a b.tgz", "-o", tmp_path / "index", *flags)
    output(*shlex.split(refusal.partition("That is: streamshard")[2]))
    assert ss.open(tmp_path / "index")[1] == {"cls": b"1", "jpg": content(1)}
