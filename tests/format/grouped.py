"""Adding a group to a stored dataset with the lowest tools, so that these tests say exactly what is in it."""

import itertools

import pyarrow as pa

from streamshard.format import manifest
from streamshard.format.field_groups import FieldGroup
from streamshard.format.manifest import read_manifest
from streamshard.storage.store import Store
from streamshard.writing import claims
from streamshard.writing.groups import store_group_file, with_group


def add_group(url, columns, index=()):
    """The columns that the dataset has already are only there to be indexed."""
    store, owner, rows = Store(url), claims.new_owner(), pa.record_batch(columns).to_struct_array()
    base = read_manifest(store)
    group = FieldGroup(
        tuple(name for name in columns if name not in base.summary.schema.names), tuple(index), added=True
    )
    blocks = [rows[start:end] for start, end in itertools.pairwise(base.first_samples.tolist())]
    shards = itertools.pairwise(base.first_blocks.tolist())
    files = [store_group_file(store, owner, group, blocks[start:end]) for start, end in shards]
    store.write(manifest.NAME, manifest.encode(with_group(base, group, files)))
    claims.release(store, {owner})
