"""What follows from the content of a tokenizer.json: its digest, its framing, and a form that keeps text as text."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from streamshard.writing.encoders import library_of

Definition = Mapping[str, Any]

# Files may leave out a setting that is off or empty, and these where they have this value.
_DEFAULTS = {"use_regex": True, "split": True, "prepend_scheme": "always", "strip_accents": None}
_WITHOUT_EFFECT = {"trim_offsets", "str_rep"}


def digest_of(definition: Definition) -> str:
    """A hash of the vocabulary and of the rules that cut text into it. It ignores how the file was saved.

    Manifests store it, so it must stay the same for the same tokenizer.
    """
    model = dict(definition["model"])
    vocabulary = model.pop("vocab")
    merges = model.pop("merges", ())
    model.pop("type", None)  # Older files leave it out, and the other keys imply it.
    if isinstance(vocabulary, dict):
        pieces = sorted(vocabulary, key=vocabulary.__getitem__)
        numbers = np.sort(np.fromiter(vocabulary.values(), "<i8"))
    else:
        pieces = [piece for piece, _ in vocabulary]
        numbers = np.array([score for _, score in vocabulary], "<f4")

    added = sorted(definition.get("added_tokens", ()), key=lambda token: token["id"])
    if not definition.get("normalizer"):
        added = [{**token, "normalized": False} for token in added]
    rules = _settings([model, definition.get("normalizer"), definition.get("pre_tokenizer"), added])

    digest = hashlib.sha256(json.dumps(rules, sort_keys=True).encode())
    digest.update("\0".join(pieces).encode())
    digest.update(numbers.tobytes())
    digest.update("\0".join(merge if isinstance(merge, str) else " ".join(merge) for merge in merges).encode())
    return digest.hexdigest()[:32]


def framing_of(definition: Definition, vocabulary: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The ids that the tokenizer puts before a text and after it, such as those of [CLS] and [SEP]."""
    model = {"type": "WordLevel", "vocab": {"word": vocabulary}, "unk_token": "word"}
    one_word = {"version": "1.0", "model": model, "post_processor": definition.get("post_processor")}
    ids = list(library_of(json.dumps(one_word), False).encode("word", add_special_tokens=True).ids)
    place = ids.index(vocabulary)
    return tuple(ids[:place]), tuple(ids[place + 1 :])


def without_spellings(definition: Definition, tokens: Collection[str]) -> Definition:
    """A copy in which no text leads to these tokens, and all others keep their ids.

    Some vocabularies, such as T5's, have the special tokens among their ordinary pieces too.
    """
    # A model never sees a space within a word.
    renamed = {token: f" {token} " for token in tokens}
    model = dict(definition["model"])
    if isinstance(model["vocab"], dict):
        model["vocab"] = {renamed.get(piece, piece): id for piece, id in model["vocab"].items()}
    else:
        model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if renamed.keys().isdisjoint([*pair, "".join(pair)])]
    added = [{**one, "content": renamed.get(one["content"], one["content"])} for one in definition["added_tokens"]]
    return {**definition, "model": model, "added_tokens": added}


def _settings(value: Any) -> Any:
    """A copy with only the settings that bear on the ids and are not at their defaults."""
    if isinstance(value, list):
        return [_settings(item) for item in value]
    if not isinstance(value, dict):
        return value
    given = dict(value)
    if given.get("type") == "Metaspace" and not given.pop("add_prefix_space", True):
        given.setdefault("prepend_scheme", "never")  # The newer name of that setting.
    return {
        key: _settings(item)
        for key, item in given.items()
        if key not in _WITHOUT_EFFECT and (item != _DEFAULTS[key] if key in _DEFAULTS else item)
    }
