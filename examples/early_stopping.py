"""One rank decides to stop and none hangs. Validation counts every sample once, so all ranks get the same metric.

torchrun --nproc-per-node 2 examples/early_stopping.py
"""

import json
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imported it later, it would keep gloo's threads alive, and the exit could abort.
from torch import nn

import streamshard as ss

MOST_EPOCHS = 100


def write(url: str) -> None:
    torch.manual_seed(0)
    for name, count in {"train": 400, "validation": 103}.items():
        with ss.Writer(f"{url}/{name}") as writer:
            for x in torch.randn(count, 8):
                writer.write({"x": x, "y": x[:1] - x[1:2] + torch.randn(1) / 2})


@torch.no_grad()
def validate(model: nn.Module, url: str, **ranks: int) -> tuple[float, int]:
    """The summed loss and the count of this rank's samples. "uneven" never repeats a sample to fill a step."""
    loader = ss.Loader(ss.Dataset(url, batch_size=10, shuffle=False, tail="uneven", **ranks))
    losses = [loss for batch in loader for loss in (model(batch["x"]) - batch["y"]).square().flatten().tolist()]
    return sum(losses), len(losses)


def main(url: str) -> None:
    loader = ss.Loader(ss.Dataset(f"{url}/train", batch_size=20))
    ss.distributed.check_agreement(loader)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    best = float("inf")
    while loader.epoch < MOST_EPOCHS:
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch["x"]), batch["y"]).backward()
            optimizer.step()

        # The bare module, since ranks may differ by a step here, and DDP's forward can be a collective.
        totals = torch.tensor(validate(model.module, f"{url}/validation"), dtype=torch.float64)
        dist.all_reduce(totals)
        metric = (totals[0] / totals[1]).item()

        # Only rank 0 decides, as it would for a time limit or a signal. A bare `break` would leave the others waiting.
        wants_to_stop = dist.get_rank() == 0 and metric > best - 1e-3
        best = min(best, metric)
        if ss.distributed.should_stop(wants_to_stop):
            break

    total, count = validate(model.module, f"{url}/validation", rank=0, world_size=1)
    report = {"epochs": loader.epoch, "asked to stop": wants_to_stop, "validated": int(totals[1]), "metric": metric}
    print(json.dumps(report | {"metric in one process": total / count}), flush=True)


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
