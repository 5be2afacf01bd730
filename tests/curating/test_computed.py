"""Computed fields: workers, restarts, and other writers at the same time."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.curating.conftest import COUNT, documents, values_of
from tests.full import slow
from tests.integrations.conftest import require
from tests.processes import ROOT
from tests.specified import samples_in, shards_of
from tests.writing.cleaning import clean


def fields_of(url, options):
    return ss.open(url, **options).schema.names[4:]


def test_the_function_gets_what_it_reads_and_draws_the_same_numbers_in_any_worker(tmp_path):
    def draw(sample):
        return {"saw": list(sample), "sum": sample["tokens"].sum(), "draw": torch.rand(()) + random.random()}

    found = []
    for workers in (0, 2):
        url = documents(tmp_path / str(workers))
        ss.add_fields(url, draw, reads=["tokens", "meta.lang"], index=["draw", "id"], workers=workers)
        found.append(values_of(url, "draw"))
    assert found[0] == found[1]
    assert len(set(found[0])) == len(ss.open(url).where("draw", "<", 2).where("id", ">=", 0)) == COUNT
    assert values_of(url, "saw") == [["tokens", "meta.lang"]] * COUNT
    assert values_of(url, "sum") == [n * (1 + n % 7) for n in range(COUNT)]


def test_a_group_that_is_not_read_is_not_fetched(tmp_path):
    url = documents(tmp_path)
    first = set(tmp_path.glob("*.zst"))
    ss.add_fields(url, {"x": np.arange(COUNT)})
    for path in first:
        path.write_bytes(b"")
    ss.add_fields(url, lambda sample: {"y": -sample["x"]}, reads="x", workers=0)
    assert values_of(url, "y") == [-n for n in range(COUNT)]
    ss.add_fields(url, lambda sample: {"z": len(sample)}, reads=[], workers=0)
    assert values_of(url, "z") == [0] * COUNT


@pytest.mark.parametrize("where", ["in a shard", "at a shard's start"])
@pytest.mark.parametrize(
    ("odd", "message"), [({"x": 1, "y": 2}, "returned x, y, but .* x"), ({"x": "a"}, '"x" holds text')]
)
def test_a_sample_that_gives_other_fields_or_types_is_named(tmp_path, where, odd, message):
    url = documents(tmp_path)
    start = samples_in(shards_of(url)[0]) + (where == "in a shard")
    with pytest.raises(ss.InputError, match=rf"samples? {start}\b.*{message}"):
        ss.add_fields(url, lambda sample: odd if sample["id"] >= start else {"x": 1}, workers=0)
    assert fields_of(url, {}) == []


def doubled(sample):
    if str(sample["id"]) == os.environ.get("FAILS_AT"):
        raise ValueError("no score")
    return {"x": 2 * sample["id"]}


@slow
@pytest.mark.parametrize("change", ["nothing", "data"])
def test_finished_shards_outlast_an_error_and_a_clean_for_the_same_data(place, monkeypatch, change):
    url, options = place
    monkeypatch.setenv("FAILS_AT", "59")
    with pytest.raises(ss.InputError, match="sample 59: the function raised ValueError") as caught:
        ss.add_fields(url, doubled, workers=0, **options)
    assert isinstance(caught.value.__cause__, ValueError)
    assert not clean(url, **options).removed
    monkeypatch.delenv("FAILS_AT")
    first = 100 * (change == "data")
    if first:
        documents(url, first, mode="overwrite", **options)
    done = ss.add_fields(url, doubled, resume=True, workers=0, **options)
    assert done.reused == (COUNT - samples_in(shards_of(url, **options)[-1])) * (change == "nothing")
    assert values_of(url, "x", **options) == list(range(2 * first, 2 * (first + COUNT), 2))
    assert bool(clean(url, **options).spared) == (change != "nothing")


def adding_while(url, options, change, name="x", resume=None):
    """Adds a field, and lets another writer act just before it is published."""

    def progress(state):
        if state.samples == state.total:
            change()

    settings = {"reads": "id", "resume": resume, "workers": 0, "progress": progress}
    return ss.add_fields(url, lambda sample: {name: sample["id"]}, **settings, **options)


def test_two_adds_at_once_both_land_unless_they_share_a_name(place):
    url, options = place
    adding_while(url, options, lambda: ss.add_fields(url, {"y": [7] * COUNT}, **options))
    with pytest.raises(ss.InputError, match='already has the field "z"'):
        adding_while(url, options, lambda: ss.add_fields(url, {"z": [8] * COUNT}, **options), "z")
    assert [values_of(url, name, **options) for name in "xyz"] == [list(range(COUNT)), [7] * COUNT, [8] * COUNT]


@slow
@pytest.mark.parametrize("mode", ["append", "overwrite"])
def test_an_add_is_refused_if_the_samples_change_meanwhile(place, mode):
    url, options = place
    with pytest.raises(ss.StorageError, match="nothing was added"):
        adding_while(url, options, lambda: documents(url, COUNT, mode=mode, **options))
    assert fields_of(url, options) == []
    assert adding_while(url, options, lambda: None, resume=True).reused == COUNT * (mode == "append")
    assert values_of(url, "x", **options) == values_of(url, "id", **options)


def test_an_append_is_refused_if_a_field_is_added_meanwhile(place):
    url, options = place
    writer = ss.Writer(url, mode="append", **options)
    writer.write(ss.open(url, **options)[0])
    ss.add_fields(url, {"x": [1] * COUNT}, **options)
    with pytest.raises(ss.StreamshardError):
        writer.close()
    assert values_of(url, "x", **options) == [1] * COUNT


def test_an_add_whose_files_were_abandoned_publishes_nothing(place):
    url, options = place
    with pytest.raises(ss.StorageError, match="was removed"):
        adding_while(url, options, lambda: clean(url, "--unfinished", **options))
    assert fields_of(url, options) == []


_KILLED = """
import itertools, json, os, signal, sys
import streamshard as ss
from tests.writing.killing import die_before

url, options = sys.argv[1], json.loads(sys.argv[2])
# This loads the libraries once, for all children.
ss.convert([{"id": 0}], sys.argv[3], workers=0)
ss.add_fields(sys.argv[3], lambda sample: {"x": 0}, workers=0)
ss.open(url, **options)

for number in itertools.count():
    if not (child := os.fork()):
        die_before(url, r"/[^./][^/]*$", number)  # Not before a hidden file, which only prepares a write.
        ss.add_fields(url, lambda sample: {"x": 2 * sample["id"]}, resume=True, workers=0, **options)
        os._exit(0)
    assert os.waitpid(child, 0)[1] in (0, signal.SIGKILL)
    if "x" in ss.open(url, **options).schema.names:
        break
    print("without", flush=True)
"""


@slow
def test_a_kill_before_any_write_leaves_the_whole_field_or_none(place, tmp_path):
    url, options = place
    command = [sys.executable, "-c", _KILLED, url, json.dumps(options), tmp_path / "other"]
    said = subprocess.run(command, cwd=ROOT, check=True, timeout=200, capture_output=True, text=True).stdout.split()
    # An attempt gets one write further than the last, so it ends this soon only by keeping finished shards.
    assert 3 < said.count("without") < 3 * len(shards_of(url, **options))
    clean(url, "--unfinished", **options)
    assert values_of(url, "x", **options) == list(range(0, 2 * COUNT, 2))


_ON_RAY = """
import os, random, signal, sys
import streamshard as ss

def die_once(sample):
    if sample["id"] == 30 and not os.path.exists(marker):
        open(marker, "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    return {"x": random.random()}

marker = sys.argv[2]
ss.add_fields(sys.argv[1], die_once, engine="ray")
"""


def test_ray_survives_a_killed_worker_and_gives_the_same_values(tmp_path):
    require("ray")
    url, local = documents(tmp_path / "ray"), documents(tmp_path / "local")
    command = [sys.executable, "-c", _ON_RAY, url, tmp_path / "killed"]
    subprocess.run(command, env=os.environ | {"RAY_ADDRESS": "local"}, check=True, timeout=200)
    ss.add_fields(local, lambda sample: {"x": random.random()}, workers=0)
    assert (tmp_path / "killed").exists()
    assert values_of(url, "x") == values_of(local, "x")
