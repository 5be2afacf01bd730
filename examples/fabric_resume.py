"""Batches bucketed by length under Lightning Fabric: the losses after a resume equal the uninterrupted run's.

torchrun --nproc-per-node 2 examples/fabric_resume.py
"""

import json
import tempfile

import torch
from lightning.fabric import Fabric
from torch import nn

import streamshard as ss
from streamshard.integrations.fabric import setup

VOCABULARY, EPOCHS, CHECKPOINT_STEP = 50, 2, 7


def write(url: str) -> None:
    torch.manual_seed(0)
    with ss.Writer(url) as writer:
        for length in torch.randint(2, 60, (300,)).tolist():
            writer.write({"tokens": (torch.randint(VOCABULARY, ()) + torch.arange(length)) % VOCABULARY})


def train(fabric: Fabric, folder: str, resume: bool) -> list[float]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), lr=0.02))
    dataset = ss.Dataset(f"{folder}/data", max_tokens=256, seed=7, transform=ss.transforms.causal_lm("tokens"))
    loader = setup(fabric, ss.Loader(dataset))

    state = {"model": model, "optimizer": optimizer, "data": loader}
    if resume:
        fabric.load(f"{folder}/checkpoint", state)
    ss.distributed.check_agreement(loader)

    losses = []
    while loader.epoch < EPOCHS:
        for batch in loader:
            logits, labels = model(batch["input_ids"])[:, :-1], batch["labels"][:, 1:]
            loss = nn.functional.cross_entropy(logits.transpose(1, 2), labels)
            optimizer.zero_grad()
            fabric.backward(loss * ss.distributed.loss_scale((labels != -100).sum()))
            optimizer.step()
            losses.append(loss.item())
            if not resume and len(losses) == CHECKPOINT_STEP:
                fabric.save(f"{folder}/checkpoint", state)
    return losses


if __name__ == "__main__":
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    with tempfile.TemporaryDirectory() as own_folder:
        # All ranks are on one machine here, so they can read the folder that rank 0 writes.
        if fabric.is_global_zero:
            write(f"{own_folder}/data")
        folder = fabric.broadcast(own_folder)
        whole, resumed = train(fabric, folder, resume=False), train(fabric, folder, resume=True)
        print(json.dumps({"checkpoint step": CHECKPOINT_STEP, "uninterrupted": whole, "resumed": resumed}), flush=True)
        fabric.barrier()
