"""What a Loader does when it is given straight to `fabric.setup_dataloaders`. `frameworks.find_hook` calls these.

This file imports no Lightning, so it serves both the `lightning` and the `lightning_fabric` package.
"""

from __future__ import annotations

from types import FrameType

from streamshard.integrations.checks import place_by_strategy
from streamshard.training.loader import Loader


def on_sampler_read(frame: FrameType, loader: Loader) -> None:
    """Gives a Loader its rank under tensor parallelism. Reading its sampler is all that Fabric does to set one up."""
    if frame.f_code.co_name != "_requires_distributed_sampler":
        return
    fabric = frame.f_locals["self"]
    if fabric.strategy.distributed_sampler_kwargs["num_replicas"] < fabric.world_size:
        place_by_strategy(loader.dataset, fabric.strategy, fabric.world_size)


def on_set_epoch(frame: FrameType, loader: Loader, epoch: int) -> None:
    """Ignores Fabric's epoch. It counts the iterations that this process has made, and so would undo a resume."""
