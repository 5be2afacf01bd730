"""Ready-made transforms. They are classes underneath, so that spawned workers can unpickle them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamshard.errors import SettingsError
from streamshard.format.moments import Floats, Stats

IGNORED = -100


def causal_lm(field: str = "tokens", mask: str | None = None, varlen: bool = False) -> CausalLM:
    """Turns a batch into the arguments of a causal language model: `input_ids`, `labels`, and `attention_mask` or, for
    packed rows, `position_ids`.

    The labels are not shifted. They are -100 on padding, on filler, on each packed piece's first token, and where the
    `mask` field is 0. With `varlen`, the batch is one row without padding, with the bounds that FlashAttention takes.

    Load a Hugging Face model with `use_cache=False` for packed or `varlen` batches. With a key-value cache, which is
    its default, it ignores where `position_ids` restart, and attends across samples.
    """
    return CausalLM(field, mask, varlen)


@dataclass(frozen=True)
class CausalLM:
    field: str
    mask: str | None
    varlen: bool

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        tokens = _tensor(batch, self.field, "causal_lm").long()
        if tokens.ndim != 2:
            raise SettingsError(f'causal_lm needs "{self.field}" as [rows, tokens]. Set batch_size or max_tokens.')
        lengths = batch.get(f"{self.field}_lengths")
        packed = _is_packed(batch)
        if packed and tokens.shape != batch["segment_ids"].shape:
            raise SettingsError(f'"{self.field}" is not packed, since it is not as long as the length field.')
        positions = batch["position_ids"] if packed else torch.arange(tokens.shape[1], device=tokens.device)
        positions = positions.expand_as(tokens)
        real = torch.ones_like(tokens, dtype=torch.bool)
        if packed:
            real = batch["segment_ids"] > 0
        elif lengths is not None:
            real = positions < lengths[:, None]
        elif (valid := batch.get(f"{self.field}_valid")) is not None:
            real = real & valid[:, None]
        learned = real & ~batch["_filler"][:, None] if "_filler" in batch else real
        if packed or self.varlen:
            learned = learned & (positions > 0)  # Nothing before it may predict a piece's first token.
        if self.mask is not None:
            mask, mask_lengths = _tensor(batch, self.mask, "causal_lm"), batch.get(f"{self.mask}_lengths")
            if mask.shape != tokens.shape or (mask_lengths is not None and not mask_lengths.equal(real.sum(1))):
                raise SettingsError(f'The mask "{self.mask}" must be as long as "{self.field}" in every sample.')
            if mask.is_signed() and (mask[real] == IGNORED).any():
                advice = f"Make a mask that is 0 there, such as {self.mask} != {IGNORED}, in a sample_transform."
                raise SettingsError(f'"{self.mask}" holds {IGNORED}, so it is labels and no mask. {advice}')
            learned = learned & (mask != 0)
        # A negative pad, such as -100, would be an error in the model's embedding.
        inputs, labels = tokens.masked_fill(~real & (tokens < 0), 0), tokens.masked_fill(~learned, IGNORED)
        if self.varlen:
            return _without_padding({"input_ids": inputs, "position_ids": positions, "labels": labels}, real)
        places = {"position_ids": positions} if packed else {"attention_mask": real.long()}
        return {"input_ids": inputs, **places, "labels": labels}


def _is_packed(batch: Mapping[str, Any]) -> bool:
    """A stored field may be called `segment_ids` too, but only packing gives a row several lengths."""
    lengths = (value for name, value in batch.items() if name.endswith("_lengths") and isinstance(value, torch.Tensor))
    return "segment_ids" in batch and any(value.ndim == 2 for value in lengths)


def _without_padding(tensors: Mapping[str, torch.Tensor], real: torch.Tensor) -> dict[str, Any]:
    row = {name: tensor[real][None] for name, tensor in tensors.items()}
    positions = row["position_ids"][0]
    bounds = torch.cat([(positions == 0).nonzero()[:, 0], positions.new_tensor([len(positions)])]).int()
    longest = int(positions.max()) + 1 if len(positions) else 0
    return {**row, "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


def normalize(stats: Mapping[str, Stats], *fields: str) -> Normalize:
    """Gives each feature of these fields zero mean and unit variance, by `source.stats`. A constant feature gives 0.

    It takes a batch or a sample. Floats keep their dtype, integers become float32, and padding and nulls stay put.
    """
    if not isinstance(stats, Mapping) or not all(isinstance(each, Stats) for each in stats.values()):
        raise SettingsError('normalize takes source.stats first, and then the fields: normalize(source.stats, "x").')
    known = ", ".join(stats) or "no field"
    if not fields:
        raise SettingsError(f"normalize needs the names of the fields to change. There are statistics for: {known}.")
    scales = {}
    for name in fields:
        if not isinstance(name, str) or name not in stats:
            raise SettingsError(f"normalize has no statistics for {name!r}. There are statistics for: {known}.")
        std = stats[name].std
        scales[name] = np.array(stats[name].mean), np.divide(1, std, out=np.zeros_like(std), where=std > 0)
    return Normalize(scales)


@dataclass(frozen=True, eq=False)
class Normalize:
    scales: Mapping[str, tuple[Floats, Floats]]  # Each field's mean, and the factor that follows its subtraction.

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        return {**batch, **{name: self._field(batch, name) for name in self.scales}}

    def _field(self, batch: Mapping[str, Any], name: str) -> Any:
        if name not in batch:
            advice = f' A nested field needs source.select("{name}", ...).' if "." in name else ""
            raise SettingsError(f'normalize needs the field "{name}", but was given: {", ".join(batch)}.{advice}')
        value = batch[name]
        if value is None:
            return None
        if not isinstance(value, torch.Tensor):
            array = _numbers(value, name)
            scaled = self._scale(array, name).astype(array.dtype if array.dtype.kind == "f" else np.float32)
            return scaled if isinstance(value, np.ndarray) else scaled[()]
        scaled = self._scale(value.double().numpy(force=True), name)
        result = torch.from_numpy(scaled).to(value.device, value.dtype if value.is_floating_point() else torch.float32)
        for real in _real_parts(batch, name, value):
            result = result.where(real.reshape(*real.shape, *[1] * (value.ndim - real.ndim)), value.to(result.dtype))
        return result

    def _scale(self, array: NDArray[Any], name: str) -> Floats:
        """In float64, since float32 would lose the spread of large values such as timestamps."""
        mean, factor = self.scales[name]
        if not array.size:
            return array.astype(np.float64)
        if mean.ndim and array.shape[-mean.ndim :] != mean.shape:
            raise SettingsError(
                f'The statistics of "{name}" are for features of shape {list(mean.shape)}, but its shape here is '
                f"{list(array.shape)}. Normalize before any transform that reshapes it."
            )
        return np.asarray((array - mean) * factor)


def _numbers(value: Any, name: str) -> NDArray[Any]:
    with contextlib.suppress(ValueError):  # Lists of unequal length.
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    raise SettingsError(f'normalize needs "{name}" as a number or an array, not as this {type(value).__name__}.')


def _real_parts(batch: Mapping[str, Any], name: str, value: torch.Tensor) -> Iterator[torch.Tensor]:
    """Masks over a batched field's leading axes, false on nulls and on padding."""
    lead = 1  # The axes that count samples.
    if _is_packed(batch):
        segments = batch["segment_ids"]
        if value.shape[:2] == segments.shape:
            yield segments > 0
            return
        lead = 2
        yield torch.arange(value.shape[1], device=value.device) < segments.amax(1, keepdim=True)
    valid, lengths, shapes = (batch.get(f"{name}_{suffix}") for suffix in ("valid", "lengths", "shapes"))
    if isinstance(valid, torch.Tensor) and valid.dtype == torch.bool and valid.shape == value.shape[:lead]:
        yield valid
    if isinstance(lengths, torch.Tensor) and value.ndim > lead and lengths.shape == value.shape[:lead]:
        for axis, sizes in enumerate(shapes.unbind(-1) if isinstance(shapes, torch.Tensor) else [lengths], 1):
            counting = torch.arange(value.shape[lead + axis - 1], device=value.device)
            yield counting < sizes.reshape(*sizes.shape, *[1] * axis)


def _tensor(batch: Mapping[str, Any], name: str, user: str) -> torch.Tensor:
    value = batch.get(name)
    if not isinstance(value, torch.Tensor):
        numeric = ", ".join(key for key, other in batch.items() if isinstance(other, torch.Tensor))
        raise SettingsError(f'{user} needs a numeric field "{name}". The batch has: {numeric or "none"}.')
    return value
