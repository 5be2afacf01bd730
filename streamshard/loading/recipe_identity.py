"""How a recipe's cursor knows a source."""

from __future__ import annotations

import contextlib
import hashlib

from streamshard.errors import SettingsError
from streamshard.format.nested import Ints
from streamshard.order.recipes.state import SourceState
from streamshard.source.source import Source
from streamshard.source.views import narrowing
from streamshard.source.views.view import View


def identity_of(source: Source) -> tuple[bytes, int]:
    """The digest and the shard count by which a cursor knows one of a recipe's sources."""
    return _digest_of(source, source.view), source.identity.shards[0]


def _digest_of(source: Source, view: View) -> bytes:
    return hashlib.sha256(source.identity.data + view.digest).digest()[:8]


def views_of(source: Source, state: SourceState) -> list[Source] | None:
    """The source as each of a state's wider states knew it, and then the state itself, if it narrows them all."""
    found = []
    versions = {source.identity.shards[0]: source}
    left_out = narrowing.decode_ids(())
    for then in (*state.wider, state):
        left_out = narrowing.decode_ids([then.left_out], left_out)
        # The same samples may lie in another number of shards.
        one = _as_known(source, then, left_out)
        if one is None and then.shards not in versions and source.has_version((then.shards,)):
            with contextlib.suppress(SettingsError):  # The view had no samples then.
                versions[then.shards] = source.version((then.shards,))
        if one is None and versions.get(then.shards, source) is not source:
            one = _as_known(versions[then.shards], then, left_out)
        if one is None:
            return None
        found.append(one)
    return found


def _as_known(source: Source, then: SourceState, left_out: Ints) -> Source | None:
    """The source under the view that a cursor's state had, or None unless its own is that or a narrower one."""
    view = narrowing.find(source.view, lambda one: _digest_of(source, one) == then.data, left_out, (then.samples,))
    if view is None:
        return None
    return source if view is source.view else source._with(view)


def was_taken_on(source: Source, then: SourceState) -> bool:
    """Whether a cursor's state is of this source, as it is now or was before an append."""
    if identity_of(source)[0] == then.data:
        return True
    try:
        return source.has_version((then.shards,)) and identity_of(source.version((then.shards,)))[0] == then.data
    except SettingsError:  # The view had no samples then.
        return False
