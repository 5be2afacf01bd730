"""Each example runs as a script on two real ranks, and what it prints bears out what it claims."""

import contextlib
import io
import json
import runpy
import subprocess
import sys

import pytest
import torch.distributed as dist

from tests.datasets import write_tokens
from tests.full import slow
from tests.processes import ROOT, run_on_ranks

EXAMPLES = ["balanced_sampling", "uneven_ranks", "early_stopping", "tabular_features"]
SCRIPTS = sorted((ROOT / "examples").glob("*.py"))
WITH_DDP = [path for path in SCRIPTS if "DistributedDataParallel" in path.read_text()]

_AFTER_ITS_IMPORTS = """
import runpy, sys
import torch.distributed as dist
from torch import nn
import streamshard as ss
from tests.processes import gloo_threads

example, store, url = sys.argv[1:]
runpy.run_path(example)
dist.init_process_group("gloo", init_method=store, rank=0, world_size=1)
nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
loader = ss.Loader(ss.Dataset(url, batch_size=2))
ss.distributed.check_agreement(loader)
assert list(loader) and gloo_threads()
dist.destroy_process_group()
assert not gloo_threads()
"""


def run_examples(folder):
    """One launch runs them all, since importing torch takes longer than any of them. Each ends its process group."""
    ranks, printed = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}, {}
    for name in EXAMPLES:
        if not dist.is_initialized():
            dist.init_process_group("gloo", init_method=(folder / name).as_uri(), **ranks)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        printed[name] = [json.loads(line) for line in output.getvalue().splitlines()]
    return printed


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """For each example, the lines of JSON that each rank printed."""
    by_rank = run_on_ranks(run_examples, 2, tmp_path_factory.mktemp("stores"))
    return {name: [printed[name] for printed in by_rank] for name in EXAMPLES}


@slow
def test_samplers_make_one_draw_for_all_ranks_that_is_new_each_epoch_and_resumes(reports):
    (balanced, sampled), other = reports["balanced_sampling"]
    assert other == [balanced, sampled]
    assert balanced["samples by class"] == [400, 400, 400]
    assert balanced["most repeats by class"] == [1, 2, 4]
    assert sum(sampled["samples by class"]) == 600
    assert sampled["samples by class"][2] > 80  # A draw that ignored the weights would give about 50.
    assert sampled["most repeats by class"] == [1, 1, 1]
    for report in (balanced, sampled):
        assert report["new in the second epoch"] > 50
        assert report["resume is exact"]


@slow
def test_a_60_40_split_has_equal_steps_every_sample_once_and_the_whole_batchs_gradient(reports):
    (fast,), (slow,) = reports["uneven_ranks"]
    assert len(fast["batch sizes"]) == len(slow["batch sizes"]) == 11
    assert (fast["batch sizes"][:9], slow["batch sizes"][:9]) == ([60] * 9, [40] * 9)
    assert sum(fast["batch sizes"] + slow["batch sizes"]) == fast["distinct samples"] == 1030
    assert max(fast["gradient error"], slow["gradient error"]) < 1e-5


@slow
def test_one_rank_stops_both_and_they_compute_the_same_metric(reports):
    (first,), (second,) = reports["early_stopping"]
    assert (first["asked to stop"], second["asked to stop"]) == (True, False)
    assert 1 < first["epochs"] == second["epochs"] < 100
    assert first["validated"] == second["validated"] == 103
    assert first["metric"] == second["metric"] == pytest.approx(first["metric in one process"], rel=1e-6)


@slow
def test_float_features_are_normalized_counted_and_shuffled_anew_each_epoch(reports):
    by_rank = reports["tabular_features"]
    epochs = [report for each in by_rank for report in each]
    assert len({tuple(report["first ids"]) for report in epochs}) == 4
    for report in epochs:
        assert report["len"] == report["steps"] == 32
        assert (report["shape"], report["distinct samples"]) == ([4000, 153], 4000)
        assert max(report["mean error"], report["std error"]) < 1e-4
        assert max(report["first ids"]) - min(report["first ids"]) > 1000
    assert all(second["loss"] < 0.01 for _, second in by_rank)


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("example", WITH_DDP, ids=lambda path: path.stem)
def test_neither_ddp_nor_a_loader_keeps_gloos_threads_until_the_exit(example, tmp_path):
    arguments = [example, (tmp_path / "store").as_uri(), write_tokens(tmp_path / "data", [3] * 4)]
    subprocess.run([sys.executable, "-c", _AFTER_ITS_IMPORTS, *arguments], cwd=ROOT, check=True, timeout=120)


@slow
def test_a_killed_pretraining_run_goes_on_with_another_recipe_and_three_ranks_and_repeats_nothing():
    command = [sys.executable, ROOT / "examples" / "pretrain.py"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=240).stdout)
    before, after = report["before the edit"], report["after the edit"]
    assert (before["ranks"], after["ranks"]) == (2, 3)
    assert 0 < before["last step"] == after["first step"] - 1 <= report["killed after step"] < after["last step"] == 150
    assert (set(before["tokens"]), set(after["tokens"])) == ({"web", "code"}, {"web", "code", "math"})
    assert report["distinct tokens"] == sum(before["tokens"].values()) + sum(after["tokens"].values())
    assert report["consumed"] == {name: n + before["tokens"].get(name, 0) for name, n in after["tokens"].items()}
    assert after["last loss"] < before["last loss"] < before["first loss"]
    assert after["first loss"] < before["first loss"] - 1
