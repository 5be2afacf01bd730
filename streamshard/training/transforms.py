"""Ready-made batch transforms. They are classes underneath, so that spawned workers can unpickle them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from streamshard.errors import SettingsError

IGNORED = -100


def causal_lm(field: str = "tokens", mask: str | None = None) -> CausalLM:
    """Turns a batch into the arguments of a causal language model: `input_ids`, `attention_mask` and `labels`.

    The labels are not shifted. They are -100 on padding, on filler, and where the `mask` field is 0.
    """
    return CausalLM(field, mask)


@dataclass(frozen=True)
class CausalLM:
    field: str
    mask: str | None

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        tokens = _tensor(batch, self.field, "causal_lm").long()
        if tokens.ndim != 2:
            raise SettingsError(f'causal_lm needs "{self.field}" as [rows, tokens]. Set batch_size or max_tokens.')
        lengths = batch.get(f"{self.field}_lengths")
        real = torch.ones_like(tokens, dtype=torch.bool)
        if lengths is not None:
            real = torch.arange(tokens.shape[1]) < lengths[:, None]
        elif (valid := batch.get(f"{self.field}_valid")) is not None:
            real = real & valid[:, None]
        learned = real & ~batch["_filler"][:, None] if "_filler" in batch else real
        if self.mask is not None:
            mask, mask_lengths = _tensor(batch, self.mask, "causal_lm"), batch.get(f"{self.mask}_lengths")
            if mask.shape != tokens.shape or (mask_lengths is not None and not mask_lengths.equal(real.sum(1))):
                raise SettingsError(f'The mask "{self.mask}" must be as long as "{self.field}" in every sample.')
            learned = learned & (mask != 0)
        # A negative pad, such as -100, would be an error in the model's embedding.
        inputs = tokens.masked_fill(~real & (tokens < 0), 0)
        return {"input_ids": inputs, "attention_mask": real.long(), "labels": tokens.masked_fill(~learned, IGNORED)}


def _tensor(batch: Mapping[str, Any], name: str, user: str) -> torch.Tensor:
    value = batch.get(name)
    if not isinstance(value, torch.Tensor):
        numeric = ", ".join(key for key, other in batch.items() if isinstance(other, torch.Tensor))
        raise SettingsError(f'{user} needs a numeric field "{name}". The batch has: {numeric or "none"}.')
    return value
