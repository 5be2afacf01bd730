"""The transforms for samples with two fields of tokens: a source and its target, or a better and a worse answer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from streamshard.errors import SettingsError
from streamshard.training.transforms.other_keys import passed_on
from streamshard.training.transforms.tokens import IGNORED, Tokens, check_names, is_packed


def seq2seq(source: str, target: str) -> Seq2Seq:
    """Turns a batch into the arguments of an encoder-decoder model: `input_ids`, `attention_mask` and `labels`.

    Each argument names a field of tokens, or its stem: "de" for "de_tokens". The labels are -100 on padding and filler.
    """
    check_names("seq2seq", source=source, target=target)
    return Seq2Seq(source, target)


@dataclass(frozen=True)
class Seq2Seq:
    source: str
    target: str

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        source, target, whole = _pair(batch, self.source, self.target, "seq2seq")
        labels = target.ids.masked_fill(~(target.counted & whole), IGNORED)
        others = passed_on(batch, [*source.keys, *target.keys], "seq2seq")
        return others | {"input_ids": source.ids, "attention_mask": source.attended.long(), "labels": labels}


def preference(chosen: str = "chosen", rejected: str = "rejected") -> Preference:
    """Turns a batch into what a DPO loss takes: `input_ids`, `attention_mask` and `completion_mask`.

    Each has two rows for a sample: first all chosen answers, and then all rejected ones, each with its prompt. The
    arguments name fields of tokens, or their stems: "chosen" for "chosen_tokens". `completion_mask` is the stored
    `<stem>_loss_mask`, less the answers that both share, and is all 0 for filler and for a pair that lacks an answer.
    Where neither field has a mask, it is 1 after their shared start.
    """
    check_names("preference", chosen=chosen, rejected=rejected)
    return Preference(chosen, rejected)


@dataclass(frozen=True)
class Preference:
    chosen: str
    rejected: str

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        chosen, rejected, whole = _pair(batch, self.chosen, self.rejected, "preference")
        ids, real = _stacked(chosen.ids, rejected.ids), _stacked(chosen.attended, rejected.attended)
        counted = _stacked(chosen.counted & whole, rejected.counted & whole)
        same = torch.eq(*ids.chunk(2)) & torch.logical_and(*real.chunk(2))
        past_shared_start = ((~same).cumsum(1) > 0).repeat(2, 1)
        if chosen.mask_name in batch or rejected.mask_name in batch:
            masks = _stacked(*(each.mask(batch, each.mask_name, "preference") for each in (chosen, rejected)))
            answers = _differing_answers(masks & counted, past_shared_start)
        else:
            answers = past_shared_start & counted
        used = [*chosen.keys, *rejected.keys, chosen.mask_name, rejected.mask_name]
        inputs = {"input_ids": ids, "attention_mask": real.long(), "completion_mask": answers.long()}
        return passed_on(batch, used, "preference") | inputs


def _differing_answers(learned: torch.Tensor, past_shared_start: torch.Tensor) -> torch.Tensor:
    """Each run of learned tokens that reaches past a pair's shared start, in pairs where both sides have one."""
    places = torch.arange(learned.shape[1], device=learned.device)
    shared_length = (~past_shared_start).sum(1, keepdim=True)
    # An answer that begins like the other one is still compared whole.
    differs_in_answer = torch.logical_or(*(learned & (places == shared_length)).any(1, keepdim=True).chunk(2))
    history = ~past_shared_start & ~(learned & differs_in_answer.repeat(2, 1))
    past_history = history.flip(1).cumsum(1).flip(1) == 0
    answers = learned & past_history
    both_have_one = torch.logical_and(*answers.any(1, keepdim=True).chunk(2))
    return answers & both_have_one.repeat(2, 1)


def _pair(batch: Mapping[str, Any], first: str, second: str, transform: str) -> tuple[Tokens, Tokens, torch.Tensor]:
    """Two fields of tokens, and a column that is false for the samples in which either is null."""
    if is_packed(batch):
        raise SettingsError(f"{transform} needs one sample in a row. Use max_tokens= or bucket=True in place of pack=.")
    one, other = Tokens.find(batch, first, transform), Tokens.find(batch, second, transform)
    always = one.real.new_ones(len(one.real))
    whole = batch.get(f"{one.name}_valid", always) & batch.get(f"{other.name}_valid", always)
    return one, other, whole[:, None]


def _stacked(*parts: torch.Tensor) -> torch.Tensor:
    """The rows of all parts, padded with zeros to the widest."""
    width = max(part.shape[1] for part in parts)
    return torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in parts])
