"""Which input files can stay in place, and the folder that holds them."""

from __future__ import annotations

import functools
import os
import posixpath
from collections.abc import Collection, Sequence

from streamshard.inputs import partitions
from streamshard.inputs.files import File, for_each, opened
from streamshard.inputs.files.finding import path_of
from streamshard.inputs.files.opening import is_remote
from streamshard.inputs.in_place.interface import not_in_place
from streamshard.inputs.interface import FolderFormat, Format, Listing
from streamshard.inputs.tokens import partners
from streamshard.storage.chained_urls import links
from streamshard.storage.input_folders import Location, shared_folder
from streamshard.storage.redaction import shown


def location_of(url: str) -> Location:
    """Where an input file or folder is. Refuses one that its URL alone, without secrets, would not reach."""
    if is_remote(url) and len(links(url)) > 1:
        raise not_in_place(shown(url), "it is inside an archive or behind a cache", "Name the plain files.")
    location = Location.of(url)
    if location.query:
        reason = "its URL has a query, which may be a secret and is not stored"
        raise not_in_place(shown(url), reason, "Give the credentials in --storage-options.")
    return location


class FileLocator:
    """Does `location_of` for many files. The links in a local folder's path are followed once for all its files."""

    def __init__(self) -> None:
        self._of_folder = functools.cache(location_of)

    def of(self, url: str) -> Location:
        if not os.path.isabs(url) or os.path.islink(url):
            return location_of(url)
        folder, name = os.path.split(url)
        return Location("", posixpath.join(self._of_folder(folder).path, name))


def folder_of(listings: Sequence[Listing]) -> Location:
    """The innermost folder that holds all the inputs, and all that their links lead to."""
    folders = {partitions.root_of(listing): None for listing in listings}
    for listing in listings:
        location_of(next(iter(listing.values())).url)
        for file in listing.values():
            is_link = not is_remote(file.url) and os.path.islink(file.url)
            folders[posixpath.dirname(Location.of(file.url).path if is_link else path_of(file))] = None
    return shared_folder(map(location_of, folders))


def check_format(format: Format | FolderFormat, listing: Listing, earlier: Collection[str]) -> None:
    """Refuses files that cannot be entered where a sample lies. `earlier` has the formats of the inputs before them."""
    first = next(iter(listing.values())).name
    if not format.in_place:
        raise not_in_place(first, f"its format, {format.name}, does not allow that")
    if others := set(earlier) - {format.name}:
        reason = f"it is {format.name}, and other inputs are {others.pop()}"
        raise not_in_place(first, reason, "Convert one format, and add the other with --append.")
    if isinstance(format, Format):
        by_content = format.name not in ("megatron", "tokens")
        for_each(lambda file: check_uncompressed(file, by_content), listing.values())


def check_uncompressed(file: File, by_content: bool = True) -> None:
    """Refuses a compressed file, which cannot stay in place. Unless `by_content`, its name must show that too."""
    with opened(file) as stream:
        # Bare tokens can begin with any bytes, so only its name tells whether a file of them is compressed.
        if stream.compression and (by_content or partners.is_compressed(file)):
            reason = f"it is compressed with {stream.compression}, and so can be read only from its start"
            raise not_in_place(file.name, reason, "Decompress it first.")
