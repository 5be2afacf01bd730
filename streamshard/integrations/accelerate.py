"""Hugging Face Accelerate."""

from __future__ import annotations

from streamshard.arguments import switch
from streamshard.errors import SettingsError
from streamshard.integrations.extras import from_extra
from streamshard.integrations.on_device import OnDevice
from streamshard.training.loader import Loader

with from_extra("accelerate"):
    from accelerate import Accelerator
    from accelerate.utils import send_to_device


def prepare(accelerator: Accelerator, loader: Loader, *, checkpoint: bool = True) -> OnDevice:
    """Moves batches to the accelerator's device, and puts the position in `save_state` and `load_state`.

    A validation loader takes `checkpoint=False`, so that it always starts from the top.
    """
    if not isinstance(accelerator, Accelerator):
        raise SettingsError(f"prepare takes the Accelerator first, not {type(accelerator).__name__}.")
    prepared = OnDevice(loader, lambda batch: send_to_device(batch, accelerator.device, accelerator.non_blocking))
    if switch(checkpoint, "checkpoint"):
        accelerator.register_for_checkpointing(loader)
    return prepared
