"""The transforms for samples with two fields of tokens: a source and its target, or a better and a worse answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from streamshard.batching.fields import IGNORED
from streamshard.batching.keys import VALID
from streamshard.errors import SettingsError
from streamshard.transforms.arrays import Array, array_at, like
from streamshard.transforms.other_keys import passed_on
from streamshard.transforms.tokens import Tokens, check_names, is_packed

_PROMPTS = ("prompt_tokens", "prompt_input_ids", "prompt_ids")


def seq2seq(source: str, target: str) -> Seq2Seq:
    """Turns a batch into the arguments of an encoder-decoder model: `input_ids`, `attention_mask` and `labels`.

    The labels are -100 on padding and filler.

    Args:
        source: The field of tokens for the encoder, or its stem: "de" for "de_tokens".
        target: The field of tokens to predict, or its stem.

    Example:
        ss.Dataset(url, max_tokens=4096, transform=ss.transforms.seq2seq("de", "en"))
    """
    check_names("seq2seq", source=source, target=target)
    return Seq2Seq(source, target)


@dataclass(frozen=True)
class Seq2Seq:
    """The transform that `seq2seq` returns."""

    source: str
    target: str

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        source, target, whole = _pair(batch, self.source, self.target, "seq2seq")
        labels = np.where(target.counted & whole, target.ids, IGNORED)
        inputs = {"input_ids": source.ids, "attention_mask": source.attended.astype(np.int64), "labels": labels}
        return like(batch[source.name], inputs) | passed_on(batch, [*source.keys, *target.keys], "seq2seq")


def preference(chosen: str = "chosen", rejected: str = "rejected") -> Preference:
    """Turns a batch into what a DPO loss takes: `input_ids`, `attention_mask` and `completion_mask`.

    Each has two rows for a sample: first all chosen answers, and then all rejected ones, each with its prompt.
    `completion_mask` is the stored `<stem>_loss_mask`, less the answers that both share, and is all 0 for filler and
    for a pair that lacks an answer. Where neither field has a mask, it is 1 after their shared start.

    Args:
        chosen: The field of tokens with the better answer, or its stem: "chosen" for "chosen_tokens".
        rejected: The field of tokens with the worse answer, or its stem.

    Example:
        ss.Dataset(url, batch_size=8, transform=ss.transforms.preference())
    """
    check_names("preference", chosen=chosen, rejected=rejected)
    return Preference(chosen, rejected)


@dataclass(frozen=True)
class Preference:
    """The transform that `preference` returns."""

    chosen: str
    rejected: str

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        chosen, rejected, whole = _pair(batch, self.chosen, self.rejected, "preference")
        _refuse_separate_prompt(batch, chosen)
        ids, real = _stacked(chosen.ids, rejected.ids), _stacked(chosen.attended, rejected.attended)
        counted = _stacked(chosen.counted & whole, rejected.counted & whole)
        shared_start = np.logical_and.accumulate((ids[0] == ids[1]) & real.all(0), axis=1)
        if chosen.mask_name in batch or rejected.mask_name in batch:
            masks = _stacked(*(each.mask(batch, each.mask_name, "preference") for each in (chosen, rejected)))
            answers = _differing_answers(masks & counted, shared_start)
        else:
            answers = counted & ~shared_start
        sides = {"input_ids": ids, "attention_mask": real, "completion_mask": answers}
        inputs = {name: np.concatenate(both, dtype=np.int64) for name, both in sides.items()}
        used = [*chosen.keys, *rejected.keys, chosen.mask_name, rejected.mask_name]
        return like(batch[chosen.name], inputs) | passed_on(batch, used, "preference")


def _refuse_separate_prompt(batch: Mapping[str, Any], answers: Tokens) -> None:
    """Raises if the batch has a prompt's tokens, and the answers do not start with them."""
    name = next((name for name in _PROMPTS if array_at(batch, name) is not None), None)
    if name is None:
        return
    prompts = Tokens.find(batch, name, "preference")
    before_last = prompts.real[:, 1:]  # A prompt's last token may merge with the answer's first.
    width = min(before_last.shape[1], answers.ids.shape[1])
    compared = before_last[:, :width] & answers.real[:, :width]
    if (prompts.ids[:, :width] != answers.ids[:, :width])[compared].any():
        raise SettingsError(
            f'"{answers.name}" does not start with "{name}", so the answers would be compared without their prompt. '
            "Convert with --prompt and two --chat, or join the prompt to each answer in a sample_transform."
        )


def _differing_answers(learned: Array, shared_start: Array) -> Array:
    """Each span of learned tokens that reaches past a pair's shared start, in pairs where both sides have one."""
    first_difference = np.arange(shared_start.shape[1]) == shared_start.sum(1, keepdims=True)
    # An answer that begins like the other one is still compared whole.
    differs_in_answer = (learned & first_difference).any((0, 2))[:, None]
    history = shared_start & ~(learned & differs_in_answer)
    up_to_end_of_history = np.logical_or.accumulate(history[..., ::-1], axis=2)[..., ::-1]
    answers = learned & ~up_to_end_of_history
    both_have_one = answers.any(2, keepdims=True).all(0)
    return np.asarray(answers & both_have_one)


def _pair(batch: Mapping[str, Any], first: str, second: str, transform: str) -> tuple[Tokens, Tokens, Array]:
    """Two fields of tokens, and a column that is false for the samples in which either is null."""
    if is_packed(batch):
        raise SettingsError(f"{transform} needs one sample in a row. Use max_tokens= or bucket=True in place of pack=.")
    one, other = Tokens.find(batch, first, transform), Tokens.find(batch, second, transform)
    whole = np.ones(len(one.ids), bool)
    for side in (one, other):
        if (valid := array_at(batch, side.name + VALID)) is not None:
            whole &= valid
    return one, other, whole[:, None]


def _stacked(first: Array, second: Array) -> Array:
    """Two arrays as one of [2, rows, tokens], padded with zeros to the wider."""
    both = np.zeros((2, len(first), max(first.shape[1], second.shape[1])), first.dtype)
    both[0, :, : first.shape[1]] = first
    both[1, :, : second.shape[1]] = second
    return both
