"""What keeps a Loader in step with the loops of Lightning's Trainer. `frameworks.find_hook` calls the `on_` functions.

This file imports no Lightning, so it serves both the `lightning` and the `pytorch_lightning` package.
"""

from __future__ import annotations

import math
from types import FrameType
from typing import Any

from streamshard.errors import SettingsError
from streamshard.integrations.checks import check_classes, check_phase_steps
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader


def on_dataset_iter(frame: FrameType, caller: FrameType) -> str | None:
    """What is wrong if the `caller` of `iter()` takes a bare Dataset for the training loader."""
    if _module_of(frame).endswith(".fit_loop") and _module_of(caller).endswith(".utilities.combined_loader"):
        return "Lightning would train on a bare Dataset's first epoch again and again. Use streamshard.Loader(dataset)."
    return None


def on_set_epoch(frame: FrameType, loader: Loader, epoch: int) -> None:
    """Does to a Loader what Lightning means by `loader.sampler.set_epoch(epoch)`."""
    loop = frame.f_locals["self"]
    _refuse_split_among_peers(loop.trainer, loader.dataset)
    if frame.f_code.co_name == "on_advance_start":
        _follow_fit_loop(loop, loader, epoch)
    else:
        loader.set_epoch(epoch)


def on_loader_iter(frame: FrameType, loader: Loader) -> None:
    """Has Lightning resume a recipe in the middle of its one epoch, even if it had counted that epoch as done."""
    if not loader.dataset.recipe or frame.f_code.co_name != "setup_data":
        return
    loop = frame.f_locals["self"]
    if not loop.is_resuming:
        return
    _load_state_left_out(loop, loader)
    if loader.step < len(loader) and _sets_the_epoch(loop.trainer, loader):
        batches = loop.epoch_loop.batch_progress
        if batches.is_last_batch or loop.epoch_progress.current.processed:
            loop.epoch_progress.reset()
            batches.is_last_batch = False
            loop.epoch_loop.restarting = True
        # With virtual ranks, another world size counts the same position in other steps.
        batches.current.increment_by(loader.step - batches.current.ready)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _load_state_left_out(loop: Any, loader: Loader) -> None:
    """Loads this Loader's state from Lightning's checkpoint.

    Lightning loads no loader's state from an epoch's end, nor if estimated_stepping_batches had set them up.
    """
    stateful = [each for each in loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    for each, state in zip(stateful, loop._combined_loader_states_to_load, strict=False):
        if getattr(each, "sampler", None) is loader.sampler:
            loader.load_state_dict(state)


def _sets_the_epoch(trainer: Any, loader: Loader) -> bool:
    """Whether an epoch of Lightning's Trainer is one whole iteration over this Loader."""
    limit = trainer.limit_train_batches  # 1 is one batch, and 1.0 is all of them.
    return trainer.train_dataloader is loader and limit == 1.0 and not isinstance(limit, int)


def _follow_fit_loop(loop: Any, loader: Loader, epoch: int) -> None:
    """Puts a Loader where the fit loop of Lightning's Trainer stands as it begins or resumes an epoch."""
    batches = loop.epoch_loop.batch_progress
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
    elif loop._combined_loader._mode == "max_size":
        loader.set_epoch(epoch)
        loader.seek(len(loader))  # It had run out, and rests until the longest has too.
    trainer = loop.trainer
    if trainer.train_dataloader is loader:
        if loop.restarting and batches.is_last_batch and not loader.step:
            # Lightning tells that a restored epoch was finished by comparing its count with the next one's length.
            batches.current.increment_by(max(0, trainer.num_training_batches - batches.current.ready))
        _check_settings(trainer, loader)
    _refuse_cut_epoch(trainer, loader, epoch)


def _check_settings(trainer: Any, loader: Loader) -> None:
    """Raises if the training Loader's classes or recipe do not go with the rest of what Lightning was given."""
    if (validation := trainer.fit_loop.epoch_loop.val_loop._combined_loader) is not None:
        check_classes(loader, validation.flattened)
    if trainer.lightning_module.automatic_optimization:  # Otherwise the user's code decides what a step is.
        accumulation = trainer.accumulate_grad_batches
        left = math.ceil(len(loader) / accumulation) - loader.step // accumulation
        check_phase_steps(loader, accumulation, trainer.max_steps, trainer.global_step + left)


def _refuse_split_among_peers(trainer: Any, dataset: Dataset) -> None:
    """Raises if processes that hold one model between them would read different batches.

    Lightning has counted a Loader's steps before it announces an epoch, so it is too late to change its rank.
    """
    replicas = (trainer.distributed_sampler_kwargs or {}).get("num_replicas", 1)
    if replicas < trainer.world_size and dataset.world_size > replicas:
        raise SettingsError(
            f"This Dataset is split among {dataset.world_size} ranks, but Lightning's data-parallel size is "
            f"{replicas}, and processes that hold one model between them need the same batches. Use "
            "streamshard.integrations.lightning.DataModule, or give the Dataset mesh=trainer.strategy.device_mesh."
        )


def _refuse_cut_epoch(trainer: Any, loader: Loader, epoch: int) -> None:
    """Raises if Lightning would end this epoch before its last batch.

    Lightning's Trainer counts a loader's steps once, but an elastic resume or a sampled view changes the count.
    """
    if not _sets_the_epoch(trainer, loader):
        return
    loop = trainer.fit_loop.epoch_loop
    length = len(loader)
    counted = trainer.num_training_batches
    done = loop.batch_progress.current.ready
    # A checkpoint from an epoch's last batch is taken for one from its middle if the next epoch is longer.
    skipped = loop.restarted_on_train_batch_end and not loader.step and 0 < done < counted
    if skipped or counted < length:
        raise SettingsError(
            f"Epoch {epoch} has {length:,} steps, but Lightning expects {done if skipped else counted:,} and would "
            "leave batches out. Use streamshard.integrations.lightning.DataModule, which counts each epoch anew."
        )
