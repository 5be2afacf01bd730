"""Which datasets are packed whole, so that no answer is learned without its prompt."""

from __future__ import annotations

from streamshard.batching.fields import TOKEN_FIELDS, describe_fields
from streamshard.batching.packed import as_long
from streamshard.errors import SettingsError
from streamshard.format.manifest import Manifest
from streamshard.format.nested import find
from streamshard.order.selection import Selection
from streamshard.order.settings import Budget
from streamshard.source.source import Source
from streamshard.source.stored_dataset import StoredDataset

_MARKS_OF_ANSWERS = ("labels", "completion_mask", "assistant_masks")  # As Hugging Face's libraries store them.


def is_packed_whole(source: Source, part: int, width: int, asked: bool | None) -> bool:
    """Whether a new run packs one of a source's datasets whole at this width, given the Dataset's `pack_whole`."""
    stored = source.view.parts[part]
    manifest = stored.manifest
    if asked is False and manifest.processor:
        raise SettingsError(
            f"pack_whole=False would part the images of {stored.store.url} from their tokens. Leave it out."
        )
    if asked is not None:
        return asked
    if _has_prompts(manifest):
        return True
    if not _lies_along(manifest, "loss_mask"):
        return False
    # A mask that was made elsewhere marks either chats, which fit in a row, or spans of documents, which need not.
    if stored.summary.fields["loss_mask",].largest[0] <= width:
        return True
    selection = source.population().selections[part]
    return bool(0 < selection.counts.sum() != manifest.samples) and _longest(selection, width) <= width


def refuse_long_chats(part: StoredDataset, selection: Selection, width: int) -> None:
    """Raises if a dataset that is packed whole has a chat, or a sample with labels, that no row can hold."""
    if not _has_prompts(part.manifest):
        return
    longest = _longest(selection, width)
    if longest > width and part.manifest.processor:
        raise SettingsError(
            f"The longest sample of {part.store.url} has {longest:,} tokens, more than a row of pack={width:,}, and a "
            "chat with images cannot be cut. Raise pack, or leave such samples out with "
            f'source.where("_length", "<=", {width}).'
        )
    if longest > width:
        raise SettingsError(
            f"The longest sample of {part.store.url} has {longest:,} tokens, more than a row of pack={width:,}. If it "
            f"were cut, its answer would be learned without its prompt. Raise pack, or leave such samples out with "
            f'source.where("_length", "<=", {width}), or shorten them with source.truncate({width}). '
            "pack_whole=False cuts samples anywhere."
        )


def refuse_rowless_samples(part: StoredDataset, selection: Selection, width: int) -> None:
    """Raises unless every sample has a place in one row, as a `collate` that gets whole samples needs."""
    url = part.store.url
    length = part.manifest.indexing.length
    if length is None:
        raise SettingsError(f"pack needs each sample's length, and {url} stores none. Convert with --length FIELD.")
    costs = selection.costs(Budget(width, 0))
    if (longest := int(costs.longest)) > width:
        raise SettingsError(
            f"The longest sample of {url} has length {longest:,}, more than a row of pack={width:,}, and collate gets "
            f'whole samples. Raise pack, or leave such samples out with source.where("_length", "<=", {width}).'
        )
    if not costs.shortest:
        raise SettingsError(
            f"A sample of {url} has length 0 in {length!r}, so no row would hold it. Store a length of at least 1, or "
            'leave such samples out with source.where("_length", ">", 0).'
        )


def is_chat(manifest: Manifest) -> bool:
    """Whether a dataset was converted from chats."""
    return manifest.tokenizer is not None and _lies_along(manifest, "loss_mask")


def _longest(selection: Selection, width: int) -> int:
    """The length of the longest selected sample."""
    return int(selection.costs(Budget(width, 0)).longest)


def _has_prompts(manifest: Manifest) -> bool:
    """Whether a dataset holds chats, or stores labels or a mask that tell answers from prompts."""
    return is_chat(manifest) or any(_lies_along(manifest, name) for name in _MARKS_OF_ANSWERS)


def _lies_along(manifest: Manifest, name: str) -> bool:
    """Whether a dataset stores a field of this name with a value for each token."""
    summary = manifest.summary
    length = manifest.indexing.length
    if length == name:
        length = next((one for one in TOKEN_FIELDS if (one,) in summary.fields), None)
    tokens = summary.fields.get(find(summary.type, length or "") or ())
    if tokens is None or not tokens.largest or (name,) not in summary.fields:
        return False
    (field,) = describe_fields(summary, 0, [name])
    return bool(field.shape) and as_long(summary.fields[field.path], tokens, field)
