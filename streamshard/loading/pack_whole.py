"""Which datasets are packed whole, so that no answer is learned without its prompt."""

from __future__ import annotations

from streamshard.batching.fields import describe_fields
from streamshard.batching.packed import as_long
from streamshard.errors import SettingsError
from streamshard.format.manifest import Manifest
from streamshard.format.nested import find
from streamshard.order.selection import Selection
from streamshard.order.settings import Budget
from streamshard.source.stored_dataset import StoredDataset


def is_packed_whole(part: StoredDataset, width: int, asked: bool | None) -> bool:
    """Whether a new run packs a dataset whole into rows of this width, given the Dataset's `pack_whole`."""
    if asked is not None:
        return asked
    if _has_prompts(part.manifest):
        return True
    # A mask that was made elsewhere marks either chats, which fit in a row, or spans of documents, which need not.
    manifest = part.manifest
    return _runs_along(manifest, "loss_mask") and manifest.summary.fields["loss_mask",].largest[0] <= width


def refuse_long_chats(part: StoredDataset, selection: Selection, width: int) -> None:
    """Raises if a dataset that is packed whole has a chat, or a sample with labels, that no row can hold."""
    if not _has_prompts(part.manifest):
        return
    longest = int(selection.costs(Budget(width, 0)).longest)
    if longest > width:
        raise SettingsError(
            f"The longest sample of {part.store.url} has {longest:,} tokens, more than a row of pack={width:,}. If it "
            f"were cut, its answer would be learned without its prompt. Raise pack, or leave such samples out with "
            f'source.where("_length", "<=", {width}), or shorten them with source.truncate({width}). '
            "pack_whole=False cuts samples anywhere."
        )


def is_chat(manifest: Manifest) -> bool:
    """Whether a dataset was converted from chats."""
    return manifest.tokenizer is not None and _runs_along(manifest, "loss_mask")


def _has_prompts(manifest: Manifest) -> bool:
    return is_chat(manifest) or _runs_along(manifest, "labels")


def _runs_along(manifest: Manifest, name: str) -> bool:
    """Whether a dataset stores a field of this name with a value for each token."""
    summary = manifest.summary
    tokens = summary.fields.get(find(summary.type, manifest.indexing.length or "") or ())
    if tokens is None or not tokens.largest or (name,) not in summary.fields or name == manifest.indexing.length:
        return False
    (field,) = describe_fields(summary, 0, [name])
    return bool(field.shape) and as_long(summary.fields[field.path], tokens, field)
