"""153 float features with no hand-written IterableDataset: a len(), stored statistics and a new order each epoch.

torchrun --nproc-per-node 2 examples/tabular_features.py
"""

import json
import tempfile

import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import nn

import streamshard as ss

SAMPLES, FEATURES = 4000, 153


def write(url: str) -> None:
    """Features of very different scales, with the samples sorted by their target."""
    random = np.random.default_rng(0)
    plain = random.standard_normal((SAMPLES, FEATURES))
    plain = plain[plain[:, 0].argsort()]
    x = ((plain + random.uniform(-50, 50, FEATURES)) * np.logspace(-3, 4, FEATURES)).astype(np.float32)
    columns = {"x": pa.FixedSizeListArray.from_arrays(x.ravel(), FEATURES), "y": plain[:, 0].astype(np.float32)}
    with ss.Writer(url) as writer:
        writer.write_table(pa.table(columns))


def main(url: str) -> None:
    source = ss.open(url)
    dataset = ss.Dataset(source, batch_size=64, transform=ss.transforms.normalize(source.stats, "x"), with_ids=True)
    loader = ss.Loader(dataset, num_workers=2)
    ss.distributed.check_agreement(loader)
    model = nn.parallel.DistributedDataParallel(nn.Linear(FEATURES, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    while loader.epoch < 2:
        length, batches = len(loader), []  # The length is known beforehand, so tqdm(loader) shows a bar.
        for batch in loader:
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(batch["x"]).squeeze(1), batch["y"])
            loss.backward()
            optimizer.step()
            batches.append(batch)

        # Only to show the result: what all the ranks got in this epoch.
        by_rank = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, batches)
        x, ids = (torch.cat([batch[name] for each in by_rank for batch in each]) for name in ("x", "_id"))
        report = {
            "len": length,
            "steps": len(batches),
            "shape": list(x.shape),
            "distinct samples": len(ids.unique()),
            "first ids": batches[0]["_id"][:8].tolist(),
            "mean error": x.mean(0).abs().max().item(),
            "std error": (x.std(0, correction=0) - 1).abs().max().item(),
            "loss": loss.item(),
        }
        print(json.dumps(report), flush=True)


if __name__ == "__main__":
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as folder:
        # All ranks are on one machine here, so they can read the folder that rank 0 writes.
        urls = [folder]
        if dist.get_rank() == 0:
            write(folder)
        dist.broadcast_object_list(urls)
        main(urls[0])
        dist.barrier()
    dist.destroy_process_group()
