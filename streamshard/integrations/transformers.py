"""The Hugging Face Trainer."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from streamshard.errors import SettingsError
from streamshard.integrations.extras import from_extra
from streamshard.order.settings import Budget
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader
from streamshard.training.transforms import IGNORED, ModelInputs, causal_lm, sample_bounds

with from_extra("transformers"):
    import transformers
    from accelerate.utils import find_batch_size, gather_object, send_to_device
    from transformers.trainer_pt_utils import nested_concat
    from transformers.utils.generic import is_flash_attention_requested

_KEY = "streamshard"
_MOST_EPOCHS_COUNTED = 100


class Trainer(transformers.Trainer):
    """Trains on a Dataset's or Loader's batches as they are, and resumes from a cursor in trainer_state.json.

    To combine it with another Trainer: `class Both(Trainer, Seq2SeqTrainer)`.
    """

    _loader: Loader
    _collates = False  # Whether a Dataset has a `collate`, whose batches get keys that no model takes.
    _has_filler = False  # Whether the batch in hand is there only so that this rank has a step.
    _weighed_losses: list[tuple[float, float]] | None = None  # While a Loader is evaluated: each loss, and its weight.

    def get_train_dataloader(self) -> Loader:
        dataset = dataset_of(self.train_dataset)
        if dataset is None or not dataset.maker.batched:
            raise SettingsError("train_dataset must be a streamshard Dataset or Loader with batch_size or max_tokens.")
        self._warn_about_unused_arguments(dataset)
        self._loader = self._loader_of(self.train_dataset, self.args.dataloader_persistent_workers)
        return self._loader

    def get_resumed_dataloader(self, dataloader: Loader, num_batches: int) -> Loader:
        dataloader.seek(dataloader.step or num_batches)  # A cursor knows better than the Trainer's count.
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        loader = self._evaluation_loader(given, predicting=False)
        return super().get_eval_dataloader(eval_dataset) if loader is None else loader

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._evaluation_loader(test_dataset, predicting=True)
        return super().get_test_dataloader(test_dataset) if loader is None else loader

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        loop = functools.partial(super().evaluation_loop, dataloader, *args, metric_key_prefix=metric_key_prefix)
        if not isinstance(dataloader, Loader):
            return loop(**kwargs)
        if self.args.batch_eval_metrics and self.compute_metrics:
            raise SettingsError("batch_eval_metrics does not work on a streamshard Dataset's batches. Leave it out.")
        dataloader.set_epoch(0)
        dataloader.seek(0)
        split = dataloader.dataset.world_size > 1
        self.gather_function = gather_rows if split else lambda rows: rows
        losses: list[tuple[float, float]] = []
        self._weighed_losses = losses
        try:
            output = loop(**kwargs)
        finally:
            self._weighed_losses, self.gather_function = None, self.accelerator.gather_for_metrics
        # The Trainer's own mean weighs all batches alike, and so changes with the batching and the world size.
        if losses := [(loss, weight) for loss, weight in gather_object(losses) if weight]:
            total = sum(loss * weight for loss, weight in losses)
            output.metrics[f"{metric_key_prefix}_loss"] = total / sum(weight for _, weight in losses)
        return output._replace(num_samples=len(dataloader.dataset.source))

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compute_loss(*args, **kwargs)
        if not self._has_filler:
            return result
        # The rank still takes part in the step, with no gradient.
        return (result[0] * 0, *result[1:]) if isinstance(result, tuple) else result * 0

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss, *outputs = super().prediction_step(model, inputs, *args, **kwargs)
        if self._weighed_losses is not None and loss is not None:
            self._weighed_losses.append((loss.item(), self._loss_weight(inputs) * (not self._has_filler)))
        return loss, *outputs

    def _loss_weight(self, inputs: Any) -> float:
        """The number of labels or samples of which a batch's evaluation loss is the mean."""
        _, weight = self.get_batch_samples(iter([inputs]), 1, self.args.device)
        if weight is None:
            weight = (inputs["labels"] != IGNORED).sum() if "labels" in inputs else find_batch_size(inputs)
        return float(torch.as_tensor(weight).sum())

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        epochs, *others = super().set_initial_training_values(args, dataloader)
        # Later epochs may be shorter than the first, but each has a step.
        return 1 if dataloader.dataset.recipe else max(epochs, args.max_steps), *others

    def _loader_of(self, given: Dataset | Loader, persistent: bool = False) -> Loader:
        dataset, args = given.dataset if isinstance(given, Loader) else given, self.args
        if dataset.world_size > 1 and dataset.planner.settings.tail == "uneven":
            raise SettingsError('With tail="uneven", a rank with one step more would hang. Use "even" or "drop".')
        dataset.check_use()
        self._collates |= dataset.maker.collate is not None
        if isinstance(given, Loader):
            return given
        return Loader(
            dataset,
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
            persistent_workers=persistent,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
        )

    def _evaluation_loader(self, given: Any, predicting: bool) -> Loader | None:
        """A Loader for the data to evaluate, or None if the stock Trainer can batch it."""
        if (dataset := dataset_of(given)) is None:
            return None
        if dataset.maker.batched:
            # Training keeps its position in its own Loader.
            return self._loader_of(dataset if given is self.train_dataset else given)
        if (making := self._batching_for(dataset)) is None:
            return None
        training = dataset_of(self.train_dataset)
        if training is not None and (width := training.planner.settings.pack) and not predicting:
            # Packing cuts the samples that are too long for the model. If there are none, it need cut nothing.
            longest = dataset.source.population().extremes(Budget(width, 0))[1]
            making |= {"pack": width, "pack_whole": longest <= width or training.planner.settings.pack_whole}
        if predicting or self.compute_metrics:
            making |= {"world_size": 1}  # Predictions must come in order, and with no filler.
        elif training is not None:
            making |= {"rank": training.rank, "world_size": training.world_size}
        return self._loader_of(dataset.in_stored_order(batch_size=self.args.eval_batch_size, **making))

    def _batching_for(self, samples: Dataset) -> dict[str, Any] | None:
        """The arguments of a Dataset that turn these single samples into the model's inputs, if they are not yet."""
        if _makes_model_inputs(samples):
            return samples.transform_arguments()
        if samples.maker.has_transforms:
            return None
        fields, training = {field.name for field in samples.source.fields}, dataset_of(self.train_dataset)
        lacks_input = getattr(self.model, "main_input_name", None) not in (None, *fields)
        if self._has_own_collator and not (lacks_input and self.args.remove_unused_columns):
            return None
        if training is not None and training.maker.has_transforms:
            lacks_labels = _makes_model_inputs(training) and "labels" not in fields
            return training.transform_arguments() if lacks_input or lacks_labels else None
        model: Any = self.model
        return {"transform": causal_lm()} if lacks_input and "tokens" in fields and model.can_generate() else None

    @property
    def _has_own_collator(self) -> bool:
        """Whether the collator is the user's, and not the one that the stock Trainer makes if it is given none."""
        collator = self.data_collator
        if type(collator) is transformers.DataCollatorWithPadding:
            return collator.tokenizer is not self.processing_class
        return collator is not transformers.default_data_collator

    def _warn_about_unused_arguments(self, dataset: Dataset) -> None:
        args, settings, sizes = self.args, dataset.planner.settings, dataset.planner.layout.batch_sizes
        # 8 is the default, and a budget has no one size to compare with.
        other_size = not dataset.planner.layout.max_tokens and args.per_device_train_batch_size not in (8, *sizes)
        for name, unused, advice in [
            ("data_collator", self._has_own_collator, "Pass it to the Dataset as collate="),
            ("per_device_train_batch_size", other_size, "Pass batch_size= to the Dataset"),
            ("auto_find_batch_size", args.auto_find_batch_size, "Pass batch_size= or max_tokens= to the Dataset"),
            ("data_seed", args.data_seed not in (None, settings.seed), "Pass seed= to the Dataset"),
            ("dataloader_drop_last", args.dataloader_drop_last and settings.tail != "drop", 'Pass tail="drop" to it'),
            ("train_sampling_strategy", args.train_sampling_strategy != "random", "Pass it shuffle= or bucket="),
        ]:
            if unused:
                warnings.warn(
                    f"{name} does not apply to training batches, which the Dataset makes. {advice}.", stacklevel=2
                )

    def _prepare_inputs(self, inputs: Any) -> Any:
        prepared = super()._prepare_inputs(inputs)
        if self._collates and isinstance(prepared, Mapping):
            self._has_filler = "_filler" in prepared and bool(prepared["_filler"].all())
            prepared = {name: value for name, value in prepared.items() if name not in ("_filler", "_id", "_source")}
        config: Any = getattr(self.model, "config", None)
        if "position_ids" not in prepared or "attention_mask" in prepared or not hasattr(config, "get_text_config"):
            return prepared
        # The rows are packed. With a key-value cache, a model attends across the samples of a row.
        config, positions = config.get_text_config(), prepared["position_ids"]
        if getattr(config, "use_cache", False):
            prepared = {**prepared, "use_cache": False}
        if is_flash_attention_requested(config) and positions.ndim == 2 and len(positions) > 1:
            if self.args.n_gpu > 1:
                raise SettingsError("DataParallel would split FlashAttention's sample bounds. Launch with torchrun.")
            # Some models, such as Falcon, do not pass the bounds on. They read position_ids, but only of a single row.
            model: Any = self.model
            if hasattr(model, "is_backend_compatible") and not model.is_backend_compatible():
                prepared = _as_one_row(prepared, positions.shape)
            prepared = {**prepared, **sample_bounds(positions)}
        return prepared

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self.state.stateful_callbacks[_KEY] = self._loader.state_dict()
        super()._save_checkpoint(*args, **kwargs)

    def _init_training_state(self, max_steps: int, updates: int, *args: Any, **kwargs: Any) -> tuple[int, int]:
        # The Trainer divides its step count by one epoch's length, which fails once epochs differ in length.
        epoch, step = super()._init_training_state(max_steps, updates, *args, **kwargs)
        cursor = self.state.stateful_callbacks.get(_KEY)
        if cursor is not None and not self.args.ignore_data_skip:
            self._loader.load_state_dict(cursor)
            epoch, step = self._loader.epoch, self._loader.step
        if self._loader.dataset.recipe:
            # The Trainer saves at its last step, which must therefore be the recipe's at the latest.
            step, epochs = (
                self._loader.step or step,
                1 if self.args.max_steps > 0 else min(1, self.args.num_train_epochs),
            )
            end = self.state.global_step + self._updates_left(0, step, epochs)
            self.state.max_steps = min(end, max_steps) if self.args.max_steps > 0 else end
            if not self.state.global_step:
                self.state.compute_steps(self.args, self.state.max_steps)
        elif self.args.max_steps > 0:
            self.state.num_train_epochs = math.ceil(max_steps / updates)
        elif not (self.state.global_step and self.args.ignore_data_skip):
            self.state.max_steps = self.state.global_step + self._updates_left(epoch, step, self.args.num_train_epochs)
            if not self.state.global_step:
                self.state.compute_steps(self.args, self.state.max_steps)
        return epoch, step

    def _updates_left(self, epoch: int, step: int, epochs: float) -> int:
        """The optimizer steps from this position to the end of so many epochs, which may be a fraction."""
        group = self.args.gradient_accumulation_steps
        counted = range(epoch, min(math.ceil(epochs), epoch + _MOST_EPOCHS_COUNTED))
        self._loader.set_epoch(epoch)
        shown = self._loader.dataset.shown
        lengths = [shown.length(e) if e > epoch else shown.length() - step % group for e in counted]
        updates = [math.ceil(length / group) for length in lengths]
        # This takes off the rest of a last epoch that is a fraction, or adds the epochs that were not counted.
        return max(0, math.ceil(sum(updates) + (epochs - counted.stop) * updates[-1]) - step // group) if updates else 0

    def _prepare_for_training(self, max_steps: int, *args: Any, **kwargs: Any) -> Any:
        scheduled = max_steps if self.args.max_steps > 0 else self.state.max_steps  # For the learning rate.
        return super()._prepare_for_training(scheduled, *args, **kwargs)

    def _run_epoch(self, *, epoch: int, **kwargs: Any) -> None:
        self._loader.set_epoch(epoch)
        # The Trainer's groups start at multiples of their size, and a resume need not. It does not count the odd steps.
        group, taken = self.args.gradient_accumulation_steps, self._loader.step
        steps = len(self._loader) - taken % group
        if taken:
            kwargs["steps_trained_in_current_epoch"] = taken - taken % group
        updates = max(1, math.ceil(steps / group))
        super()._run_epoch(epoch=epoch, **kwargs | {"steps_in_epoch": steps, "num_update_steps_per_epoch": updates})


def dataset_of(given: object) -> Dataset | None:
    """A Dataset itself, the Dataset of a Loader, or None for anything else."""
    dataset = given.dataset if isinstance(given, Loader) else given
    return dataset if isinstance(dataset, Dataset) else None


def _makes_model_inputs(dataset: Dataset) -> bool:
    return any(isinstance(transform, ModelInputs) for transform in dataset.maker.transforms)


def _as_one_row(inputs: Mapping[str, Any], shape: torch.Size) -> dict[str, Any]:
    row = dict(inputs)
    if "labels" in row and row["labels"].shape == shape:  # No row may predict the first token of the next.
        row["labels"] = torch.nn.functional.pad(row["labels"][:, 1:], (1, 0), value=IGNORED)
    along = [name for name, value in row.items() if isinstance(value, torch.Tensor) and value.shape[:2] == shape]
    return row | {name: row[name].flatten(0, 1)[None] for name in along}


def gather_rows(rows: Any) -> Any:
    """Joins the rows of all ranks. The Trainer's own gathering needs as many from each."""
    return functools.reduce(nested_concat, gather_object([send_to_device(rows, "cpu")]))
