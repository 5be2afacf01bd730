"""All that the core knows of the insides of torch and of training frameworks.

Frameworks wrap or rebuild a loader without telling it, and some then split, cut or rewind its data. Programs do that
without importing `streamshard.integrations`, and the call stack is the only sign of it. It is read a few times a pass,
and an integration is imported only once its framework is running. No other file of the core names a framework, reads a
frame or uses another library's private name, and tests/training/test_frameworks.py fails when a name used here moves.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

from streamshard.errors import SettingsError

T = TypeVar("T")
_FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
_FABRIC_ITSELF = ("lightning.fabric.fabric", "lightning_fabric.fabric")
_TORCHDATA = ("torchdata.stateful_dataloader.stateful_dataloader", "torchdata.stateful_dataloader.worker")
_ACCELERATE = ("accelerate.data_loader",)
_ACCELERATOR = ("accelerate.accelerator",)
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_LIGHTNING_EVALUATION = ("lightning.pytorch.loops.evaluation_loop", "pytorch_lightning.loops.evaluation_loop")

WHEN_RANKS_ARE_KNOWN = "after fabric.launch() or Accelerator(), or in Lightning's train_dataloader()"
USE_OUR_TRAINER = "With the Hugging Face Trainer, use streamshard.integrations.transformers.Trainer."
WORKERS_KEEP_THEIR_LAYOUT = (
    "A StatefulDataLoader with workers cannot resume with another world size, batch size, budget, buffer size or "
    "recipe. Restore them, or train with streamshard.Loader, which can."
)


def _called_from(modules: tuple[str, ...]) -> FrameType | None:
    """The innermost frame on the call stack that belongs to one of these modules."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame


def already_prepared(loader_class: type[T]) -> type[T]:
    """Makes accelerator.prepare adopt such a loader and not rebuild it, and save_state and load_state include it."""
    prepared = property(_adopt_by_accelerator, lambda loader, value: None)
    for name, value in {"_is_accelerate_prepared": prepared, "use_stateful_dataloader": True}.items():
        setattr(loader_class, name, value)
    return loader_class


def _adopt_by_accelerator(loader: Any) -> bool:
    """Asking whether a loader is prepared is all that accelerator.prepare does with one that is."""
    if frame := _called_from(_ACCELERATOR):
        from streamshard.integrations.accelerate import adopt

        adopt(frame.f_locals["self"], loader)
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
    as_loader = caller.f_globals.get("__name__", "").endswith(".utilities.combined_loader")
    if as_loader and _called_from(_LIGHTNING) and not _called_from(_LIGHTNING_EVALUATION):
        return "Lightning would train on a bare Dataset's first epoch again and again. Use streamshard.Loader(dataset)."
    return None


def refuse_second_split() -> None:
    """Raises if Accelerate is driving a Dataset, whose data is one rank's already."""
    if _called_from(_ACCELERATE):
        raise SettingsError(
            "Accelerate has wrapped a streamshard Dataset, and would split, batch or skip its data a second time. "
            "Give accelerator.prepare a streamshard.Loader, and use loader.seek in place of skip_first_batches. "
            f"{USE_OUR_TRAINER} To leave the batching and splitting to Accelerate, as for an eval_dataset, make the "
            "Dataset with world_size=1 and no batch_size."
        )


@contextlib.contextmanager
def at_cuda_start(cuda: Any, seed: Callable[[], None]) -> Iterator[None]:
    """If `torch.cuda` starts meanwhile, `seed` is called then, after the program's own seeds have taken effect.

    torch keeps only the latest seed for that moment, so seeding in the public way would lose the program's.
    """
    if (waiting := getattr(cuda, "_lazy_seed_tracker", None)) is None:
        yield
        return

    def seed_last() -> None:
        for programs_own, _ in filter(None, waiting.get_calls()):
            programs_own()
        seed()

    cuda._lazy_seed_tracker = type(waiting)()
    try:
        cuda._lazy_seed_tracker.queue_seed_all(seed_last, [])
        yield
    finally:
        cuda._lazy_seed_tracker = waiting


def announce_sampler(loader: Any) -> None:
    """Gives a Loader its rank under tensor parallelism. Reading its sampler is all that Fabric does to set one up."""
    frame = _called_from(_FABRIC_ITSELF)
    if not (frame and frame.f_code.co_name == "_requires_distributed_sampler"):
        return
    from streamshard.integrations.checks import place_by_strategy

    fabric = frame.f_locals["self"]
    if fabric.strategy.distributed_sampler_kwargs["num_replicas"] < fabric.world_size:
        place_by_strategy(loader.dataset, fabric.strategy, fabric.world_size)


def announce_epoch(loader: Any, epoch: int) -> None:
    """Does to a Loader what the caller of `loader.sampler.set_epoch(epoch)` means by it."""
    if _called_from(_FABRIC):
        return  # Fabric passes the number of passes that this process has made, which would undo a resume.
    if frame := _called_from((*_LIGHTNING, *_LIGHTNING_EVALUATION)):
        _refuse_split_among_peers(frame.f_locals["self"].trainer, loader.dataset)
    if (frame := _called_from(_LIGHTNING)) and frame.f_code.co_name == "on_advance_start":
        _follow_lightning(frame.f_locals["self"], loader, epoch)
    else:
        loader.set_epoch(epoch)


def announce_pass(loader: Any) -> None:
    """Has Lightning resume a recipe in the middle of its one epoch, even if it had counted that epoch as done."""
    frame = _called_from(_LIGHTNING) if loader.dataset.recipe else None
    if not (frame and frame.f_code.co_name == "setup_data" and (loop := frame.f_locals["self"]).is_resuming):
        return
    _load_state_left_out(loop, loader)
    if loader.step < len(loader) and _sets_the_epoch(loop.trainer, loader):
        batches = loop.epoch_loop.batch_progress
        if batches.is_last_batch or loop.epoch_progress.current.processed:
            loop.epoch_progress.reset()
            batches.is_last_batch, loop.epoch_loop.restarting = False, True
        # With virtual ranks, another world size counts the same position in other steps.
        batches.current.increment_by(loader.step - batches.current.ready)


def _load_state_left_out(loop: Any, loader: Any) -> None:
    """Lightning loads no loader's state from an epoch's end, nor if estimated_stepping_batches had set them up."""
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    for each, state in zip(stateful, loop._combined_loader_states_to_load, strict=False):
        if getattr(each, "sampler", None) is loader.sampler:
            loader.load_state_dict(state)


def _sets_the_epoch(trainer: Any, loader: object) -> bool:
    """Whether an epoch of Lightning's Trainer is one whole pass over this Loader."""
    limit = trainer.limit_train_batches  # 1 is one batch, and 1.0 is all of them.
    return trainer.train_dataloader is loader and limit == 1.0 and not isinstance(limit, int)


def _follow_lightning(loop: Any, loader: Any, epoch: int) -> None:
    """Puts a Loader where the fit loop of Lightning's Trainer stands as it begins or resumes an epoch."""
    combined, batches = loop._combined_loader, loop.epoch_loop.batch_progress
    resuming = loop.restarting and loop.is_resuming
    if resuming or (loop.is_resuming and loader.dataset.recipe):
        _load_state_left_out(loop, loader)
    if loop.restarted_on_epoch_end:
        # Under max_steps, Lightning would take the next epoch for the finished one, and leave it after a batch at most.
        loop.epoch_progress.increment_completed()
        loop.reset_restart_stage()
        loop.epoch_loop.restarting = False
        loop.epoch_loop.reset_restart_stage()
    midway = resuming and batches.current.ready and not batches.is_last_batch
    if loader.dataset.recipe:
        if loader.step >= len(loader):
            raise StopIteration  # This ends the fit loop, which would go on through empty epochs.
    elif not (midway and loader.epoch > epoch):
        loader.set_epoch(epoch)
        if resuming and batches.is_last_batch:
            loader.seek(0)  # A Loader that was cycled had begun the next epoch's order, but does not go on in it.
    elif combined._mode == "max_size":
        loader.set_epoch(epoch)
        loader.seek(len(loader))  # It had run out, and rests until the longest has too.
    trainer = loop.trainer
    if trainer.train_dataloader is loader:
        if loop.restarting and batches.is_last_batch and not loader.step:
            # Lightning tells that a restored epoch was finished by comparing its count with the next one's length.
            batches.current.increment_by(max(0, trainer.num_training_batches - batches.current.ready))
        _check_settings(trainer, loader)
    _refuse_cut_epoch(trainer, loader, epoch, loader.step, len(loader))


def _check_settings(trainer: Any, loader: Any) -> None:
    """Raises if the training Loader's classes or recipe do not go with the rest of what Lightning was given."""
    from streamshard.integrations.checks import check_classes, check_phase_steps

    if (validation := trainer.fit_loop.epoch_loop.val_loop._combined_loader) is not None:
        check_classes(loader, validation.flattened)
    if trainer.lightning_module.automatic_optimization:  # Otherwise the user's code decides what a step is.
        group = trainer.accumulate_grad_batches
        left = math.ceil(len(loader) / group) - loader.step // group
        check_phase_steps(loader, group, trainer.max_steps, trainer.global_step + left)


def _refuse_split_among_peers(trainer: Any, dataset: Any) -> None:
    """Lightning has counted a Loader's steps before it announces an epoch, so it is too late to change its rank."""
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    if replicas < trainer.world_size and dataset.world_size > replicas:
        raise SettingsError(
            f"This Dataset is split among {dataset.world_size} ranks, but Lightning's data-parallel size is "
            f"{replicas}, and processes that hold one model between them need the same batches. Use "
            "streamshard.integrations.lightning.DataModule, or give the Dataset mesh=trainer.strategy.device_mesh."
        )


def _refuse_cut_epoch(trainer: Any, loader: object, epoch: int, step: int, length: int) -> None:
    """Lightning's Trainer counts a loader's steps once, but an elastic resume or a sampled view changes the count."""
    if not _sets_the_epoch(trainer, loader):
        return
    loop, counted = trainer.fit_loop.epoch_loop, trainer.num_training_batches
    done = loop.batch_progress.current.ready
    # A checkpoint from an epoch's last batch is taken for one from its middle if the next epoch is longer.
    skipped = getattr(loop, "restarted_on_train_batch_end", False) and not step and 0 < done < counted
    if skipped or counted < length:
        raise SettingsError(
            f"Epoch {epoch} has {length:,} steps, but Lightning expects {done if skipped else counted:,} and would "
            "leave batches out. Use streamshard.integrations.lightning.DataModule, which counts each epoch anew."
        )


def workers_are_alive(iterator: Any) -> bool:
    """Whether all worker processes of a DataLoader's iterator still run."""
    return all(worker.is_alive() for worker in iterator._workers)


def stop_workers(iterator: Any) -> None:
    """Ends the workers of a DataLoader's iterator now. torch waits until nothing refers to it, not even a traceback."""
    iterator._shutdown_workers()


def start_ray_on_loopback(ray: Any) -> None:
    """Starts a Ray cluster that only this machine reaches. Once imported, Ray has no public way to do so."""
    # Without these two, Ray replaces 127.0.0.1 with an address that other machines can reach.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    ray._private.ray_constants.ENABLE_RAY_CLUSTER = False
    ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1")
