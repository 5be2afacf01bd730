"""Finds a field of tokens in a batch, and tells its real tokens from padding and filler."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from streamshard.errors import SettingsError

IGNORED = -100


@dataclass(frozen=True)
class Tokens:
    """A batch's field of tokens. Each tensor is [rows, tokens]."""

    name: str
    ids: torch.Tensor
    real: torch.Tensor  # False on padding.
    counted: torch.Tensor  # False on padding and on filler.

    @classmethod
    def find(cls, batch: Mapping[str, Any], name: str, transform: str) -> Tokens:
        name = field_name(batch, name, "tokens", transform)
        ids = batch[name].long()
        if ids.ndim != 2:
            raise SettingsError(f'{transform} needs "{name}" as [rows, tokens]. Set batch_size or max_tokens.')
        real = torch.ones_like(ids, dtype=torch.bool)
        if is_packed(batch):
            if ids.shape != batch["segment_ids"].shape:
                raise SettingsError(f'"{name}" is not packed, since it is not as long as the length field.')
            real = batch["segment_ids"] > 0
        elif (lengths := batch.get(f"{name}_lengths")) is not None:
            real = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
        elif (valid := batch.get(f"{name}_valid")) is not None:
            real = real & valid[:, None]
        # A negative pad, such as -100, would be an error in the model's embedding.
        ids = ids.masked_fill(~real & (ids < 0), 0)
        return cls(name, ids, real, real & ~batch["_filler"][:, None] if "_filler" in batch else real)

    @property
    def mask_name(self) -> str:
        """The name under which converting a chat stores the loss mask of these tokens."""
        return "loss_mask" if self.name == "tokens" else f"{self.name.removesuffix('_tokens')}_loss_mask"

    def beside(self, batch: Mapping[str, Any], name: str, role: str) -> torch.Tensor:
        """Another field of the batch, which must have a value for each of these tokens."""
        values: torch.Tensor = batch[name]
        lengths = batch.get(f"{name}_lengths")
        if values.shape != self.ids.shape or (lengths is not None and not lengths.equal(self.real.sum(1))):
            raise SettingsError(f'The {role} "{name}" must be as long as "{self.name}" in every sample.')
        return values

    def mask(self, batch: Mapping[str, Any], name: str, transform: str) -> torch.Tensor:
        """Where the mask of this name, or of this stem, is not 0."""
        name = field_name(batch, name, "loss_mask", transform)
        mask = self.beside(batch, name, "mask")
        if mask.is_signed() and (mask[self.real] == IGNORED).any():
            advice = f'Pass labels="{name}" to causal_lm, or make a mask of {name} != {IGNORED} in a sample_transform.'
            raise SettingsError(f'"{name}" holds {IGNORED}, so it is labels and no mask. {advice}')
        return mask != 0


def field_name(batch: Mapping[str, Any], name: str, suffix: str, transform: str) -> str:
    """The batch's numeric field that is called `name`, or else `<name>_<suffix>`."""
    numeric = [key for key, value in batch.items() if isinstance(value, torch.Tensor)]
    names = [name] if name.endswith(suffix) else [name, f"{name}_{suffix}"]
    for found in names:
        if found in numeric:
            return found
    wanted = " or ".join(f'"{each}"' for each in names)
    raise SettingsError(f"{transform} needs a numeric field {wanted}. The batch has: {', '.join(numeric) or 'none'}.")


def check_names(transform: str, **names: object) -> None:
    """Refuses arguments that are not the names of fields, as when the maker of a transform is given a batch."""
    for argument, name in names.items():
        if isinstance(name, Mapping):
            call = f"transform=ss.transforms.{transform}()"
            raise SettingsError(f"{transform} makes a transform, so call it first: {call}.")
        if not isinstance(name, str):
            raise SettingsError(f"{transform} takes the names of fields, not {argument}={name!r:.80}.")


def is_packed(batch: Mapping[str, Any]) -> bool:
    """A stored field may be called `segment_ids` too, but only packing gives a row several lengths."""
    lengths = (value for name, value in batch.items() if name.endswith("_lengths") and isinstance(value, torch.Tensor))
    return "segment_ids" in batch and any(value.ndim == 2 for value in lengths)
