"""The Hugging Face Trainer."""

from __future__ import annotations

import math
from typing import Any

import transformers

from streamshard.errors import SettingsError
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader

_KEY = "streamshard"


class Trainer(transformers.Trainer):
    """Trains on a Dataset's or Loader's batches as they are, and resumes from a cursor in trainer_state.json.

    To combine it with another Trainer: `class Both(Trainer, Seq2SeqTrainer)`.
    """

    _loader: Loader

    def get_train_dataloader(self) -> Loader:
        given, args = self.train_dataset, self.args
        dataset = given.dataset if isinstance(given, Loader) else given
        if not isinstance(dataset, Dataset) or not dataset.finish.batched:
            raise SettingsError("train_dataset must be a streamshard Dataset or Loader with batch_size or max_tokens.")
        if dataset.world_size > 1 and dataset.run.settings.tail == "uneven":
            raise SettingsError('With tail="uneven", a rank with one step more would hang. Use "even" or "drop".')
        dataset.check_use()
        self._loader = (
            given
            if isinstance(given, Loader)
            else Loader(
                dataset,
                num_workers=args.dataloader_num_workers,
                pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
                persistent_workers=args.dataloader_persistent_workers,
                prefetch_factor=args.dataloader_prefetch_factor,
                multiprocessing_context=args.dataloader_multiprocessing_context,
            )
        )
        return self._loader

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        dataloader.seek(num_batches)
        return dataloader

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        packed = "position_ids" in prepared and "attention_mask" not in prepared
        config: Any = getattr(self.model, "config", None)
        # With a key-value cache, a model attends across the samples of a row.
        if packed and hasattr(config, "get_text_config") and getattr(config.get_text_config(), "use_cache", False):
            return {**prepared, "use_cache": False}
        return prepared

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.state.stateful_callbacks[_KEY] = self._loader.state_dict()
        super()._save_checkpoint(*args, **kwargs)

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        # The Trainer divides its step count by one epoch's length, which fails once epochs differ in length.
        epoch, step = super()._init_training_state(*args, **kwargs)
        state = self.state.stateful_callbacks.get(_KEY)
        if state is None or self.args.ignore_data_skip:
            return epoch, step
        self._loader.load_state_dict(state)
        return self._loader.epoch, self._loader.step

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        self._loader.set_epoch(epoch)
        steps = len(self._loader)
        updates = max(1, math.ceil(steps / self.args.gradient_accumulation_steps))
        super()._run_epoch(epoch=epoch, **kwargs | {"steps_in_epoch": steps, "num_update_steps_per_epoch": updates})
