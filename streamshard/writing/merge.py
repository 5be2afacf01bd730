"""Joining datasets by copying their shards as they are."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from streamshard.errors import CorruptDataError, InputError, SettingsError
from streamshard.format import shard
from streamshard.format.manifest import HasManifest, Manifest, read_manifest
from streamshard.storage import input_folders
from streamshard.storage.input_store import check_joinable
from streamshard.storage.store import Store, Url
from streamshard.storage.threads import run_all
from streamshard.writing import claims
from streamshard.writing.agreement import check_agrees, joined, token_fields_of
from streamshard.writing.arguments import mode_of, several, store_at
from streamshard.writing.publish import Destination

_COPIES = 4


def merge(
    urls: Iterable[Url],
    url: Url,
    *,
    append: bool = False,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> int:
    """Joins datasets by copying their shards, and returns how many samples the joined dataset has.

    Args:
        urls: The datasets, in the order that their samples should have.
        url: The folder of the joined dataset.
        append: Add to the dataset at `url`, if there is one.
        overwrite: Replace the dataset at `url`, if there is one.
        storage_options: Options for the file system, such as {"endpoint_url": ...}.

    Example:
        ss.merge(["data/web", "data/code"], "data/all")
    """
    names = [urls] if isinstance(urls, HasManifest) else several(urls)  # A Source would be read through as a list.
    if not names:
        raise SettingsError("merge needs at least one dataset.")
    output = store_at(url, "The output", storage_options)
    stores = [store_at(name, "Each input of merge", storage_options) for name in names]
    destination = Destination(output, mode_of(append, overwrite))
    pairs = [(store, _as_seen_from(output, store)) for store in stores]
    pairs = [pair for pair in pairs if pair[1].shards] or pairs[:1]
    merged = destination.starting_point(replace(pairs[0][1], shards=(), ancestors=()))
    merged = replace(merged, summary=replace(merged.summary, samples=0, fields={}))
    for store, one in pairs:
        check_agrees(merged, one, f"merge {store.url}", exactly=bool(one.shards))
        try:
            merged = joined(merged, one) if one.shards else merged
        except InputError as error:
            raise error.at(store.url, None, advice="Convert one of them again with --type.") from None

    parts = [*pairs, (output, destination.existing)] if destination.existing else pairs
    _check_tokens(parts)
    if any(one.input_folders for _, one in pairs):
        folders = [input_folders.resolved(output.location, name) for _, one in parts for name in one.input_folders]
        check_joinable(output, folders)

    def copy(file: tuple[Store, str]) -> None:
        """Copies one shard's file to the output, after checking it against the hash in its name."""
        source, name = file
        data = source.read(name)
        if shard.name_of(data) != name:
            raise CorruptDataError("the shard is damaged. Restore it before merging.", shard=source.url_of(name))
        claims.store_claimed(output, owner, name, data)

    with claims.temporary_owner(output) as owner:
        files = dict.fromkeys((store, file.name) for store, one in pairs for file in one.files)
        run_all(copy, list(files), _COPIES)
        return destination.publish(merged).samples


def _as_seen_from(output: Store, store: Store) -> Manifest:
    """A dataset's manifest, with its input folders named from the output, which may read what the dataset may."""
    contents = read_manifest(store)
    names = {"": ""}
    for name in contents.input_folders:
        folder = input_folders.resolved(store.location, name)
        if not input_folders.is_allowed(store.location, folder):
            raise SettingsError(
                f"Cannot merge {store.url}: its input files are in {str(folder)!r:.300}, which is not beside it. Open "
                "it with inputs= and blend it with ss.mix, or add those files with convert --in-place --append."
            )
        input_folders.allow(output.location, folder)
        names[name] = input_folders.recorded(output.location, folder)
    shards = (
        replace(one, groups=tuple(replace(file, inputs=names[file.inputs]) for file in one.groups))
        for one in contents.shards
    )
    return replace(contents, shards=tuple(shards))


def _check_tokens(datasets: Sequence[tuple[Store, Manifest]]) -> None:
    """Refuses datasets of which only some have tokens, or whose framing may differ without their records showing it."""
    filled = [(store.url, one) for store, one in datasets if one.samples]
    fields = {url: token_fields_of(one) for url, one in filled}
    for name in dict.fromkeys(itertools.chain(*fields.values())):
        if lacking := [url for url, own in fields.items() if name not in own]:
            raise SettingsError(
                f'Cannot merge {lacking[0]}: it has samples without "{name}", which all of another dataset\'s have. '
                "Convert both with the same --tokenizer and flags."
            )
    records = {url: one.tokenizer for url, one in filled if one.tokenizer}
    older = [url for url, record in records.items() if not record.digest]
    framed = [url for url, record in records.items() if record.before or record.after not in ((), (record.eos,))]
    if older and framed:
        raise SettingsError(
            f"Cannot merge {framed[0]}, whose texts have the tokenizer's framing, with {older[0]}, which does not "
            "record whether its own have. Convert the first with --no-special-tokens, as earlier releases did by "
            "default, or add its input to the second with convert --append."
        )
