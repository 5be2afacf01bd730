"""Giving turns the form that a template takes. Templates differ in that, and most do not complain of another form."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from streamshard.errors import InputError
from streamshard.writing.chats.marks import MARK
from streamshard.writing.chats.rendering import ChatTemplate, template_fault
from streamshard.writing.chats.turns import SPEAKERS, Turn, function_of, is_text_part, with_function

_USUAL_ROLES = {"developer": "system", "function": "tool", "ipython": "tool"}


@dataclass(frozen=True)
class Forms:
    """Whether a template takes content as text and as parts, and a call's arguments as an object and as JSON text."""

    text: bool
    parts: bool
    object_arguments: bool
    text_arguments: bool

    def fit(self, turn: Turn) -> Turn:
        """The turn with its content and its calls' arguments in forms that the template takes."""
        if not self.parts:
            turn = _as_text(turn)
        elif not self.text:
            turn = _as_parts(turn)
        if "tool_calls" in turn:
            turn = {**turn, "tool_calls": [self._fit_call(call) for call in turn["tool_calls"]]}
        return turn

    def _fit_call(self, call: dict[str, Any]) -> dict[str, Any]:
        """The tool call with its arguments as an object or as JSON text, whichever the template takes."""
        arguments = function_of(call).get("arguments")
        if isinstance(arguments, str) and self.object_arguments and not self.text_arguments:
            try:
                return with_function(call, arguments=json.loads(arguments.strip() or "{}"))
            except (ValueError, RecursionError):
                raise template_fault(f"needs a call's arguments as JSON, and they are {arguments!r:.60}") from None
        if isinstance(arguments, dict) and self.text_arguments and not self.object_arguments:
            return with_function(call, arguments=json.dumps(arguments, ensure_ascii=False))
        return call


def forms_of(template: ChatTemplate) -> Forms:
    """The forms of content and of arguments that a template takes, found by rendering small chats."""
    turns = [{"role": role, "content": MARK} for role in ("user", "assistant")]
    takes_text = _writes_content(template, turns)
    takes_parts = _writes_content(template, [_as_parts(turn) for turn in turns])
    of_object = _rendered_call(template, {"key": MARK}, takes_text)
    of_text = _rendered_call(template, json.dumps({"key": MARK}), takes_text)
    # A template that only prints the arguments is meant for text, and writes an object as Python would.
    is_printed = f"{{'key':'{MARK}'}}" in of_object and f'{{"key":"{MARK}"}}' in of_text
    takes_object = bool(of_object) and not is_printed
    takes_json_text = of_text == of_object or not takes_object
    return Forms(text=takes_text, parts=takes_parts, object_arguments=takes_object, text_arguments=takes_json_text)


def variants(turns: list[Turn]) -> Iterator[list[Turn]]:
    """The turns, and then other spellings of the same chat, for a template that fails on them or leaves a part out."""
    yield turns
    with_nulls = [{"content": None, **turn} for turn in turns]
    usual = [_usual_turn(turn) for turn in turns]
    # Some templates write a turn's calls only if its content is null.
    usual_nulls = [{**turn, "content": turn["content"] or None} if "tool_calls" in turn else turn for turn in usual]
    tried = [turns]
    for variant in (with_nulls, usual, usual_nulls):
        if variant not in tried:
            tried.append(variant)
            yield variant


def _usual_turn(turn: Turn) -> Turn:
    """The turn with all that the strictest templates ask for: a common role, content, and calls that have a type."""
    turn = {"content": "", **turn, "role": _USUAL_ROLES.get(turn["role"], turn["role"])}
    if turn["role"] not in SPEAKERS and not isinstance(turn["content"], str):
        turn = _as_text(turn)
        if not isinstance(turn["content"], str):
            turn["content"] = json.dumps(turn["content"], ensure_ascii=False)
    if "tool_calls" in turn:
        turn["tool_calls"] = [_usual_call(call) for call in turn["tool_calls"]]
    return turn


def _usual_call(call: dict[str, Any]) -> dict[str, Any]:
    """The tool call in the common form, with a type and a function that has a name and arguments."""
    function = function_of(call)
    arguments = function.get("arguments") or function.get("parameters") or {}
    return {**call, "type": "function", "function": {"name": function.get("name", ""), "arguments": arguments}}


def _rendered(template: ChatTemplate, turns: list[Turn]) -> str:
    """The chat's text, or "" if the template fails on it."""
    try:
        return template.render(turns)
    except InputError:
        return ""


def _rendered_call(template: ChatTemplate, arguments: Any, takes_text: bool) -> str:
    """The text of a small chat with one call, without white space. It is "" if the arguments are not written."""
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": arguments}}
    question: Turn = {"role": "user", "content": MARK}
    for content in ("", None):
        turns = [question, {"role": "assistant", "content": content, "tool_calls": [call]}]
        if not takes_text:
            turns = [_as_parts(turn) for turn in turns]
        written = _rendered(template, turns)
        if written.count(MARK) > 1:
            return "".join(written.split())
    return ""


def _writes_content(template: ChatTemplate, turns: list[Turn]) -> bool:
    """Whether the turns' words are written, and not as Python prints a list of parts."""
    text = _rendered(template, turns)
    return text.count(MARK) >= len(turns) and not re.search(f"text['\"]: ['\"]{MARK}", text)


def _as_text(turn: Turn) -> Turn:
    """The turn with its list of parts joined into one text. A speaker's part without text is refused."""
    parts = turn.get("content")
    if not isinstance(parts, list):
        return turn
    if turn["role"] not in SPEAKERS and not (parts and all(map(is_text_part, parts))):
        return turn
    for part in parts:
        if "text" not in part:
            raise template_fault(f"takes only text, and there is a part of type {part.get('type')!r:.40}")
    return {**turn, "content": "".join(part["text"] for part in parts)}


def _as_parts(turn: Turn) -> Turn:
    """The turn with its content as a list of one part, if that was plain text."""
    content = turn.get("content")
    return {**turn, "content": [{"type": "text", "text": content}]} if isinstance(content, str) else turn
