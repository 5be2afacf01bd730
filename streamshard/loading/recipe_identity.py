"""How a recipe's cursor knows a source."""

from __future__ import annotations

import hashlib

from streamshard.errors import SettingsError
from streamshard.order.recipes.state import SourceState
from streamshard.source.source import Source


def identity_of(source: Source) -> tuple[bytes, int]:
    """The digest and the shard count by which a cursor knows one of a recipe's sources."""
    data, shards, view = source.identity
    return hashlib.sha256(data + view).digest()[:8], shards[0]


def was_taken_on(source: Source, then: SourceState) -> bool:
    """Whether a cursor's state is of this source, as it is now or was before an append."""
    if identity_of(source)[0] == then.data:
        return True
    try:
        return source.has_version((then.shards,)) and identity_of(source.version((then.shards,)))[0] == then.data
    except SettingsError:  # The view had no samples then.
        return False
