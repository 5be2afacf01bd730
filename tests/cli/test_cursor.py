import json
from pathlib import Path

import pyarrow as pa
import pytest
import zstandard

import streamshard as ss
from tests.cli.running import run
from tests.datasets import long_tailed, write_tokens


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cursor")
    write_tokens(folder, long_tailed(4000))
    return write_tokens(folder, long_tailed(4000, 1), first_id=4000, mode="append")


def cursor_of(source, step=5, **arguments):
    return ss.Dataset(source, **{"batch_size": 4, **arguments}).state_dict(step=step)["cursor"]


def report(text, url):
    return json.loads(run("cursor", text, url, "--json").stdout)


def ids_at(url, shard, offset, bytes):
    frame = (Path(url) / shard).read_bytes()[offset : offset + bytes]
    rows = pa.ipc.open_stream(zstandard.decompress(frame)).read_all()
    return set(rows["id"].to_pylist())


@pytest.mark.parametrize("arguments", [{"batch_size": 3}, {"batch_size": 1, "pack": 128}])
def test_the_offsets_are_those_of_each_ranks_next_batch(url, arguments):
    resumed = [ss.Dataset(url, rank=rank, world_size=2, seed=3, **arguments) for rank in range(2)]
    resumed[0].load_state_dict({"cursor": cursor_of(url, 20, rank=0, world_size=3, seed=3, **arguments)})
    state = resumed[0].state_dict(step=27)
    told = report(state["cursor"], url)
    assert (told["epoch"], told["step"], told["steps"]) == (0, 27, len(resumed[0]))
    assert told["progress"] == 27 / len(resumed[0]) and told["settings"]["seed"] == 3
    assert [(leg["world_size"], leg["steps"]) for leg in told["legs"]] == [(3, 20), (2, 7)]
    for dataset, rank in zip(resumed, told["ranks"], strict=True):
        dataset.load_state_dict(state)
        wanted, held = set(next(iter(dataset))["id"].ravel().tolist()), [ids_at(url, **at) for at in rank["blocks"]]
        assert wanted <= set().union(*held) and all(wanted & ids for ids in held)


def test_many_ranks_are_shown_compactly(url):
    text = cursor_of(url, rank=0, world_size=64)
    lines = run("cursor", text, url).stdout.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80 and "60 more ranks" in lines[-1]
    assert len(report(text, url)["ranks"]) == 64
    assert "\n63    shard-" in run("cursor", text, url, "--rank", 63).stdout
    assert "no rank 64" in run("cursor", text, url, "--rank", 64).stderr


def test_a_view_or_mix_tells_its_step_and_why_no_more(url):
    source = ss.open(url)
    for kind, view in (("view", source.where("label", "<", 5)), ("mix", ss.mix([source, source], weights=[1, 1]))):
        told = report(cursor_of(view), url)
        assert (told["data"], told["step"], told["steps"], told["ranks"]) == (kind, 5, None, [])
        assert f"taken with a {kind}" in told["notes"][0]
        assert f"taken with a {kind}" in run("plan", url, "--cursor", cursor_of(view), "--step", 1).stderr


def test_a_cursor_from_before_an_append_keeps_its_epoch(tmp_path):
    text = cursor_of(write_tokens(tmp_path, long_tailed(100)))
    before = report(text, tmp_path)
    write_tokens(tmp_path, long_tailed(100, 1), first_id=100, mode="append")
    after = report(text, tmp_path)
    assert (after["data"], after["steps"], after["ranks"]) == ("earlier", 25, before["ranks"])
    assert "100 of its 200 samples" in after["notes"][0]


def test_other_data_and_damage_fail_with_what_can_be_told(url, tmp_path):
    text = cursor_of(write_tokens(tmp_path, long_tailed(100)))
    other, damaged = run("cursor", text, url), run("cursor", text[:-3], tmp_path)
    assert other.exit_code == damaged.exit_code == 1
    assert "taken on other data" in other.stderr and "batch_size=4" in other.stdout
    assert "damaged" in damaged.stderr and not damaged.stdout


def test_the_start_and_the_end_of_an_epoch_are_told(url):
    assert "has not begun" in run("cursor", cursor_of(url, 0), url).stdout
    assert report(cursor_of(url, 2000), url)["progress"] == 1
