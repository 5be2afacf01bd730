"""TRL's trainers for supervised fine-tuning and for DPO."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from streamshard.errors import SettingsError
from streamshard.integrations.extras import from_extra
from streamshard.training.transforms import IGNORED

with from_extra("trl"):
    import datasets
    import trl

    from streamshard.integrations.transformers import Trainer, dataset_of, gather_rows

_PACK, _CUT = "Pass pack= to the Dataset", "Cut long samples with source.truncate(n), or leave them out with where"
_MASK, _TEXT = 'Pass mask="loss_mask" to causal_lm', "Choose the text when converting, with --text or --chat"
# The options with which TRL makes batches, and what does their work here.
_OVERRULED = {
    "packing": _PACK,
    "eval_packing": _PACK,
    "packing_strategy": "Pass pack= and pack_whole= to the Dataset",
    "max_length": _CUT,
    "truncation_mode": _CUT,
    "padding_free": "Pass varlen=True to causal_lm",
    "pad_to_multiple_of": "Pass it to the Dataset",
    "shuffle_dataset": "Pass shuffle= to the Dataset",
    "assistant_only_loss": _MASK,
    "completion_only_loss": _MASK,
    "dataset_text_field": _TEXT,
    "formatting_func": _TEXT,
    "chat_template_path": "Convert with --chat-template",
    "precompute_ref_log_probs": "The reference model runs at each step instead",
}
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}


class _TrlTrainer(Trainer):
    """Keeps one of TRL's trainers from preparing a Dataset, whose batches are ready."""

    _batch_keys: tuple[str, ...]
    _transform: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        train_dataset = given.get("train_dataset")
        if (dataset := dataset_of(train_dataset)) is None:
            raise SettingsError("train_dataset must be a streamshard Dataset or Loader. Use TRL's trainer for others.")
        self._collator_was_given = given.get("data_collator") is not None
        _set_aside_overruled(given, dataset.planner.settings.pack)
        # The constructor insists on a Hugging Face dataset, and looks at its first row.
        self._stand_in = datasets.Dataset.from_dict({"input_ids": [[0]]})
        super().__init__(**given | {"train_dataset": self._stand_in})
        self.train_dataset = train_dataset

    @property
    def _has_own_collator(self) -> bool:
        return self._collator_was_given

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        ready = dataset is self._stand_in or dataset_of(dataset) is not None
        return dataset if ready else super()._prepare_dataset(dataset, *args, **kwargs)

    def _check_batch(self, batch: Mapping[str, Any]) -> None:
        if "segment_ids" in batch or "input_ids_lengths" in batch or not all(key in batch for key in self._batch_keys):
            advice = f"Give the Dataset transform=ss.transforms.{self._transform}."
            raise SettingsError(f"{type(self).__name__} cannot train on a batch of {', '.join(batch)}. {advice}")


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):
    """TRL's SFTTrainer, for a Dataset or Loader with the `causal_lm` transform. It resumes from a cursor."""

    _batch_keys, _transform = ("input_ids", "labels"), 'causal_lm(mask="loss_mask"), or causal_lm() for plain text'

    def _reject_skip_prepare_without_labels(self, given: dict[str, Any], *args: Any) -> None:
        others = {name: dataset for name, dataset in given.items() if dataset_of(dataset) is None}
        super()._reject_skip_prepare_without_labels(others, *args)

    def _prepare_inputs(self, inputs: Any) -> Any:
        self._check_batch(inputs)
        if "attention_mask" not in inputs and not _keeps_samples_apart(self.model):
            raise SettingsError(
                f"{type(self.model).__name__} would let the samples of a packed row see one another. "
                "Use max_tokens= in place of pack=, and leave out varlen."
            )
        return super()._prepare_inputs(inputs)

    def _loss_weight(self, inputs: Any) -> float:
        return float((inputs.get("shift_labels", inputs["labels"][:, 1:]) != IGNORED).sum())


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):
    """TRL's DPOTrainer, for a Dataset or Loader with the `preference` transform. It resumes from a cursor.

    All pairs of an optimizer step weigh the same, however they are spread over ranks and micro-batches.
    """

    _batch_keys, _transform = ("input_ids", "attention_mask", "completion_mask"), "preference()"

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        counted = self._counted_pairs(inputs)
        pairs = int(counted.sum())
        if not pairs:  # This rank must still take part in the step, with a loss that is a number.
            inputs = {**inputs, "completion_mask": inputs["attention_mask"]}
        elif pairs < len(counted) and not return_outputs:
            rows = counted.repeat(2)
            inputs = {name: value[rows] if len(value) == len(rows) else value for name, value in inputs.items()}
        # TRL gathers a reward for each pair, in a way that needs as many pairs on each rank.
        gather = self.accelerator.gather
        self.accelerator.gather = lambda values: gather_rows(values[:pairs].detach()) if values.ndim else gather(values)
        try:
            result = super().compute_loss(model, inputs, return_outputs)
        finally:
            self.accelerator.gather = gather
        if num_items_in_batch is None:
            return result
        share = pairs / num_items_in_batch if pairs else 0
        return (result[0] * share, result[1]) if return_outputs else result * share

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The mean number of pairs in the batches of this optimizer step, over all ranks."""
        pairs = torch.tensor([self._loss_weight(batch) for batch in batch_samples], device=device)
        return self.accelerator.reduce(pairs.mean(), "mean") if batch_samples else None

    def _loss_weight(self, inputs: Any) -> float:
        return float(self._counted_pairs(inputs).sum())

    def _counted_pairs(self, inputs: Any) -> torch.Tensor:
        """For each pair, whether it has a token to learn. Filler has none."""
        self._check_batch(inputs)
        return torch.logical_or(*inputs["completion_mask"].any(1).chunk(2))


def _set_aside_overruled(given: dict[str, Any], pack: int | None) -> None:
    """Warns of each of a trainer's options that asks for other batches, and turns off those that are switches."""
    config = given.get("args")
    for name, advice in _OVERRULED.items():
        value = given.get(name) or getattr(config, name, None)
        if not value or value == getattr(type(config), name, None):
            continue
        if value != {"packing": bool(pack), "max_length": pack}.get(name):
            warnings.warn(f"{name} does not apply to the batches that a Dataset makes. {advice}.", stacklevel=3)
        if value is True:  # TRL would act on it, or refuse it for data that it has not prepared.
            given["args"] = copy.copy(given["args"])
            setattr(given["args"], name, False)


def _keeps_samples_apart(model: Any) -> bool:
    """Whether `position_ids` tell all of a model's layers where a sample starts. Recurrent ones do not read them."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    return layers <= _ATTENTION and "position_ids" in inspect.signature(type(model).forward).parameters
