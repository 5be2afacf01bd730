"""Fetching a tokenizer's files from a folder, a URL or the Hugging Face Hub."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import Any

from streamshard.inputs.files import options_for
from streamshard.storage.store import Store


def locate(name: str, storage_options: Mapping[str, Any] | None) -> Callable[[str], bytes]:
    """A function that fetches one of the tokenizer's files by its usual name."""
    if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name) and not name.endswith(".json") and not os.path.exists(name):
        return functools.partial(_from_hub, name)
    store = Store(name, options_for(name, storage_options))
    if store.local:
        is_folder = os.path.isdir(store.remote.path())
    else:
        is_folder = not name.partition("?")[0].endswith(".json") and store.exists("tokenizer.json")

    def beside(file: str, files: Any, path: str) -> bytes:
        place, mark, query = path.partition("?") if path.startswith(("http://", "https://")) else (path, "", "")
        return bytes(files.cat_file(posixpath.join(posixpath.dirname(place), file) + mark + query))

    def fetch(file: str) -> bytes:
        if is_folder:
            return store.read(file)
        return store.read("") if file == "tokenizer.json" else store.call("", functools.partial(beside, file))

    return fetch


def is_missing(error: Exception) -> bool:
    """Whether a fetch failed only because the tokenizer has no such file."""
    return isinstance(error, FileNotFoundError) or "EntryNotFound" in type(error).__name__


def _from_hub(name: str, file: str) -> bytes:
    import huggingface_hub

    with open(huggingface_hub.hf_hub_download(name, file), "rb") as handle:
        return handle.read()
