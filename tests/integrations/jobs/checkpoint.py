import torch.distributed.checkpoint as dcp

import streamshard as ss
from tests.integrations.jobs import dataset, epochs


def first(folder):
    loader, seen = ss.Loader(dataset(folder, 40, batch_size=2)), []
    while loader.epoch < 2:
        for batch in loader:
            seen.append(batch["id"].tolist())
            if len(seen) in (3, 10):
                dcp.save({"data": loader}, checkpoint_id=folder / f"dcp-{len(seen)}")
    return seen


def second(folder):
    def resumed(step, batch_size=2):
        loader = ss.Loader(dataset(folder, 40, batch_size=batch_size))
        dcp.load({"data": loader}, checkpoint_id=folder / f"dcp-{step}")
        return loader

    return {3: epochs(resumed(3), 2), 10: epochs(resumed(10), 2), "elastic": epochs(resumed(3, batch_size=7), 1)}
