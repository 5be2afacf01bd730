"""Real two-rank DDP: a run that is killed and resumed ends with the uninterrupted run's weights."""

import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import streamshard as ss
from tests.full import slow
from tests.processes import Ranks, run_on_ranks

SAMPLES = 1500
VOCABULARY = 300
MAX_TOKENS = 512
EPOCHS = 2
CHECKPOINT_AT = 13
KILL_AT = 18


def mask_some_tokens(batch):
    return batch | {"tokens": batch["tokens"] * (torch.rand(batch["tokens"].shape) > 0.1)}


def train(url, checkpoint, workers, stalled=None):
    """Returns the final weights and each step's ids. Given `stalled`, it makes that file at KILL_AT, and waits."""
    rank, device = dist.get_rank(), "cpu" if dist.get_backend() == "gloo" else "cuda"
    generator = torch if device == "cpu" else torch.cuda
    torch.manual_seed(rank)
    # Dropout draws from the global generator, so the weights also show whether the loader disturbed it.
    layers = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Dropout(0.2), nn.Linear(16, VOCABULARY))
    model = nn.parallel.DistributedDataParallel(layers.to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    dataset = ss.Dataset(url, max_tokens=MAX_TOKENS, seed=3, with_ids=True, transform=mask_some_tokens)
    loader = ss.Loader(dataset, num_workers=workers, device=None if device == "cpu" else device)

    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        generator.set_rng_state(saved["random"][rank])

    steps = []
    while loader.epoch < EPOCHS:
        for batch in loader:
            tokens = batch["tokens"]
            assert tokens.numel() <= MAX_TOKENS
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:]).backward()
            optimizer.step()
            steps.append(batch["_id"].tolist())
            if stalled and len(steps) == CHECKPOINT_AT:
                random = [None] * dist.get_world_size()
                dist.all_gather_object(random, generator.get_rng_state())
                if rank == 0:
                    torch.save(
                        {"random": random} | {name: part.state_dict() for name, part in parts.items()}, checkpoint
                    )
            if stalled and len(steps) == KILL_AT:
                stalled.touch()
                time.sleep(600)
    return {name: weights.numpy(force=True).tobytes() for name, weights in layers.state_dict().items()}, steps


@pytest.fixture(scope="module")
def url(tmp_path_factory) -> Path:
    folder = tmp_path_factory.mktemp("ddp") / "dataset"
    random = np.random.default_rng(0)
    with ss.Writer(folder, block_size=2048) as writer:
        for length in random.lognormal(3.2, 0.7, SAMPLES).clip(2, 200).astype(int):
            writer.write({"tokens": random.integers(1, VOCABULARY, length, dtype=np.uint16)})
    return folder


@slow
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_weights_after_a_kill_and_resume_are_bit_identical(url, tmp_path, backend):
    reference = run_on_ranks(train, 2, url, tmp_path / "absent.pt", 0, backend=backend)
    (weights, steps), (other_weights, other_steps) = reference
    assert weights == other_weights
    assert len(steps) == len(other_steps) > EPOCHS * KILL_AT
    delivered = [sample for ids in steps + other_steps for sample in ids if sample >= 0]
    assert np.bincount(delivered).tolist() == [EPOCHS] * SAMPLES

    checkpoint, stalled = tmp_path / "checkpoint.pt", tmp_path / "stalled"
    with Ranks(train, 2, url, checkpoint, 2, stalled, backend=backend) as ranks:
        ranks.wait_until(stalled.exists)
        assert ranks.kill() == [-signal.SIGKILL] * 2

    # Both ranks load rank 0's cursor, and with another number of workers.
    resumed = run_on_ranks(train, 2, url, checkpoint, 1, backend=backend)
    assert [ids for _, ids in resumed] == [steps[CHECKPOINT_AT:], other_steps[CHECKPOINT_AT:]]
    assert [final for final, _ in resumed] == [weights, weights]
