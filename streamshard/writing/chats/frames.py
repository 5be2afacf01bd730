"""Finding a turn's *frame*, which a template writes around the assistant's words: the header, and the turn's end.

A frame is found by rendering an *excerpt* of the chat: a few turns, with a mark in place of each passage. So a long
chat costs no more for each turn than a short one, and most chats find their frames in the cache.

- The *preamble* is what the model writes between the generation prompt and its words, such as empty reasoning.
- The *closing* ends the assistant's turn, as `<|im_end|>` does.
- The *trailer* follows the closing of a chat's last turn.
- The *stop marker* stands in for a closing in a template that has none. It is the start of the next turn's header.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re

from streamshard.errors import InputError
from streamshard.writing.chats.forms import Forms
from streamshard.writing.chats.marks import MARK, between_marks
from streamshard.writing.chats.rendering import ChatTemplate

Excerpt = tuple[str, ...]  # The JSON of some turns, each with a mark in place of what it says.

_TOOLS = [
    {
        "type": "function",
        "function": {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}},
    }
]
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*$")


class Frames:
    """The frames of one template, for chats with or without tools and a system turn. `added` matches added tokens."""

    def __init__(
        self, template: ChatTemplate, forms: Forms, added: re.Pattern[str], has_tools: bool, has_system: bool
    ) -> None:
        self._template = template
        self._added = added
        self._tools = _TOOLS if has_tools else None
        self._pieces = functools.lru_cache(1024)(self._render)
        self._preamble = functools.lru_cache(1024)(self._find_preamble)
        self._user_turn = json.dumps(forms.fit({"role": "user", "content": MARK}))
        self._answer_turn = json.dumps(forms.fit({"role": "assistant", "content": MARK}))
        self._tool_turn = json.dumps(forms.fit({"role": "tool", "content": MARK}))

        system = json.dumps(forms.fit({"role": "system", "content": MARK}))
        self.first_question = (system, self._user_turn) if has_system else (self._user_turn,)

        exchange = (*self.first_question, self._answer_turn)
        last = self._tail(exchange)
        self._after_answer = last  # The text between an answer and the next question.
        with contextlib.suppress(InputError):
            self._after_answer = self._last_gap((*exchange, self._user_turn))
        self.closing = self._find_closing(last)
        self._trailer = last[len(self.closing) :]
        self._user_header = self._after_answer[len(self.closing) :].strip()
        self._stop_marker = "" if self.closing.strip() else self._find_stop_marker()

    def start(self, text: str, place: int, excerpt: Excerpt, words: int | None) -> int | None:
        """Where the model begins to write the turn after `excerpt`, whose last passage ends at `place` in the text.

        `words` is where the turn's content starts, if nothing else of the turn comes before it.
        """
        prompt = self._tail(excerpt, prompting=True)
        header = self._last_gap((*excerpt, self._answer_turn))
        preamble = self._preamble(excerpt)
        if text.startswith(header, place):
            return place + len(header) - len(preamble)
        unprompted = self._tail(excerpt)
        if prompt != unprompted and text.startswith(prompt, place):
            return place + len(prompt) if words is None else min(place + len(prompt), words)
        if words is not None:
            return _with_preamble(text, preamble, place, words)
        start = max(self._end_of_match(text, place, one) for one in (prompt, header))
        # The turn before must have ended by then, or the excerpt is not like the chat.
        token = self._added.search(unprompted)
        ending = unprompted[: token.end()] if token else unprompted.rstrip()
        return start if start >= place + self._end_of_match(header, 0, ending) else None

    def start_unasked(self, text: str, earliest: int, words: int | None) -> int | None:
        """Where an answer begins that no question comes before. Many templates refuse an excerpt without one."""
        preamble = self._preamble(self.first_question)
        if words is not None:
            return _with_preamble(text, preamble, earliest, words)
        prompt = self._tail(self.first_question, prompting=True)
        start = self._end_of_match(prompt, 0, self._tail(self.first_question))
        before_answer = self._last_gap((*self.first_question, self._answer_turn))
        stop = self._end_of_match(prompt, 0, before_answer)
        header = prompt[start:stop]
        found = text.find(header, earliest)
        return found + len(header) if header and found >= 0 else None

    def end_of_empty(self, text: str, start: int, excerpt: Excerpt) -> int:
        """Where the turn after `excerpt` ends, if it says nothing."""
        place = self._end_of_match(text, start, self._preamble(excerpt))
        return self.end(text, place, (*excerpt, self._answer_turn))

    def gaps(self, excerpt: Excerpt) -> list[str]:
        """Renders the excerpt, and returns the template's own text before each of its marks."""
        return self._pieces(excerpt, False)[:-1]

    def end(self, text: str, place: int, excerpt: Excerpt) -> int:
        """Where the last turn of `excerpt` ends, with its closing. Its last passage ends at `place` in the text."""
        tail = self._tail(excerpt)
        if self._trailer.strip():
            tail = tail.removesuffix(self._trailer)
        if self.closing.strip() or self._stop_marker:
            tail = tail.rstrip() or tail
        end = self._end_of_match(text, place, tail)
        if end == place + len(tail) and not self._stop_marker:
            return end
        # An earlier turn may end with another token than the last, or only with the one that opens the next turn.
        rest = text[end : end + 256]
        space = len(rest) - len(rest.lstrip())
        if token := self._added.match(rest, space):
            opens_turn = self._after_answer.startswith(self.closing) and self._user_header.startswith(token[0])
            return end if opens_turn and not self._stop_marker else end + token.end()
        if self._stop_marker and rest.startswith(self._stop_marker, space):
            return end + space + len(self._stop_marker)
        return end

    def stop_after(self, excerpt: Excerpt) -> str:
        """What to add to a chat that ends with these turns, if the template has a stop marker and no closing."""
        if not self._stop_marker:
            return ""
        if "tool_calls" in json.loads(excerpt[-1]):
            with contextlib.suppress(InputError):
                after = self._last_gap((*excerpt, self._tool_turn)).removeprefix(self._tail(excerpt).rstrip())
                if token := self._added.match(after.lstrip()):
                    return token[0]
        return self._stop_marker

    def _find_preamble(self, excerpt: Excerpt) -> str:
        """What the template has a model write between the generation prompt and an answer, such as empty reasoning."""
        prompt = self._tail(excerpt, prompting=True)
        header = self._last_gap((*excerpt, self._answer_turn))
        rest = header[len(prompt) :] if header.startswith(prompt) else ""
        # In a template that has no generation prompt, the rest is the assistant's header.
        return rest if not rest.strip() or prompt != self._tail(excerpt) else ""

    def _find_closing(self, last: str) -> str:
        """The start of `last`, the text after a chat's last answer, that ends a turn and not just the chat."""
        first = self._added.search(last)
        if first is None:
            return last.rstrip() or last
        ending = last.rstrip()
        without_eos = ending.removesuffix(self._template.tokens.get("eos_token", "")).rstrip()
        for closing in (ending, without_eos):
            if len(closing) > first.end() and self._after_answer.startswith(closing):
                return closing
        return last[: first.end()]

    def _find_stop_marker(self) -> str:
        """What a model must write to end its turn, if nothing but the header of the next turn ends it."""
        if token := self._added.match(self._user_header):
            return token[0]
        if self.closing:
            return ""
        return self._user_header or self._template.tokens.get("eos_token", "")

    def _end_of_match(self, text: str, place: int, expected: str) -> int:
        """Where the text from `place` on stops matching `expected`. That is never inside an added token or a tag."""
        if text.startswith(expected, place):
            return place + len(expected)
        shared = os.path.commonprefix([text[place : place + len(expected)], expected])  # noqa: RUF071
        for token in self._added.finditer(expected):
            if token.start() < len(shared) < token.end():
                return place + token.start()
        return place + len(_UNFINISHED_TAG.sub("", shared))

    def _tail(self, excerpt: Excerpt, prompting: bool = False) -> str:
        """The text after the last passage."""
        return self._pieces(excerpt, prompting)[-1]

    def _last_gap(self, excerpt: Excerpt) -> str:
        """The text between the last passage and the one before it."""
        return self._pieces(excerpt, False)[-2:][0]

    def _render(self, excerpt: Excerpt, prompting: bool) -> list[str]:
        """Renders an excerpt, and returns the pieces of text between its marks."""
        return between_marks(self._template, f"[{','.join(excerpt)}]", self._tools, prompting)


def _with_preamble(text: str, preamble: str, earliest: int, words: int) -> int:
    """Where the preamble starts, if it stands between `earliest` and the `words`, and otherwise where those do."""
    return words - len(preamble) if text.endswith(preamble, earliest, words) else words
