"""Finding where in a rendered chat the assistant speaks.

Searching for its words would also find them in a user's turn, and a rendering of the first turns need not be the start
of the whole. So the whole chat is rendered again with a mark in place of what the assistant says. The text around the
mark is the template's own and the other turns', and what the real text has in between is the assistant's.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from streamshard.errors import InputError
from streamshard.writing.chats.turns import Turn, as_parts, as_text

Span = tuple[int, int]  # Where some characters start and stop.

MARK = "80417293651840726395"  # Digits pass unchanged through filters such as trim, upper and tojson.


class Render(Protocol):
    def __call__(self, turns: Sequence[Turn], prompting: bool = False, mark: str = "") -> str: ...


def spans_of(
    render: Render, turns: list[Turn], text: str, learned: list[int], added: re.Pattern[str], has_blocks: bool
) -> list[Span]:
    """The span of each `learned` turn in `text`, with the token that ends it. `added` matches the added tokens."""
    spoken = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
    chat = _Chat(render, turns, text, added, *_frame(render, turns, spoken[0], added))
    spans = (has_blocks and chat.in_blocks(len(spoken))) or chat.all_at_once(spoken)
    if spans:
        return [span for number, span in zip(spoken, spans, strict=True) if number in learned]
    spans = []
    for number in learned:
        spans.append(chat.by_replacing(number) or chat.by_cutting(number, spans[-1][1] if spans else 0))
    return spans


def _frame(render: Render, turns: list[Turn], first: int, added: re.Pattern[str]) -> tuple[str, str]:
    """What the template has a model write before an answer, such as empty reasoning, and to end its last turn."""
    before, _, after = render([*turns[:first], _marked(turns[first])]).rpartition(MARK)
    opening = ""
    with contextlib.suppress(InputError):
        prompt = render(turns[:first], prompting=True)
        rest = before[len(prompt) :] if before.startswith(prompt) else ""
        # In a template that has no generation prompt, the rest is the assistant's header.
        opening = rest if not rest.strip() or prompt != render(turns[:first]) else ""
    token = added.search(after)
    return opening, after[: token.end()] if token else after.rstrip() or after


@dataclass(frozen=True)
class _Chat:
    render: Render
    turns: list[Turn]
    text: str
    added: re.Pattern[str]
    opening: str
    closing: str

    def in_blocks(self, count: int) -> list[Span] | None:
        """The template's generation blocks, if there is one for each turn. Some leave out the end of the turn."""
        pieces = self.render(self.turns, mark=MARK).split(MARK)
        if len(pieces) != 2 * count + 1 or "".join(pieces) != self.text:
            return None
        ends, spans = list(itertools.accumulate(map(len, pieces))), []
        for place in range(1, len(pieces), 2):
            is_closed = pieces[place].rstrip().endswith(self.closing.strip())
            spans.append((ends[place - 1], ends[place] + (0 if is_closed else self._ending(pieces[place + 1]))))
        return spans

    def all_at_once(self, spoken: list[int]) -> list[Span] | None:
        """The spans from one rendering, if the template writes each turn's content as it is, or trimmed."""
        try:
            said = [as_text(self.turns[number], "").get("content", "") for number in spoken]
            marked = [_marked(turn) if turn["role"] == "assistant" else turn for turn in self.turns]
            gaps = self.render(marked).split(MARK)
        except InputError:
            return None
        for contents in (said, [one.strip() for one in said]) if len(gaps) == len(said) + 1 else ():
            pieces = [gaps[0], *itertools.chain.from_iterable(zip(contents, gaps[1:], strict=True))]
            if "".join(pieces) == self.text:
                ends = list(itertools.accumulate(map(len, pieces)))
                return [
                    (ends[place - 1] - self._opened(pieces[place - 1]), ends[place] + self._ending(pieces[place + 1]))
                    for place in range(1, len(pieces), 2)
                ]
        return None

    def by_replacing(self, number: int) -> Span | None:
        """One turn's span, unless the other turns are written differently when it is replaced."""
        try:
            pieces = self.render([*self.turns[:number], _marked(self.turns[number]), *self.turns[number + 1 :]])
            before, after = pieces.split(MARK)
        except (InputError, ValueError):
            return None
        before, after = before[: len(before) - self._opened(before)], after[self._ending(after) :]
        if not (self.text.startswith(before.rstrip()) and self.text.endswith(after.lstrip())):
            return None
        start = len(before) if self.text.startswith(before) else len(before.rstrip())
        stop = len(self.text) - len(after if self.text.endswith(after) else after.lstrip())
        return (start, stop) if start <= stop else None

    def by_cutting(self, number: int, earliest: int) -> Span:
        """One turn's span, found by the text that it has as the last turn, whole or with its tool calls alone."""
        earlier, turn = self.turns[:number], self.turns[number]
        prompt = self.render(earlier, prompting=True)
        before = self.render([*earlier, _marked(turn)]).rpartition(MARK)[0]
        header = before[: len(before) - self._opened(before)][-24:]
        for last in (turn, {"role": "assistant", "content": "", "tool_calls": turn.get("tool_calls")}):
            whole = self.render([*earlier, last])
            start = whole.find(header, max(_shared(prompt, whole) - len(header), 0))
            said = whole[start:].rstrip()
            if start >= 0 and (found := self.text.find(said, max(earliest - len(header), 0))) >= 0:
                return found + len(header), found + max(len(said), len(header))
            if not turn.get("tool_calls"):
                break
        raise InputError(
            f"the chat template does not show which text is turn {number + 1}, the assistant's. Pass a --chat-template "
            "with {% generation %} and {% endgeneration %} around what the assistant says, or --on-error skip."
        )

    def _opened(self, before: str) -> int:
        return len(self.opening) if before.endswith(self.opening) else 0

    def _ending(self, after: str) -> int:
        """How much of the text after an answer ends its turn. An earlier turn may have another token than the last."""
        shared = _shared(after, self.closing)
        token = self.added.match(after, len(after) - len(after.lstrip()))
        return token.end() if token and shared < len(self.closing) else shared


def _shared(one: str, other: str) -> int:
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071


def _marked(turn: Turn) -> Turn:
    marked = {"role": "assistant", "content": MARK}
    return as_parts(marked) if isinstance(turn.get("content"), list) else marked
