"""Reading a conversation, in any of its usual forms, as the plain turns that a chat template takes."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from streamshard.errors import InputError
from streamshard.format.schema import MAX_DEPTH
from streamshard.writing.chats.turns import REASONING, SPEAKERS, Turn, says_something

MAX_TURNS = 10_000

_ROLES = {
    **{role: role for role in (*SPEAKERS, "tool", "function", "ipython")},
    **{"human": "user", "gpt": "assistant", "model": "assistant", "function_call": "assistant", "observation": "tool"},
}
_TEXT_TYPES = ("text", "input_text", "output_text")
_TEXT_KEYS = ("text", "value", "content")
# The keys with which data sets say whether a turn is learned, each with the value that means that it is.
_LEARNED_IF = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_PART_LISTS = ("content", "train_detail", "training_detail")
_SWITCHES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def bad_record(field: str, problem: str) -> InputError:
    """The error for a record whose `field` has this problem."""
    return InputError(f'"{field}" {problem}. Fix the record, or pass --on-error skip.', field=field)


def plain(value: Any, field: str, from_table: bool, depth: int = 0) -> Any:
    """A copy made of JSON's types alone. A table gives each object the keys of all, so there a null key is left out."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if depth > 2 * MAX_DEPTH:
        raise bad_record(field, f"is nested more than {2 * MAX_DEPTH} levels deep")
    if hasattr(value, "tolist"):  # numpy's arrays and scalars
        value = value.tolist()
    if isinstance(value, Mapping):
        padded = from_table and type(value) is dict
        pairs = [(key, item) for key, item in value.items() if item is not None or not padded]
        return {str(key): plain(item, field, from_table, depth + 1) for key, item in pairs}
    if isinstance(value, list | tuple):
        return [plain(item, field, from_table, depth + 1) for item in value]
    if value is None or type(value) in (int, float, bool):
        return value
    if isinstance(value, str):
        return str.__str__(value)  # The text itself, whatever a subclass would print.
    return f"<{len(value)} bytes>" if isinstance(value, bytes) else str(value)


def turns_of(value: Any, field: str, role_of_text: str | None) -> list[Turn]:
    """The turns in a list or in its JSON text. Other text is one turn of `role_of_text`, if that is given."""
    if isinstance(value, str):
        parsed = _parsed(value, field) if value.lstrip().startswith("[") else None
        if parsed and all(map(_looks_like_turn, parsed)):
            value = parsed
        elif role_of_text:
            return [{"role": role_of_text, "content": value}]
        else:
            raise bad_record(field, "holds text, not a list of turns. Text is an answer only together with --prompt")
    if isinstance(value, dict) and role_of_text:
        value = [value]
    if not isinstance(value, list):
        raise bad_record(field, f"holds {value!r:.60}, not a list of turns")
    if len(value) > MAX_TURNS:
        raise bad_record(field, f"has more than {MAX_TURNS:,} turns")
    return [_turn(one, field, number) for number, one in enumerate(value, 1)]


def tools_of(value: Any, field: str) -> list[Any] | None:
    """The tool definitions in a list or in its JSON text, or None if there are none."""
    if value is None or (isinstance(value, str) and value.strip() in ("", "null")):
        return None
    tools = _objects(value, field)
    if tools is None:
        raise bad_record(field, f"holds {value!r:.60}, not a list of tool definitions")
    return tools


def is_learned(turn: Turn, field: str) -> bool:
    """Whether the turn is the assistant's, and has no key such as `"weight": 0` that leaves it out of the loss."""
    if turn["role"] != "assistant" or not _is_switched_on(turn, field):
        return False
    # Axolotl has these keys also on the parts of a turn's content, and on ranges of its characters.
    lists = [turn[key] for key in _PART_LISTS if isinstance(turn.get(key), list)]
    if not all(_is_switched_on(part, field) for parts in lists for part in parts if isinstance(part, dict)):
        raise bad_record(field, "leaves a part of a turn out of the loss, but a turn is learned whole or not at all")
    return True


def _is_switched_on(turn: Turn, field: str) -> bool:
    """Whether no key of the turn, such as "weight" or "mask", leaves it out of the loss."""
    for key in filter(_LEARNED_IF.__contains__, turn):
        if turn[key] is None:
            continue
        switch = _SWITCHES.get(str(turn[key]).lower())
        if switch is None:
            problem = f'has a turn with a "{key}" of {turn[key]!r:.40}, but a loss mask holds only 0 and 1'
            raise bad_record(field, problem)
        if switch != _LEARNED_IF[key]:
            return False
    return True


def _looks_like_turn(value: Any) -> bool:
    """Whether a value has the keys of a turn, in OpenAI's layout or in ShareGPT's."""
    return isinstance(value, dict) and ("role" in value or ("from" in value and "value" in value))


def _parsed(text: str, field: str) -> Any:
    """The value of a JSON text, or None if it is not JSON."""
    with contextlib.suppress(json.JSONDecodeError, RecursionError):
        return plain(json.loads(text), field, from_table=False)


def _objects(value: Any, field: str) -> list[Any] | None:
    """A list of objects, where the list or each object may be JSON text. None if the value is something else."""
    items = _parsed(value, field) if isinstance(value, str) else value
    if not isinstance(items, list):
        return None
    items = [_parsed(one, field) if isinstance(one, str) else one for one in items]
    return items if all(isinstance(one, dict) for one in items) else None


def _turn(given: Any, field: str, number: int) -> Turn:
    """One turn of a record, checked and put in the usual form with "role" and "content"."""
    if not isinstance(given, dict):
        raise bad_record(field, f"has {given!r:.60} as turn {number}, not an object with a role and content")
    turn = {key: value for key, value in given.items() if value is not None}
    if "role" not in turn:
        turn = {_SHAREGPT_KEYS.get(key, key): value for key, value in turn.items()}
    role = turn.get("role")
    content = turn.get("content")
    if not isinstance(role, str) or role.lower() not in _ROLES:
        what = 'no "role" or "from"' if role is None else f"the unknown role {role!r:.60}"
        raise bad_record(field, f"has {what} in turn {number}. The roles are {', '.join(_ROLES)}")
    turn["role"] = _ROLES[role.lower()]
    if role.lower() == "function_call":
        turn.update(content="", tool_calls=_calls_to(content, field, number))
    elif isinstance(content, list) and turn["role"] in SPEAKERS:
        turn["content"] = [_part(part, field, number) for part in content]
    elif content is None and not says_something(turn):
        raise bad_record(field, f'has no "content" or "value" in turn {number}')
    elif not isinstance(content, str | None) and turn["role"] in SPEAKERS:
        raise _bad_content(field, number)
    if turn.get("function_call") and not turn.get("tool_calls"):
        turn["tool_calls"] = _calls_to(turn.pop("function_call"), field, number)
    if "tool_calls" in turn:
        calls = _objects(turn["tool_calls"] or [], field)
        if calls is None:
            raise bad_record(field, f"has tool_calls in turn {number} that are not a list of objects")
        turn["tool_calls"] = calls
        if not calls:
            del turn["tool_calls"]  # Many templates take any turn with this key for a call.
    return _with_reasoning_keys(turn)


def _with_reasoning_keys(turn: Turn) -> Turn:
    """The turn with its reasoning under both of the names that templates read, as Hugging Face fills them in."""
    reasonings = [turn[key] for key in REASONING if key in turn]
    if not reasonings:
        return turn
    reasoning = next(filter(None, reasonings), reasonings[0])
    return {"thinking": reasoning, **turn, "reasoning_content": reasoning}


def _calls_to(functions: Any, field: str, number: int) -> list[dict[str, Any]]:
    """The tool calls for an older `function_call`, which has the name and the arguments of one function or several."""
    if isinstance(functions, str):
        functions = _parsed(functions, field)
    if isinstance(functions, dict):
        functions = [functions]
    functions = _objects(functions, field)
    if functions is None:
        raise bad_record(field, f"has a function_call that is not JSON in turn {number}")
    return [{"type": "function", "function": function} for function in functions]


def _part(given: Any, field: str, number: int) -> dict[str, Any]:
    """A part of a turn's content. Text is put under `text`, where templates look for it."""
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if isinstance(given, dict):
        text = next((given[key] for key in _TEXT_KEYS if given.get(key) is not None), None)
        if given.get("type") in (*_TEXT_TYPES, None) and isinstance(text, str):
            return {**given, "type": "text", "text": text}
        if given.get("type") not in _TEXT_TYPES and isinstance(given.get("text"), str | None):
            return {key: value for key, value in given.items() if value is not None}
    raise _bad_content(field, number)


def _bad_content(field: str, number: int) -> InputError:
    """The error for a turn whose content has no form that a template takes."""
    return bad_record(field, f"has content in turn {number} that is neither text nor a list of parts")
