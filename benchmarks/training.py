"""The training section: what the order of an epoch does to the held-out loss of a small language model.

It reads `banking77-train.csv` (Banking77), `gsm8k-train.jsonl` (GSM8K), `taskmaster.json` (the first file of
Taskmaster-4) and `tinyshakespeare.txt`. They do not come with streamshard, so give their folder with `--corpora`.
"""

import csv
import json
import math
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import streamshard as ss
from benchmarks.files import Files
from benchmarks.report import markdown_table

SEEDS = 3
BATCHES, ROWS = 4, 8  # In an optimizer step, and in a batch.
_WIDTH, _CONTEXT, _HELD_OUT = 32, 96, 20
_KEPT = 8  # A text is cut to one part in this many, which saves time and keeps the lengths as unequal as they are.
_PEAK_RATE, _WARM_UP = 0.01, 20

Steps = list[list[int]]  # The ids in each optimizer step.


class Model(nn.Module):
    """A GPT of one layer, over bytes."""

    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, _WIDTH), nn.Embedding(_CONTEXT, _WIDTH)
        self.attend = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 3 * _WIDTH))
        self.merge = nn.Linear(_WIDTH, _WIDTH)
        self.feed = nn.Sequential(
            nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 2 * _WIDTH), nn.ReLU(), nn.Linear(2 * _WIDTH, _WIDTH)
        )
        self.head = nn.Sequential(nn.LayerNorm(_WIDTH), nn.Linear(_WIDTH, 256))
        for embedding in (self.tokens, self.places):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, texts: list[torch.Tensor]) -> torch.Tensor:
        """The mean loss over all tokens of these texts. Only attention sees padding, and only within a few rows."""
        texts = sorted(texts, key=len)
        lengths = torch.tensor([len(text) - 1 for text in texts])
        real = torch.arange(_CONTEXT) < lengths[:, None]
        state = self.tokens(torch.cat([text[:-1] for text in texts])) + self.places(real.nonzero()[:, 1])
        groups, attended = lengths.chunk(2), []
        for own, inputs in zip(groups, self.attend(state).split([int(own.sum()) for own in groups]), strict=True):
            places = (torch.arange(int(own[-1])) < own[:, None]).flatten().nonzero()[:, 0]
            padded = inputs.new_zeros(len(own) * int(own[-1]), 3 * _WIDTH).index_copy(0, places, inputs)
            parts = padded.view(len(own), 1, -1, 3 * _WIDTH).chunk(3, -1)
            outputs = functional.scaled_dot_product_attention(*parts, is_causal=True)
            attended.append(outputs.reshape(-1, _WIDTH).index_select(0, places))
        state = state + self.merge(torch.cat(attended))
        return functional.cross_entropy(self.head(state + self.feed(state)), torch.cat([text[1:] for text in texts]))


def _texts(corpora: Path) -> list[torch.Tensor]:
    """The four corpora one after another, as bytes that begin with a 0."""

    def read(name: str) -> str:
        return (corpora / name).read_text(encoding="utf-8")

    texts = [row["text"] for row in csv.DictReader(read("banking77-train.csv").splitlines(keepends=True))]
    texts += ["\n".join(json.loads(line).values()) for line in read("gsm8k-train.jsonl").strip().split("\n")]
    texts += [turn["text"] for dialogue in json.loads(read("taskmaster.json")) for turn in dialogue["utterances"]]
    texts += read("tinyshakespeare.txt").split("\n\n")
    encoded = filter(None, map(str.encode, texts))
    return [torch.tensor([0, *text[: min(-(-len(text) // _KEPT), _CONTEXT)]]) for text in encoded]


def _held_out_loss(steps: Steps, texts: list[torch.Tensor], held_out: list[torch.Tensor], seed: int) -> float:
    if sorted(sample for step in steps for sample in step) != list(range(len(texts))):
        sys.exit("The epoch does not hold every text once.")
    torch.manual_seed(seed)
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for number, step in enumerate(steps):
        decay = 0.55 + 0.45 * math.cos(math.pi * number / len(steps))
        optimizer.param_groups[0]["lr"] = _PEAK_RATE * min(1, (number + 1) / _WARM_UP) * decay
        optimizer.zero_grad()
        model([texts[sample] for sample in step]).backward()
        optimizer.step()
    with torch.no_grad():
        return float(model(held_out))


def _batches(folder: Path, **settings: int) -> Steps:
    dataset = ss.Dataset(folder, with_ids=True, **settings)
    return [[] if "_filler" in batch and batch["_filler"].all() else batch["_id"].tolist() for batch in dataset]


def _in_steps(ids: np.ndarray) -> Steps:
    return [ids[first : first + BATCHES * ROWS].tolist() for first in range(0, len(ids), BATCHES * ROWS)]


def _accumulated(folder: Path, order: int, seed: int) -> Steps:
    batches = _batches(folder, batch_size=ROWS, bucket=True, order=order, seed=seed)
    return [np.concatenate(batches[first : first + BATCHES]).tolist() for first in range(0, len(batches), BATCHES)]


def _on_ranks(folder: Path, budget: int, order: int, seed: int) -> Steps:
    settings = {"max_tokens": budget, "world_size": BATCHES, "order": order, "seed": seed}
    ranks = [_batches(folder, rank=rank, **settings) for rank in range(BATCHES)]
    return [[sample for batch in step for sample in batch] for step in zip(*ranks, strict=True)]


def _budget_for(folder: Path, steps: int) -> int:
    """The budget under which the ranks take about this many steps."""
    budget = 4 * _CONTEXT
    for _ in range(4):
        budget = budget * len(ss.Dataset(folder, max_tokens=budget, rank=0, world_size=BATCHES)) // steps
    return budget


def training_table(corpora: Path, files: Files) -> str:
    torch.set_num_threads(1)
    texts, folder = _texts(corpora), files.root / "corpora"
    held_out = texts[::_HELD_OUT]
    del texts[::_HELD_OUT]
    with ss.Writer(folder, mode="overwrite") as writer:
        for text in texts:
            writer.write({"tokens": text[1:].numpy()})
    budget = _budget_for(folder, len(texts) // (BATCHES * ROWS))
    ranks, accumulated = f"{BATCHES} ranks, `max_tokens={budget}`", f"accumulated, `batch_size={ROWS}, bucket=True`"
    epochs: dict[str, Callable[[int], Steps]] = {
        "full shuffle": lambda seed: _in_steps(np.random.default_rng(seed).permutation(len(texts))),
        "another full shuffle": lambda seed: _in_steps(np.random.default_rng(SEEDS + seed).permutation(len(texts))),
        **{f"order {order}, {ranks}": partial(_on_ranks, folder, budget, order) for order in (1, 2)},
        **{f"order {order}, {accumulated}": partial(_accumulated, folder, order) for order in (1, 2)},
        "stored order": lambda _: _in_steps(np.arange(len(texts))),
    }
    rows, losses = [], {}
    for title, epoch in epochs.items():
        runs = [epoch(seed) for seed in range(SEEDS)]
        losses[title] = np.array([_held_out_loss(run, texts, held_out, seed) for seed, run in enumerate(runs)])
        print(f"{title}: {losses[title]} after {time.process_time():.0f} s of CPU", file=sys.stderr)
        above = losses[title] - losses["full shuffle"]
        each = ", ".join(f"{one:+.3f}" for one in above)
        cells = ["-", "-"] if title == "full shuffle" else [f"{above.mean():+.3f}", each]
        spread = f"{losses[title].min():.3f} to {losses[title].max():.3f}"
        rows.append([title, str(len(runs[0])), f"{losses[title].mean():.3f}", spread, *cells])
    header = ["order", "steps", "mean loss", "range", "above a full shuffle", "the same for each seed"]
    caption = f"Held-out loss in nats a byte, after one epoch of {len(texts):,} texts. Seeds: {SEEDS}."
    return f"{caption}\n\n{markdown_table(header, rows)}"
