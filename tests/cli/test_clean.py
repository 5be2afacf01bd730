import fcntl
import json

import pytest

import streamshard as ss
from tests.cli.running import run
from tests.datasets import write_samples

HEX = "0123456789abcdef" * 2


def clean(*arguments):
    return run("clean", *arguments)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_clean_removes_old_shards_and_dead_halves_and_nothing_else(tmp_path):
    write_samples(tmp_path, [{"x": 1}])
    old = files_in(tmp_path) - {"manifest.pb"}
    write_samples(tmp_path, [{"x": 2}], mode="overwrite")
    halves = {f".shard-{HEX}.zst.{HEX}.partial", f".manifest.pb.{HEX}.partial"}
    alive = f".shard-{HEX[::-1]}.zst.{HEX}.partial"
    foreign = ["notes.txt", "shard-1.zst", "skipped.jsonl", f".notes.{HEX}.partial", f"inner/shard-{HEX}.zst"]
    for name in (*halves, alive, *foreign, "unfinished/thesis.pb"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("x")
    before = files_in(tmp_path)
    with (tmp_path / alive).open("ab") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        listed = clean(tmp_path, "--dry-run").stdout
        assert files_in(tmp_path) == before
        assert set(listed.splitlines()[:3]) == old | halves
        assert clean(tmp_path).stdout == listed.replace("Would remove", "Removed")
    assert files_in(tmp_path) == before - old - halves
    clean(tmp_path, "--unfinished")
    assert files_in(tmp_path) == before - old - halves - {alive}
    assert list(ss.open(tmp_path)) == [{"x": 2}]


@pytest.mark.parametrize("append", [False, True])
def test_clean_spares_an_unfinished_conversion_until_told_otherwise(tmp_path, append):
    out, raws = tmp_path / "out", [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    if append:
        write_samples(out, [{"x": 0}])
    published = files_in(out)
    raws[0].write_text(json.dumps({"x": 1}) + "\n")
    raws[1].write_text("oops\n")
    for flags in (["--unfinished"], []):
        with pytest.raises(ss.InputError):
            ss.convert(raws, out, append=append, workers=0)
        before = files_in(out)
        assert ("pass --unfinished" in clean(out, *flags).stdout) == (not flags)
        assert files_in(out) == (published if flags else before)
    raws[1].write_text(json.dumps({"x": 2}) + "\n")
    assert ss.convert(raws, out, append=append, workers=0).reused == 1


def test_clean_removes_no_shard_when_the_manifest_is_damaged_or_gone(tmp_path):
    assert "There is no dataset" in clean(tmp_path).stderr
    write_samples(tmp_path, [{"x": 1}])
    shards = files_in(tmp_path) - {"manifest.pb"}
    (tmp_path / "manifest.pb").write_text("damaged")
    assert clean(tmp_path, "--unfinished").exit_code == 1
    (tmp_path / "manifest.pb").unlink()
    clean(tmp_path)
    assert files_in(tmp_path) == shards
