"""Files that belong together: a file of tokens, and the index or notes that lie beside it."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from streamshard.errors import InputError
from streamshard.inputs.files import File, find, head, opened, seekable
from streamshard.inputs.files.leftovers import leave_out
from streamshard.inputs.interface import Listing

MEGATRON_MARK = b"MMIDIDX\0\0"
# The ending of each partner, and that of its file of tokens.
_DATA_OF = {".idx": ".bin", ".ds.index": ".ds", ".ds.loss": ".ds", ".ds.metadata": ".ds"}
_ENDING = re.compile(r"(\.(?:bin|npy|idx|ds|ds\.(?:index|loss|metadata)))(\.(?:gz|gzip|bz2|xz|zstd?))?(?=$|::|\?)")


def ending(file: File) -> str:
    """The extension, such as ".ds.index", if it is one that token files have."""
    found = _ENDING.search(file.url)
    return found[1] if found else ""


def is_partner(file: File) -> bool:
    """Whether a file only accompanies a file of tokens, as an index does."""
    return ending(file) in _DATA_OF


def name_beside(file: File, new: str) -> str:
    """The file's name with the ending `new` in place of its own."""
    return _ENDING.sub(new, file.name, count=1)


def beside(file: File, new: str) -> File | None:
    """The file with this ending in place of its own, compressed as it is or not at all."""
    for changed in dict.fromkeys([rf"{new}\2", new] if ending(file) else []):
        url = _ENDING.sub(changed, file.url, count=1)
        with contextlib.suppress(InputError):
            for found in find(url, file.storage_options):
                if found.url == url:
                    return replace(found, name=_ENDING.sub(changed, file.name, count=1))
    return None


def is_megatron_index(file: File | None) -> bool:
    """Whether a file begins as Megatron's index does, as far as it goes."""
    return file is not None and MEGATRON_MARK.startswith(head(file)[: len(MEGATRON_MARK)])


def is_compressed(file: File) -> bool:
    """Whether the name shows a compression. Bare tokens can begin with any bytes: the id 35615 spells gzip's mark."""
    return bool(re.search(r"\.(gz|gzip|bz2|xz|zstd?)($|::|\?)", file.url.lower().rpartition("/")[2]))


@contextlib.contextmanager
def content(file: File) -> Iterator[Any]:
    """A file's content, as a binary file that can seek."""
    if is_compressed(file):
        with seekable(file) as copy:
            yield copy
    else:
        with opened(file) as stream:
            yield stream.raw


def gathered(
    listings: Sequence[tuple[str, Listing]], format: str | None, most: int | None = None
) -> list[tuple[str, Listing]]:
    """The inputs' files, with each set of partners as its file of tokens, once, however many of them were named.

    Each partner costs requests, so a listing of them ends once it has more than `most` files.
    """
    if format not in (None, "megatron", "tokens"):
        return list(listings)
    seen = {file.url for _, listing in listings for file in listing.values()}
    result: list[tuple[str, Listing]] = []
    for name, listing in listings:
        kept: dict[str, File] = {}
        for path, file in (_without_strays(listing, format) if format else listing).items():
            own = ending(file)
            if own in _DATA_OF and most and len(kept) > most:
                break
            if own not in _DATA_OF or (own == ".idx" and not format and not is_megatron_index(file)):
                kept[path] = file
            elif data := beside(file, _DATA_OF[own]):
                if data.url not in seen:
                    kept[path] = data
                    seen.add(data.url)
            # datatrove also leaves a .ds.metadata with the totals of a whole folder.
            elif own != ".ds.metadata":
                kept[path] = file
        if kept:
            result.append((name, kept))
    return result


def _without_strays(listing: Listing, format: str) -> Listing:
    """Leaves out the scripts and notes that lie among token files, since any bytes would pass for tokens."""
    wanted = {path: file for path, file in listing.items() if ending(file)}
    # Megatron keeps its shuffled orders beside the data, as .npy files.
    if format == "megatron" or any(ending(file) == ".idx" for file in wanted.values()):
        wanted = {path: file for path, file in wanted.items() if ending(file) in (".bin", ".idx")}
    if wanted and (strays := [file.name for path, file in listing.items() if path not in wanted]):
        leave_out(strays, "token files", "Give each kind of file to convert a glob of its own, such as 'folder/*.bin'.")
    return wanted or listing
