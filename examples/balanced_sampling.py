"""Class-balanced and arbitrary samplers: one draw for all ranks, new each epoch, and resumable.

torchrun --nproc-per-node 2 examples/balanced_sampling.py
"""

import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Iterable

import torch.distributed as dist
from torch.utils.data import WeightedRandomSampler

import streamshard as ss

LABELS = [0] * 900 + [1] * 200 + [2] * 100


def write(url: str) -> None:
    with ss.Writer(url, index=["label"]) as writer:
        for number, label in enumerate(LABELS):
            writer.write({"x": [number / 100, label], "label": label})


def make_loader(view: ss.Source) -> ss.Loader:
    loader = ss.Loader(ss.Dataset(view, batch_size=20, seed=7, with_ids=True))
    ss.distributed.check_agreement(loader)
    return loader


def drawn(batches: Iterable[dict]) -> list[int]:
    """The ids that all the ranks got."""
    by_rank = [None] * dist.get_world_size()
    dist.all_gather_object(by_rank, [sample for batch in batches for sample in batch["_id"].tolist()])
    return list(itertools.chain(*by_rank))


def main(url: str) -> None:
    source = ss.open(url)
    # Without replacement, so a sample that came twice would show that two ranks had drawn for themselves.
    sampler = WeightedRandomSampler([1 + 4 * label for label in LABELS], num_samples=600, replacement=False)
    for name, view in {"balanced": source.balanced("label"), "sampled": source.sampled(sampler)}.items():
        loader = make_loader(view)
        first = drawn(loader)

        batches = iter(loader)
        drawn(itertools.islice(batches, 5))
        state = loader.state_dict()
        rest = drawn(batches)
        resumed = make_loader(view)
        resumed.load_state_dict(state)
        after_resume = drawn(resumed)

        report = {
            "view": name,
            "samples by class": [sum(LABELS[sample] == label for sample in first) for label in range(3)],
            "most repeats by class": [max(Counter(s for s in first if LABELS[s] == n).values()) for n in range(3)],
            "new in the second epoch": len(set(rest) - set(first)),
            "resume is exact": after_resume == rest,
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
