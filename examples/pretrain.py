"""Pretrains a tiny model on two ranks, kills them, edits the recipe, goes on with three, and finds no token twice.

python examples/pretrain.py
"""

import itertools
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imported it later, it would keep gloo's threads alive, and the exit could abort.
from torch import nn

import streamshard as ss

NAMES = ["web", "code", "math"]
VOCABULARY, CHECKPOINT_EVERY, KILL_AT = 64, 20, 45
SOURCE_SERIALS = 1_000_000  # Every stored token has a serial number, and each source has a range of so many.


def make_dataset(folder: Path, edited: bool) -> ss.Dataset:
    sources, phases = ["web", "code"], [ss.Phase(steps=120, weights={"web": 8, "code": 2})]
    if edited:  # The first phase is cut short, for one with a new source, other weights and longer rows.
        sources = ["web", "code", "math"]
        phases = [
            ss.Phase(steps=40, weights={"web": 8, "code": 2}),
            ss.Phase(steps=110, weights={"web": 3, "code": 3, "math": 4}, ramp=10, pack=128),
        ]
    recipe = ss.Recipe({name: folder / name for name in sources}, phases, max_passes=1)
    return ss.Dataset(recipe, pack=64, batch_size=4, seed=7)


def train(folder: Path, edited: bool) -> None:
    """What every rank runs. Rank 0 prints a line for each step."""
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    loader, checkpoint = ss.Loader(make_dataset(folder, edited)), folder / "checkpoint.pt"

    # The loader's state loads into an edited recipe and on any number of ranks, with no further step.
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)

    for batch in loader:
        # Each token predicts the next, unless that begins another document.
        tokens, inside = batch["tokens"], batch["position_ids"][:, 1:] > 0
        loss = nn.functional.cross_entropy(model(tokens[:, :-1])[inside], tokens[:, 1:][inside])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        serials = [torch.empty_like(batch["serials"]) for _ in range(dist.get_world_size())]
        dist.all_gather(serials, batch["serials"])
        if dist.get_rank() == 0:
            consumed = {name: counts["tokens"] for name, counts in loader.consumed().items()}
            line = {"step": loader.step, "loss": loss.item(), "ranks": len(serials), "consumed": consumed}
            print(json.dumps(line | {"serials": torch.cat(serials).flatten().tolist()}), flush=True)
        if dist.get_rank() == 0 and loader.step % CHECKPOINT_EVERY == 0:
            # Renamed into place, so that a kill never leaves half a checkpoint.
            unfinished = checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
            unfinished.replace(checkpoint)


def write_sources(folder: Path) -> None:
    """Documents that count upwards from a random token, which a model can learn."""
    random = np.random.default_rng(0)
    for number, name in enumerate(NAMES):
        serial = number * SOURCE_SERIALS
        with ss.Writer(folder / name, length="tokens", block_size=16_384) as writer:
            for length in random.integers(10, 150, 1000):
                places = np.arange(length)
                writer.write(
                    {"tokens": (random.integers(VOCABULARY) + places) % VOCABULARY, "serials": serial + places}
                )
                serial += length


def launch(folder: Path, world_size: int, recipe: str, kill_at: int | None = None) -> list[dict]:
    """Runs `train` on every rank, to the recipe's end or until SIGKILL, and returns the steps that were printed."""
    # The ranks meet through a file and talk over loopback, so that nothing listens on the network.
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
    meeting = f"{(folder / recipe).as_uri()}?world_size={world_size}&rank="
    commands = ([sys.executable, __file__, folder, recipe, f"{meeting}{rank}"] for rank in range(world_size))
    ranks = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        lines = list(itertools.islice(ranks[0].stdout, kill_at))
        if kill_at is None and any(rank.wait() for rank in ranks):
            sys.exit("Training failed.")
    finally:
        for rank in ranks:
            rank.kill()
    lines += ranks[0].stdout  # The ranks may have been a few steps further.
    for rank in ranks:
        rank.communicate()
    return [json.loads(line) for line in lines if line.endswith("\n")]


def summary(steps: list[dict]) -> dict:
    tokens = Counter(NAMES[serial // SOURCE_SERIALS] for step in steps for serial in step["serials"])
    ends = {f"{end} {key}": steps[at][key] for key in ("step", "loss") for end, at in (("first", 0), ("last", -1))}
    return {"ranks": steps[0]["ranks"], **ends, "tokens": tokens}


def main(folder: Path) -> None:
    write_sources(folder)
    killed = launch(folder, 2, "original", kill_at=KILL_AT)
    resumed = launch(folder, 3, "edited")
    kept = killed[: resumed[0]["step"] - 1]  # What the model learned after its last checkpoint died with it.
    serials = Counter(serial for step in kept + resumed for serial in step["serials"])
    report = {
        "before the edit": summary(kept),
        "killed after step": killed[-1]["step"],
        "after the edit": summary(resumed),
        "consumed": resumed[-1]["consumed"],
        "distinct tokens": len(serials),
        "tokens that came twice": serials.total() - len(serials),
    }
    print(json.dumps(report, indent=2))
    if report["tokens that came twice"]:
        sys.exit("Some tokens came twice.")


if __name__ == "__main__":
    if len(sys.argv) > 1:  # One of the ranks that `launch` starts.
        dist.init_process_group("gloo", init_method=sys.argv[3])
        train(Path(sys.argv[1]), edited=sys.argv[2] == "edited")
        dist.destroy_process_group()
    else:
        with tempfile.TemporaryDirectory(prefix="streamshard-pretrain-") as temporary:
            main(Path(temporary))
