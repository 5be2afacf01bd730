"""Noticing which framework is driving a Dataset or Loader.

Frameworks wrap or rebuild a loader without telling it, and some then split, cut or rewind its data. The call stack is
the only sign of that. It is read a few times a pass, and no framework is imported.
"""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from torch.utils.data import default_collate

from streamshard.errors import SettingsError

FABRIC = ("lightning.fabric.wrappers", "lightning_fabric.wrappers")
TORCHDATA = ("torchdata.stateful_dataloader.stateful_dataloader", "torchdata.stateful_dataloader.worker")
_ACCELERATE = ("accelerate.data_loader",)
_LIGHTNING = ("lightning.pytorch.loops.fit_loop", "pytorch_lightning.loops.fit_loop")
_LIGHTNING_EVALUATION = ("lightning.pytorch.loops.evaluation_loop", "pytorch_lightning.loops.evaluation_loop")


def called_from(modules: tuple[str, ...]) -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") not in modules:
        frame = frame.f_back
    return frame


def misuse_by(caller: FrameType, batched: bool) -> str | None:
    """What is wrong with the code that called `iter()` on a Dataset, if anything."""
    # This is a DataLoader's fetcher, and nothing else shows that it will batch our batches again.
    if batched and caller.f_locals.get("auto_collation") and caller.f_locals.get("collate_fn") is default_collate:
        return (
            "This Dataset yields whole batches, and the DataLoader would batch them again. "
            "Use DataLoader(dataset, batch_size=None), or streamshard.Loader."
        )
    as_loader = caller.f_globals.get("__name__", "").endswith(".utilities.combined_loader")
    if as_loader and called_from(_LIGHTNING) and not called_from(_LIGHTNING_EVALUATION):
        return "Lightning would train on a bare Dataset's first epoch again and again. Use streamshard.Loader(dataset)."
    return None


def refuse_second_split() -> None:
    if called_from(_ACCELERATE):
        raise SettingsError(
            "Accelerate has wrapped a streamshard Dataset, and would split, batch or skip its data a second time. "
            "Give accelerator.prepare a streamshard.Loader, and use loader.seek in place of skip_first_batches. With "
            "the Hugging Face Trainer, use streamshard.integrations.transformers.Trainer. To leave the batching and "
            "splitting to Accelerate, as for an eval_dataset, make the Dataset with world_size=1 and no batch_size."
        )


def flash_attention_is_loaded() -> bool:
    """Whether transformers has loaded a FlashAttention kernel, which it does with the first model that asks for one."""
    return bool(getattr(sys.modules.get("transformers.modeling_flash_attention_utils"), "_loaded_implementation", None))


def set_epoch_for_lightning(loader: Any, epoch: int) -> bool:
    """Puts a Loader where Lightning's Trainer stands as it begins or resumes an epoch. False for any other caller."""
    frame = called_from(_LIGHTNING)
    if frame is None or frame.f_code.co_name != "on_advance_start":
        return False
    loop = frame.f_locals["self"]
    combined, batches = loop._combined_loader, loop.epoch_loop.batch_progress
    resuming = loop.restarting and loop.is_resuming
    if resuming and (states := loop._combined_loader_states_to_load):
        # estimated_stepping_batches sets the loaders up before the checkpoint is read, and then none gets its state.
        stateful = [each for each in combined.flattened if hasattr(each, "load_state_dict")]
        for each, state in zip(stateful, states, strict=False):
            if getattr(each, "sampler", None) is loader.sampler:
                loader.load_state_dict(state)
    if loop.restarted_on_epoch_end:
        # Under max_steps, Lightning would take the next epoch for the finished one, and leave it after a batch at most.
        loop.epoch_progress.increment_completed()
        loop.reset_restart_stage()
        loop.epoch_loop.restarting = False
        loop.epoch_loop.reset_restart_stage()
    midway = resuming and batches.current.ready and not batches.is_last_batch
    if not (midway and loader.epoch > epoch):
        loader.set_epoch(epoch)
        if resuming and batches.is_last_batch:
            loader.seek(0)  # A Loader that was cycled had begun the next epoch's order, but does not go on in it.
    elif combined._mode == "max_size":
        loader.set_epoch(epoch)
        loader.seek(len(loader))  # It had run out, and rests until the longest has too.
    _refuse_cut_epoch(loop.trainer, loader, epoch, loader.step, len(loader))
    return True


def _refuse_cut_epoch(trainer: Any, loader: object, epoch: int, step: int, length: int) -> None:
    """Lightning's Trainer counts a loader's steps once, but an elastic resume or a sampled view changes the count."""
    if trainer.train_dataloader is not loader or trainer.limit_train_batches != 1.0:
        return
    if isinstance(trainer.limit_train_batches, int):  # 1 is one batch, and 1.0 is all of them.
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
