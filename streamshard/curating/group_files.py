"""Reading a shard's stored fields, and storing the new field group's file beside it."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from streamshard.errors import InputError, StorageError
from streamshard.format import field_groups
from streamshard.format.field_groups import FieldGroup
from streamshard.format.manifest import Manifest
from streamshard.format.nested import Ints, children_of, find, join_struct
from streamshard.format.schema import cast
from streamshard.format.summary import Summary
from streamshard.inspection.sample_reading import few_at_a_time
from streamshard.source.stored_dataset import StoredDataset
from streamshard.storage.store import Store
from streamshard.writing.groups import store_group_file
from streamshard.writing.shards import MAX_SAMPLE_SIZE, Written

_READ_BYTES = 4 << 20
_SAMPLE_OVERHEAD = 200  # About the bytes of a small dict.


def roots_of(dataset: Manifest, names: Iterable[str]) -> set[str]:
    """The top-level stored fields that hold these names. A name that is not stored has none."""
    return {path[0] for name in names if (path := find(dataset.summary.type, name))}


def bounds_of(dataset: Manifest, shard: int) -> list[int]:
    """The id of the first sample of each of a shard's blocks, and then the id after its last."""
    return list(dataset.first_samples[dataset.first_blocks[shard] : dataset.first_blocks[shard + 1] + 1].tolist())


def blocks_to_read(dataset: Manifest, shard: int) -> list[Ints]:
    """The numbers of a shard's blocks, in arrays whose blocks take a few MiB in memory."""
    files = dataset.shards[shard].files
    sizes = (
        np.sum([file.blocks["raw_size"] for file in files], 0, np.int64) + _SAMPLE_OVERHEAD * files[0].blocks["count"]
    )
    numbers = np.arange(*dataset.first_blocks[shard : shard + 2])
    return few_at_a_time(numbers, sizes, _READ_BYTES)


def stored_blocks(stored: StoredDataset, shard: int, names: Iterable[str]) -> Iterator[pa.Array]:
    """Each of a shard's blocks, with only the stored fields that hold these names. With none, nothing is fetched."""
    dataset = stored.manifest
    roots = roots_of(stored.manifest, names)
    if not roots:
        yield from (join_struct({}, end - start) for start, end in itertools.pairwise(bounds_of(dataset, shard)))
        return
    kind = field_groups.summary_of(dataset.summary, roots).type
    for numbers in blocks_to_read(dataset, shard):
        yield from (cast(rows, kind) for rows in stored.arrays(numbers, roots))


def store_file(
    stored: StoredDataset,
    shard: int,
    owner: str,
    group: FieldGroup,
    blocks: Iterable[pa.Array],
    exact: Sequence[str] | None = None,
) -> Written:
    """Stores the field group's file, given the new fields of each block. The stored fields of its index are read here.

    If `exact` is given, the floats of all other fields count as parsed from text.
    """
    others = roots_of(stored.manifest, group.index) - set(group.fields)

    def with_indexed() -> Iterator[pa.Array]:
        """Each block's new fields, joined with the stored fields that the group indexes."""
        for new, old in zip(blocks, stored_blocks(stored, shard, others), strict=True):
            _check_size(new, group.fields)
            yield join_struct(children_of(old) | children_of(new), len(new)) if others else new

    return Written(*store_group_file(stored.store, owner, group, with_indexed(), exact is not None, exact or ()))


def exact_fields(about: Summary) -> list[str]:
    """The fields whose floats were not parsed from text."""
    return [".".join(path) for path, one in about.fields.items() if one.binary_floats]


def file_names(dataset: Manifest, number: int) -> list[str]:
    """The name of each shard's file with this number: 0 for its own, and then one for each field group."""
    return [one.files[number].name for one in dataset.shards if number < len(one.files)]


def check_unchanged(store: Store, base: Manifest, current: Manifest, action: str, done: str) -> None:
    """Raises unless the dataset has only gained fields since it was `base`."""
    if any(file_names(current, number) != file_names(base, number) for number in range(len(base.groups) + 1)):
        raise StorageError(
            f"Another writer appended to the dataset at {store.url}, or replaced it or some of its fields, during this "
            f"{action}, so nothing was {done}. Run the {action} again, for the samples that are there now."
        )


def _check_size(rows: pa.Array, fields: Collection[str]) -> None:
    """Refuses one block's new values if they take over 1 GiB."""
    if rows.nbytes > MAX_SAMPLE_SIZE:
        raise InputError(
            f"The values of {', '.join(fields)} take over 1 GiB for the {len(rows):,} samples of one block. Convert "
            "the dataset with a smaller block_size, or with these fields."
        )
