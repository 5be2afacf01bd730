"""How the core notices a training framework, and the few private names of torch that it uses.

Frameworks wrap or rebuild a loader without telling it, and some then split, cut or rewind its data. Programs do that
without importing `streamshard.integrations`, and the call stack is the only sign of it. So at a few moments of an
iteration the core asks `find_hook` whether a framework is calling, and its file in `integrations/` then acts.

No other file of the core names a framework, reads a frame or uses a private name of torch.
tests/training/test_frameworks.py fails when a name that is used here moves.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_FABRIC_ITSELF = ("lightning.fabric.fabric", "lightning_fabric.fabric")
_TORCHDATA = ("torchdata.stateful_dataloader.stateful_dataloader", "torchdata.stateful_dataloader.worker")
_ACCELERATE = ("accelerate.data_loader",)
_ACCELERATOR = ("accelerate.accelerator",)
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_LIGHTNING_EVALUATION = ("lightning.pytorch.loops.evaluation_loop", "pytorch_lightning.loops.evaluation_loop")
_LIGHTNING_LOOPS = (*_LIGHTNING, *_LIGHTNING_EVALUATION)

# For each moment, the files of integrations/ that have a function of its name, and the modules whose calls they take.
_HOOKS: dict[str, dict[str, tuple[str, ...]]] = {
    "on_prepare": {"accelerate": _ACCELERATOR},
    "on_dataset_use": {"accelerate": _ACCELERATE},
    "on_dataset_iter": {"lightning_hooks": _LIGHTNING_LOOPS},
    "on_loader_iter": {"lightning_hooks": _LIGHTNING},
    "on_sampler_read": {"fabric_hooks": _FABRIC_ITSELF},
    "on_set_epoch": {"fabric_hooks": _FABRIC, "lightning_hooks": _LIGHTNING_LOOPS},
}

WHEN_RANKS_ARE_KNOWN = "after fabric.launch() or Accelerator(), or in Lightning's train_dataloader()"
USE_OUR_TRAINER = "With the Hugging Face Trainer, use streamshard.integrations.transformers.Trainer."
WORKERS_KEEP_THEIR_LAYOUT = (
    "A StatefulDataLoader with workers cannot resume with another world size, batch size, budget, buffer size, view "
    "or recipe. Restore them, or train with streamshard.Loader, which can."
)


def find_hook(moment: str) -> Callable[..., Any] | None:
    """What the calling framework's integration does at this moment, or None if no framework is calling.

    The function is already given its first argument, the framework's innermost frame.
    """
    for integration, modules in _HOOKS[moment].items():
        if frame := _called_from(modules):
            module = importlib.import_module(f"streamshard.integrations.{integration}")
            return functools.partial(getattr(module, moment), frame)
    return None


def _called_from(modules: tuple[str, ...]) -> FrameType | None:
    """The innermost frame on the call stack that belongs to one of these modules."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame


def already_prepared(loader_class: type[T]) -> type[T]:
    """Makes accelerator.prepare adopt such a loader and not rebuild it, and save_state and load_state include it."""
    marked: Any = loader_class
    marked._is_accelerate_prepared = property(_is_prepared, lambda loader, value: None)
    marked.use_stateful_dataloader = True
    return loader_class


def _is_prepared(loader: Any) -> bool:
    """Returns True, after running the hook for `accelerator.prepare` if that is the caller."""
    if hook := find_hook("on_prepare"):
        hook(loader)
    return True


def state_comes_late() -> bool:
    """Whether the state being loaded was held back until `iter()`, past a `set_epoch`, as StatefulDataLoader does."""
    return bool(_called_from(_TORCHDATA))


def misuse_of_dataset(batched: bool) -> str | None:
    """What is wrong with the code that called `iter()` on a Dataset, if anything. Only `__iter__` may ask."""
    from torch.utils.data import default_collate

    caller = sys._getframe(2)
    # This is a DataLoader's fetcher, and nothing else shows that it will batch our batches again.
    if batched and caller.f_locals.get("auto_collation") and caller.f_locals.get("collate_fn") is default_collate:
        return (
            "This Dataset yields whole batches, and the DataLoader would batch them again. "
            "Use DataLoader(dataset, batch_size=None), or streamshard.Loader."
        )
    hook = find_hook("on_dataset_iter")
    return hook(caller) if hook else None


@contextlib.contextmanager
def at_cuda_start(cuda: Any, seed: Callable[[], None]) -> Iterator[None]:
    """If `torch.cuda` starts meanwhile, `seed` is called then, after the program's own seeds have taken effect.

    torch keeps only the latest seed for that moment, so seeding in the public way would lose the program's.
    """
    waiting = cuda._lazy_seed_tracker

    def seed_last() -> None:
        """Applies the seeds that the program has queued, and then ours."""
        for programs_own, _ in filter(None, waiting.get_calls()):
            programs_own()
        seed()

    cuda._lazy_seed_tracker = type(waiting)()
    try:
        cuda._lazy_seed_tracker.queue_seed_all(seed_last, [])
        yield
    finally:
        cuda._lazy_seed_tracker = waiting


def workers_are_alive(iterator: Any) -> bool:
    """Whether all worker processes of a DataLoader's iterator still run."""
    return all(worker.is_alive() for worker in iterator._workers)


def stop_workers(iterator: Any) -> None:
    """Ends the workers of a DataLoader's iterator now. torch waits until nothing refers to it, not even a traceback."""
    iterator._shutdown_workers()


def default_store() -> Any:
    """The key-value store of the default process group."""
    return sys.modules["torch"].distributed.distributed_c10d._get_default_store()


def start_ray_on_loopback(ray: Any) -> None:
    """Starts a Ray cluster that only this machine reaches. Once imported, Ray has no public way to do so."""
    # Without these two, Ray replaces 127.0.0.1 with an address that other machines can reach.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
