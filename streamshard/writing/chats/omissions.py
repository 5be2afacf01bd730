"""Refusing a chat of which the template leaves something out."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable
from typing import Any

from streamshard.errors import InputError
from streamshard.writing.chats.marks import MarkedText, Passage
from streamshard.writing.chats.rendering import template_fault
from streamshard.writing.chats.turns import SPEAKERS, Turn, function_of, is_text_part, leaves

_MEDIA = re.compile("image|audio|video")
_LABELS = ("type", "id", "tool_use_id", "signature")  # Keys of a part that are not among its words.


class Omission(InputError):
    """A template rendered a chat without complaint, but not all of it."""


def check_nothing_is_lost(marked: MarkedText, turns: list[Turn], source: str) -> None:
    """Raises an `InputError` unless the text has every turn's words and calls, and the last answer's reasoning."""
    last_speaker = max(number for number, turn in enumerate(turns) if turn["role"] in SPEAKERS)
    next_ends = dict(marked.written.values())  # From the end of each passage to that of the next.
    calls = (call for turn in turns for call in turn.get("tool_calls", ()))
    for number, passage in enumerate(marked.passages):
        if passage.kind == "call":
            is_kept = _has_call(_around(marked, number, next_ends), marked.text, function_of(next(calls)), source)
        elif passage.kind == "reasoning" and passage.turn != last_speaker:
            is_kept = True  # Most models are meant to see no reasoning but that of the answer that they are writing.
        else:
            is_kept = _has_passage(marked, number, passage)
        if not is_kept:
            what = f"the call of {passage.text!r:.60}" if passage.kind == "call" else f"the {passage.kind}"
            role = turns[passage.turn]["role"]
            raise _omission(f"{what} in turn {passage.turn + 1} ({role}), or a part of that")
    for number, turn in enumerate(turns):
        if not _has_words(marked.text, _unmarked(turn, number == last_speaker)):
            raise _omission(f"a part of turn {number + 1} ({turn['role']})")


def _omission(what: str) -> Omission:
    """The error for a template that leaves out this part of a chat."""
    return Omission(template_fault(f"leaves out {what}").reason)


def _has_passage(marked: MarkedText, number: int, passage: Passage) -> bool:
    """Whether the template wrote this passage's words into the text."""
    if number not in marked.written:
        return False
    written = marked.text[slice(*marked.written[number])]
    return written.endswith(passage.text) or _has_words(written, [passage.text])


def _around(marked: MarkedText, number: int, next_ends: dict[int, int]) -> str | None:
    """The text from the passage before this one to the end of the next, or None if this one was not written."""
    if number not in marked.written:
        return None
    start, end = marked.written[number]
    return marked.text[start : next_ends.get(end)]


def _has_call(around_name: str | None, text: str, function: dict[str, Any], source: str) -> bool:
    """Whether the text has this tool call.

    A template may write calls with their name alone or their arguments alone, if it never asks for the other.
    """
    arguments = function.get("arguments", function.get("parameters"))
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    values = list(leaves(arguments))
    if around_name is None:
        return bool(values) and "arguments" in source and "name" not in source and _has_words(text, values)
    return "arguments" not in source or _has_words(around_name, values)


def _unmarked(turn: Turn, with_reasoning: bool) -> Iterable[str]:
    """The words of a turn that no mark can follow: JSON results, rarer keys, and parts other than text or media."""
    responses = turn.get("tool_responses")
    if isinstance(responses, list):
        for result in responses:
            yield from leaves(result.get("response") if isinstance(result, dict) else result)
    yield from leaves([turn.get("function_calls"), turn.get("refusal")])
    content = turn.get("content")
    if isinstance(content, str | None):
        return
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        kind = str(part.get("type")) if isinstance(part, dict) else ""
        if is_text_part(part) or _MEDIA.search(kind) or (kind in ("thinking", "reasoning") and not with_reasoning):
            continue
        if turn["role"] in SPEAKERS:
            yield from leaves([value for key, value in part.items() if key not in _LABELS])
        else:
            yield from leaves(list(part.values()) if isinstance(part, dict) else part)


def _has_words(written: str, texts: Iterable[str]) -> bool:
    """Whether the words of each text were written in their order, however the punctuation between them was escaped."""
    for text in texts:
        place = 0
        for word in re.findall(r"\w+", text):
            found = written.find(word, place)
            if found < 0:
                found = written.find(json.dumps(word)[1:-1], place)
            if found < 0:
                return False
            place = found + len(word)
    return True
