"""A function of batches, its ranks, and the checkpoints inside a shard."""

import io
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import streamshard as ss
from tests.curating.conftest import COUNT, documents, values_of
from tests.datasets import write_samples
from tests.full import slow
from tests.internals.writing import save_computed_values_at_once

IDS = list(range(COUNT))


def test_each_row_of_a_returned_batch_goes_to_its_sample(place):
    url, options = place
    buffer = torch.zeros(7, 2)

    def score(batch):
        rows = buffer[: len(batch["id"])].copy_(batch["id"][:, None])
        return {
            "vector": rows,
            "sum": batch["tokens"].sum(1) * torch.ones((), requires_grad=True),
            "text": [key + "!" for key in batch["key"]],
            "own": [row[:length] for row, length in zip(batch["tokens"], batch["tokens_lengths"], strict=True)],
        }

    done = ss.add_fields(url, score, batch_size=7, device="cpu", index="sum", **options)
    assert (done.fields, done.samples, done.reused) == (("vector", "sum", "text", "own"), COUNT, 0)
    assert values_of(url, "vector", **options) == [[id, id] for id in IDS]
    assert values_of(url, "sum", **options) == [id * (1 + id % 7) for id in IDS]
    assert values_of(url, "text", **options) == [f"{id:04}!" for id in IDS]
    assert values_of(url, "own", **options) == values_of(url, "tokens", **options)


def test_the_function_gets_decoded_images(tmp_path):
    image = pytest.importorskip("PIL.Image")

    def png(shade):
        image.new("RGB", (9, 9), (shade,) * 3).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    url = write_samples(tmp_path, [{"data": png(shade)} for shade in range(5)])
    decode = {"data": ss.decode.Image(4)}
    ss.add_fields(url, lambda batch: {"shade": batch["data"].flatten(1).amax(1)}, batch_size=2, decode=decode)
    assert values_of(url, "shade") == list(range(5))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda batch: {"x": batch["id"][1:]}, {}, "samples 0 to 7.* 7 values"),
        (lambda batch: {"x": batch["id"].sum()}, {}, "one Tensor"),
        (lambda batch: batch["id"], {}, "returned Tensor"),
        (lambda batch: batch, {}, "already has the field"),
        (lambda batch: {f"x{batch['id'][0]}": batch["id"]}, {}, "returned x8, but"),
        (lambda batch: {"x": batch["key"] if batch["id"][0] else batch["id"]}, {}, "sample 8.*text"),
        (lambda batch: {"x": batch["id"]}, {"workers": 2}, "use torchrun"),
        ({"x": IDS}, {}, "only to a function"),
    ],
)
def test_a_bad_batch_is_named_and_adds_nothing(url, function, options, message):
    with pytest.raises((ss.InputError, ss.SettingsError), match=message):
        ss.add_fields(url, function, batch_size=8, **options)
    assert len(ss.open(url).schema.names) == 4


@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize(("first", "second"), [({}, {}), ({"batch_size": 8}, {"batch_size": 5})])
def test_work_inside_one_block_outlasts_a_kill(tmp_path, monkeypatch, first, second, resume):
    def killed(given):
        if torch.as_tensor(given["id"]).max() >= 24:
            raise KeyboardInterrupt
        return {"x": given["id"]}

    save_computed_values_at_once(monkeypatch)
    url = write_samples(tmp_path, [{"id": id} for id in IDS])
    with pytest.raises(KeyboardInterrupt):
        ss.add_fields(url, killed, workers=0, **first)
    with pytest.raises(ss.SettingsError, match="finished 24 samples"):
        ss.add_fields(url, killed, workers=0, **second)
    done = ss.add_fields(url, lambda given: {"x": -given["id"]}, resume=resume, workers=0, **second)
    assert done.reused == 24 * resume
    assert values_of(url, "x") == [id if id < done.reused else -id for id in IDS]
    assert not list(Path(url).glob("unfinished/*"))


_RANKS = """
import os, sys
import pytest, torch.distributed as dist
import streamshard as ss

url, rank = sys.argv[1], int(os.environ["RANK"])

def score(batch):
    return {"x": batch["id"], "rank": [rank] * len(batch["id"])}

def fails_on_one(batch):
    if batch["id"].max() == 59:
        raise ValueError("no score")
    return score(batch)

with pytest.raises(ss.StreamshardError, match="no score"):
    ss.add_fields(url, fails_on_one, batch_size=8)
assert 0 < ss.add_fields(url, score, batch_size=8, resume=True).reused < 60
assert [sample["x"] for sample in ss.open(url)] == list(range(60))
dist.init_process_group("gloo")
assert ss.add_fields(url, score, batch_size=8, replace=True).fields == ("x", "rank")
assert [sample["rank"] for sample in ss.open(url)] == [0] * 32 + [1] * 28
dist.destroy_process_group()
"""


@slow
def test_two_ranks_share_the_work_and_its_errors_with_or_without_a_process_group(tmp_path):
    url = documents(tmp_path / "data")
    (script := tmp_path / "score.py").write_text(_RANKS)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    subprocess.run([*torchrun, *meeting, script, url], check=True, timeout=120)
    assert values_of(url, "x") == IDS


def test_files_are_stored_while_the_loop_goes_on_and_a_failure_loses_no_batch(url):
    stored = set(Path(url).glob("*.zst"))

    def embed(batch):
        return {"x": batch["id"][:, None].expand(-1, 1 << 16)}

    def fails_at_the_end(batch):
        if batch["id"][0] < 56:
            return embed(batch)
        deadline = time.monotonic() + 30
        while not (new := set(Path(url).glob("*.zst")) - stored) and time.monotonic() < deadline:
            time.sleep(0.01)
        raise ValueError(f"stored: {bool(new)}")

    with pytest.raises(ss.InputError, match="stored: True"):
        ss.add_fields(url, fails_at_the_end, batch_size=2)
    assert ss.add_fields(url, embed, batch_size=3, resume=True).reused == 56
    assert [sample["x"][-1] for sample in ss.open(url)] == IDS


def test_values_that_cannot_be_stored_stop_the_loop(url, monkeypatch):
    save_computed_values_at_once(monkeypatch)
    calls = []

    def score(batch):
        calls.append(batch)
        return {"x": batch["key"] if len(calls) > 1 else batch["id"]}

    with pytest.raises(ss.InputError, match=r"sample 1.*text"):
        ss.add_fields(url, score, batch_size=1)
    assert len(calls) < COUNT
