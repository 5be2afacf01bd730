"""Whether the settings of two datasets agree, so that an append or a merge can join them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from streamshard.errors import SettingsError
from streamshard.format import summary
from streamshard.format.manifest import Manifest, Tokenizing
from streamshard.format.shard import Shard


def joined(first: Manifest, second: Manifest) -> Manifest:
    """A manifest with the samples of one and then the other. Raises `InputError` if their types conflict.

    Their settings must agree.
    """
    places = [second.indexing.columns.index(column) for column in first.indexing.columns if second.shards]
    shards: Sequence[Shard] = [replace(one, columns=tuple(one.columns[n] for n in places)) for one in second.shards]
    return replace(
        first,
        summary=summary.merge(first.summary, second.summary),
        shards=(*first.shards, *shards),
        tokenizer=fuller_record(first.tokenizer, second.tokenizer),
        classes=max(first.classes, second.classes, key=len),
    )


def check_agrees(have: Manifest, asked: Manifest, action: str, exactly: bool = False) -> None:
    """Refuses settings that differ from the dataset's. Unless `exactly`, one that was left out is no difference."""
    if bool(have.limit) != bool(asked.limit):
        raise SettingsError(
            f"Cannot {action}: that would join whole data with a first look, made with --limit "
            f"{have.limit or asked.limit}. Keep a first look in a folder of its own, or replace it with --overwrite."
        )
    shared = min(len(have.classes), len(asked.classes))
    settings = _settings(asked)
    for name, old, new in (
        *((name, old, settings[name]) for name, old in _settings(have).items()),
        ("classes", have.classes[:shared], asked.classes[:shared]),
    ):
        if (new or exactly) and new != old:
            refusal = f"Cannot {action} with {name}={new!r:.300}: the dataset was written with {old!r:.300}."
            if name == "apart" and (have.input_folders or asked.input_folders):
                refusal += " Fields that stay in place count as apart. Give both conversions the same --apart."
            raise SettingsError(refusal)
    if (asked.tokenizer or exactly) and (difference := tokenizer_difference(have.tokenizer, asked.tokenizer)):
        raise SettingsError(f"Cannot {action}: {difference}")


def check_flags_given(have: Manifest, undecided: Sequence[str], action: str) -> None:
    """Refuses to go by a default where the dataset does not record what it was written with."""
    if have.shards and have.tokenizer and not have.tokenizer.digest and undecided:
        choices = ", and ".join(f"--{flag} or --no-{flag}" for flag in undecided)
        usual = " ".join(f"--no-{flag}" for flag in undecided)
        raise SettingsError(
            f"Cannot {action}: the release that wrote it did not record how it treated special tokens. Pass {choices}. "
            f"That release's default was {usual}."
        )


def fuller_record(first: Tokenizing | None, second: Tokenizing | None) -> Tokenizing | None:
    """Of two records of a tokenizer that agree, the one that says more."""
    return second if first and second and second.digest and not first.digest else first


def token_fields_of(dataset: Manifest) -> list[str]:
    """The fields of tokens, and their loss masks, that all of the dataset's samples have."""
    tokens = dataset.tokenizer.token_fields if dataset.tokenizer else ["tokens"]
    masks = [f"{name.removesuffix('tokens')}loss_mask" for name in tokens]
    known = dataset.summary.fields
    return [name for name in (*tokens, *masks) if (name,) in known and known[name,].present == dataset.samples > 0]


def check_tokens_kept(have: Manifest, addition: Manifest, action: str) -> None:
    """Refuses samples that would leave nulls among the dataset's tokens or masks."""
    for name in token_fields_of(have):
        if addition.samples and name not in token_fields_of(replace(addition, tokenizer=have.tokenizer)):
            raise without_tokens(name, action)


def without_tokens(name: str, action: str) -> SettingsError:
    """The error for new samples that lack a field of tokens which all of the dataset's have."""
    return SettingsError(
        f'Cannot {action}: all of the dataset\'s samples have "{name}", and new samples lack it. Convert them with '
        "the dataset's --tokenizer and flags, or give each of them that field."
    )


def added_groups(dataset: Manifest) -> list[dict[str, list[str]]]:
    """The fields and the index of each field group that was added, for comparing datasets."""
    return [{"fields": sorted(one.fields), "index": list(one.index)} for one in dataset.groups if one.added]


def tokenizer_difference(old: Tokenizing | None, new: Tokenizing | None) -> str | None:
    """Why the same input would not get the same ids under both records, and what to do about it."""
    if old is None or new is None:
        if known := old or new:
            return (
                f"only {'the dataset' if old else 'the new data'} records a tokenizer, which is {known.name}. Convert "
                "both with the same --tokenizer, or keep them apart and blend them with ss.mix."
            )
        return None
    recorded = bool(old.digest and new.digest)
    if not old.same_tokenizer(new) or (not recorded and old.name != new.name):
        return (
            f"the tokenizer {new.name} differs from the one that made the dataset's tokens, which was at {old.name}. "
            "Convert the new data with that --tokenizer."
        )
    if old.token_fields != new.token_fields or (not recorded and old.field != new.field):
        return f'the dataset\'s tokenizer read "{old.field}", not "{new.field}". Name the same with --text or --chat.'
    if old.processor != new.processor:
        if old.processor:
            return f"the dataset's images got their tokens from the processor at {old.name}. Pass that --processor."
        return "the dataset was converted without --processor. Blend it and chats that have images with ss.mix."
    if old.chat_template != new.chat_template and recorded:
        if old.chat_template and new.chat_template:
            return "the dataset's tokenizer had another chat template. Pass that one with --chat-template."
        return f"the dataset holds {'chats' if old.chat_template else 'plain text'}. Blend text and chats with ss.mix."
    if recorded and (old.before, old.after) != (new.before, new.after):
        return (
            f"the dataset's tokenizer framed each text as {_framing(old)}, not as {_framing(new)}. Pass the same "
            "--eos, --eos-token and --no-special-tokens as for the dataset."
        )
    if not recorded and old.eos != new.eos:
        return (
            f"the dataset's tokenizer had the end token {old.eos}, not {new.eos}. Pass the same --eos or --eos-token."
        )
    if recorded and old.literal_specials != new.literal_specials:
        flag = "--literal-specials" if old.literal_specials else "--no-literal-specials"
        return f"the dataset's tokenizer treated text that spells a special token otherwise. Pass {flag}."
    return None


def _framing(record: Tokenizing) -> str:
    """The ids that a tokenizer puts around each text, spelt for a message, such as "[101, ..., 102]"."""
    return f"[{', '.join(map(str, [*record.before, '...', *record.after]))}]"


def _settings(dataset: Manifest) -> dict[str, object]:
    """The settings on which datasets must agree to be joined, by the names that messages use."""
    indexing = dataset.indexing
    further = sorted(indexing.further_lengths)
    return {
        "length": [indexing.length, *further] if further else indexing.length,
        "length_scale": indexing.length_scale,
        "unscaled lengths": list(indexing.unscaled),
        "index": sorted(indexing.fields),
        "apart": [name for one in dataset.groups if not one.added for name in sorted(one.fields)],
        "added groups": added_groups(dataset),
    }
