"""Keeping the tokenizer from taking a chat's own text for special tokens."""

from __future__ import annotations

import functools
import json
import re
from typing import Any

from streamshard.errors import InputError
from streamshard.writing.chats.turns import Turn, is_text_part, leaves

# Put inside a special token's spelling, it hides the token. The normalizer, which runs later, takes it out again.
_BREAK = "\ufdd0"
_ESCAPED_BREAK = json.dumps(_BREAK)[1:-1]
# Data sets write an answer's reasoning between these, and templates look for them. They cannot begin or end a turn.
_HIDDEN_REASONING_TAG = re.compile(f"<{_BREAK}(/?think>)")


@functools.lru_cache(2)
def added_tokens(definition: str | None, only_special: bool = False) -> re.Pattern[str]:
    """A pattern that matches any added token of the tokenizer that has this JSON."""
    tokens = json.loads(definition or "{}").get("added_tokens", ())
    spellings = [one["content"] for one in tokens if one["content"].strip() and (one["special"] or not only_special)]
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def spells_special(turns: list[Turn], tools: Any, special: re.Pattern[str]) -> bool:
    """Whether any text spells a special token, or would if a template joined it to the next part."""
    texts = [*leaves([turns, tools]), *map(_joined_parts, turns)]
    if not special.search("\0".join(texts)):
        return False
    if any(_BREAK in text or _ESCAPED_BREAK in text for text in texts):
        raise InputError(
            "a chat has both a special token and the noncharacter U+FDD0. Take one out, or pass --on-error skip."
        )
    return True


def hidden_turn(turn: Turn, special: re.Pattern[str]) -> Turn:
    """A copy in which the tokenizer sees no special token."""
    turn = dict(hidden(turn, special))
    if special.search(_joined_parts(turn)):
        parts = turn["content"]
        turn["content"] = [{**part, "text": part["text"] + _BREAK} if is_text_part(part) else part for part in parts]
    if turn["role"] == "assistant" and isinstance(turn.get("content"), str):
        turn["content"] = _HIDDEN_REASONING_TAG.sub(r"<\1", turn["content"])
    return turn


def hidden(value: Any, special: re.Pattern[str]) -> Any:
    """A copy of a JSON value with a break after the first character of each special token."""
    if isinstance(value, dict):
        return {hidden(key, special): hidden(item, special) for key, item in value.items()}
    if isinstance(value, list):
        return [hidden(item, special) for item in value]
    if isinstance(value, str) and special.search(value):
        return re.sub(f"(?s)(?={special.pattern}).", rf"\g<0>{_BREAK}", value)
    return value


@functools.lru_cache(1)
def removing_breaks(definition: str) -> str:
    """The tokenizer with a normalizer that takes out the breaks, once it has looked for special tokens."""
    settings = json.loads(definition)
    steps = [{"type": "Replace", "pattern": {"String": one}, "content": ""} for one in (_BREAK, _ESCAPED_BREAK)]
    if settings.get("normalizer"):
        steps.append(settings["normalizer"])
    settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
    for token in settings["added_tokens"]:
        token["normalized"] &= not token["special"]
    return json.dumps(settings)


def _joined_parts(turn: Turn) -> str:
    """A turn's parts of text, stripped and joined as a template may join them."""
    parts = turn.get("content")
    return "".join(part["text"].strip() for part in parts if is_text_part(part)) if isinstance(parts, list) else ""
