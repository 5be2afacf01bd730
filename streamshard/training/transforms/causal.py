"""The transform that gives a causal language model its arguments."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from streamshard.arguments import switch
from streamshard.frameworks import flash_attention_is_loaded
from streamshard.training.transforms.tokens import IGNORED, Tokens, check_names, field_name, is_packed

_USUAL_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "attention_mask")


def causal_lm(
    field: str = "tokens",
    mask: str | None = None,
    varlen: bool = False,
    *,
    keep_apart: bool = False,
    labels: str | None = None,
    shift: bool = False,
) -> CausalLM:
    """Turns a batch into the arguments of a causal language model: `input_ids`, `labels`, and `attention_mask` or, for
    packed rows, `position_ids`.

    The labels are the tokens, or the stored field that `labels` names, and are not shifted. They are -100 on padding,
    on filler, on each packed piece's first token, and where the `mask` field is 0. `shift` adds `shift_labels`, which
    holds at each token the label of the next one in its sample. With `varlen`, the batch is one row without padding,
    with the bounds that FlashAttention takes.

    A Hugging Face model attends across the samples of a packed row if it has a key-value cache, which is its default,
    or if FlashAttention gets several rows. `keep_apart` adds the arguments that prevent both.
    """
    optional = {argument: name for argument, name in {"mask": mask, "labels": labels}.items() if name is not None}
    check_names("causal_lm", field=field, **optional)
    varlen, keep_apart = switch(varlen, "varlen"), switch(keep_apart, "keep_apart")
    return CausalLM(field, mask, varlen, keep_apart, labels=labels, shift=switch(shift, "shift"))


@dataclass(frozen=True)
class CausalLM:
    field: str
    mask: str | None
    varlen: bool
    keep_apart: bool = False
    sender_has_flash: bool = False
    labels: str | None = None
    shift: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has loaded no model, so it is told what the main process has."""
        return {**vars(self), "sender_has_flash": self.sender_has_flash or flash_attention_is_loaded()}

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        tokens, packed = Tokens.find(batch, self.field, "causal_lm"), is_packed(batch)
        ids, labels, learned = tokens.ids, tokens.ids, tokens.counted
        positions = (batch["position_ids"] if packed else torch.arange(ids.shape[1], device=ids.device)).expand_as(ids)
        if packed or self.varlen:
            learned = learned & (positions > 0)  # Nothing before it may predict a piece's first token.
        if self.mask is not None:
            learned = learned & tokens.mask(batch, self.mask, "causal_lm")
        if self.labels is not None:
            labels = tokens.beside(batch, field_name(batch, self.labels, "tokens", "causal_lm"), "labels").long()
            learned = learned & (labels != IGNORED)
        self._warn_about_unused_fields(batch, tokens, learned, positions)
        targets = {"labels": labels.masked_fill(~learned, IGNORED)}
        if self.shift:
            # A sample's last token is followed by padding or by a first token, so its label is -100.
            targets["shift_labels"] = targets["labels"].roll(-1, 1)
            targets["shift_labels"][:, -1:] = IGNORED
        if not (packed or self.varlen):
            return {"input_ids": ids, "attention_mask": tokens.real.long(), **targets}
        rows = {"input_ids": ids, "position_ids": positions, **targets}
        if self.varlen:
            rows = {name: tensor[tokens.real][None] for name, tensor in rows.items()}
        return rows | self._separation(rows["position_ids"])

    def _separation(self, positions: torch.Tensor) -> dict[str, Any]:
        """What a model needs beside `position_ids` to keep the samples of these rows apart."""
        if self.keep_apart:
            return {**sample_bounds(positions), "use_cache": False}
        if self.varlen:
            return sample_bounds(positions)
        # Further keys would break a model that takes only three, so they come unasked only where those give a wrong
        # result. They are all tensors, for a loop that moves each value to its device.
        if len(positions) > 1 and (self.sender_has_flash or flash_attention_is_loaded()):
            return {name: torch.as_tensor(value) for name, value in sample_bounds(positions).items()}
        return {}

    def _warn_about_unused_fields(
        self, batch: Mapping[str, Any], tokens: Tokens, learned: torch.Tensor, positions: torch.Tensor
    ) -> None:
        unused = {"labels": "labels"} if self.labels is None else {}  # Each field, and the argument that would use it.
        if self.mask is None:
            unused |= dict.fromkeys((tokens.mask_name, *_USUAL_MASKS), "mask")
        for name, argument in unused.items():
            stored = batch.get(name)
            if not isinstance(stored, torch.Tensor) or stored.shape != tokens.ids.shape:
                continue
            against = stored.long() != tokens.ids if argument == "labels" else stored == 0
            if (against & learned & (positions > 0)).any():
                reason = f'causal_lm does not use "{name}", so the model also learns the tokens that it leaves out.'
                warnings.warn(f'{reason} Pass {argument}="{name}".', stacklevel=1)


def sample_bounds(positions: torch.Tensor) -> dict[str, Any]:
    """FlashAttention's arguments for packed rows: where each sample starts, with the rows laid end to end."""
    starts = (positions.diff(prepend=positions[:, :1]) != 1).flatten().nonzero()[:, 0]
    bounds = torch.cat([starts, starts.new_tensor([positions.numel()])]).int()
    longest = int(bounds.diff().max()) if len(starts) else 0
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}
