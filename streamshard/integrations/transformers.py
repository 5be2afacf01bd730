"""The Hugging Face Trainer."""

from __future__ import annotations

import math
from typing import Any

from streamshard.errors import SettingsError
from streamshard.integrations.checks import check_classes, check_phase_steps, dataset_of
from streamshard.integrations.extras import from_extra
from streamshard.integrations.trainer_arguments import check_training_arguments
from streamshard.training.loader import Loader

with from_extra("transformers"):
    from streamshard.integrations.trainer_evaluation import EvaluatingTrainer

_KEY = "streamshard"
_MOST_EPOCHS_COUNTED = 100


class Trainer(EvaluatingTrainer):
    """Trains on a Dataset's or Loader's batches as they are, and resumes from a cursor in trainer_state.json.

    It takes the arguments of `transformers.Trainer`. To combine it with another: `class Both(Trainer, Seq2SeqTrainer)`.

    Args:
        train_dataset: A Dataset or Loader with `batch_size` or `max_tokens`.
        eval_dataset: A Dataset, a Loader or any other dataset, or a dict of them.
        args: The `TrainingArguments`. One that asks for other batches than the Dataset makes is refused.

    Example:
        dataset = ss.Dataset(url, batch_size=8, pack=512, transform=ss.transforms.causal_lm())
        Trainer(model, transformers.TrainingArguments("run"), train_dataset=dataset).train()
    """

    _loader: Loader

    def get_train_dataloader(self) -> Loader:
        """The Loader of `train_dataset`, on this process's rank. Raises if the Trainer's arguments disagree with it."""
        dataset = dataset_of(self.train_dataset)
        if dataset is None or not dataset.maker.batched:
            raise SettingsError("train_dataset must be a streamshard Dataset or Loader with batch_size or max_tokens.")
        self._place(dataset)
        self._check_collator(dataset)
        check_training_arguments(self.args, dataset)
        self._note_transforms(dataset)
        # A mismatch should show now, and not at the first evaluation.
        check_classes(
            dataset, self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        )
        self._loader = self._loader_of(self.train_dataset, self.args.dataloader_persistent_workers)
        return self._loader

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        """The same Loader, moved to its cursor's step or else past this many batches, none of which is read."""
        dataloader.seek(dataloader.step or num_batches)  # A cursor knows better than the Trainer's count.
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        """The stock values, but with one epoch for a recipe, and otherwise enough epochs to reach `max_steps`."""
        epochs, *others = super().set_initial_training_values(args, dataloader)
        # Later epochs may be shorter than the first, but each has a step.
        return 1 if dataloader.dataset.recipe else max(epochs, args.max_steps), *others

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Saves the stock checkpoint, with the Loader's cursor in trainer_state.json."""
        self.state.stateful_callbacks[_KEY] = self._loader.state_dict()
        super()._save_checkpoint(*args, **kwargs)

    def _init_training_state(self, max_steps: int, updates: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Loads any saved cursor, counts the run's optimizer steps, and returns the epoch and step to go on from."""
        # The Trainer divides its step count by one epoch's length, which fails once epochs differ in length.
        epoch, step = super()._init_training_state(max_steps, updates, *args, **kwargs)
        cursor = self.state.stateful_callbacks.get(_KEY)
        if cursor is not None and not self.args.ignore_data_skip:
            self._loader.load_state_dict(cursor)
            epoch, step = self._loader.epoch, self._loader.step
        if self._loader.dataset.recipe:
            epoch = 0
            step = self._loader.step or step
            self._check_recipe(last_step=self.state.global_step + self._updates_left(0, step, 1))
        if self.args.max_steps > 0:
            self.state.num_train_epochs = math.ceil(max_steps / updates)
        elif not (self.state.global_step and self.args.ignore_data_skip):
            epochs = min(1, self.args.num_train_epochs) if self._loader.dataset.recipe else self.args.num_train_epochs
            self.state.max_steps = self.state.global_step + self._updates_left(epoch, step, epochs)
            if not self.state.global_step:
                self.state.compute_steps(self.args, self.state.max_steps)
        return epoch, step

    def _check_recipe(self, last_step: int) -> None:
        """Raises if the recipe would end before the schedule does."""
        max_steps = self.args.max_steps
        check_phase_steps(self._loader, self.args.gradient_accumulation_steps, max_steps, last_step)
        if max_steps > last_step:
            raise SettingsError(
                f"The recipe ends after {last_step:,} optimizer steps, in the middle of the schedule of "
                f"max_steps={max_steps}. Make the recipe longer, or leave max_steps out to fit the schedule to it."
            )

    def _updates_left(self, epoch: int, step: int, epochs: float) -> int:
        """The optimizer steps from this position to the end of so many epochs, which may be a fraction."""
        accumulation = self.args.gradient_accumulation_steps
        counted = range(epoch, min(math.ceil(epochs), epoch + _MOST_EPOCHS_COUNTED))
        self._loader.set_epoch(epoch)
        shown = self._loader.dataset.positions.shown
        lengths = [shown.length(e) if e > epoch else shown.length() - step % accumulation for e in counted]
        updates = [math.ceil(length / accumulation) for length in lengths]
        if not updates:
            return 0
        # This takes off the rest of a last epoch that is a fraction, or adds the epochs that were not counted.
        total = math.ceil(sum(updates) + (epochs - counted.stop) * updates[-1])
        return max(0, total - step // accumulation)

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        """As in the stock Trainer, but without `max_steps` the schedule spans the steps counted from the Loader."""
        scheduled = max_steps if self.args.max_steps > 0 else self.state.max_steps  # For the learning rate.
        return super()._prepare_for_training(scheduled, *args, **kwargs)

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        """Runs the stock epoch with the Loader's own length and position in place of the Trainer's counts."""
        self._loader.set_epoch(epoch)
        # The Trainer's groups start at multiples of their size, and a resume need not. It does not count the odd steps.
        accumulation = self.args.gradient_accumulation_steps
        taken = self._loader.step
        steps = len(self._loader) - taken % accumulation
        if taken:
            kwargs["steps_trained_in_current_epoch"] = taken - taken % accumulation
        updates = max(1, math.ceil(steps / accumulation))
        super()._run_epoch(epoch=epoch, **kwargs | {"steps_in_epoch": steps, "num_update_steps_per_epoch": updates})
