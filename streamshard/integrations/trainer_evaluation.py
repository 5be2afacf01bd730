"""The part of the Hugging Face Trainer that evaluates and predicts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import transformers
from accelerate.utils import gather_object, recursively_apply
from torch.utils.data import default_convert

from streamshard.batching.keys import ID_KEYS
from streamshard.errors import SettingsError
from streamshard.integrations.checks import check_classes, dataset_of, place
from streamshard.integrations.evaluation_data import (
    ROW_KEYS,
    can_be_unpacked,
    collating_arguments,
    fits,
    in_stored_order,
    makes_model_inputs,
    transform_arguments,
    with_row_keys,
)
from streamshard.integrations.filler import is_filler, marking_filler
from streamshard.integrations.gathering import gather_rows, is_first_reader
from streamshard.integrations.trainer_loss import WeighingTrainer
from streamshard.training.dataset import Dataset
from streamshard.training.loader import Loader
from streamshard.transforms import causal_lm


@dataclass
class _Evaluation:
    """What one iteration of evaluation collects beside the stock Trainer's outputs."""

    is_first_reader: bool
    gathers: bool  # False if every process reads all samples in stored order.
    at_filler: bool = False
    rows: int = 0  # In the batch in hand.
    losses: list[tuple[float, float]] = field(default_factory=list)  # Each of this rank's losses, and its weight.
    row_keys: list[Any] = field(default_factory=list)  # By step, for all ranks' rows.
    row_losses: list[Any] = field(default_factory=list)

    def begin_step(self, filler: bool, keys: torch.Tensor | None) -> None:
        """Notes whether the next batch is filler, and gathers the source and id of each of its rows."""
        self.at_filler = filler
        if keys is not None:
            self.rows = len(keys)
            self.row_keys.append(self.gather(keys).cpu())

    def note_loss(self, loss: torch.Tensor, weight: float) -> None:
        """Keeps a batch's loss for the mean, and once for each row if rows are gathered."""
        self.losses.append((loss.item(), weight))
        if self.row_keys:
            self.row_losses.append(self.gather(loss.float().repeat(self.rows)).cpu())

    def gather(self, rows: Any) -> Any:
        """All ranks' rows without filler and peers' copies, or the rows as they are if nothing is gathered."""
        return gather_rows(rows, self.is_first_reader and not self.at_filler) if self.gathers else rows

    def in_stored_order(self, outputs: Any) -> Any:
        """Gathered outputs, with their rows sorted by sample. One that has no row for each sample stays as it is."""
        if not (self.gathers and self.row_keys):
            return outputs
        sources, ids = torch.cat(self.row_keys).numpy().T
        order = np.lexsort([ids, sources])

        def has_rows(value: Any) -> bool:
            return isinstance(value, np.ndarray) and len(value) == len(order)

        return recursively_apply(lambda rows: rows[order], outputs, test_type=has_rows)

    def metrics(self, compute_metrics: Callable[[Any], Any], gathered: Any) -> Any:
        """The user's metrics of the rows in stored order. A row's loss is that of its batch."""
        losses = gathered.losses
        if losses is not None and self.row_losses:
            losses = torch.cat(self.row_losses).numpy()
        outputs = self.in_stored_order([gathered.predictions, gathered.label_ids, gathered.inputs, losses])
        return compute_metrics(transformers.EvalPrediction(*outputs))

    def mean_loss(self) -> float | None:
        """The mean over all labels. The Trainer's own weighs all batches alike, and so changes with the batching."""
        losses = gather_object(self.losses if self.is_first_reader else [])
        if not losses:
            return None
        return float(
            sum(loss * weight for loss, weight in losses if weight) / (sum(weight for _, weight in losses) or 1)
        )


class EvaluatingTrainer(WeighingTrainer):
    """Makes the Loaders of a Trainer, and evaluates each sample once whatever the batching and the ranks."""

    compute_metrics: Any
    gather_function: Any
    _evaluation: _Evaluation | None = None

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        given = self.eval_dataset[given] if isinstance(given, str) else given
        if not isinstance(given, Dataset | Loader):
            return super().get_eval_dataloader(eval_dataset)
        return self._evaluation_loader(given, predicting=False)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if not isinstance(test_dataset, Dataset | Loader):
            return super().get_test_dataloader(test_dataset)
        return self._evaluation_loader(test_dataset, predicting=True)

    def evaluation_loop(self, dataloader: Any, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        """The stock loop, but on a Loader each sample counts once, and the outputs come in stored order."""
        loop = functools.partial(super().evaluation_loop, dataloader, *args, metric_key_prefix=metric_key_prefix)
        if not isinstance(dataloader, Loader):
            return loop(**kwargs)
        if self.args.batch_eval_metrics and self.compute_metrics:
            raise SettingsError("batch_eval_metrics does not work on a streamshard Dataset's batches. Leave it out.")
        dataloader.set_epoch(0)
        dataloader.seek(0)
        evaluation = _Evaluation(is_first_reader(dataloader.dataset, self.args.process_index), self._joins_rows)
        gather_function, compute_metrics = self.gather_function, self.compute_metrics
        self._evaluation = evaluation
        self.gather_function = evaluation.gather
        self.compute_metrics = compute_metrics and functools.partial(evaluation.metrics, compute_metrics)
        try:
            output = loop(**kwargs)
        finally:
            self._evaluation = None
            self.gather_function = gather_function
            self.compute_metrics = compute_metrics
        if (loss := evaluation.mean_loss()) is not None:
            output.metrics[f"{metric_key_prefix}_loss"] = loss
        predictions, labels = evaluation.in_stored_order([output.predictions, output.label_ids])
        return output._replace(predictions=predictions, label_ids=labels, num_samples=len(dataloader.dataset.source))

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """The stock step, which on a Loader also notes the batch's loss and weight for the mean."""
        if (evaluation := self._evaluation) is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        weight = float(self._weight(inputs))
        self._is_empty = not weight
        if self._needs_item_count and (items := self._get_num_items_in_batch([inputs], self.args.device)) is not None:
            weight = float(items.sum())
        if "labels" not in inputs or getattr(self.args, "predict_with_generate", False):
            inputs = self._without((*ID_KEYS, "_filler", "num_items_in_batch"), inputs)  # It bypasses compute_loss.
        try:
            loss, *outputs = super().prediction_step(model, inputs, *args, **kwargs)
        finally:
            self._is_empty = False
        if loss is not None:
            evaluation.note_loss(loss, weight)
        return loss, *outputs

    def _noting_rows(self, loader: Loader, batches: Iterator[Any]) -> Iterator[Any]:
        """The batches of an iteration, with filler marked. An evaluation is told which samples their rows have."""
        for batch in marking_filler(loader, batches):
            keys = batch.pop(ROW_KEYS).to(self.args.device) if ROW_KEYS in batch else None
            if self._evaluation is not None:
                self._evaluation.begin_step(is_filler(batch), keys)
            yield batch

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        """The count of these batches' labels, or None in an evaluation that weighs each batch's own mean."""
        if self._evaluation is not None and not self._needs_item_count:
            return None  # Each batch gives its own mean.
        return super()._get_num_items_in_batch(batch_samples, device)

    @property
    def _joins_rows(self) -> bool:
        """Whether outputs are tensors, to be joined into one. Others cannot be sorted afterwards."""
        return bool(self.args.eval_do_concat_batches and not self.args.eval_use_gather_object)

    def _place(self, dataset: Dataset) -> None:
        """Gives a Dataset the Trainer's data-parallel rank. Raises under sequence parallelism."""
        if self.get_sp_size() > 1:
            raise SettingsError(
                "Sequence parallelism (sp_size) would regroup the Dataset's batches, and let the samples of a packed "
                "row see one another. Use context parallelism (cp_size) with max_tokens=, or tensor parallelism."
            )
        sharding = getattr(getattr(self.model, "config", None), "distributed_config", None)
        # The processes that hold one model between them are neighbours.
        peers = self.get_tp_size() * self.get_cp_size() * getattr(sharding, "pp_size", 1)
        processes = self.args.world_size
        place(dataset, self.args.process_index // peers, processes // peers, processes)

    def _loader_of(self, given: Dataset | Loader, persistent: bool = False) -> Loader:
        """The Loader that was given, or one with the Trainer's settings."""
        args = self.args
        loader = given
        if not isinstance(loader, Loader):
            loader = Loader(
                loader,
                num_workers=args.dataloader_num_workers or None,  # The Trainer's default of 0 is no choice.
                pin_memory=args.dataloader_pin_memory and args.device.type != "cpu",
                persistent_workers=persistent,
                prefetch_factor=args.dataloader_prefetch_factor,
                multiprocessing_context=args.dataloader_multiprocessing_context,
            )
        if loader.dataset.world_size > 1 and loader.dataset.planner.settings.tail == "uneven":
            raise SettingsError('With tail="uneven", a rank with one step more would hang. Use "even" or "drop".')
        loader.wrap_iteration = self._noting_rows
        return loader

    def _evaluation_loader(self, given: Dataset | Loader, predicting: bool) -> Loader:
        """A Loader of batches for the model, whose rows carry their ids if predictions or metrics need them."""
        dataset = given.dataset if isinstance(given, Loader) else given
        collate_fn = given.collate_fn if isinstance(given, Loader) and given.collate_fn is not default_convert else None
        if (training := dataset_of(self.train_dataset)) is not None:
            self._place(training)
            check_classes(training, [dataset])
        if dataset.maker.batched:
            self._check_collator(dataset)
            self._place(dataset)
        else:
            given = dataset = self._batched(dataset, training, predicting)
        self._note_transforms(dataset)
        if predicting and dataset.planner.packing and not can_be_unpacked(dataset):
            raise SettingsError(
                "predict gives a row for each sample, but these are longer than a packed row, or their transform needs "
                "such rows. Give it a Dataset with max_tokens= in place of pack=, of source.truncate(n) if need be."
            )
        if predicting or self.compute_metrics:
            batch_size = None if self._joins_rows else self.args.eval_batch_size
            return self._loader_of(with_row_keys(dataset, collate_fn, batch_size))
        # Training keeps its position in its own Loader.
        return self._loader_of(dataset if given is self.train_dataset else given)

    def _batched(self, samples: Dataset, training: Dataset | None, predicting: bool) -> Dataset:
        """A Dataset that batches single samples for the model, on the ranks of training."""
        arguments = self._transform_arguments(samples, training)
        if arguments is None:
            arguments = collating_arguments(samples, self._get_collator_with_removed_columns(self.data_collator))
        elif training is not None and (width := training.planner.settings.pack) and not predicting:
            # Packing cuts the samples that are too long for the model. If there are none, it need cut nothing.
            whole = fits(samples.source, width) or training.planner.pack_whole
            arguments |= {"pack": width, "pack_whole": whole}
        if training is not None:
            arguments |= {"rank": training.rank, "world_size": training.world_size}
        batched = in_stored_order(samples, batch_size=self.args.eval_batch_size, **arguments)
        self._place(batched)
        return batched

    def _transform_arguments(self, samples: Dataset, training: Dataset | None) -> dict[str, Any] | None:
        """The arguments of a Dataset that turn these single samples into the model's inputs, if they are not yet."""
        if makes_model_inputs(samples):
            return transform_arguments(samples)
        if samples.maker.has_transforms:
            return None
        fields = samples.source.schema.names
        lacks_input = getattr(self.model, "main_input_name", None) not in (None, *fields)
        if self._has_own_collator and not (lacks_input and self.args.remove_unused_columns):
            return None
        if training is not None and training.maker.has_transforms:
            lacks_labels = makes_model_inputs(training) and "labels" not in fields
            return transform_arguments(training) if lacks_input or lacks_labels else None
        model: Any = self.model
        return {"transform": causal_lm()} if lacks_input and "tokens" in fields and model.can_generate() else None

    @property
    def _has_own_collator(self) -> bool:
        """Whether the collator is the user's, and not the one that the stock Trainer makes if it is given none."""
        collator = self.data_collator
        if type(collator) is transformers.DataCollatorWithPadding:
            return bool(collator != transformers.DataCollatorWithPadding(self.processing_class))
        return collator is not transformers.default_data_collator

    def _check_collator(self, dataset: Dataset) -> None:
        """Raises if the user gave the Trainer a `data_collator` that this Dataset would not use."""
        if self._has_own_collator and dataset.maker.collate != self.data_collator:
            raise SettingsError(
                "data_collator would not be used, since this Dataset makes its own batches. Pass it to the Dataset as "
                "collate=, or leave it out."
            )
