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
    attended: torch.Tensor  # False also on padding that was stored, as an "attention_mask" shows.
    counted: torch.Tensor  # False on all padding and on filler.
    is_main: bool  # Whether fields with plain names, such as "labels", belong to these tokens.
    keys: tuple[str, ...]  # The fields and keys that all this was read from.

    @classmethod
    def find(cls, batch: Mapping[str, Any], name: str, transform: str) -> Tokens:
        name = field_name(batch, name, "tokens", transform)
        ids = batch[name].long()
        if ids.ndim != 2:
            raise SettingsError(f'{transform} needs "{name}" as [rows, tokens]. Set batch_size or max_tokens.')
        real, keys = torch.ones_like(ids, dtype=torch.bool), [name]
        if is_packed(batch):
            if ids.shape != batch["segment_ids"].shape:
                raise SettingsError(f'"{name}" is not packed, since it is not as long as the length field.')
            real = batch["segment_ids"] > 0
            keys += ["segment_ids", "position_ids"]
        elif (lengths := batch.get(f"{name}_lengths")) is not None:
            real = torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]
        elif (valid := batch.get(f"{name}_valid")) is not None:
            real = real & valid[:, None]
        # A negative pad, such as -100, would be an error in the model's embedding.
        ids = ids.masked_fill(~real & (ids < 0), 0)
        is_main = name == next((usual for usual in ("tokens", "input_ids") if usual in batch), name)
        attended, stored = real, batch.get("attention_mask")
        if is_main and isinstance(stored, torch.Tensor) and stored.shape == ids.shape:
            attended = real & (stored != 0)
            keys.append("attention_mask")
        counted = attended & ~batch["_filler"][:, None] if "_filler" in batch else attended
        return cls(name, ids, real, attended, counted, is_main, tuple(keys))

    @property
    def mask_name(self) -> str:
        """The name under which converting a chat stores the loss mask of these tokens."""
        return "loss_mask" if self.name == "tokens" else f"{self.name.removesuffix('_tokens')}_loss_mask"

    def is_beside(self, batch: Mapping[str, Any], name: str) -> bool:
        """Whether another field of the batch has a value for each of these tokens."""
        lengths = batch.get(f"{name}_lengths")
        return batch[name].shape == self.ids.shape and (lengths is None or lengths.equal(self.real.sum(1)))

    def beside(self, batch: Mapping[str, Any], name: str, role: str) -> torch.Tensor:
        """Another field of the batch, which must have a value for each of these tokens."""
        values: torch.Tensor = batch[name]
        if not self.is_beside(batch, name):
            raise SettingsError(f'The {role} "{name}" must be as long as "{self.name}" in every sample.')
        return values

    def mask(self, batch: Mapping[str, Any], name: str, transform: str) -> torch.Tensor:
        """Where the mask of this name, or of this stem, is not 0."""
        name = field_name(batch, name, "loss_mask", transform)
        mask = self.beside(batch, name, "mask")
        if mask.is_signed() and (mask[self.real] == IGNORED).any():
            advice = f'Pass labels="{name}" to causal_lm, or make a mask of {name} != {IGNORED} in a sample_transform.'
            raise SettingsError(f'"{name}" holds {IGNORED}, so it is labels and no mask. {advice}')
        if mask.is_floating_point() and ((mask != 0) & (mask != 1) & self.real).any():
            advice = "Make a mask of 0 and 1 in a transform, and apply the weights in your loss."
            raise SettingsError(f'"{name}" holds weights, and {transform} can only learn a token or not. {advice}')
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
