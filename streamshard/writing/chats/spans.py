"""Rendering a chat, and finding which spans of its text are learned."""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from streamshard.errors import InputError
from streamshard.writing.chats.forms import Forms, forms_of, variants
from streamshard.writing.chats.frames import Excerpt, Frames
from streamshard.writing.chats.marks import MarkedText, Span, find_passages, hollow
from streamshard.writing.chats.omissions import Omission, check_nothing_is_lost
from streamshard.writing.chats.rendering import ChatTemplate
from streamshard.writing.chats.turns import (
    INSTRUCTORS,
    SPEAKERS,
    Turn,
    leading_instructions,
    text_of,
    without_arguments,
)


class ChatRenderer:
    """Renders chats with a tokenizer's templates. `added` matches its added tokens. It runs in a `Sandbox`."""

    def __init__(self, default: str, tool_use: str, tokens: Mapping[str, str], added: re.Pattern[str]) -> None:
        self._sources = {False: default, True: tool_use}
        self._tokens = tuple(tokens.items())
        self._added = added
        self._frames: dict[tuple[bool, bool], Frames] = {}

    def __call__(self, turns: list[Turn], tools: Any, learned: Collection[int]) -> tuple[str, list[Span]]:
        """The chat's text, and the spans of the turns with the `learned` numbers."""
        faults = []
        for variant in variants(turns):
            try:
                return self._render(variant, tools, learned)
            except InputError as fault:
                faults.append(fault)
        omissions = [fault for fault in faults if isinstance(fault, Omission)]
        raise omissions[0] if omissions else faults[0]

    def _render(self, turns: list[Turn], tools: Any, learned: Collection[int]) -> tuple[str, list[Span]]:
        """A chat's text, and the spans of it that the `learned` turns wrote."""
        has_tools = tools is not None
        template, forms = _compiled(self._sources[has_tools], self._tokens)
        turns = [forms.fit(turn) for turn in turns]
        marked = find_passages(template, turns, tools)
        check_nothing_is_lost(marked, turns, template.source)
        has_system = turns[0]["role"] == "system"
        key = has_tools, has_system
        if key not in self._frames:
            self._frames[key] = Frames(template, forms, self._added, has_tools, has_system)
        chat = _RenderedChat(turns, marked, self._frames[key])
        if marked.blocks:
            return marked.text, chat.in_blocks(learned)
        return chat.between_frames(learned)


@functools.lru_cache(2)
def _compiled(source: str, tokens: tuple[tuple[str, str], ...]) -> tuple[ChatTemplate, Forms]:
    """A compiled template, and the forms of content that it takes."""
    template = ChatTemplate(source, dict(tokens))
    return template, forms_of(template)


class _RenderedChat:
    """Finds each answer in a chat's text. An *answer* is a turn of the assistant, and a *question* one of the user."""

    def __init__(self, turns: list[Turn], marked: MarkedText, frames: Frames) -> None:
        self._turns = turns
        self._marked = marked
        self._frames = frames
        self._answers = [number for number, turn in enumerate(turns) if turn["role"] == "assistant"]
        self._passages = collections.defaultdict(list)  # For each turn, those that were written, in the text's order.
        for number in marked.written:
            self._passages[marked.passages[number].turn].append(number)
        self._questions = [
            number for number, turn in enumerate(turns) if turn["role"] == "user" and self._passages[number]
        ]

    def in_blocks(self, learned: Collection[int]) -> list[Span]:
        """The template's own generation blocks. One that stops just short of the end of its turn gets that too."""
        text = self._marked.text
        closing = self._frames.closing
        is_one_per_turn = len(self._marked.blocks) == len(self._answers)
        owners = self._answers if is_one_per_turn else self._turns_of_blocks()
        spans = []
        for (start, stop), number in zip(self._marked.blocks, owners, strict=True):
            if number in learned and (start < stop or is_one_per_turn):
                is_short = text.startswith(closing, stop) and not text[start:stop].rstrip().endswith(closing.strip())
                spans.append((start, stop + len(closing) if is_short else stop))
        return spans

    def between_frames(self, learned: Collection[int]) -> tuple[str, list[Span]]:
        """Returns the chat's text and the spans of its `learned` turns, for a template with no generation blocks.

        If the last turn is learned and the template does not close it, the text gains the marker that stops a turn.
        """
        text = self._marked.text
        last = len(self._turns) - 1
        if last in learned:
            text += self._frames.stop_after((*self._context(last), self._hollow(last)))
        return text, [span for number in sorted(learned) for span in self._spans(text, number)]

    def _turns_of_blocks(self) -> list[int]:
        """The turn of each block. A turn may have several, some of them with none of its words."""
        marked = self._marked
        places = [end for _, end in marked.written.values()]
        numbers = [marked.passages[number].turn for number in marked.written]
        owners = []
        for _, stop in marked.blocks:
            written = bisect.bisect_right(places, stop)
            number = numbers[written - 1] if written else 0
            next_answer = bisect.bisect_right(self._answers, number)
            if self._turns[number]["role"] in ("user", *INSTRUCTORS):
                answer = min(next_answer, len(self._answers) - 1)
            else:
                answer = next_answer - 1
            owners.append(self._answers[answer])
        return owners

    def _spans(self, text: str, number: int) -> list[Span]:
        """One turn's span, or several if the template puts results between its parts."""
        own = self._passages[number]
        context = self._context(number)
        if own:
            before = self._marked.written[own[0]][0]
            after = self._marked.end_of(own[-1])
        else:
            earlier = (self._passages[one] for one in reversed(range(number)) if self._passages[one])
            before = after = next((self._marked.end_of(passages[-1]) for passages in earlier), 0)
        is_asked = bool(self._questions) and self._questions[0] < number
        words = self._start_of_words(number)
        if is_asked:
            start = self._frames.start(text, before, context, words)
        else:
            start = self._frames.start_unasked(text, before, words)
        if start is None:
            raise _not_found(number)
        if not own and "tool_calls" not in self._turns[number]:
            # The template may write other keys of the turn.
            with_others = self._frames.end(text, after, (*context, self._hollow(number))) if is_asked else start
            return [(start, max(with_others, self._frames.end_of_empty(text, start, context)))]
        edges = [edge for interruption in self._interruptions(number, context) for edge in interruption]
        if edges:
            excerpt = (*context, self._hollow(number), *self._results(number))
        else:
            excerpt = (*context, self._hollow(number, tool_responses=[]))
        edges = [start, *edges, self._frames.end(text, after, excerpt)]
        if edges != sorted(edges):
            raise _not_found(number)
        return list(zip(edges[::2], edges[1::2], strict=True))

    def _interruptions(self, number: int, context: Excerpt) -> Iterator[Span]:
        """The results that the template writes within a turn, between a call and what else the turn has."""
        marked = self._marked
        own = self._passages[number]
        calls = 0
        for index, (passage, following) in enumerate(itertools.pairwise(own), 1):
            if marked.passages[passage].kind != "call":
                continue
            calls += 1
            gaps = self._frames.gaps((*context, self._hollow(number, tool_responses=[])))
            later_passages = len(own) - index
            gap = gaps[-later_passages:][0]  # What comes before the following passage in a turn without results.
            place = marked.end_of(passage)
            words = marked.passages[following].text
            resumes = marked.end_of(following) - len(words)
            if marked.text[slice(*marked.written[following])] not in (gap, gap + words):
                calls_so_far = self._turns[number]["tool_calls"][:calls]
                so_far = self._hollow(number, content="", tool_calls=calls_so_far, tool_responses=[])
                end_of_calls = self._frames.end(marked.text, place, (*context, so_far))
                yield min(end_of_calls, resumes), resumes

    def _hollow(self, number: int, **changes: Any) -> str:
        """A turn for an excerpt, with other values for those of these keys that it has."""
        turn = self._turns[number]
        return hollow({key: changes.get(key, value) for key, value in turn.items()} if changes else turn)

    def _results(self, number: int) -> list[str]:
        """The hollow turns with tool results that directly follow this turn."""
        later = range(number + 1, len(self._turns))
        results = itertools.takewhile(lambda one: self._turns[one]["role"] not in SPEAKERS, later)
        return [self._hollow(one) for one in results]

    def _start_of_words(self, number: int) -> int | None:
        """Where a turn's content starts, if that is the first of the turn to be written and is written as it is."""
        own = self._passages[number]
        if not own:
            return None
        first = self._marked.passages[own[0]]
        end = self._marked.end_of(own[0])
        if first.kind != "words" or not self._marked.text.endswith(first.text, 0, end):
            return None
        start = end - len(first.text)
        lead = text_of(self._turns[number]).partition(first.text)[0]
        return start - len(lead) if self._marked.text.endswith(lead, 0, start) else start

    def _context(self, number: int) -> Excerpt:
        """The hollow turns that decide how an answer is framed: the system's, the last question, and what came last."""
        system = len(leading_instructions(self._turns))
        asked = bisect.bisect_left(self._questions, number)
        answered = bisect.bisect_left(self._answers, number)
        if not asked:
            return self._frames.first_question
        question = self._questions[asked - 1]
        previous = self._answers[answered - 1] if answered else 0
        latest = previous if previous > question and self._passages[previous] else question + 1
        excerpt = [self._hollow(one) for one in (*range(system), question, *range(latest, number))]
        if latest < number - 1 and self._passages[number - 1] and "tool_calls" in self._turns[latest]:
            # Only the text after the last result matters, and without the calls' arguments the cache has it.
            calls = [without_arguments(call) for call in self._turns[latest]["tool_calls"]]
            excerpt[system + 1] = self._hollow(latest, tool_calls=calls)
        return tuple(excerpt)


def _not_found(number: int) -> InputError:
    """The error for an assistant's turn whose text cannot be found in the rendered chat."""
    return InputError(
        f"the chat template does not show which text is turn {number + 1}, the assistant's. Pass a --chat-template "
        "with {% generation %} and {% endgeneration %} around what the assistant says, or --on-error skip."
    )
