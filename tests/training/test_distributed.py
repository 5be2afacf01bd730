"""The helpers, alone and on three real ranks. One launch runs every case, and each test reads its part."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import streamshard as ss
from tests.datasets import long_tailed, write_tokens
from tests.internals.reading import device_of_collectives
from tests.processes import run_on_ranks


def outcome(call, *arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        try:
            return call(*arguments)
        except (ss.SettingsError, UserWarning) as error:
            return f"{type(error).__name__}: {error}"


def every_case(url, copy, other):
    rank, helpers = dist.get_rank(), ss.distributed
    pair, device = dist.new_group([1, 2]), "cpu" if dist.get_backend() == "gloo" else "cuda"

    def check(source=url, step=0, group=None, **options):
        loader = ss.Loader(ss.Dataset(source, **{"batch_size": 4, **options}))
        loader.seek(step)
        return outcome(helpers.check_agreement, loader, group)

    def odd_one(which, **options):
        return check(**options) if rank == which else check()

    dataset = ss.Dataset(url, batch_size=4)
    flags = False, rank == 2, torch.tensor(rank == 0, device=device), torch.zeros(2)
    return {
        "scale": helpers.loss_scale([6, torch.tensor(2, device=device), np.int64(0)][rank]),
        "scale of nothing": helpers.loss_scale(0),
        "scale in a group": outcome(helpers.loss_scale, torch.tensor([rank]), pair),
        "bad counts": [outcome(helpers.loss_scale, bad if rank == 1 else 3) for bad in (-1, None, torch.ones(2))],
        "stop": [helpers.should_stop(flag) for flag in flags],
        "stop in a group": helpers.should_stop(rank == 1, pair) if rank else None,
        "agreeing": [
            odd_one(1, source=copy),
            check(batch_size=[5, 3, 2], step=2),
            check(rank=rank % 2, world_size=2),
            check(rank=rank - 1, world_size=2, group=pair) if rank else None,
            outcome(helpers.check_agreement, dataset),
            outcome(helpers.check_agreement, DataLoader(dataset, batch_size=None)),
        ],
        "data": odd_one(0, source=other),
        "view": odd_one(1, source=ss.open(url).where("label", "<", 5)),
        "seed": odd_one(2, seed=8),
        "settings": odd_one(1, tail="drop"),
        "layout": odd_one(0, batch_size=5),
        "position": odd_one(2, step=3),
        "uncovered": check(rank=min(rank, 1), world_size=3),
        "no loader": outcome(helpers.check_agreement, [] if rank == 1 else dataset),
        "all alone": check(rank=0, world_size=1),
    }


@pytest.fixture(scope="module")
def urls(tmp_path_factory):
    return [write_tokens(tmp_path_factory.mktemp("data"), long_tailed(100, seed)) for seed in (0, 0, 1)]


ON_GPUS = [pytest.param(backend, marks=pytest.mark.gpu) for backend in ("nccl", "cpu:gloo,cuda:nccl")]


@pytest.fixture(scope="module", params=["gloo", *ON_GPUS])
def results(request, urls):
    by_rank = run_on_ranks(every_case, 3, *urls, backend=request.param)
    return {case: [each[case] for each in by_rank] for case in by_rank[0]}


def test_the_helpers_work_without_a_process_group(urls):
    assert [ss.distributed.loss_scale(count) for count in (7, torch.tensor(3), 0)] == [1, 1, 0]
    assert [ss.distributed.should_stop(flag) for flag in (True, torch.tensor(0), None)] == [True, False, False]
    assert ss.distributed.check_agreement(ss.Dataset(urls[0], rank=1, world_size=4)) is None
    with pytest.raises(ss.SettingsError, match="str"):
        ss.distributed.check_agreement(urls[0])


def test_loss_scale_weighs_each_rank_by_its_count(results):
    assert results["scale"] == [2.25, 0.75, 0]
    assert results["scale of nothing"] == [0, 0, 0]
    outsider, *members = results["scale in a group"]
    assert members == pytest.approx([2 / 3, 4 / 3])
    assert "not in this group" in outsider


def test_a_bad_count_raises_on_every_rank(results):
    for rank, messages in enumerate(results["bad counts"]):
        assert all(("This rank gave" if rank == 1 else "Another rank gave") in message for message in messages)


def test_all_stop_if_any_does(results):
    assert results["stop"] == [[False, True, True, False]] * 3
    assert results["stop in a group"] == [None, True, True]


def test_ranks_that_agree_pass_even_if_they_share_a_data_parallel_rank(results):
    assert results["agreeing"] == [[None] * 6] * 3


@pytest.mark.parametrize(
    ("what", "rank"), [("data", 0), ("view", 1), ("seed", 2), ("settings", 1), ("layout", 0), ("position", 2)]
)
def test_every_rank_is_told_which_rank_differs_and_in_what(results, what, rank):
    (message,) = set(results[what])
    assert message.startswith("SettingsError")
    assert f"in {what} on rank {rank} (" in message
    assert message.count("a difference") == 1


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("uncovered", "SettingsError: The ranks do not agree: no process reads data-parallel rank 2 "),
        ("no loader", "SettingsError: The ranks do not agree: rank 1 gave a list"),
        ("all alone", "UserWarning: All 3 processes will read the same batches"),
    ],
)
def test_ranks_that_would_lose_or_repeat_samples_are_all_told(results, case, expected):
    (message,) = set(results[case])
    assert message.startswith(expected)


@pytest.mark.parametrize(("backend", "device"), [("gloo", "cpu"), ("nccl", "cuda"), ("cuda:nccl,cpu:gloo", "cpu")])
def test_the_device_is_one_that_the_backend_serves(backend, device):
    assert device_of_collectives(str(dist.BackendConfig(backend))) == device
