"""Finding where each turn's words are in a rendered chat.

A search would also find an answer's words in the question. So the chat is rendered a second time, with a numbered mark
after each passage: a turn's content, its reasoning, and the name of each call. Where the marks come out, those end.
A *hollow* turn is one that has only the mark in place of each passage.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from streamshard.writing.chats.rendering import ChatTemplate, template_fault
from streamshard.writing.chats.turns import REASONING, Turn, function_of, is_text_part, with_function

Span = tuple[int, int]  # Where some characters start and stop.
Kind = Literal["words", "reasoning", "call"]

MARK = "80417293651840726395"  # Digits pass unchanged through filters such as trim, upper and tojson.

_DIGITS = 7
_BLOCK = "9" * _DIGITS  # The number of the mark at each end of a generation block.
_NUMBERED_MARK = re.compile(rf"{MARK}(\d{{{_DIGITS}}})")
# Templates look for these in a turn's content, and may take them out, so they belong to no passage.
_MARKUP = re.compile(r"(</?think>|</?tool_response>|/no_?think\b|/think\b)")


@dataclass(frozen=True)
class Passage:
    """Some text that the turn with this number says, and that a mark follows."""

    turn: int
    kind: Kind
    text: str


@dataclass(frozen=True)
class MarkedText:
    """A chat's text, its passages, and the places of those and of the template's generation blocks."""

    text: str
    passages: list[Passage]
    # The passages that the template wrote, in the text's order. Each span starts where the passage before it ends.
    written: dict[int, Span]
    blocks: list[Span]

    def end_of(self, passage: int) -> int:
        """Where the passage with this number ends in the text."""
        return self.written[passage][1]


def find_passages(template: ChatTemplate, turns: list[Turn], tools: Any) -> MarkedText:
    """Renders the chat, and finds its passages."""
    text = template.render(turns, tools)
    passages: list[Passage] = []
    marked_turns: list[Turn] = []

    def mark(kind: Kind, words: str) -> str:
        passages.append(Passage(len(marked_turns), kind, words))
        return words + _numbered(len(passages) - 1)

    for turn in turns:
        marked_turns.append(_with_passages(turn, mark))
    marked_text = template.render(marked_turns, tools, around_blocks=MARK + _BLOCK)
    pieces = _NUMBERED_MARK.split(marked_text)  # Text, and the number of a mark, in turn.
    written: dict[int, Span] = {}
    edges = []
    last = 0
    for number, place in zip(pieces[1::2], _ends(pieces[::2], text), strict=False):
        if number == _BLOCK:
            edges.append(place)
        elif int(number) not in written:  # A template may repeat a passage, as when a result names its call.
            written[int(number)] = last, place
            last = place
    blocks = list(zip(edges[::2], edges[1::2], strict=False))
    return MarkedText(text, passages, written, blocks)


def hollow(turn: Turn) -> str:
    """The JSON of the turn with a bare mark in place of its words and its reasoning, and after each call's name."""
    return json.dumps(_with_passages(turn, lambda kind, words: words + MARK if kind == "call" else MARK))


def between_marks(template: ChatTemplate, hollow_turns: str, tools: Any, prompting: bool) -> list[str]:
    """Renders hollow turns, given as JSON, and splits the text where each mark first comes out."""
    numbers = itertools.count()
    turns = json.loads(re.sub(MARK, lambda _: _numbered(next(numbers)), hollow_turns))
    first, *rest = _NUMBERED_MARK.split(template.render(turns, tools, prompting))
    gaps = [first]
    seen = set()
    for number, text in zip(rest[::2], rest[1::2], strict=True):
        if number in seen:
            gaps[-1] += text
        else:
            gaps.append(text)
            seen.add(number)
    return gaps


def _numbered(number: int) -> str:
    """The mark with this number."""
    return f"{MARK}{number:0{_DIGITS}}"


def _with_passages(turn: Turn, change: Callable[[Kind, str], str]) -> Turn:
    """A copy of the turn in which each passage is changed. White space stays around it, for a template to trim."""
    turn = dict(turn)
    if isinstance(reasoning := turn.get("reasoning_content"), str):
        changed = _changed_text(reasoning, "reasoning", change)
        turn.update({key: changed for key in REASONING if turn.get(key) == reasoning})
    is_answer = turn["role"] == "assistant"
    if isinstance(content := turn.get("content"), str):
        turn["content"] = _changed_text(content, "words", change, is_answer)
    elif isinstance(content, list):
        turn["content"] = [
            {**part, "text": _changed_text(part["text"], "words", change, is_answer)} if is_text_part(part) else part
            for part in content
        ]
    if "tool_calls" in turn:
        turn["tool_calls"] = [
            with_function(call, name=change("call", str(function_of(call).get("name", ""))))
            for call in turn["tool_calls"]
        ]
    return turn


def _changed_text(text: str, kind: Kind, change: Callable[[Kind, str], str], may_reason: bool = False) -> str:
    """The text with `change` applied to each passage between its tags for reasoning and tool results."""
    pieces = _MARKUP.split(text) if "think" in text or "tool_response>" in text else [text]
    reasoning_ends = 0
    if may_reason and "</think>" in pieces:
        reasoning_ends = len(pieces) - pieces[::-1].index("</think>")  # after the last such tag
    for index in range(0, len(pieces), 2):
        if words := pieces[index].strip():
            changed = change("reasoning" if index < reasoning_ends else kind, words)
            pieces[index] = pieces[index].replace(words, changed, 1)
    return "".join(pieces)


def _ends(pieces: list[str], text: str) -> list[int]:
    """Where each of the pieces between the marks ends in the text."""
    ends = []
    place = 0
    for piece in pieces:
        if not text.startswith(piece, place):
            break
        place += len(piece)
        ends.append(place)
    if len(ends) < len(pieces) or place < len(text):
        raise template_fault("rewrites the turns, so that it cannot be told which text is the assistant's")
    return ends
