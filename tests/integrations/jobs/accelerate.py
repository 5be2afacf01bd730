from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import streamshard as ss
from streamshard.integrations.accelerate import prepare
from tests.integrations.jobs import dataset, epochs, made_early, refusal

WAYS = {"integration": prepare, "stock": Accelerator.prepare}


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
    results["early"] = refusal(lambda: list(accelerator.prepare(ss.Loader(made_early(folder)))))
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
