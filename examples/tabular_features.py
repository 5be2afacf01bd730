"""Protobuf files of 153 float features, with no hand-written IterableDataset: a len(), statistics and a shuffle.

pip install 'streamshard[proto]'
torchrun --nproc-per-node 2 examples/tabular_features.py
"""

import json
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imported it later, it would keep gloo's threads alive, and the exit could abort.
from torch import nn

import streamshard as ss

FILES, SAMPLES, FEATURES = 2, 4000, 153
PROTO = Path(__file__).resolve().with_suffix(".proto")


def write_protobuf(folder: Path) -> None:
    """Stands in for your files: features of very different scales, with the examples sorted by their target."""
    random = np.random.default_rng(0)
    plain = random.standard_normal((SAMPLES, FEATURES))
    plain = plain[plain[:, 0].argsort()]
    x = (plain + random.uniform(-50, 50, FEATURES)) * np.logspace(-3, 4, FEATURES)
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", f"-I{PROTO.parent}", f"--python_out={folder}", PROTO], check=True
    )
    examples = runpy.run_path(str(folder / "tabular_features_pb2.py"))["Examples"]
    for number, rows in enumerate(np.split(np.arange(SAMPLES), FILES)):
        message = examples(examples=[{"x": x[row].tolist(), "y": plain[row, 0]} for row in rows])
        (folder / f"part-{number}.pb").write_bytes(message.SerializeToString())


def convert(folder: Path, url: str) -> None:
    # streamshard convert '*.pb' -o URL --proto tabular_features.proto --message Examples --records examples
    ss.convert(folder / "*.pb", url, proto=PROTO, message="Examples", records="examples")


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
        urls = [f"{folder}/dataset"]
        if dist.get_rank() == 0:
            write_protobuf(Path(folder))
            convert(Path(folder), urls[0])
        dist.broadcast_object_list(urls)
        main(urls[0])
        dist.barrier()
    dist.destroy_process_group()
