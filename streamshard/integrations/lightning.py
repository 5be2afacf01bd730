"""Lightning's Trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from streamshard.errors import SettingsError
from streamshard.integrations.checks import check_classes, dataset_of, place_by_strategy
from streamshard.integrations.extras import from_extra
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader

with from_extra("lightning"):
    from lightning.pytorch import LightningDataModule
    from lightning.pytorch.utilities import CombinedLoader


class DataModule(LightningDataModule):
    """Gives its Loaders the Trainer's data-parallel rank, and keeps the training position in every checkpoint.

    Args:
        train: A function that makes the training Loader. It is called in each process that the Trainer starts.
        validation: A function that makes a validation loader, or a list, dict or CombinedLoader of them.

    Example:
        data = DataModule(lambda: ss.Loader(ss.Dataset(url, batch_size=32)))
        lightning.Trainer(max_epochs=3).fit(task, datamodule=data)
    """

    def __init__(self, train: Callable[[], Loader], validation: Callable[[], Any] | None = None) -> None:
        super().__init__()
        if not callable(train) or not (validation is None or callable(validation)):
            raise SettingsError("DataModule takes functions that make loaders: DataModule(lambda: ss.Loader(...)).")
        self._make_train = train
        self._make_validation = validation

    @cached_property
    def loader(self) -> Loader:
        """The training Loader, which is made on first use."""
        loader = self._make_train()
        if not isinstance(loader, Loader):
            raise SettingsError(f"train must return a streamshard.Loader, not {type(loader).__name__}.")
        return loader

    @cached_property
    def _validation(self) -> Any:
        return self._make_validation() if self._make_validation else []

    def train_dataloader(self) -> Loader:
        self._place(self.loader.dataset)
        if self.trainer is not None:
            # An elastic resume, or a sampled view under a token budget, gives epochs of different lengths.
            self.trainer.reload_dataloaders_every_n_epochs = 1
        return self.loader

    def val_dataloader(self) -> Any:
        loaders = self._validation
        combined = loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)
        for loader in combined.flattened:
            if (dataset := dataset_of(loader)) is not None:
                self._place(dataset)
                check_classes(self.loader, [dataset])
        return loaders

    def state_dict(self) -> dict[str, str]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._place(self.loader.dataset)  # Under another world size, a cursor would begin a new leg.
        self.loader.load_state_dict(state_dict)

    def _place(self, dataset: Dataset) -> None:
        """Gives a Dataset the Trainer's data-parallel rank, once there is a Trainer."""
        if self.trainer is not None:
            place_by_strategy(dataset, self.trainer.strategy, self.trainer.world_size)
