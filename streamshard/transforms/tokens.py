"""Finds a field of tokens in a batch, and tells its real tokens from padding and filler."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.batching.fields import IGNORED, TOKEN_FIELDS, is_labels, is_mask
from streamshard.batching.jagged import is_jagged
from streamshard.batching.keys import LENGTHS, VALID
from streamshard.errors import SettingsError
from streamshard.format.values import without_torch
from streamshard.transforms.arrays import Array, array_at, is_array


@dataclass(frozen=True)
class Tokens:
    """A batch's field of tokens. Each array is [rows, tokens]."""

    name: str
    ids: Array
    real: Array  # False on padding.
    attended: Array  # False also on padding that was stored, as an "attention_mask" shows.
    counted: Array  # False on all padding and on filler.
    is_main: bool  # Whether fields with plain names, such as "labels", belong to these tokens.
    keys: tuple[str, ...]  # The fields and keys that all this was read from.

    @classmethod
    def find(cls, batch: Mapping[str, Any], name: str, transform: str) -> Tokens:
        """The batch's tokens with this name or stem, and their masks. Errors name the `transform`."""
        name = field_name(batch, name, "tokens", transform)
        check_padded((key for key in batch if is_jagged(batch, key) and batch[key].ndim == 1), [name])
        ids = without_torch(batch[name]).astype(np.int64, copy=False)
        if ids.ndim != 2:
            raise SettingsError(f'{transform} needs "{name}" as [rows, tokens]. Set batch_size or max_tokens.')
        keys = [name]
        if is_packed(batch):
            if ids.shape != batch["segment_ids"].shape:
                raise SettingsError(f'"{name}" is not packed, since it is not as long as the length field.')
            real = without_torch(batch["segment_ids"]) > 0
            keys += ["segment_ids", "position_ids"]
        elif (lengths := array_at(batch, name + LENGTHS)) is not None:
            real = np.arange(ids.shape[1]) < lengths[:, None]
        elif (valid := array_at(batch, name + VALID)) is not None:
            real = np.broadcast_to(valid[:, None], ids.shape)
        else:
            real = np.ones(ids.shape, bool)
        if ids.min(initial=0) < 0:  # A negative pad, such as -100, would be an error in the model's embedding.
            ids = np.where(~real & (ids < 0), 0, ids)
        is_main = name == next((usual for usual in TOKEN_FIELDS if usual in batch), name)
        attended = real
        stored = array_at(batch, "attention_mask")
        if is_main and stored is not None and stored.shape == ids.shape:
            attended = real & (stored != 0)
            keys.append("attention_mask")
        filler = array_at(batch, "_filler")
        counted = attended if filler is None else attended & ~filler[:, None]
        return cls(name, ids, real, attended, counted, is_main, tuple(keys))

    @property
    def mask_name(self) -> str:
        """The name under which converting a chat stores the loss mask of these tokens."""
        return "loss_mask" if self.name == "tokens" else f"{self.name.removesuffix('_tokens')}_loss_mask"

    def is_beside(self, batch: Mapping[str, Any], name: str) -> bool:
        """Whether another field of the batch has a value for each of these tokens."""
        lengths = array_at(batch, name + LENGTHS)
        return batch[name].shape == self.ids.shape and (lengths is None or np.array_equal(lengths, self.real.sum(1)))

    def beside(self, batch: Mapping[str, Any], name: str, role: str) -> Array:
        """Another field of the batch, which must have a value for each of these tokens."""
        if not self.is_beside(batch, name):
            raise SettingsError(f'The {role} "{name}" must be as long as "{self.name}" in every sample.')
        return np.asarray(without_torch(batch[name]))

    def mask(self, batch: Mapping[str, Any], name: str, transform: str) -> Array:
        """Where the mask of this name, or of this stem, is not 0."""
        name = field_name(batch, name, "loss_mask", transform)
        mask = self.beside(batch, name, "mask")
        if mask.dtype.kind in "if" and ((mask == IGNORED) & self.real).any():
            advice = f'Pass labels="{name}" to causal_lm, or make a mask of {name} != {IGNORED} in a sample_transform.'
            raise SettingsError(f'"{name}" holds {IGNORED}, so it is labels and no mask. {advice}')
        if mask.dtype.kind == "f" and ((mask != 0) & (mask != 1) & self.real).any():
            advice = "Make a mask of 0 and 1 in a transform, and apply the weights in your loss."
            raise SettingsError(f'"{name}" holds weights, and {transform} can only learn a token or not. {advice}')
        return mask.astype(bool, copy=False)


def field_name(batch: Mapping[str, Any], name: str, suffix: str, transform: str) -> str:
    """The batch's numeric field that is called `name`, or else `<name>_<suffix>`."""
    names = [name] if name.endswith(suffix) else [name, f"{name}_{suffix}"]
    for found in names:
        if is_array(batch.get(found)):
            return found
    wanted = " or ".join(f'"{each}"' for each in names)
    numeric = [key for key, value in batch.items() if is_array(value)]
    raise SettingsError(f"{transform} needs a numeric field {wanted}. The batch has: {', '.join(numeric) or 'none'}.")


def check_padded(jagged: Iterable[str], used: Collection[str]) -> None:
    """Refuses jagged labels, masks and tokens. `used` has the fields that a transform reads, or their stems."""
    for name in jagged:
        if is_labels(name) or is_mask(name) or name in used or str(name).removesuffix("_tokens") in used:
            raise SettingsError(
                f'The transforms for language models need "{name}" in rows, and it is jagged. Leave it out of pad. '
                "For tokens without padding, use pack= or causal_lm(varlen=True)."
            )


def check_names(transform: str, **names: object) -> None:
    """Refuses arguments that are not the names of fields, as when the maker of a transform is given a batch."""
    for argument, name in names.items():
        if isinstance(name, Mapping):
            call = f"transform=ss.transforms.{transform}()"
            raise SettingsError(f"{transform} makes a transform, so call it first: {call}.")
        if not isinstance(name, str):
            raise SettingsError(f"{transform} takes the names of fields, not {argument}={name!r:.80}.")


def is_packed(batch: Mapping[str, Any]) -> bool:
    """Whether a batch has packed rows.

    A stored field may be called `segment_ids` too, but only packing gives a row several lengths.
    """
    lengths = (value for name, value in batch.items() if str(name).endswith(LENGTHS) and is_array(value))
    return "segment_ids" in batch and any(value.ndim == 2 for value in lengths)
