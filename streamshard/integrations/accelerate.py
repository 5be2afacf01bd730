"""Hugging Face Accelerate."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from streamshard.arguments import switch
from streamshard.errors import SettingsError
from streamshard.frameworks import USE_OUR_TRAINER
from streamshard.integrations.checks import (
    check_classes_in_loop,
    check_loader,
    must_keep_apart,
    place,
    refuse_shared_rows,
)
from streamshard.integrations.extras import from_extra
from streamshard.integrations.filler import telling_filler
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader

with from_extra("accelerate"):
    from accelerate import Accelerator
    from accelerate.utils import gather_object, recursively_apply, send_to_device

    from streamshard.integrations.gathering import gather_rows, is_first_reader


def prepare(accelerator: Accelerator, loader: Loader, *, checkpoint: bool = True) -> Loader:
    """Makes a Loader one of the accelerator's, and puts its position in `save_state` and `load_state`.

    It gets the data-parallel rank, its batches arrive on the device, `accumulate` ends a group with each epoch, and
    `gather_for_metrics` gives each sample once. A validation loader takes `checkpoint=False`, so that it always starts
    from the top.

    Args:
        accelerator: The program's Accelerator.
        loader: The Loader, which is changed in place and returned.
        checkpoint: Whether `save_state` and `load_state` include its position.

    Example:
        loader = prepare(accelerator, ss.Loader(ss.Dataset(url, batch_size=32)))
    """
    if not isinstance(accelerator, Accelerator):
        raise SettingsError(f"prepare takes the Accelerator first, not {type(accelerator).__name__}.")
    check_loader(loader)
    checkpoint = switch(checkpoint, "checkpoint")
    adopt(accelerator, loader)
    if checkpoint:
        accelerator.register_for_checkpointing(loader)
    return loader


def on_prepare(frame: FrameType, loader: Loader) -> None:
    """Adopts a Loader that was given straight to `accelerator.prepare`. `frameworks.find_hook` calls it."""
    adopt(frame.f_locals["self"], loader)


def on_dataset_use(frame: FrameType) -> None:
    """Refuses to let Accelerate drive a Dataset, whose data is one rank's already. `frameworks.find_hook` calls it."""
    raise SettingsError(
        "Accelerate has wrapped a streamshard Dataset, and would split, batch or skip its data a second time. "
        "Give accelerator.prepare a streamshard.Loader, and use loader.seek in place of skip_first_batches. "
        f"{USE_OUR_TRAINER} To leave the batching and splitting to Accelerate, as for an eval_dataset, make the "
        "Dataset with world_size=1 and no batch_size."
    )


def adopt(accelerator: Accelerator, loader: Loader) -> None:
    """Gives a Loader the accelerator's rank and device, and makes `gather_for_metrics` count each sample once."""
    if accelerator.parallelism_config and must_keep_apart(loader.dataset):
        refuse_shared_rows(accelerator.parallelism_config.cp_size)
    peers = _processes_with_one_batch(accelerator)
    processes = accelerator.num_processes
    place(loader.dataset, accelerator.process_index // peers, processes // peers, processes)
    check_classes_in_loop(accelerator, loader.dataset)
    loader.wrap_iteration = functools.partial(_accelerated, accelerator)
    accelerator.gather_for_metrics = functools.partial(_gather_for_metrics, accelerator)


def _processes_with_one_batch(accelerator: Accelerator) -> int:
    """How many neighbouring processes hold one model between them, and so need the same batches.

    DeepSpeed's sequence-parallel ranks each read their own batches, and then exchange them.
    """
    config = accelerator.parallelism_config
    deepspeed = accelerator.state.deepspeed_plugin
    tensor = config.tp_size if config else 1
    context = config.cp_size if config else 1
    if deepspeed:
        tensor = deepspeed.deepspeed_config.get("tensor_parallel", {}).get("autotp_size", tensor)
    return int(tensor * context)


class _ActiveIteration:
    """An iteration under way, in the form in which Accelerate looks at its active loader."""

    remainder = 0  # The rows that Accelerate should keep of the last batch, where 0 is all.

    def __init__(self, dataset: Dataset, process: int) -> None:
        self._dataset = dataset
        self._process = process
        self.end_of_dataloader = False
        self.at_filler = False

    @functools.cached_property
    def is_first_reader(self) -> bool:
        return is_first_reader(self._dataset, self._process)


def _accelerated(accelerator: Accelerator, loader: Loader, batches: Iterator[Any]) -> Iterator[Any]:
    """Yields the batches on the accelerator's device, and tells Accelerate which are filler and which is last."""
    active = _ActiveIteration(loader.dataset, accelerator.process_index)
    steps = len(loader) - loader.step
    accelerator.gradient_state._add_dataloader(active)
    try:
        for taken, (batch, filler) in enumerate(telling_filler(loader, batches), 1):
            active.at_filler = filler
            active.end_of_dataloader = taken == steps
            if accelerator.device_placement:
                yield send_to_device(batch, accelerator.device, accelerator.non_blocking)
            else:
                yield batch
    finally:
        accelerator.gradient_state._remove_dataloader(active)


def _gather_for_metrics(accelerator: Accelerator, input_data: Any, use_gather_object: bool = False) -> Any:
    """Gathers all ranks' rows or objects of the current batch, each sample once.

    Accelerate's own needs as many rows from each rank, and would count filler and each tensor-parallel peer.
    """
    active = accelerator.gradient_state.active_dataloader
    if not isinstance(active, _ActiveIteration) or (accelerator.num_processes == 1 and not active.at_filler):
        return type(accelerator).gather_for_metrics(accelerator, input_data, use_gather_object)
    counted = active.is_first_reader and not active.at_filler
    if use_gather_object or not _has_only_tensors(input_data):
        return gather_object(input_data if counted else [])
    return gather_rows(input_data, counted)


def _has_only_tensors(data: Any) -> bool:
    try:
        recursively_apply(torch.Tensor.dim, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
