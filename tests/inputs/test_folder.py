import gzip
import io
import json
import math
import random
import sys
import wave

import fsspec
import numpy as np
import pytest
import soundfile

import streamshard as ss
from tests.inputs.converting import chunk_sizes, samples, shard_count, skipping
from tests.inputs.media import converted, damaged


def tree(root, *paths):
    """Each file holds its own path."""
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(path.encode(errors="replace"))
    return root


def recording(format="WAV", subtype=None, frames=4001, channels=1):
    soundfile.write(out := io.BytesIO(), np.zeros((frames, channels)), 8000, subtype, format=format)
    return out.getvalue()


def duration_ms(content, path):
    path.write_bytes(content)
    (sample,) = samples(path)
    return sample["duration_ms"]


def labels(rows):
    return {row["path"]: row.get("label") for row in rows}


def test_published_images_are_labelled_by_sorted_subfolder(shared_data, tmp_path):
    root = shared_data / "formats/folder/images"
    paths = [(f"{name}/{n}.jpg", label) for label, name in enumerate(["cat", "dog"]) for n in (1, 2, 3)]
    assert converted(root, tmp_path) == [{"data": (root / p).read_bytes(), "path": p, "label": n} for p, n in paths]
    assert ss.open(tmp_path).classes == ["cat", "dog"]
    assert len(ss.open(tmp_path).where("label", "==", 1)) == 3


def test_published_recordings_have_their_durations_as_lengths_and_no_label(shared_data, tmp_path):
    root, expected = shared_data / "formats/folder/spoken-digits", []
    for path in sorted(root.iterdir()):
        with wave.open(str(path)) as sound:
            duration = math.ceil(1000 * sound.getnframes() / sound.getframerate())
        expected.append({"data": path.read_bytes(), "path": path.name, "duration_ms": duration})
    assert len(expected) == 10
    assert converted(root, tmp_path) == expected
    assert ss.open(tmp_path).lengths.tolist() == [row["duration_ms"] for row in expected]


def test_classes_from_keeps_the_numbers_and_refuses_a_new_class(tmp_path):
    converted(tree(tmp_path / "train", "a/1.png", "b/1.png", "c/1.png"), tmp_path / "first")
    valid = tree(tmp_path / "valid", "c/deep/1.png")
    assert labels(converted(valid, tmp_path / "second", classes_from=tmp_path / "first")) == {"c/deep/1.png": 2}
    assert ss.open(tmp_path / "second").classes == ["a", "b", "c"]
    with pytest.raises(ss.InputError, match=r'd/1\.png: its subfolder "d" is not a class'):
        converted(tree(valid, "d/1.png"), tmp_path / "second", classes_from=tmp_path / "first")


def test_an_append_numbers_new_classes_after_the_old_ones(tmp_path):
    converted(tree(tmp_path / "old", "b/1.png", "d/1.png"), tmp_path / "out")
    rows = converted(tree(tmp_path / "new", "a/2.png", "d/2.png"), tmp_path / "out", append=True)
    assert labels(rows) == {"b/1.png": 0, "d/1.png": 1, "a/2.png": 2, "d/2.png": 1}
    assert ss.open(tmp_path / "out").classes == ["b", "d", "a"]


def test_classes_sort_by_name_and_a_glob_or_one_file_works_too(tmp_path):
    root = tree(tmp_path / "in", "a b/1.JPG", "a/1.jpg", "a/2.png")
    assert labels(converted(root, tmp_path / "out")) == {"a b/1.JPG": 1, "a/1.jpg": 0, "a/2.png": 0}
    assert labels(converted(root / "*/*.png", tmp_path / "out")) == {"a/2.png": 0}
    assert converted(root / "a/1.jpg", tmp_path / "out") == [{"data": b"a/1.jpg", "path": "1.jpg"}]


def test_strays_are_left_out_with_a_warning_and_make_no_class(tmp_path):
    root = tree(tmp_path / "in", "b/1.jpg", "b/1.txt", "b/2.jpg", "b/Thumbs.db", "README.md", "annotations/all.csv")
    with pytest.warns(UserWarning, match=r"Left out 2 .*all\.csv.*1\.txt"):
        assert labels(converted(root, tmp_path / "out")) == {"b/1.jpg": 0, "b/2.jpg": 0}
    assert len(converted(root, tmp_path / "out", format="files")) == 4


@pytest.mark.parametrize("others", [["a/1.txt", "a/2.txt"], ["metadata.csv"], ["a/3.nef"], ["a/3"]])
def test_captions_and_files_of_unknown_kinds_are_left_out_only_on_request(tmp_path, others):
    root = tree(tmp_path / "in", "a/1.jpg", "a/2.jpg", *others)
    with pytest.raises(ss.InputError, match=f"{others[0]}: .*--format media"):
        converted(root, tmp_path / "out")
    with pytest.warns(UserWarning, match=others[0]):
        assert len(converted(root, tmp_path / "out", format="media")) == 2


def test_a_picture_beside_a_table_does_not_replace_it(tmp_path):
    with pytest.raises(ss.InputError, match=r"logo\.png.*--format.*glob"):
        converted(tree(tmp_path / "in", "logo.png", "train.jsonl"), tmp_path / "out")


def test_format_files_stores_a_compressed_file_as_it_is(tmp_path):
    (tmp_path / "a.nii.gz").write_bytes(content := gzip.compress(b"scan"))
    assert converted(tmp_path / "a.nii.gz", tmp_path / "out", format="files") == [{"data": content, "path": "a.nii.gz"}]


@pytest.mark.parametrize(("bad", "reason"), [("0.jpg", "no subfolder"), ("a/0.wav", "duration cannot be read")])
@pytest.mark.parametrize("transform", [None, dict])
def test_a_bad_file_is_named_and_can_be_skipped_or_lose_the_field(tmp_path, bad, reason, transform):
    root, out = tree(tmp_path / "in", bad, "a/1.jpg"), tmp_path / "out"
    with pytest.raises(ss.InputError, match=f"in/{bad}: .*{reason}") as caught:
        converted(root, out, sample_transform=transform)
    assert len(converted(root, out, drop=caught.value.field, sample_transform=transform)) == 2
    assert labels(converted(root, out, on_error="skip", sample_transform=transform)) == {"a/1.jpg": 0}
    assert json.loads((out / "skipped.jsonl").read_text())["file"] == str(root / bad)


def test_a_failing_transform_names_the_file(tmp_path):
    with pytest.raises(ss.InputError, match=r"in/0\.jpg: sample_transform raised"):
        root = tree(tmp_path / "in", "-1.jpg", "0.jpg")
        converted(root, tmp_path / "out", sample_transform=lambda sample: {"x": 1 / int(sample["path"][:-4])})


def test_many_files_share_a_slice_and_a_chunk(tmp_path):
    paths = [f"{n // 100}/{n:03}.jpg" for n in range(500)]
    sizes = {"slice_bytes": 1 << 20, "chunk_bytes": 1 << 19}
    assert len(chunk_sizes(tree(tmp_path, *paths), **sizes)) == 4
    assert shard_count(tmp_path, **sizes) == 2
    assert [sample["data"].decode() for sample in samples(tmp_path, **sizes)] == paths


def test_a_remote_folder_gives_the_same_samples(tmp_path, s3):
    root = tree(tmp_path / "in", *(f"{n % 3}/{n}.jpg" for n in range(40)))
    fsspec.filesystem("s3", **s3.options).put(str(root), s3.url, recursive=True)
    assert converted(s3.url, tmp_path / "far", storage_options=s3.options) == converted(root, tmp_path / "near")


@pytest.mark.parametrize("format", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_24", "FLOAT", "ULAW"])
def test_wav_needs_no_library_and_other_audio_names_the_extra(tmp_path, monkeypatch, format, subtype):
    wav, flac = recording(format, subtype, channels=2), recording("FLAC")
    monkeypatch.setitem(sys.modules, "soundfile", None)
    assert duration_ms(wav, tmp_path / "a.wav") == 501
    with pytest.raises(ss.SettingsError, match=r"a\.flac.*streamshard\[audio\]"):
        duration_ms(flac, tmp_path / "a.flac")


@pytest.mark.parametrize(
    ("format", "suffix"),
    [("FLAC", "flac"), ("OGG", "ogg"), ("MP3", "mp3"), ("AIFF", "aiff"), ("RF64", "wav"), ("NIST", "wav")],
)
def test_other_audio_has_its_duration(tmp_path, format, suffix):
    assert duration_ms(recording(format), tmp_path / f"a.{suffix}") == 501


def test_a_wav_from_a_pipe_has_its_duration_and_a_cut_one_is_an_error(tmp_path):
    wav = recording()
    assert duration_ms(wav[:40] + b"\xff" * 4 + wav[44:], tmp_path / "a.wav") == 501
    with pytest.raises(ss.InputError, match="cut short"):
        duration_ms(wav[:-2], tmp_path / "a.wav")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_damaged_recordings_end_only_in_input_errors(tmp_path):
    rng = random.Random(4)
    recordings = [recording(format, frames=8) for format in ("WAV", "WAVEX")]
    for number in range(3000):
        (tmp_path / f"{number}.wav").write_bytes(damaged(rng.choice(recordings), rng))
    kept, refused = skipping(tmp_path)
    assert 500 < len(refused) == 3000 - len(kept)
    assert min(sample["duration_ms"] for sample in kept) >= 0


@pytest.mark.parametrize(
    ("folders", "example"),
    [
        (["test/dog", "train/cat"], "train"),
        (["Train2017", "val2017"], "Train2017"),
        (["all/cat", "all/dog"], "all"),
        (["train/cat", "test/cat", "extra", "unlabeled"], "train"),
    ],
)
def test_splits_in_place_of_classes_are_refused_unless_no_labels_are_wanted(tmp_path, folders, example):
    root = tree(tmp_path / "in", *(f"{name}/1.png" for name in folders))
    for options in ({}, {"on_error": "skip"}, {"format": "files"}, {"sample_transform": dict}):
        with pytest.raises(ss.InputError, match=f"such as {root}/{example}, .*--classes-from.*--drop label"):
            converted(root, tmp_path / "out", **options)
    assert len(converted(root, tmp_path / "out", drop="label")) == len(folders)
    assert len(converted(root / example, tmp_path / "other")) == sum(name.startswith(example) for name in folders)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "folders", [["bus/red", "train/red"], ["valid", "invalid"], ["bullet_train", "test_tube", "cat", "dog"], ["train"]]
)
def test_classes_with_the_name_of_a_split_are_classes(tmp_path, folders):
    root = tree(tmp_path / "in", *(f"{name}/1.png" for name in folders))
    assert len(converted(root, tmp_path / "out")) == len(folders)


def test_a_link_out_of_a_folder_of_media_stores_only_media(tmp_path):
    root = tree(tmp_path / "set", "cat/1.png")
    (tmp_path / "key").write_text("a private key")
    (tmp_path / "blob").write_bytes(recording())
    (root / "cat/2.png").symlink_to(tmp_path / "key")
    (root / "cat/3.wav").symlink_to(tmp_path / "blob")
    with pytest.raises(ss.InputError, match=r"2\.png.*out of the folder"):
        converted(root, tmp_path / "out")
    for name in (root, f"{root}/*/*"):
        assert [one["path"] for one in converted(name, tmp_path / "out", on_error="skip")] == ["cat/1.png", "cat/3.wav"]
    assert converted(root, tmp_path / "out", format="files")[1]["data"] == b"a private key"
