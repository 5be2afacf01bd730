"""Ready-made transforms. They are classes underneath, so that spawned workers can unpickle them."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from streamshard.arguments import switch
from streamshard.errors import SettingsError
from streamshard.format.moments import Floats, Stats
from streamshard.training.frameworks import flash_attention_is_loaded

IGNORED = -100
_USUAL_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "attention_mask")


def causal_lm(
    field: str = "tokens", mask: str | None = None, varlen: bool = False, *, keep_apart: bool = False
) -> CausalLM:
    """Turns a batch into the arguments of a causal language model: `input_ids`, `labels`, and `attention_mask` or, for
    packed rows, `position_ids`.

    The labels are not shifted. They are -100 on padding, on filler, on each packed piece's first token, and where the
    `mask` field is 0. With `varlen`, the batch is one row without padding, with the bounds that FlashAttention takes.

    A Hugging Face model attends across the samples of a packed row if it has a key-value cache, which is its default,
    or if FlashAttention gets several rows. `keep_apart` adds the arguments that prevent both.
    """
    if isinstance(field, Mapping):
        raise SettingsError("causal_lm makes a transform, so call it first: transform=ss.transforms.causal_lm().")
    if not isinstance(field, str) or not (mask is None or isinstance(mask, str)):
        raise SettingsError(f"causal_lm takes the names of fields, not field={field!r:.80} and mask={mask!r:.80}.")
    return CausalLM(field, mask, switch(varlen, "varlen"), switch(keep_apart, "keep_apart"))


@dataclass(frozen=True)
class CausalLM:
    field: str
    mask: str | None
    varlen: bool
    keep_apart: bool = False
    sender_has_flash: bool = False

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has loaded no model, so it is told what the main process has."""
        return {**vars(self), "sender_has_flash": self.sender_has_flash or flash_attention_is_loaded()}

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
        self._warn_about_unused_labels(batch, tokens, learned, positions)
        # A negative pad, such as -100, would be an error in the model's embedding.
        inputs, labels = tokens.masked_fill(~real & (tokens < 0), 0), tokens.masked_fill(~learned, IGNORED)
        if not (packed or self.varlen):
            return {"input_ids": inputs, "attention_mask": real.long(), "labels": labels}
        rows = {"input_ids": inputs, "position_ids": positions, "labels": labels}
        if self.varlen:
            rows = {name: tensor[real][None] for name, tensor in rows.items()}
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

    def _warn_about_unused_labels(
        self, batch: Mapping[str, Any], tokens: torch.Tensor, learned: torch.Tensor, positions: torch.Tensor
    ) -> None:
        for name in ("labels", *(_USUAL_MASKS if self.mask is None else ())):
            stored = batch.get(name)
            if not isinstance(stored, torch.Tensor) or stored.shape != tokens.shape:
                continue
            against = stored != tokens if name == "labels" else stored == 0
            if (against & learned & (positions > 0)).any():
                advice = f'Pass mask="{name}".'
                if name == "labels":
                    advice = f"Make a field of labels != {IGNORED} in a sample_transform, and name it as mask=."
                reason = f'causal_lm does not use "{name}", so the model also learns the tokens that it leaves out.'
                warnings.warn(f"{reason} {advice}", stacklevel=1)


def _is_packed(batch: Mapping[str, Any]) -> bool:
    """A stored field may be called `segment_ids` too, but only packing gives a row several lengths."""
    lengths = (value for name, value in batch.items() if name.endswith("_lengths") and isinstance(value, torch.Tensor))
    return "segment_ids" in batch and any(value.ndim == 2 for value in lengths)


def sample_bounds(positions: torch.Tensor) -> dict[str, Any]:
    """FlashAttention's arguments for packed rows: where each sample starts, with the rows laid end to end."""
    starts = (positions.diff(prepend=positions[:, :1]) != 1).flatten().nonzero()[:, 0]
    bounds = torch.cat([starts, starts.new_tensor([positions.numel()])]).int()
    longest = int(bounds.diff().max()) if len(starts) else 0
    return {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": longest, "max_length_k": longest}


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
