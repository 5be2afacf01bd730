"""A fast and a slow GPU split each step 60/40, and get the gradient that one process would on the whole batch.

torchrun --nproc-per-node 2 examples/uneven_ranks.py
"""

import copy
import json
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.nn  # If DDP imported it later, it would keep gloo's threads alive, and the exit could abort.
from torch import nn
from torch.utils.data import default_collate

import streamshard as ss


def write(url: str) -> None:
    torch.manual_seed(0)
    with ss.Writer(url) as writer:
        for x in torch.randn(1030, 8):
            writer.write({"x": x, "y": x[:1] * x[1:2] + x[2:3]})


def main(url: str) -> None:
    dataset = ss.Dataset(url, batch_size=[60, 40], with_ids=True)
    loader = ss.Loader(dataset)
    ss.distributed.check_agreement(loader)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    sizes, seen, error = [], set(), 0.0
    for batch in loader:
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(batch["x"]), batch["y"])
        (loss * ss.distributed.loss_scale(len(batch["x"]))).backward()

        # Only to show the result: the same step in one process, on both ranks' samples.
        ids = [None, None]
        dist.all_gather_object(ids, batch["_id"].tolist())
        whole, alone = default_collate(dataset.source.take(ids[0] + ids[1])), copy.deepcopy(model.module)
        alone.zero_grad()
        nn.functional.mse_loss(alone(whole["x"]), whole["y"]).backward()
        error = max(error, (alone.weight.grad - model.module.weight.grad).abs().max().item())
        sizes.append(len(batch["x"]))
        seen.update(*ids)

        optimizer.step()
    print(json.dumps({"batch sizes": sizes, "distinct samples": len(seen), "gradient error": error}), flush=True)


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
