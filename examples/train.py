"""Trains a tiny language model for one epoch with DDP. Started again with the same checkpoint, it goes on from there.

streamshard convert corpus.jsonl -o corpus --text text --tokenizer bytes
torchrun --nproc-per-node 2 examples/train.py corpus checkpoint.pt
"""

import argparse
import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imported it later, it would keep gloo's threads alive, and the exit could abort.
from torch import nn

import streamshard as ss

VOCABULARY = 256
MAX_TOKENS = 2048
CHECKPOINT_EVERY = 25


class TinyModel(nn.Module):
    """Predicts each byte from the eight before it."""

    def __init__(self, width: int = 128, context: int = 8) -> None:
        super().__init__()
        self.context = context
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.predict = nn.Sequential(nn.Linear(16 * context, width), nn.GELU(), nn.Linear(width, VOCABULARY))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        history = nn.functional.pad(input_ids, (self.context, 0))[:, :-1].unfold(1, self.context, 1)
        logits = self.predict(self.embed(history).flatten(2))
        total = nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return total / (labels != -100).sum().clamp(min=1)


def train(url: str, checkpoint: Path) -> None:
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(TinyModel())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    dataset = ss.Dataset(url, max_tokens=MAX_TOKENS, seed=7, transform=ss.transforms.causal_lm("tokens"))
    loader = ss.Loader(dataset, num_workers=1)

    # The loader's state is the same on every rank, so it is saved and loaded just as the model's is.
    parts = {"model": model, "optimizer": optimizer, "data": loader}
    if checkpoint.exists():
        for name, state in torch.load(checkpoint).items():
            parts[name].load_state_dict(state)
    if loader.epoch > 0:
        return

    steps = len(loader)
    for step, batch in enumerate(loader, start=loader.step + 1):
        loss = model(batch["input_ids"], batch["labels"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses = [torch.zeros(()) for _ in range(dist.get_world_size())]
        dist.all_gather(losses, loss.detach())
        if dist.get_rank() == 0:
            print(json.dumps({"step": step, "steps": steps, "losses": [each.item() for each in losses]}), flush=True)
        if dist.get_rank() == 0 and (step % CHECKPOINT_EVERY == 0 or step == steps):
            # Renamed into place, so that a kill never leaves half a checkpoint.
            unfinished = checkpoint.with_suffix(".partial")
            torch.save({name: part.state_dict() for name, part in parts.items()}, unfinished)
            unfinished.replace(checkpoint)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--init-method", default="env://", help="how the ranks find each other")
    arguments = parser.parse_args()
    dist.init_process_group("gloo", init_method=arguments.init_method)
    train(arguments.dataset, arguments.checkpoint)
    dist.destroy_process_group()
