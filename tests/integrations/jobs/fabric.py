from lightning.fabric import Fabric
from lightning.fabric.strategies import ModelParallelStrategy
from torch.utils.data import DataLoader

import streamshard as ss
from streamshard.integrations.fabric import setup
from tests.integrations.jobs import dataset, epochs, made_early, refusal, whole_epoch

WAYS = {"integration": setup, "stock": Fabric.setup_dataloaders}


def launch():
    fabric = Fabric(accelerator="cpu", strategy="ddp", devices=2)
    fabric.launch()
    return fabric


def first(folder):
    fabric = launch()
    results = {"reference": epochs(ss.Loader(dataset(folder, 40, batch_size=2)), 3)}
    for way, wrap in WAYS.items():
        loader, seen = wrap(fabric, ss.Loader(dataset(folder, 40, batch_size=2))), []
        for _ in range(3):
            for batch in loader:
                seen.append(batch["id"].tolist())
                if len(seen) in (10, 13):
                    fabric.save(folder / f"fabric-{way}-{len(seen)}", {"data": loader})
        results[way] = seen
    early = made_early(folder)
    loaders = [ss.Loader(early), DataLoader(early, batch_size=None), DataLoader(early, batch_size=None, num_workers=1)]
    loaders.append(DataLoader(early, batch_size=None, num_workers=1, multiprocessing_context="spawn"))
    results["early"] = [refusal(lambda each=each: list(fabric.setup_dataloaders(each))) for each in loaders]
    results["whole"] = epochs(ss.Loader(dataset(folder, 40, batch_size=2, world_size=1)), 1)
    results["placed"] = epochs(setup(fabric, ss.Loader(made_early(folder))), 3)
    strategy = ModelParallelStrategy(lambda model, _: model, data_parallel_size=1, tensor_parallel_size=2)
    peers = Fabric(accelerator="cpu", strategy=strategy, devices=2)
    peers.launch()
    for way, wrap in WAYS.items():
        loader = wrap(peers, ss.Loader(dataset(folder, 40, batch_size=4)))
        results["peers", way] = [batch["id"].tolist() for batch in loader], whole_epoch(folder)
    split = dataset(folder, 40, batch_size=4, rank=peers.global_rank, world_size=2)
    results["split peers"] = refusal(lambda: setup(peers, ss.Loader(split)))
    return results


def second(folder):
    fabric, results = launch(), {}
    for way, wrap in WAYS.items():
        for step in (10, 13):
            loader = wrap(fabric, ss.Loader(dataset(folder, 40, batch_size=2)))
            fabric.load(folder / f"fabric-{way}-{step}", {"data": loader})
            results[way, step] = [batch["id"].tolist() for _ in range(2) for batch in loader]
    return results
