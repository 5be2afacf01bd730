"""Lightning Fabric."""

from __future__ import annotations

from typing import TYPE_CHECKING

from streamshard.errors import SettingsError
from streamshard.integrations.on_device import OnDevice
from streamshard.training.loader import Loader

if TYPE_CHECKING:
    from lightning.fabric import Fabric


def setup(fabric: Fabric, loader: Loader) -> OnDevice:
    """In place of `fabric.setup_dataloaders`, whose wrapper hides `epoch`, `step`, `seek` and `state_dict`."""
    if not hasattr(fabric, "to_device"):
        raise SettingsError(f"setup takes the Fabric first, not {type(fabric).__name__}.")
    return OnDevice(loader, fabric.to_device)
