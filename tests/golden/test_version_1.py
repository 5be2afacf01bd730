"""Datasets, cursors and orders of a release. A failure here is a broken promise: mend the code, never the files."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import streamshard as ss
from tests.datasets import plain, tokens_of, write_tokens
from tests.golden import cases

PINS = json.loads(cases.PINS.read_text())
pytestmark = pytest.mark.filterwarnings("ignore:Batches will fill")


def test_every_kind_of_value_reads_back():
    source = ss.open(cases.FOLDER / "kinds")
    assert plain(list(source)) == plain(cases.KINDS)
    assert [source[1][name].dtype for name in ("vector", "image", "bfloat16")] == [
        cases.KINDS[1][name].dtype for name in ("vector", "image", "bfloat16")
    ]
    assert source.where("bool", "==", True).where("text", "!=", "").lengths.tolist() == [2]
    assert source.stats["vector"].mean.tolist() == [1.5] * 3


def test_the_tokens_read_back_verify_and_take_an_append(tmp_path):
    url = shutil.copytree(cases.FOLDER / "tokens", tmp_path / "copy")
    subprocess.run([sys.executable, "-m", "streamshard", "verify", url], check=True, capture_output=True)
    write_tokens(url, cases.lengths_of(np.arange(500, 510)), first_id=500, mode="append")
    expected = [tokens_of(n, length).tolist() for n, length in enumerate(cases.lengths_of(np.arange(510)))]
    assert [sample["tokens"].tolist() for sample in ss.open(url)] == expected


@pytest.mark.parametrize("run", cases.RUNS)
def test_a_run_and_its_cursors_keep_their_order(run):
    assert cases.batches(run, 2) == PINS[run]["batches"]
    for cursor, world_size, expected in PINS[run]["resumes"]:
        assert cases.batches(run, world_size, cursor) == expected


def test_a_cursor_from_before_an_append_keeps_its_order():
    assert cases.batches("whole, fixed", 1, PINS["before the append"]) == PINS["after the append"]


@pytest.mark.parametrize("name", cases.PLANS)
def test_a_large_plan_keeps_its_order(name):
    assert cases.planned(name) == PINS[name]
