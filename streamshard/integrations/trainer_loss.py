"""The part of the Hugging Face Trainer that gives a batch to the model, and weighs its loss in the optimizer step."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import find_batch_size
from transformers.trainer_utils import unwrap_peft_model
from transformers.utils.generic import is_flash_attention_requested

from streamshard.batching.keys import ID_KEYS
from streamshard.errors import SettingsError
from streamshard.integrations.checks import causal_lm_of, must_keep_apart, refuse_shared_rows
from streamshard.integrations.filler import is_filler
from streamshard.training.dataset import Dataset
from streamshard.transforms import IGNORED, sample_bounds
from streamshard.transforms.isolation import leak_of, needs_one_row


class WeighingTrainer(transformers.Trainer):
    """Makes the loss of an optimizer step the mean over all its labels, on all ranks and in all its batches.

    The stock Trainer does so only for a model that divides by `num_items_in_batch`, and cannot tell whether one does.
    This one asks the model for each batch's own mean, and multiplies that by the batch's share of the step.
    """

    _step_weight: torch.Tensor | None = None  # The weight of the optimizer step under way, for an average rank.
    _share: torch.Tensor | float | None = None  # The share of that which the batch in hand has.
    _is_empty = False  # Whether the batch in hand has nothing to learn.
    _samples_may_mix = False  # Whether the user has passed keep_apart=False.
    _checked_model: object = None

    def _note_transforms(self, dataset: Dataset) -> None:
        """Learns from a Dataset how its labels are counted, and refuses its packed rows if they would be wrong."""
        causal = causal_lm_of(dataset)
        model_class = type(unwrap_peft_model(self.model)).__name__
        self._loss_shifts_labels |= causal is not None or model_class in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        if causal and not causal.keep_apart:
            self._samples_may_mix = True
        if must_keep_apart(dataset):
            self._check_packing()

    def _check_packing(self) -> None:
        """Raises if context parallelism or the model would let the samples of a packed row see one another."""
        refuse_shared_rows(self.get_cp_size())
        if self._checked_model is not self.model:
            if problem := leak_of(self.model):
                raise SettingsError(problem)
            self._checked_model = self.model

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """The batches and item count of one optimizer step, as usual. It also notes the step's total weight."""
        batches, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        weight = torch.tensor(float(sum(map(self._weight, batches))), device=device)
        if self.args.average_tokens_across_devices:
            weight = self.accelerator.reduce(weight, "mean")
        self._step_weight = weight
        return batches, items

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The stock count of these batches' labels, but 1 in place of 0."""
        items = super()._get_num_items_in_batch(batch_samples, device)
        return None if items is None else items + (items == 0)  # With no label, a loss must be 0 / 1 and not 0 / 0.

    def _weight(self, batch: Any) -> int:
        """The number of labels, or else of samples, of which a batch's loss is the mean."""
        if is_filler(batch):
            return 0
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor):
            return int(find_batch_size({name: batch[name] for name in batch if name != "_filler"}) or 1)
        if self._loss_shifts_labels and labels.ndim > 1 and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())

    @property
    def _needs_item_count(self) -> bool:
        """Whether there is no batch's own mean to weigh: the user's function divides, or devices share the batch."""
        return self.compute_loss_func is not None or self.args.n_gpu > 1 or self.get_cp_size() > 1

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """The stock step, with this batch's share of the optimizer step noted for `compute_loss`."""
        weight = self._weight(inputs)
        self._is_empty = not weight
        if self._step_weight is not None and not self._needs_item_count:
            self._share = weight / self._step_weight if weight else 0.0
        try:
            return super().training_step(model, inputs, num_items_in_batch)
        finally:
            self._share = None
            self._is_empty = False

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """The batch's loss, weighed by its share of the optimizer step. It is 0 if there is nothing to learn."""
        if any(key in inputs for key in ID_KEYS) and not self._takes_any_keyword:
            inputs = self._without(ID_KEYS, inputs)
        factor = 1.0 if self._share is None else self._share * self._later_divisor(num_items_in_batch)
        result = self._batch_loss(model, inputs, return_outputs, num_items_in_batch if self._share is None else None)
        loss = result[0] if return_outputs else result
        # A rank with nothing to learn still takes part in the step, with no gradient.
        loss = loss.nan_to_num(0, 0, 0) * 0 if self._is_empty else loss * factor
        return (loss, result[1]) if return_outputs else loss

    def _batch_loss(self, model: Any, inputs: Any, return_outputs: bool, num_items_in_batch: Any) -> Any:
        """What the stock `compute_loss` returns. A batch with no label gets one, since 0 / 0 may reach the gradient."""
        labels = inputs.get("labels")
        if self._is_empty and isinstance(labels, torch.Tensor) and (labels == IGNORED).all():
            labels = labels.clone()
            labels[..., -1] = 1
            inputs = {**inputs, "labels": labels}
        return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def _later_divisor(self, num_items_in_batch: Any) -> int:
        """What the stock `training_step` will divide the loss by."""
        is_scaled = self.loss_is_scaled_for_ga
        if is_scaled is None:
            is_scaled = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        return 1 if is_scaled else int(self.current_gradient_accumulation_steps)

    @property
    def _parameters_of_forward(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(unwrap_peft_model(self.accelerator.unwrap_model(self.model)).forward).parameters

    @property
    def _takes_any_keyword(self) -> bool:
        return any(one.kind is one.VAR_KEYWORD for one in self._parameters_of_forward.values())

    def _without(self, keys: tuple[str, ...], inputs: Any) -> Any:
        """A batch without those of these keys that the model does not ask for by name."""
        unwanted = [key for key in keys if key in inputs and key not in self._parameters_of_forward]
        return {name: value for name, value in inputs.items() if name not in unwanted} if unwanted else inputs

    def _prepare_context_parallel_inputs(self, model: Any, inputs: Any) -> Any:
        """As in the stock Trainer, but raises if context parallelism would split packed rows."""
        if self.get_cp_size() > 1 and self._is_packed(inputs):
            self._check_packing()
        return super()._prepare_context_parallel_inputs(model, inputs)

    def _is_packed(self, inputs: Any) -> bool:
        """Whether a batch has several samples in a row, to be kept apart. A collator may have made it."""
        return "position_ids" in inputs and "attention_mask" not in inputs and not self._samples_may_mix

    def _prepare_inputs(self, inputs: Any) -> Any:
        """The batch on the device, without the keys that are not for the model, and with packed samples kept apart."""
        inputs = super()._prepare_inputs(self._without(("_filler",), inputs))
        inputs = {name: value for name, value in inputs.items() if name != "num_items_in_batch"}
        is_pretrained = hasattr(getattr(self.model, "config", None), "get_text_config")
        if is_pretrained and self._is_packed(inputs) and self.get_cp_size() == 1:
            self._check_packing()
            return self._kept_apart(inputs)
        return inputs

    def _kept_apart(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Packed rows with all that this model needs to tell their samples apart, whatever has made them."""
        config = self.model.config.get_text_config()
        positions = inputs["position_ids"]
        if getattr(config, "use_cache", False):
            inputs["use_cache"] = False
        if is_flash_attention_requested(config) and positions.ndim == 2 and len(positions) > 1:
            if self.args.n_gpu > 1:
                raise SettingsError("DataParallel would split FlashAttention's sample bounds. Launch with torchrun.")
            if needs_one_row(self.model):
                inputs = _as_one_row(inputs, positions.shape)
            if "cu_seq_lens_q" not in inputs:
                inputs |= sample_bounds(positions)
        return inputs


def _as_one_row(inputs: Mapping[str, Any], shape: torch.Size) -> dict[str, Any]:
    """The inputs with all tensors of this [rows, tokens] shape laid end to end as one row."""
    row = dict(inputs)
    if "labels" in row and row["labels"].shape == shape:  # No row may predict the first token of the next.
        row["labels"] = torch.nn.functional.pad(row["labels"][:, 1:], (1, 0), value=IGNORED)
    along = [name for name, value in row.items() if isinstance(value, torch.Tensor) and value.shape[:2] == shape]
    return row | {name: row[name].flatten(0, 1)[None] for name in along}
