"""Refusing a framework that is missing or too old, and saying which extra brings the right one."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator

from streamshard.transforms.isolation import OLDEST_TRANSFORMERS, is_older

# The lower bounds of pyproject.toml. The integrations override private methods, which older releases do not call.
OLDEST = {"accelerate": (1, 16), "lightning": (2, 6), "transformers": OLDEST_TRANSFORMERS, "trl": (1, 20)}
_LIBRARIES = {
    "accelerate": ("accelerate",),
    "lightning": ("lightning",),
    "transformers": ("accelerate", "transformers"),
    "trl": ("accelerate", "transformers", "trl"),
}


@contextlib.contextmanager
def from_extra(extra: str) -> Iterator[None]:
    """Goes around the imports that the extra provides. It raises an ImportError, for callers that try an import."""
    install = f"pip install 'streamshard[{extra}]'."
    try:
        for library in _LIBRARIES[extra]:
            version = importlib.import_module(library).__version__
            if is_older(version, OLDEST[library]):
                needed = ".".join(map(str, OLDEST[library]))
                reason = f"This integration needs {library} {needed} or later, and this is version {version}"
                raise ImportError(f"{reason}. Upgrade it: {install}", name=library)
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"This integration needs a library ({error}): {install}", name=error.name) from error
