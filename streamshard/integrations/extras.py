"""Saying which extra brings a framework that is missing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def from_extra(extra: str) -> Iterator[None]:
    """Goes around the imports that the extra provides. The error keeps its type, for callers that try an import."""
    try:
        yield
    except ModuleNotFoundError as error:
        reason = f"This integration needs a library ({error}): pip install 'streamshard[{extra}]'."
        raise ModuleNotFoundError(reason, name=error.name) from error
