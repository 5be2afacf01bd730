"""Converting in place: which fields stay in the input files, and storing their places as a field group's file."""

from __future__ import annotations

import posixpath
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format import field_groups, places, shard, summary
from streamshard.format.field_groups import FieldGroup
from streamshard.format.nested import children_of, row_sizes
from streamshard.format.schema import canonical, cast, concat, narrow
from streamshard.inputs.in_place.finding import FileLocator
from streamshard.inputs.in_place.interface import InPlaceKind, Placed, not_in_place
from streamshard.storage import input_folders
from streamshard.storage.input_folders import Location
from streamshard.storage.store import Store
from streamshard.writing.clean import is_ours
from streamshard.writing.groups import GroupFile

_LARGE = 1 << 10  # The mean bytes of a field that is worth leaving where it is.
_EMPTY_BLOCK = 64  # Bytes that a block counts besides its values, so that none has no size.


@dataclass(frozen=True)
class Staying:
    """The input files lie in `folder`, and the new `dataset` names them by their paths in it."""

    dataset: Location
    folder: Location

    def name_of(self, file: Location) -> str:
        """A file's path in the inputs' folder. A file that cannot stay in place is refused."""
        name = self.folder.name_of(file)
        if name is None:
            reason = f"it lies outside {self.folder}"
            advice = "Let the paths start from a folder that holds all the files, and give that as --root."
            raise not_in_place(str(file), reason, advice)
        if not input_folders.is_plain_name(name) or not name.isprintable():
            raise not_in_place(ascii(str(file)), "its path is hidden or has odd characters", "Rename it.")
        if is_output(self.dataset, file):
            raise in_the_output(file)
        return name


def is_output(dataset: Location, file: Location) -> bool:
    """Whether writing or cleaning the dataset could replace or remove this file."""
    name = dataset.name_of(file)
    return name is not None and is_ours(name)


def in_the_output(file: Location) -> Exception:
    """The error for an input file that would be taken for one of the dataset's own."""
    reason = f"a dataset in that folder has a {posixpath.basename(file.path)} of its own"
    return not_in_place(str(file), reason, "Give --output another folder.")


def staying_fields(placed: Placed, rows: pa.Array) -> list[str]:
    """The fields to leave in place, judged by the first samples: the large ones, or else the largest."""
    stored = children_of(rows)
    offered = placed.values.column_names
    sizes = {
        name: int(row_sizes(stored[name]).sum()) // max(1, len(rows) - stored[name].null_count)
        for name in offered
        if name in stored
    }
    lost = [name for name in offered if name not in stored and placed.values[name].nbytes >= _LARGE * len(rows)]
    if lost and max(sizes.values(), default=0) < _LARGE:
        raise not_in_place(f'"{lost[0]}"', "the samples that are stored do not have it under that name")
    if not sizes:
        raise not_in_place("The data", "none of the fields that are stored is one that lies in the files as it is")
    least = min(_LARGE, max(sizes.values()))
    return [name for name, size in sizes.items() if size >= least]


def check_unchanged(placed: Placed, rows: pa.Array, fields: Collection[str], compare: bool) -> None:
    """Refuses samples whose staying `fields` are not the files' own. Only with `compare` are the values looked at."""
    columns = children_of(rows)
    for name in fields:
        stored = columns.get(name, pa.nulls(len(rows)))
        if name not in placed.values.column_names:
            if stored.null_count < len(stored):
                raise not_in_place(f'"{name}"', "it does not lie in the files as it is stored")
        elif compare and not _is_same(stored, placed.values[name]):
            reason = "sample_transform or --type changes it"
            raise not_in_place(f'"{name}"', reason, "Change it while training, in the Dataset's transform.")


def _is_same(stored: pa.Array, original: pa.ChunkedArray) -> bool:
    """Whether a column that is to be stored still has the values that were read from the file."""
    try:
        read = canonical(original.combine_chunks())
        kind = concat([stored[:0], read[:0]]).type
        return bool(cast(stored, kind).equals(cast(read, kind)))
    except InputError:
        return False


class PlacesFile(GroupFile):
    """A field group's file whose blocks say where the values are."""

    def __init__(self, group: FieldGroup, staying: Staying) -> None:
        super().__init__(group)
        self._staying = staying
        self._locator = FileLocator()

    def add_places(self, rows: pa.Array, kind: InPlaceKind, own: NDArray[Any]) -> int:
        """Takes one block's samples as `add` does, but stores where each row's values lie in the input files."""
        values = field_groups.with_only(rows, self.group.fields)
        spans, layout = kind.describe(own, values)
        spans = [span._replace(file=self._staying.name_of(self._locator.of(span.file))) for span in spans]
        size = _EMPTY_BLOCK + int(row_sizes(narrow(values)).sum())
        self._blocks.append(places.encode(places.Places(kind.name, spans, layout), size))
        self._counts.append(len(rows))
        return size

    def store(self, store: Store, owner: str, about: summary.Summary) -> shard.Shard:
        """Stores the file as `GroupFile.store` does, and records the inputs' folder in its entry."""
        inputs = input_folders.recorded(self._staying.dataset, self._staying.folder)
        return replace(super().store(store, owner, about), inputs=inputs)
