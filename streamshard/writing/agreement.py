"""Whether the settings of two datasets agree, so that an append or a merge can join them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from streamshard.errors import SettingsError
from streamshard.format import summary
from streamshard.format.manifest import Manifest
from streamshard.format.shard import Shard


def joined(first: Manifest, second: Manifest) -> Manifest:
    """The samples of one and then the other, whose settings must agree. Raises `InputError` if their types conflict."""
    places = [second.indexing.columns.index(column) for column in first.indexing.columns if second.shards]
    shards: Sequence[Shard] = [replace(one, columns=tuple(one.columns[n] for n in places)) for one in second.shards]
    return replace(
        first,
        summary=summary.merge(first.summary, second.summary),
        shards=(*first.shards, *shards),
        classes=max(first.classes, second.classes, key=len),
        order=min(first.order, second.order),
    )


def check_agrees(have: Manifest, asked: Manifest, action: str, exactly: bool = False) -> None:
    """Refuses settings that differ from the dataset's. Unless `exactly`, one that was left out is no difference."""
    shared, settings = min(len(have.classes), len(asked.classes)), _settings(asked)
    for name, old, new in (
        *((name, old, settings[name]) for name, old in _settings(have).items()),
        ("tokenizer", have.tokenizer, asked.tokenizer),
        ("classes", have.classes[:shared], asked.classes[:shared]),
    ):
        if (new or exactly) and new != old:
            raise SettingsError(f"Cannot {action} with {name}={new!r:.300}: the dataset was written with {old!r:.300}.")


def added_groups(dataset: Manifest) -> list[dict[str, list[str]]]:
    return [{"fields": sorted(one.fields), "index": list(one.index)} for one in dataset.groups if one.added]


def _settings(dataset: Manifest) -> dict[str, object]:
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
