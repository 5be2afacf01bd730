"""One kind of storage a file. Each shows the progress of its requests, and leaves waiting to the retry policy.

Any fsspec file system works as a plain `Backend`. One that needs more gets a subclass here, and a line in `_KINDS`.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.utils import tokenize

from streamshard.storage import chained_urls
from streamshard.storage.backends.base import Backend, Chain
from streamshard.storage.backends.gcs import Gcs
from streamshard.storage.backends.http import Http
from streamshard.storage.backends.hub import Hub
from streamshard.storage.backends.s3 import S3

_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_")  # Variables of the environment that a connection depends on.
_KINDS = {"s3": S3, "s3a": S3, "http": Http, "https": Http}
_KINDS_BY_PACKAGE = {"gcsfs": Gcs, "huggingface_hub": Hub}
# Those of a parent process stay here unused: they do not work after a fork, and closing them would harm the parent.
_shared: dict[tuple[int, str], Backend] = {}
_locks: dict[tuple[int, str], threading.Lock] = {}


def connect(url: str, options: Mapping[str, Any]) -> Backend:
    """The backend for a URL. Datasets and input files with the same options share one, and so its connections."""
    if len(chained_urls.links(url)) > 1:
        return Chain(url, options)
    protocol = chained_urls.protocol_of(url)
    kind = _KINDS.get(protocol) or _KINDS_BY_PACKAGE.get(fsspec.get_filesystem_class(protocol).__module__.split(".")[0])
    if kind is None:
        return Backend(url, options)
    key = os.getpid(), tokenize(kind, options, settings())
    with _locks.setdefault(key, threading.Lock()):  # A reader's threads all ask at once, and making one is slow.
        if key not in _shared:
            _shared[key] = kind(url, options)
        return _shared[key]


def settings() -> dict[str, str]:
    """The variables of the environment that a new connection would depend on."""
    names = [name for name in os.environ if name.startswith(_SETTINGS) or name.lower().endswith("_proxy")]
    return {name: os.environ[name] for name in names}
