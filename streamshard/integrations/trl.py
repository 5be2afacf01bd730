"""TRL's trainers for supervised fine-tuning and for DPO."""

from __future__ import annotations

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any

import torch

from streamshard.errors import SettingsError
from streamshard.integrations.checks import dataset_of
from streamshard.integrations.extras import from_extra
from streamshard.integrations.filler import is_filler
from streamshard.integrations.trainer_arguments import TRL_ADVICE, check_trl_arguments

with from_extra("trl"):
    import datasets
    import trl

    from streamshard.integrations.gathering import gather_rows
    from streamshard.integrations.trainer_loss import WeighingTrainer
    from streamshard.integrations.transformers import Trainer


class _TrlTrainer(Trainer):
    """Keeps one of TRL's trainers from preparing a Dataset, whose batches are ready."""

    _batch_keys: tuple[str, ...]
    _transform: str

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        train_dataset, config = given.get("train_dataset"), given.get("args")
        if (dataset := dataset_of(train_dataset)) is None:
            raise SettingsError("train_dataset must be a streamshard Dataset or Loader. Use TRL's trainer for others.")
        check_trl_arguments(config, given.get("formatting_func"), dataset)
        self._collator_was_given = given.get("data_collator") is not None
        # The constructor insists on a Hugging Face dataset, and looks at its first row.
        self._stand_in = datasets.Dataset.from_dict({"input_ids": [[0]]})
        multiple = getattr(config, "pad_to_multiple_of", "auto")
        super().__init__(**given | {"train_dataset": self._stand_in, "args": _without_batching(config)})
        # TRL puts a number in place of "auto", which would pass for the user's.
        self.args.pad_to_multiple_of = multiple
        self.train_dataset = train_dataset

    @property
    def _has_own_collator(self) -> bool:
        return self._collator_was_given

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """Leaves a streamshard Dataset or Loader as it is, and lets TRL prepare any other."""
        ready = dataset is self._stand_in or dataset_of(dataset) is not None
        return dataset if ready else super()._prepare_dataset(dataset, *args, **kwargs)

    def _check_batch(self, batch: Mapping[str, Any]) -> None:
        """Raises unless the batch comes from the transform that this trainer needs."""
        if "segment_ids" in batch or "input_ids_lengths" in batch or not all(key in batch for key in self._batch_keys):
            advice = f"Give the Dataset transform=ss.transforms.{self._transform}()."
            raise SettingsError(f"{type(self).__name__} cannot train on a batch of {', '.join(batch)}. {advice}")

    def _batch_loss(self, model: Any, inputs: Any, return_outputs: bool, num_items_in_batch: Any) -> Any:
        """What TRL's own `compute_loss` returns. It takes a batch with no label as it is."""
        return super(WeighingTrainer, self).compute_loss(model, inputs, return_outputs, num_items_in_batch)


class SFTTrainer(_TrlTrainer, trl.SFTTrainer):
    """TRL's SFTTrainer, for a Dataset or Loader with the `causal_lm` transform. It resumes from a cursor.

    Args:
        train_dataset: A Dataset or Loader whose batches come from that transform.
        args: The `SFTConfig`. An option that asks for other batches than the Dataset makes is refused.
        **kwargs: The other arguments of `trl.SFTTrainer`.

    Example:
        dataset = ss.Dataset(url, batch_size=4, pack=2048, transform=ss.transforms.causal_lm())
        SFTTrainer(model, args=trl.SFTConfig("run"), train_dataset=dataset).train()
    """

    _batch_keys = ("input_ids", "labels")
    _transform = "causal_lm"

    def _reject_skip_prepare_without_labels(self, given: dict[str, Any], *args: Any) -> None:
        """Keeps TRL's check for a column of labels from streamshard Datasets, whose transform makes them."""
        others = {name: dataset for name, dataset in given.items() if dataset_of(dataset) is None}
        super()._reject_skip_prepare_without_labels(others, *args)

    def _weight(self, batch: Any) -> int:
        """The number of labels that the batch teaches. Raises unless it comes from `causal_lm`."""
        self._check_batch(batch)
        self._loss_shifts_labels = True
        return super()._weight(batch)


class DPOTrainer(_TrlTrainer, trl.DPOTrainer):
    """TRL's DPOTrainer, for a Dataset or Loader with the `preference` transform. It resumes from a cursor.

    All pairs of an optimizer step weigh the same, however they are spread over ranks and micro-batches. Filler and
    pairs with nothing to learn are left out.

    Args:
        train_dataset: A Dataset or Loader whose batches come from that transform.
        args: The `DPOConfig`. An option that asks for other batches than the Dataset makes is refused.
        **kwargs: The other arguments of `trl.DPOTrainer`.

    Example:
        dataset = ss.Dataset(url, batch_size=4, transform=ss.transforms.preference())
        DPOTrainer(model, args=trl.DPOConfig("run"), train_dataset=dataset).train()
    """

    _batch_keys = ("input_ids", "attention_mask", "completion_mask")
    _transform = "preference"

    def _weight(self, batch: Any) -> int:
        """The number of the batch's pairs that have a token to learn."""
        return 0 if is_filler(batch) else int(self._counted_pairs(batch).sum())

    def _counted_pairs(self, batch: Any) -> torch.Tensor:
        """For each pair, whether it has a token to learn."""
        self._check_batch(batch)
        return torch.logical_or(*batch["completion_mask"][:, 1:].any(1).chunk(2))

    def _batch_loss(self, model: Any, inputs: Any, return_outputs: bool, num_items_in_batch: Any) -> Any:
        """The mean over the pairs that count, and outputs for all of them."""
        counted = self._counted_pairs(inputs)
        has_pairs = bool(counted.any()) and not self._is_empty
        # TRL gathers a reward for each pair, in a way that needs as many pairs on each rank.
        gather = self.accelerator.gather
        self.accelerator.gather = lambda values: gather_rows(values.detach(), has_pairs or not values.ndim)
        try:
            loss = super()._batch_loss(model, _only_pairs(inputs, counted) if has_pairs else inputs, False, None)
        finally:
            self.accelerator.gather = gather
        if not has_pairs:
            self._forget_empty_rewards()
        if not return_outputs:
            return loss
        with torch.no_grad():
            arguments = {name: value for name, value in inputs.items() if name != "completion_mask"}
            return loss, model(**arguments | {"use_cache": False})

    def _forget_empty_rewards(self) -> None:
        """Where no rank had a pair, TRL has noted the mean of no rewards, which would make those in the log NaN."""
        metrics = self._metrics["train" if self.model.training else "eval"]
        for name in [name for name, values in metrics.items() if math.isnan(values[-1])]:
            metrics[name].pop()
            if not metrics[name]:
                del metrics[name]

    def _init_training_state(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """The epoch and step to go on from. Raises if a synced reference model cannot be restored."""
        position = super()._init_training_state(*args, **kwargs)
        if self.args.sync_ref_model and self.state.global_step >= self.args.ref_model_sync_steps:
            raise SettingsError(
                "With sync_ref_model=True the reference model has changed since the run began, and TRL does not save "
                "it, so this run cannot resume as it was. To go on with a fixed reference, set sync_ref_model=False."
            )
        return position


def _only_pairs(batch: Mapping[str, Any], kept: torch.Tensor) -> dict[str, Any]:
    """A batch with only these pairs. A tensor has two rows for each pair, or one."""
    rows = {len(kept): kept, 2 * len(kept): kept.repeat(2)}
    along = [name for name, value in batch.items() if getattr(value, "ndim", 0) and len(value) in rows]
    return {**batch, **{name: batch[name][rows[len(batch[name])]] for name in along}}


def _without_batching(config: Any) -> Any:
    """A config whose switches for making batches are off. TRL would refuse them for data that it has not prepared."""
    switches = [name for name in TRL_ADVICE if getattr(config, name, None) is True]
    if switches:
        config = copy.copy(config)
        vars(config).update(dict.fromkeys(switches, False))
    return config
