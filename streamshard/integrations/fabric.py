"""Lightning Fabric."""

from __future__ import annotations

from streamshard.errors import SettingsError
from streamshard.integrations.checks import check_classes_in_loop, check_loader, place_by_strategy
from streamshard.integrations.extras import from_extra
from streamshard.training.loader import Loader

with from_extra("lightning"):
    from lightning.fabric import Fabric


def setup(fabric: Fabric, loader: Loader) -> Loader:
    """Gives a Loader Fabric's data-parallel rank, and moves its batches to Fabric's device.

    It takes the place of `fabric.setup_dataloaders`, whose wrapper hides `epoch`, `step`, `seek` and `state_dict`.

    Args:
        fabric: The program's Fabric, once it is launched.
        loader: The Loader, which is changed in place and returned.

    Example:
        loader = setup(fabric, ss.Loader(ss.Dataset(url, max_tokens=16_384)))
    """
    if not hasattr(fabric, "to_device"):
        raise SettingsError(f"setup takes the Fabric first, not {type(fabric).__name__}.")
    check_loader(loader)
    fabric._validate_launched()
    place_by_strategy(loader.dataset, fabric.strategy, fabric.world_size)
    check_classes_in_loop(fabric, loader.dataset)
    loader.wrap_iteration = lambda _, batches: map(fabric.to_device, batches)
    return loader
