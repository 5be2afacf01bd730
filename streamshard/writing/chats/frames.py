"""Finding a turn's *frame*, which a template writes around the assistant's words: the header, and the turn's end.

Each question is put to the template as an excerpt of the chat: a few turns, with a mark in place of each passage. So a
long chat costs no more for each turn than a short one, and most chats get their answers from the cache.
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
        self._opening = functools.lru_cache(1024)(self._find_opening)
        self._question = json.dumps(forms.fit({"role": "user", "content": MARK}))
        self._answer = json.dumps(forms.fit({"role": "assistant", "content": MARK}))
        self._result = json.dumps(forms.fit({"role": "tool", "content": MARK}))

        system = json.dumps(forms.fit({"role": "system", "content": MARK}))
        self.question = (system, self._question) if has_system else (self._question,)

        exchange = (*self.question, self._answer)
        last = self._tail(exchange)
        self._between = last
        with contextlib.suppress(InputError):
            self._between = self._head((*exchange, self._question))
        self.closing = self._closing(last)
        self._trailer = last[len(self.closing) :]  # What follows the last turn of any chat.
        self._header = self._between[len(self.closing) :].strip()  # That of the user's next turn.
        self._opener = "" if self.closing.strip() else self._find_opener()

    def start(self, text: str, place: int, excerpt: Excerpt, words: int | None) -> int | None:
        """Where the model begins to write the turn after `excerpt`, whose last passage ends at `place` in the text.

        `words` is where the turn's content starts, if nothing else of the turn comes before it.
        """
        prompt = self._tail(excerpt, prompting=True)
        header = self._head((*excerpt, self._answer))
        opening = self._opening(excerpt)
        if text.startswith(header, place):
            return place + len(header) - len(opening)
        unprompted = self._tail(excerpt)
        if prompt != unprompted and text.startswith(prompt, place):
            return place + len(prompt) if words is None else min(place + len(prompt), words)
        if words is not None:
            return words - len(opening) if text.endswith(opening, place, words) else words
        start = max(self._agreement(text, place, one) for one in (prompt, header))
        # The turn before must have ended by then, or the excerpt is not like the chat.
        token = self._added.search(unprompted)
        ending = unprompted[: token.end()] if token else unprompted.rstrip()
        return start if start >= place + self._agreement(header, 0, ending) else None

    def start_unasked(self, text: str, earliest: int, words: int | None) -> int | None:
        """Where an answer begins that no question comes before. Many templates refuse an excerpt without one."""
        opening = self._opening(self.question)
        if words is not None:
            return words - len(opening) if text.endswith(opening, earliest, words) else words
        prompt = self._tail(self.question, prompting=True)
        start = self._agreement(prompt, 0, self._tail(self.question))
        header = prompt[start : self._agreement(prompt, 0, self._head((*self.question, self._answer)))]
        found = text.find(header, earliest)
        return found + len(header) if header and found >= 0 else None

    def end_of_empty(self, text: str, start: int, excerpt: Excerpt) -> int:
        """Where the turn after `excerpt` ends, if it says nothing."""
        return self.end(text, self._agreement(text, start, self._opening(excerpt)), (*excerpt, self._answer))

    def gaps(self, excerpt: Excerpt) -> list[str]:
        """Renders the excerpt, and returns the template's own text before each of its marks."""
        return self._pieces(excerpt, False)[:-1]

    def end(self, text: str, place: int, excerpt: Excerpt) -> int:
        """Where the last turn of `excerpt` ends, with its closing. Its last passage ends at `place` in the text."""
        tail = self._tail(excerpt)
        if self._trailer.strip():
            tail = tail.removesuffix(self._trailer)
        if self.closing.strip() or self._opener:
            tail = tail.rstrip() or tail
        end = self._agreement(text, place, tail)
        if end == place + len(tail) and not self._opener:
            return end
        # An earlier turn may end with another token than the last, or only with the one that opens the next turn.
        rest = text[end : end + 256]
        space = len(rest) - len(rest.lstrip())
        if token := self._added.match(rest, space):
            opens_turn = self._between.startswith(self.closing) and self._header.startswith(token[0])
            return end if opens_turn and not self._opener else end + token.end()
        return end + space + len(self._opener) if self._opener and rest.startswith(self._opener, space) else end

    def stop_after(self, excerpt: Excerpt) -> str:
        """What to add to a chat that ends with these turns, where only the next turn's opener ends the assistant's."""
        if not self._opener:
            return ""
        if "tool_calls" in json.loads(excerpt[-1]):
            with contextlib.suppress(InputError):
                after = self._head((*excerpt, self._result)).removeprefix(self._tail(excerpt).rstrip())
                if token := self._added.match(after.lstrip()):
                    return token[0]
        return self._opener

    def _find_opening(self, excerpt: Excerpt) -> str:
        """What the template has a model write between the generation prompt and an answer, such as empty reasoning."""
        prompt = self._tail(excerpt, prompting=True)
        header = self._head((*excerpt, self._answer))
        rest = header[len(prompt) :] if header.startswith(prompt) else ""
        # In a template that has no generation prompt, the rest is the assistant's header.
        return rest if not rest.strip() or prompt != self._tail(excerpt) else ""

    def _closing(self, last: str) -> str:
        """The start of `last`, the text after a chat's last answer, that ends a turn and not just the chat."""
        first = self._added.search(last)
        if first is None:
            return last.rstrip() or last
        ending = last.rstrip()
        for closing in (ending, ending.removesuffix(self._template.tokens.get("eos_token", "")).rstrip()):
            if len(closing) > first.end() and self._between.startswith(closing):
                return closing
        return last[: first.end()]

    def _find_opener(self) -> str:
        """What a model must write to end its turn, if nothing but the header of the next turn ends it."""
        if token := self._added.match(self._header):
            return token[0]
        return "" if self.closing else self._header or self._template.tokens.get("eos_token", "")

    def _agreement(self, text: str, place: int, expected: str) -> int:
        """How far the text agrees with `expected` from `place` on, short of a token or a tag in which they part."""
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

    def _head(self, excerpt: Excerpt) -> str:
        """The text between the last passage and the one before it."""
        return self._pieces(excerpt, False)[-2:][0]

    def _render(self, excerpt: Excerpt, prompting: bool) -> list[str]:
        """Renders an excerpt, and returns the pieces of text between its marks."""
        return between_marks(self._template, f"[{','.join(excerpt)}]", self._tools, prompting)
