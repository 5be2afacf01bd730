"""Indexed, compressed shards, streamed into PyTorch.

`convert` and `Writer` make a dataset, `open` reads it, a `Dataset` plans its batches, and a `Loader` delivers them.
Names load on first use, so that the command line starts without torch or pyarrow.

Example:
    import streamshard as ss

    ss.convert("raw.jsonl", "data/text", tokenizer="bytes")
    loader = ss.Loader(ss.Dataset("data/text", batch_size=8))
    for batch in loader:
        print(batch["tokens"].shape)
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from streamshard.errors import (
    CorruptDataError,
    CursorMismatchError,
    ExistsError,
    InputError,
    NotFoundError,
    SettingsError,
    StorageError,
    StreamshardError,
)

if TYPE_CHECKING:
    from streamshard import decode, transforms
    from streamshard.converting.convert import convert
    from streamshard.curating.adding import add_fields
    from streamshard.curating.dropping import drop_fields
    from streamshard.source.mixing import mix
    from streamshard.source.phase import Phase
    from streamshard.source.recipe import Recipe
    from streamshard.source.source import Source, open
    from streamshard.training import distributed
    from streamshard.training.dataset import Dataset
    from streamshard.training.loader import Loader
    from streamshard.writing.merge import merge
    from streamshard.writing.writer import Writer

__version__ = "0.3.0"
__all__ = [
    "CorruptDataError",
    "CursorMismatchError",
    "Dataset",
    "ExistsError",
    "InputError",
    "Loader",
    "NotFoundError",
    "Phase",
    "Recipe",
    "SettingsError",
    "Source",
    "StorageError",
    "StreamshardError",
    "Writer",
    "add_fields",
    "convert",
    "decode",
    "distributed",
    "drop_fields",
    "merge",
    "mix",
    "open",
    "transforms",
]

_HOMES = {
    "Dataset": "training.dataset",
    "Loader": "training.loader",
    "Phase": "source.phase",
    "Recipe": "source.recipe",
    "Source": "source.source",
    "Writer": "writing.writer",
    "add_fields": "curating.adding",
    "drop_fields": "curating.dropping",
    "convert": "converting.convert",
    "decode": "decode",
    "distributed": "training.distributed",
    "merge": "writing.merge",
    "mix": "source.mixing",
    "open": "source.source",
    "transforms": "transforms",
}


def __getattr__(name: str) -> Any:
    """Imports a public name on its first use, and returns it."""
    if name not in _HOMES:
        raise AttributeError(f"module 'streamshard' has no attribute {name!r}")
    module = importlib.import_module(f"streamshard.{_HOMES[name]}")
    return module if module.__name__.endswith(f".{name}") and not hasattr(module, name) else getattr(module, name)


def __dir__() -> list[str]:
    return __all__
