"""What the ranks run, one module a framework: `first` trains and saves, and `second` resumes in new processes.

Importing a framework takes seconds, so all of them share the same two pairs of processes.
"""

import contextlib
import importlib
import os
from unittest import mock

import streamshard as ss


def run(names, phase, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2", HF_HUB_OFFLINE="1")
    results = {}
    for name in names:
        with mock.patch.dict(os.environ):  # Lightning removes WORLD_SIZE when it ends.
            results[name] = getattr(importlib.import_module(f"{__name__}.{name}"), phase)(folder)
    return results


def dataset(folder, samples, **options):
    return ss.Dataset(ss.open(folder / str(samples)).select("id"), **options)


def epochs(loader, count):
    """The ids of each batch, from where the loader stands to the end of `count` epochs."""
    seen = []
    while loader.epoch < count:
        seen += [batch["id"].tolist() for batch in loader]
    return seen


def refusal(work):
    """The message of the error that `work` raises, or None."""
    try:
        work()
    except ss.StreamshardError as error:
        return str(error)
    return None


def whole_epoch(folder):
    """The batches of a lone data-parallel rank, which tensor-parallel peers must all get."""
    return epochs(ss.Loader(dataset(folder, 40, batch_size=4, world_size=1)), 1)


@contextlib.contextmanager
def tensor_parallel():
    """Accelerate takes a ParallelismConfig only on accelerators, and only for a process's first Accelerator."""
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state()
    with mock.patch("accelerate.Accelerator.multi_device", True):
        yield
    AcceleratorState._reset_state()


def made_early(folder):
    """A Dataset as it is when made before the launcher has set anything."""
    with mock.patch("torch.distributed.is_initialized", return_value=False), mock.patch.dict(os.environ):
        for name in ("RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        return dataset(folder, 40, batch_size=2)
