"""Pinned memory, copies and transforms on a real GPU."""

import contextlib
import subprocess
import sys

import numpy as np
import pytest
import torch

import streamshard as ss
from tests.datasets import assert_resumes_at_every_step, plain, write_samples, write_tokens

pytestmark = pytest.mark.gpu
SAMPLES = 24


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    def sample(n):
        numbers = {"id": n, "score": n / 4, "even": n % 2 == 0, "grid": np.full((64, 64), n, np.float32)}
        return numbers | {"tokens": np.arange(1 + n, dtype=np.uint16), "text": f"sample {n}", "raw": bytes(n)}

    return write_samples(tmp_path_factory.mktemp("data"), map(sample, range(SAMPLES)), length="tokens")


def odd_tensors(batch):
    grid = batch["grid"]
    views = {"turned": grid.transpose(1, 2), "gaps": grid[:, ::2], "expanded": batch["id"].expand(3, -1)}
    return batch | views | {"half": grid.bfloat16(), "empty": grid[:0], "one": grid.sum(), "again": grid}


def tensors(batch):
    return [value for value in batch.values() if isinstance(value, torch.Tensor)]


KINDS = {
    "padded": {"batch_size": 4},
    "single samples": {},
    "packed": {
        "batch_size": 2,
        "pack": 32,
        "transform": ss.transforms.causal_lm(keep_apart=True),
    },
    "odd tensors": {"batch_size": 4, "transform": odd_tensors},
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_pinned_or_copied_and_otherwise_the_same(url, kind, workers):
    source = ss.open(url).select("tokens") if kind == "packed" else url
    torch.cuda.init()  # Workers are forked after the model is on the GPU.
    usual, pinned, copied = (
        list(ss.Loader(ss.Dataset(source, **KINDS[kind]), num_workers=workers, **options))
        for options in ({}, {"pin_memory": True}, {"device": "cuda"})
    )
    assert plain(pinned) == plain(copied) == plain(usual)
    assert {tensor.is_pinned() for batch in pinned for tensor in tensors(batch) if tensor.numel()} == {True}
    assert {tensor.is_cuda for batch in copied for tensor in tensors(batch)} == {True}
    assert [tensor.dtype for tensor in tensors(copied[0])] == [tensor.dtype for tensor in tensors(usual[0])]


@pytest.mark.parametrize("device", ["cuda:0", 0])
def test_a_loader_with_a_device_resumes_at_every_step(url, device):
    assert_resumes_at_every_step(lambda: ss.Loader(ss.Dataset(url, batch_size=8), device=device))


def large(batch):
    return {"ids": batch["id"].expand(1 << 21, 1)}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_stream", [False, True])
@pytest.mark.parametrize("busy_cycles", [0, 50_000_000])
def test_a_step_reads_its_own_batch_however_far_the_gpu_lags(url, workers, own_stream, busy_cycles):
    """An idle GPU would read a batch before it has arrived, and a busy one after a later batch has replaced it."""
    dataset, sums = ss.Dataset(url, batch_size=1, shuffle=False, transform=large), []
    with torch.cuda.stream(torch.cuda.Stream()) if own_stream else contextlib.nullcontext():
        for batch in ss.Loader(dataset, device="cuda", num_workers=workers):
            torch.cuda._sleep(busy_cycles)
            sums.append(batch["ids"].sum())
        assert torch.stack(sums).tolist() == [n << 21 for n in range(SAMPLES)]


@pytest.mark.parametrize("busy_cycles", [0, 50_000_000])
def test_batches_are_copied_from_a_readers_memory_however_far_the_gpu_lags(tmp_path, busy_cycles):
    url, sums = write_samples(tmp_path, ({"x": np.full(1 << 20, n, np.int32)} for n in range(60))), []
    for batch in ss.Loader(ss.Dataset(url, batch_size=1, shuffle=False), device="cuda"):
        torch.cuda._sleep(busy_cycles)
        sums.append(batch["x"].sum())
    assert torch.stack(sums).tolist() == [n << 20 for n in range(60)]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loop_does_not_wait_for_the_gpu(url, workers):
    dataset = ss.Dataset(url, batch_size=2, transform=odd_tensors)
    loader = ss.Loader(dataset, device="cuda", num_workers=workers, persistent_workers=bool(workers))
    list(loader)  # CUDA's first allocations wait for all kernels.
    batches = iter(loader)
    next(batches)
    torch.cuda._sleep(10_000_000_000)  # Some seconds.
    next(batches), next(batches)
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


def noise_on_the_gpu(batch):
    return {"noise": batch["id"].cuda() + torch.rand(1, device="cuda")}


def test_a_transform_on_the_gpu_draws_the_same_in_spawned_workers(url):
    torch.cuda.init()
    dataset = ss.Dataset(url, batch_size=4, transform=noise_on_the_gpu)
    here = plain(list(ss.Loader(dataset, device="cuda")))
    spawned = ss.Loader(dataset, device="cuda", num_workers=2, multiprocessing_context="spawn")
    assert [plain(batch) for batch in spawned] == here
    assert len({round(batch["noise"][0] % 1, 4) for batch in here}) == len(here)


FIRST_USE = """
import sys, torch, streamshard as ss
def draw(batch):
    return torch.rand(1, device="cuda").item()
torch.manual_seed(int(sys.argv[2]))
print(list(ss.Loader(ss.Dataset(sys.argv[1], batch_size=2, transform=draw), num_workers=int(sys.argv[3]))))
assert torch.cuda.initial_seed() == int(sys.argv[2])
"""


def test_a_transform_that_starts_cuda_is_seeded_too(tmp_path):
    url = write_tokens(tmp_path, [1] * 6)
    commands = [
        [sys.executable, "-c", FIRST_USE, url, str(seed), str(workers)] for seed, workers in enumerate([0, 0, 2])
    ]
    first, *others = (subprocess.check_output(command, text=True) for command in commands)
    assert others == [first, first]


def test_transforms_on_the_cpu_do_not_start_cuda(url):
    script = "import sys, torch, streamshard as ss; list(ss.Loader(ss.Dataset(sys.argv[1], transform=len)))"
    subprocess.run([sys.executable, "-c", f"{script}; assert not torch.cuda.is_initialized()", url], check=True)
