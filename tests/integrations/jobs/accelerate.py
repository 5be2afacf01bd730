import torch
from accelerate import Accelerator, DataLoaderConfiguration, ParallelismConfig
from torch.utils.data import DataLoader

import streamshard as ss
from streamshard.integrations.accelerate import prepare
from tests.integrations.jobs import dataset, epochs, made_early, refusal, tensor_parallel, whole_epoch

WAYS = {"integration": prepare, "stock": Accelerator.prepare}


def only_ids(batch):
    return {"id": batch["id"]}


def gathered(accelerator, loader):
    """What gather_for_metrics makes of tensors, of objects and of a count, over an epoch."""
    ids, names, count = [], [], 0
    for batch in loader:
        ids += accelerator.gather_for_metrics({"ids": batch["id"]})["ids"].tolist()
        names += accelerator.gather_for_metrics([str(one) for one in batch["id"].tolist()])
        count += accelerator.gather_for_metrics(torch.tensor(len(batch["id"]))).sum().item()
    return sorted(ids), sorted(map(int, names)), count


def accumulated(folder, wrap):
    """Whether each step of two epochs of three ends a group of two."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader, ends = wrap(accelerator, ss.Loader(dataset(folder, 5, batch_size=1))), []
    for _ in range(2):
        for _ in loader:
            with accelerator.accumulate():
                ends.append(accelerator.sync_gradients)
    return ends


def first(folder):
    results = {"reference": epochs(ss.Loader(dataset(folder, 40, batch_size=2)), 2), "refused": []}
    for way, wrap in WAYS.items():
        accelerator, seen = Accelerator(cpu=True), []
        loader = wrap(accelerator, ss.Loader(dataset(folder, 40, batch_size=2, transform=dict), num_workers=1))
        while loader.epoch < 2:
            for batch in loader:
                seen.append(batch["id"].tolist())
                if len(seen) in (3, 10):
                    accelerator.save_state(folder / f"accelerate-{way}-{len(seen)}")
        results[way] = seen
        for size in (1, 8):
            loader = wrap(accelerator, ss.Loader(dataset(folder, 101, batch_size=size, transform=only_ids)))
            results["gathered", way, size] = gathered(accelerator, loader)
        results["accumulated", way] = accumulated(folder, wrap)
        with tensor_parallel():
            accelerator = Accelerator(cpu=True, parallelism_config=ParallelismConfig(tp_size=2))
            loader = wrap(accelerator, ss.Loader(dataset(folder, 40, batch_size=4)))
            results["peers", way] = epochs(loader, 1), whole_epoch(folder), gathered(accelerator, loader)
    with tensor_parallel():
        accelerator = Accelerator(cpu=True, parallelism_config=ParallelismConfig(tp_size=2))
        accelerator.parallelism_config.cp_size = 2  # Accelerate sets this up only beside FSDP, which needs GPUs.
        packed = ss.Loader(ss.Dataset(folder / "40", batch_size=1, pack=8, transform=ss.transforms.causal_lm()))
        results["packed"] = refusal(lambda: prepare(accelerator, packed))
    for dispatch in (None, False):
        accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=dispatch))
        results["prepared", dispatch] = epochs(accelerator.prepare(ss.Loader(dataset(folder, 400, batch_size=8))), 1)
        for loader in (
            DataLoader(dataset(folder, 400), batch_size=8),
            DataLoader(dataset(folder, 400, batch_size=8), batch_size=None),
        ):
            prepared = accelerator.prepare(loader)
            results["refused"].append(refusal(lambda prepared=prepared: next(iter(prepared))))
        whole = accelerator.prepare(DataLoader(dataset(folder, 400, world_size=1), batch_size=8))
        results["left whole", dispatch] = [batch["id"].tolist() for batch in whole]
    skipping = accelerator.skip_first_batches(accelerator.prepare(ss.Loader(dataset(folder, 40, batch_size=2))), 3)
    results["refused"].append(refusal(lambda: list(skipping)))
    results["early"] = epochs(accelerator.prepare(ss.Loader(made_early(folder))), 2)
    return results


def second(folder):
    results = {}
    for way, wrap in WAYS.items():
        for step in (3, 10):
            accelerator = Accelerator(cpu=True)
            loader = wrap(accelerator, ss.Loader(dataset(folder, 40, batch_size=2)))
            accelerator.load_state(folder / f"accelerate-{way}-{step}")
            ss.distributed.check_agreement(loader)
            results[way, step] = epochs(loader, 2)
    return results
