"""`--in-place`: telling the user's files from the dataset's in a shared folder, and finding the inputs' folder."""

from __future__ import annotations

import posixpath
from collections.abc import Callable

from streamshard.format import manifest
from streamshard.inputs.in_place.finding import location_of
from streamshard.inputs.in_place.interface import not_in_place
from streamshard.inputs.listed.columns import PathColumns
from streamshard.inputs.splitting import Inputs
from streamshard.storage.input_folders import Location, shared_folder
from streamshard.storage.store import Store
from streamshard.writing import claims
from streamshard.writing.clean import is_ours
from streamshard.writing.in_place import Staying, in_the_output, is_output


def own_files(store: Store) -> Callable[[str], bool]:
    """Returns a test of whether a URL is one of the output dataset's own files, and so no input.

    The test refuses a file of the user's that would be taken for one.
    """
    dataset = store.location
    is_begun = _is_begun(store)

    def is_own(url: str) -> bool:
        may_be = is_ours(posixpath.basename(url)) or f"/{claims.FOLDER}/" in url
        if not (may_be and is_output(dataset, Location.of(url))):
            return False
        if not is_begun:
            raise in_the_output(Location.of(url))
        return True

    return is_own


def _is_begun(store: Store) -> bool:
    """Whether a dataset or unfinished work is in the folder, and so owns the files with its names."""
    if store.exists(manifest.NAME) and store.read(manifest.NAME).startswith(manifest.MAGIC):
        return True
    return any(map(claims.owner_of, store.listing(claims.FOLDER)))


def staying_of(found: Inputs, columns: PathColumns | None, store: Store) -> Staying:
    """The output's location and the folder in which the input files stay. Refuses inputs that cannot stay.

    Files that a table lists are in `--root`, or else in the table's folder.
    """
    if not found.files or not (columns or found.folder):
        raise not_in_place("The input", "it is a dataset or samples from Python, and not raw files")
    dataset = store.location
    files = [Location.of(url) for url in {slice.file.url: None for _, slice in found.slices}]
    for file in files:
        if is_output(dataset, file):
            raise in_the_output(file)
    root = columns.root if columns else None
    folder = found.folder or (location_of(root) if root else shared_folder(one.parent for one in files))
    is_among_inputs = folder.name_of(dataset) is not None or dataset.name_of(folder) is not None
    if is_among_inputs and not _is_begun(store) and (taken := sorted(filter(is_ours, store.listing()))):
        raise in_the_output(dataset.at(taken[0]))
    return Staying(dataset, folder)
