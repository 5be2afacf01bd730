"""Reading a conversation, in any of its usual forms, as the plain turns that a chat template takes."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from streamshard.errors import InputError
from streamshard.format.schema import MAX_DEPTH

Turn = dict[str, Any]

MAX_TURNS = 10_000
REASONING = ("reasoning_content", "thinking", "reasoning")
_SPEAKERS = ("system", "developer", "user", "assistant")  # The other roles give results, which may be any JSON.
_ROLES = {
    **{role: role for role in (*_SPEAKERS, "tool", "function", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant", "observation": "tool"},
}


def bad(field: str, problem: str) -> InputError:
    return InputError(f'"{field}" {problem}. Fix the record, or pass --on-error skip.', field=field)


def plain(value: Any, field: str, from_table: bool, depth: int = 0) -> Any:
    """A copy made of JSON's types alone. A table gives each object the keys of all, so there a null key is left out."""
    if depth > 2 * MAX_DEPTH:
        raise bad(field, f"is nested more than {2 * MAX_DEPTH} levels deep")
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        padded = from_table and type(value) is dict
        pairs = [(key, item) for key, item in value.items() if item is not None or not padded]
        return {str(key): plain(item, field, from_table, depth + 1) for key, item in pairs}
    if isinstance(value, list | tuple):
        return [plain(item, field, from_table, depth + 1) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)
    return f"<{len(value)} bytes>" if isinstance(value, bytes) else str(value)


def turns_of(value: Any, field: str, role_of_text: str | None) -> list[Turn]:
    """The turns in a list or in its JSON text. Other text is one turn of `role_of_text`, if that is given."""
    if isinstance(value, str):
        parsed = _parsed(value, field) if value.lstrip().startswith("[") else None
        if parsed and all(isinstance(one, dict) and ("role" in one or {"from", "value"} <= set(one)) for one in parsed):
            value = parsed
        elif role_of_text:
            return [{"role": role_of_text, "content": value}]
        else:
            raise bad(field, "holds text, not a list of turns. Text is an answer only together with --prompt")
    value = [value] if isinstance(value, dict) and role_of_text else value
    if not isinstance(value, list):
        raise bad(field, f"holds {value!r:.60}, not a list of turns")
    if len(value) > MAX_TURNS:
        raise bad(field, f"has more than {MAX_TURNS:,} turns")
    return [_turn(one, field, number) for number, one in enumerate(value, 1)]


def tools_of(value: Any, field: str) -> list[Any] | None:
    """The tool definitions in a list or in its JSON text, or None if there are none."""
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return None
    tools = _parsed(value, field) if isinstance(value, str) else value
    tools = [_parsed(one, field) if isinstance(one, str) else one for one in tools] if isinstance(tools, list) else None
    if tools is None or not all(isinstance(one, dict) for one in tools):
        raise bad(field, f"holds {value!r:.60}, not a list of tool definitions")
    return tools


def is_learned(turn: Turn) -> bool:
    """Whether the turn is the assistant's, and has not been given a `weight` of 0."""
    return bool(turn["role"] == "assistant" and turn.get("weight") != 0)


def says_something(turn: Turn) -> bool:
    content = turn.get("content") or ""
    text = content if isinstance(content, str) else "".join(part.get("text", "media") for part in content)
    return bool(text.strip() or any(turn.get(key) for key in ("tool_calls", "function_call", *REASONING)))


def as_text(turn: Turn, field: str) -> Turn:
    """The turn with its parts joined, for a template that takes only text."""
    parts = turn.get("content")
    if not isinstance(parts, list):
        return turn
    if turn["role"] not in _SPEAKERS and not (parts and all(map(_is_text_part, parts))):
        return turn
    for part in parts:
        if "text" not in part:
            raise bad(field, f"has a part of type {part.get('type')!r:.40}, but the chat template takes only text")
    return {**turn, "content": "".join(part["text"] for part in parts)}


def as_parts(turn: Turn) -> Turn:
    content = turn.get("content")
    return {**turn, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _parsed(text: str, field: str) -> Any:
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        return plain(json.loads(text), field, from_table=False)


def _turn(given: Any, field: str, number: int) -> Turn:
    if not isinstance(given, dict):
        raise bad(field, f"has {given!r:.60} as turn {number}, not an object with a role and content")
    turn = {key: value for key, value in given.items() if value is not None}
    if "role" not in turn:
        turn = {{"from": "role", "value": "content"}.get(key, key): value for key, value in turn.items()}
    role, content = turn.get("role"), turn.get("content")
    if not isinstance(role, str) or role.lower() not in _ROLES:
        what = 'no "role" or "from"' if role is None else f"the unknown role {role!r:.60}"
        raise bad(field, f"has {what} in turn {number}. The roles are {', '.join(_ROLES)}")
    turn["role"] = _ROLES[role.lower()]
    if role.lower() == "function_call":
        calls = _parsed(content, field) if isinstance(content, str) else content
        if not isinstance(calls, dict | list):
            raise bad(field, f"has a function_call that is not JSON in turn {number}")
        calls = [{"type": "function", "function": one} for one in (calls if isinstance(calls, list) else [calls])]
        turn.update(content="", tool_calls=calls)
    elif isinstance(content, list) and turn["role"] in _SPEAKERS:
        turn["content"] = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        if not all(isinstance(part, dict) and isinstance(part.get("text", ""), str) for part in turn["content"]):
            raise bad(field, f"has content in turn {number} that is neither text nor a list of parts")
    elif content is None and not says_something(turn):
        raise bad(field, f'has no "content" or "value" in turn {number}')
    elif not isinstance(content, str | None) and turn["role"] in _SPEAKERS:
        raise bad(field, f"has content in turn {number} that is neither text nor a list of parts")
    # Templates read reasoning under either of two names, and Hugging Face fills in both.
    if (reasoning := next((turn[key] for key in REASONING if key in turn), None)) is not None:
        turn = {"thinking": reasoning, **turn, "reasoning_content": reasoning}
    return turn
