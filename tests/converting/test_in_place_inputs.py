"""A dataset in place never changes its inputs, and notices when someone else does."""

import os
import shutil

import pytest

import streamshard as ss
from tests.cli.running import output, run
from tests.converting.raw_files import content, snapshot, write_files, write_tar, write_tars
from tests.datasets import flip_bit


def flip(path):
    flip_bit(path, path.read_bytes().index(content(45)) + 9)


CHANGES = {
    "flipped": flip,
    "cut": lambda path: os.truncate(path, 20_000),
    "replaced": lambda path: write_tar(path, range(100, 140)),
    "removed": os.remove,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_changed_input_is_an_error_that_names_it(tmp_path, tars, served, change, is_remote):
    CHANGES[change](tmp_path / "raw" / "more" / "c.tar")
    shutil.copytree(tmp_path, served.folder, dirs_exist_ok=True)
    url = f"{served.url}/index" if is_remote else tmp_path / "index"
    assert ss.open(url)[0] == tars[0]
    with pytest.raises(ss.StreamshardError, match=r"raw/more/c\.tar.*inputs="):
        ss.open(url)[45]
    verified = run("verify", url)
    assert verified.exit_code == 1
    assert "raw/more/c.tar" in verified.stdout + verified.stderr


@pytest.mark.parametrize("change", ["flipped", "cut"])
def test_skipping_leaves_out_only_changed_samples(tmp_path, tars, change):
    CHANGES[change](tmp_path / "raw" / "more" / "c.tar")
    with pytest.warns(UserWarning, match=r"c\.tar"):
        batches = list(ss.Dataset(tmp_path / "index", batch_size=70, with_ids=True, on_corrupt="skip"))
    seen = {int(id): bytes(jpg) for batch in batches for id, jpg in zip(batch["_id"], batch["jpg"], strict=True)}
    assert 45 not in seen
    assert set(range(40)) <= set(seen)
    assert all(jpg == content(number) for number, jpg in seen.items())


@pytest.mark.parametrize("folder", ["raw", "raw/index", "."])
def test_nothing_of_the_users_is_changed(tmp_path, folder):
    raw = write_tars(tmp_path / "all" / "raw")
    before = snapshot(raw)
    index = tmp_path / "all" / folder
    for block_size in (8192, 30_000):
        ss.convert(raw, index, in_place=True, overwrite=True, block_size=block_size, workers=0)
    assert len(list(ss.open(index, cache_dir=raw / ".cache", cache_size=200_000))) == 70
    uncleaned = set(snapshot(index))
    output("clean", index, "--unfinished")
    assert set(snapshot(index)) < uncleaned
    assert [one["jpg"] for one in ss.open(index)] == list(map(content, range(70)))
    assert before.items() <= snapshot(raw).items()


@pytest.mark.parametrize("name", ["skipped.jsonl", f"shard-{'0' * 32}.zst"])
def test_an_input_with_the_name_of_an_output_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(content(0))
    for given in (tmp_path, tmp_path / name):
        with pytest.raises(ss.SettingsError, match="another folder"):
            ss.convert(given, tmp_path, in_place=True, format="files", workers=0)
    assert os.listdir(tmp_path) == [name]


@pytest.mark.parametrize("name", ["skipped.jsonl", "manifest.pb"])
def test_a_file_beside_the_inputs_is_not_taken_for_an_output(tmp_path, name):
    write_tar(tmp_path / "a.tar", range(3))
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    for given in (tmp_path, tmp_path / "*.tar"):
        with pytest.raises(ss.SettingsError, match="another folder"):
            ss.convert(given, tmp_path, in_place=True, overwrite=True, format="webdataset", workers=0)
    assert snapshot(tmp_path) == before


def test_verify_names_every_changed_file_of_a_block(tmp_path):
    raw = write_files(tmp_path / "raw")
    ss.convert(raw, tmp_path / "index", in_place=True, format="files", workers=0)
    (raw / "a" / "0.bin").unlink()
    flip_bit(raw / "a" / "3.bin", 9)
    lines = run("verify", tmp_path / "index").stdout.splitlines()
    assert [line.partition(" at byte")[0] for line in lines] == [str(raw / "a" / name) for name in ("0.bin", "3.bin")]


def test_a_copy_into_the_inputs_folder_is_refused_for_that(tmp_path):
    raw = write_tars(tmp_path / "raw")
    for inputs in (raw, raw / "*.tar"):
        with pytest.raises(ss.InputError, match="Give --output another folder"):
            ss.convert(inputs, raw, workers=0)
