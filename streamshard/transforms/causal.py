"""The transform that gives a causal language model its arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from streamshard.arguments import switch
from streamshard.batching.allocation import empty
from streamshard.batching.fields import IGNORED, LOSS_MASKS
from streamshard.errors import SettingsError
from streamshard.format.values import without_torch
from streamshard.inputs.processor import IMAGES, ImageProcessor
from streamshard.transforms.arrays import Array, array_at, is_array, like
from streamshard.transforms.isolation import leak_of, needs_one_row
from streamshard.transforms.other_keys import passed_on
from streamshard.transforms.tokens import Tokens, check_names, field_name, is_packed
from streamshard.transforms.vision import image_arguments, leak_of_processor, processor_of

if TYPE_CHECKING:
    import torch


def causal_lm(
    field: str = "tokens",
    mask: str | Literal[False] | None = None,
    varlen: bool = False,
    *,
    keep_apart: bool = True,
    labels: str | Literal[False] | None = None,
    shift: bool = False,
    model: torch.nn.Module | None = None,
    processor: Any = None,
) -> CausalLM:
    """Turns a batch into what `model(**batch)` takes: `input_ids`, `labels`, and what tells its samples apart.

    The labels are not shifted. They are -100 on padding, on filler and on each packed piece's first token.

    Args:
        field: The field of tokens.
        mask: A field that is 0 at the tokens not to learn. By default a stored `loss_mask`; False learns every token.
        varlen: Whether the batch becomes one row without padding, for FlashAttention.
        keep_apart: Whether packed rows come with the arguments that keep a Hugging Face model from attending across
            their samples. Turn it off for a model of your own that takes only `position_ids`.
        labels: A field with the labels. By default stored `labels`, if they are the tokens or -100; False ignores them.
        shift: Whether to add `shift_labels`, which holds at each token the label of the next one in its sample.
        model: The model to be trained. If it cannot keep samples apart, packed rows are refused.
        processor: The Hugging Face processor that converted the data, or its name. It adds the pixels of the batch's
            images, as its model takes them.

    Example:
        ss.Dataset(url, batch_size=8, pack=2048, transform=ss.transforms.causal_lm(model=model))
    """
    optional = {"mask": mask, "labels": labels}
    named = {argument: name for argument, name in optional.items() if name is not None and name is not False}
    check_names("causal_lm", field=field, **named)
    transform = CausalLM(
        field=field,
        mask=mask,
        labels=labels,
        varlen=switch(varlen, "varlen") or (model is not None and needs_one_row(model)),
        keep_apart=switch(keep_apart, "keep_apart"),
        shift=switch(shift, "shift"),
        leak=None if model is None else leak_of(model),
    )
    if processor is not None:
        loaded = processor_of(processor)
        settings: dict[str, Any] = vars(transform) | {"leak": transform.leak or leak_of_processor(loaded)}
        transform = VisionLM(**settings, processor=loaded)
    if varlen:
        transform.check_packing()
    return transform


@dataclass(frozen=True)
class CausalLM:
    """The transform that `causal_lm` returns. That function describes its settings."""

    field: str
    mask: str | Literal[False] | None
    labels: str | Literal[False] | None
    varlen: bool
    keep_apart: bool
    shift: bool
    leak: str | None  # Why the user's model must get no packed rows.

    def check_packing(self) -> None:
        """Raises if the model cannot take several samples in a row."""
        if self.leak:
            raise SettingsError(self.leak)

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        tokens = Tokens.find(batch, self.field, "causal_lm")
        masks = self._mask_names(batch, tokens)
        labels_name = self._labels_name(batch, tokens)
        labels = tokens.ids if labels_name is None else tokens.beside(batch, labels_name, "labels")
        learned = tokens.counted
        for name in masks:
            learned = learned & tokens.mask(batch, name, "causal_lm")
        others = passed_on(batch, [*tokens.keys, *masks, labels_name or "labels"], "causal_lm")
        if is_packed(batch) or self.varlen:
            self.check_packing()
            inputs = self._packed(batch, tokens, labels, learned)
        else:
            inputs = self._padded(tokens, labels, learned)
        if self.varlen:
            others = _as_one_row(others, tokens)
        if not (inputs["labels"][:, 1:] != IGNORED).any():
            # A Hugging Face model divides its summed loss by this, in place of the count of labels, which gives NaN.
            inputs["num_items_in_batch"] = np.ones((), np.int64)
        return like(batch[tokens.name], inputs) | others

    def _padded(self, tokens: Tokens, labels: Array, learned: Array) -> dict[str, Any]:
        """The model's arguments for rows of one sample each: the ids, the attention mask and the labels."""
        learned = learned.copy()
        learned[:, 1:] &= tokens.attended[:, :-1]  # Padding that was stored before the tokens predicts nothing.
        targets = self._targets(labels, learned)
        return {"input_ids": tokens.ids, "attention_mask": tokens.attended.astype(np.int64), **targets}

    def _packed(self, batch: Mapping[str, Any], tokens: Tokens, labels: Array, learned: Array) -> dict[str, Any]:
        """The model's arguments for rows of several samples: the ids, positions, labels and the samples' bounds."""
        positions = without_torch(batch["position_ids"]) if is_packed(batch) else tokens.attended.cumsum(1) - 1
        learned = learned & (positions > 0)  # Nothing before it may predict a piece's first token.
        if "attention_mask" in tokens.keys and (learned[:, 1:] & ~tokens.attended[:, :-1]).any():
            raise SettingsError(
                'These samples were stored with padding before their tokens, as their "attention_mask" shows, and '
                "in a packed row the model would attend to it. Store them without padding, or leave out pack=."
            )
        rows = {"input_ids": tokens.ids, "position_ids": positions, **self._targets(labels, learned)}
        if self.varlen:
            rows = _as_one_row(rows, tokens)
        bounds = sample_bounds(rows["position_ids"]) if self.keep_apart or self.varlen else {}
        # With a key-value cache, a Hugging Face model does not look for the bounds.
        return rows | bounds | ({"use_cache": False} if self.keep_apart else {})

    def _targets(self, labels: Array, learned: Array) -> dict[str, Array]:
        """`labels`, which are -100 where nothing is `learned`, and `shift_labels` if they were asked for."""
        targets = {"labels": empty(labels.shape, np.dtype(np.int64))}
        targets["labels"][...] = labels
        np.copyto(targets["labels"], IGNORED, where=~learned)
        if self.shift:
            # A sample's last token is followed by padding or by a first token, so its label is -100.
            targets["shift_labels"] = np.roll(targets["labels"], -1, 1)
            targets["shift_labels"][:, -1:] = IGNORED
        return targets

    def _mask_names(self, batch: Mapping[str, Any], tokens: Tokens) -> list[str]:
        """The masks to apply: the one that was named, or else all that were stored for these tokens."""
        if self.mask is not None:
            return [field_name(batch, self.mask, "loss_mask", "causal_lm")] if self.mask else []
        names = [tokens.mask_name, *LOSS_MASKS] if tokens.is_main else [tokens.mask_name]
        return [name for name in dict.fromkeys(names) if is_array(batch.get(name))]

    def _labels_name(self, batch: Mapping[str, Any], tokens: Tokens) -> str | None:
        """The field with the labels, or None if they are the tokens."""
        if self.labels is not None:
            return field_name(batch, self.labels, "tokens", "causal_lm") if self.labels else None
        if not (tokens.is_main and is_array(batch.get("labels")) and _are_token_labels(batch, tokens)):
            return None
        stored = tokens.beside(batch, "labels", "labels")
        if ((stored != tokens.ids) & (stored != IGNORED) & tokens.attended).any():
            raise SettingsError(
                f'The stored "labels" are as long as "{tokens.name}", but are not those tokens or {IGNORED}. If they '
                'are the targets, not shifted, pass labels="labels" to causal_lm. To learn the tokens, pass '
                "labels=False."
            )
        return None if self.mask is False else "labels"


@dataclass(frozen=True)
class VisionLM(CausalLM):
    """`causal_lm` with a processor. That is slow and loads torch, so it runs where the user's transforms do."""

    processor: ImageProcessor

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        inputs = super().__call__({name: value for name, value in batch.items() if name != IMAGES})
        ids = inputs["input_ids"]
        return inputs | like(ids, image_arguments(self.processor, batch.get(IMAGES), without_torch(ids)))


def _are_token_labels(batch: Mapping[str, Any], tokens: Tokens) -> bool:
    """Whether "labels" are meant for each token, and are not a sample's classes. Only such labels hold -100."""
    labels, lengths = without_torch(batch["labels"]), array_at(batch, "labels_lengths")
    if tokens.is_beside(batch, "labels"):
        return True
    if lengths is None or labels.ndim != lengths.ndim + 1:
        return False
    given = np.arange(labels.shape[-1]) < lengths[..., None]
    rows = (given & (labels == IGNORED)).any(tuple(range(1, labels.ndim)))
    return bool((rows & tokens.counted.any(1)).any())  # Filler has nothing but -100.


def _as_one_row(values: Mapping[str, Any], tokens: Tokens) -> dict[str, Any]:
    """The values, with those that lie along the tokens as one row without padding."""
    along = [name for name, value in values.items() if getattr(value, "shape", ())[:2] == tokens.ids.shape]
    return {**values, **{name: values[name][tokens.attended][None] for name in along}}


def sample_bounds(positions: Any) -> dict[str, Any]:
    """FlashAttention's arguments for packed rows: where each sample starts, with the rows laid end to end.

    Args:
        positions: The `position_ids` of a packed batch.

    Example:
        model(**batch, **ss.transforms.sample_bounds(batch["position_ids"]))
    """
    rows = without_torch(positions).astype(np.int32)
    starts = np.ones(rows.shape, bool)
    starts[:, 1:] = np.diff(rows) != 1
    bounds = np.append(np.flatnonzero(starts), rows.size).astype(np.int32)
    longest = int(np.diff(bounds).max(initial=0))
    made = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
    return like(positions, made)
