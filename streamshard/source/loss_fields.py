"""The masks and labels that a mix supplies for its datasets that store none, so that text and chats share a batch."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from streamshard.batching.fields import IGNORED, TOKEN_FIELDS
from streamshard.errors import SettingsError
from streamshard.format.block_samples import BlockSamples
from streamshard.format.nested import join_list, null_mask, numbers_of, pick, split_list
from streamshard.format.schema import cast
from streamshard.format.summary import Summary

LABELS = "labels"
_LOSS_FIELDS = ("loss_mask", LABELS, "completion_mask", "assistant_masks")  # Each says which tokens are learned.


def tokens_described_by(name: str, length_field: str | None, fields: Collection[str]) -> str | None:
    """Returns the field of tokens that `name` is the mask or the labels of, or None if it is neither."""
    candidates: list[str | None] = []
    if name in (*_LOSS_FIELDS, "attention_mask"):
        candidates = [*TOKEN_FIELDS, length_field]
    elif name.endswith("_loss_mask"):
        stem = name.removesuffix("_loss_mask")
        candidates = [f"{stem}_tokens", stem]
    return next((one for one in candidates if one in fields and one != name), None)


def origin_of(name: str, fields: Collection[str]) -> str | None:
    """Returns the stored field from which the mask or labels called `name` can be made, or None."""
    candidates = (name, *_LOSS_FIELDS) if name in _LOSS_FIELDS else (name,)
    return next((one for one in candidates if one in fields), None)


@dataclass(frozen=True)
class SuppliedField:
    """A mask or labels that a mix makes for the field `tokens`.

    It marks the same tokens for learning as the stored field `origin`, or without one every token.
    """

    name: str
    type: pa.DataType
    tokens: str
    origin: str | None

    @property
    def reads(self) -> set[str]:
        """The stored fields that it is made from."""
        return {self.tokens, self.origin or self.tokens}

    def added_to_summary(self, summary: Summary) -> Summary:
        """Returns the summary with this field, described like its tokens, so that packing sees it is as long."""
        types = {field.name: field.type for field in summary.type} | {self.name: self.type}
        fields = {**summary.fields, (self.name,): summary.fields[(self.tokens,)]}
        return replace(summary, type=pa.struct(types.items()), fields=fields)

    def added_to_block(self, block: BlockSamples) -> BlockSamples:
        """Returns a block's samples with this field computed for each."""
        rows = block.rows(self.reads)
        tokens = cast(pick(rows, (self.tokens,)), pa.list_(pa.int64()))
        lengths, ids = split_list(tokens)
        stored = np.ones(len(ids), bool)
        if self.origin is not None:
            own_lengths, items = split_list(cast(pick(rows, (self.origin,)), pa.list_(pa.float64())))
            if not np.array_equal(own_lengths, lengths):
                raise SettingsError(f'"{self.origin}" must be as long as "{self.tokens}" in every sample of a mix.')
            stored = numbers_of(items)
        values = pa.array(self._values(numbers_of(ids), stored)).cast(self.type.value_type)
        return replace(block, changed={**block.changed, self.name: join_list(lengths, values, null_mask(tokens))})

    def _values(self, ids: NDArray[Any], stored: NDArray[Any]) -> NDArray[Any]:
        """Computes the flat mask or labels from the token `ids` and the `stored` values of the origin."""
        if self.origin == self.name:
            return stored
        learned = stored != (IGNORED if self.origin == LABELS else 0)
        return np.where(learned, ids, IGNORED) if self.name == LABELS else np.asarray(learned)
