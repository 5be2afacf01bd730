"""The image and speech examples run as scripts, and what they print bears out what they claim."""

import json
import runpy
import sys

import pytest
import torch

from tests.full import slow
from tests.processes import ROOT


@pytest.fixture
def run(monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr(sys, "argv", [name])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    # Threads that wait for a busy core make a tiny model many times slower.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield run
    torch.set_num_threads(threads)


def test_the_image_job_learns_from_crops_that_are_new_in_each_epoch(run):
    epochs = run("image_augmentation.py")
    assert epochs[-1]["accuracy"] > 0.9
    assert len({epoch["brightness"] for epoch in epochs}) == 4


@slow
def test_the_speech_job_keeps_to_its_budget_with_little_padding(run):
    batches = run("speech_budget.py")
    assert sum(batch["clips"] for batch in batches) == 200
    assert 27 < max(batch["seconds"] for batch in batches) <= 30
    assert sum(batch["sound"] for batch in batches) > 0.9 * sum(batch["seconds"] for batch in batches)
