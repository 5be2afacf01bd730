"""The plain turns that a chat template takes, and their parts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

Turn = dict[str, Any]

REASONING = ("reasoning_content", "thinking", "reasoning")
SPEAKERS = ("system", "developer", "user", "assistant")  # The other roles give results, which may be any JSON.
INSTRUCTORS = ("system", "developer")

_CALL_KEYS = ("tool_calls", "function_call", "function_calls")


def says_something(turn: Turn) -> bool:
    """Whether the turn has any text, media, tool call or reasoning."""
    content = turn.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "media") for part in content)
    return bool(text.strip()) or any(turn.get(key) for key in (*_CALL_KEYS, *REASONING))


def leading_instructions(turns: list[Turn]) -> list[Turn]:
    """The turns of the system or the developer with which a chat begins."""
    return list(itertools.takewhile(lambda turn: turn["role"] in INSTRUCTORS, turns))


def text_of(turn: Turn) -> str:
    """The turn's content, with its parts of text joined."""
    content = turn.get("content") or ""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if is_text_part(part))
    return str(content)


def is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """The object with a call's name and arguments, which is the call itself or lies in it."""
    function = call.get("function")
    return function if isinstance(function, dict) else call


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """A copy of the call with another name or other arguments."""
    function = function_of(call)
    return {**call, **changes} if function is call else {**call, "function": {**function, **changes}}


def without_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """A copy of the tool call with empty arguments, in the form that its own had."""
    return with_function(call, arguments="{}" if isinstance(function_of(call).get("arguments"), str) else {})


def leaves(value: Any) -> Iterator[str]:
    """The keys, texts and numbers in a JSON value. Templates spell true, false and null each in their own way."""
    if isinstance(value, dict):
        yield from value
        yield from leaves(list(value.values()))
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item)
    elif not isinstance(value, bool | None):
        yield str(value)
