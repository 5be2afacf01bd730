"""Lightning's Trainer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from streamshard.errors import SettingsError
from streamshard.integrations.extras import from_extra
from streamshard.training.loader import Loader

with from_extra("lightning"):
    from lightning.pytorch import LightningDataModule


class DataModule(LightningDataModule):
    """Keeps the training Loader's position in every checkpoint, and has the Trainer count each epoch's steps anew.

    It takes functions that make the loaders, because a rank is known only once the Trainer has started its processes.
    """

    def __init__(self, train: Callable[[], Loader], validation: Callable[[], Any] | None = None) -> None:
        super().__init__()
        if not callable(train) or not (validation is None or callable(validation)):
            raise SettingsError("DataModule takes functions that make loaders: DataModule(lambda: ss.Loader(...)).")
        self._make_train, self._make_validation = train, validation

    @cached_property
    def loader(self) -> Loader:
        loader = self._make_train()
        if not isinstance(loader, Loader):
            raise SettingsError(f"train must return a streamshard.Loader, not {type(loader).__name__}.")
        return loader

    @cached_property
    def _validation(self) -> Any:
        return self._make_validation() if self._make_validation else []

    def train_dataloader(self) -> Loader:
        if self.trainer is not None:
            # An elastic resume, or a sampled view under a token budget, gives epochs of different lengths.
            self.trainer.reload_dataloaders_every_n_epochs = 1
            # Lightning tells that a restored epoch was finished by comparing its count with the next one's length.
            progress = self.trainer.fit_loop.epoch_loop.batch_progress
            if self.trainer.fit_loop.restarting and progress.is_last_batch and not self.loader.step:
                progress.current.increment_by(max(0, len(self.loader) - progress.current.ready))
        return self.loader

    def val_dataloader(self) -> Any:
        return self._validation

    def state_dict(self) -> dict[str, str]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)
