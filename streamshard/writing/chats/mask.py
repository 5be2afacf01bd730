"""Tokenizing a rendered chat, and finding the tokens of some spans of its text.

Since tokenizers 1.0, an encoding has no offsets. So a place in the text is found by tokenizing the text before it.
"""

from __future__ import annotations

import functools
import re

from streamshard.errors import InputError
from streamshard.writing.chats.marks import Span
from streamshard.writing.encoders import library_of


def masked_tokens(
    text: str, spans: list[Span], definition: str | None, added: re.Pattern[str]
) -> tuple[list[int], list[bool]]:
    """The ids, and whether each token has a character in a span. `added` matches the tokenizer's added tokens."""
    ids = _encode(text, definition)
    character = token = 0  # The same place in the text and in the ids, before which nothing is tokenized again.

    def tokens_before(place: int) -> tuple[int, bool]:
        """How many tokens end by this place, and whether the next one begins before it."""
        nonlocal character, token
        some, first = _encode(text[character:place], definition), token
        pairs = enumerate(zip(some, ids[first : first + len(some)], strict=False))
        same = next((n for n, (one, other) in pairs if one != other), min(len(some), len(ids) - first))
        if definition is None:
            character, token = place, first + same
        elif found := list(added.finditer(text, character, place)):
            # What follows an added token is tokenized without regard to what went before it.
            last, id = found[-1], library_of(definition, False).token_to_id(found[-1][0])
            places = [n for n in range(same) if some[n] == id]
            if len(places) == sum(one[0] == last[0] for one in found):
                character, token = last.start(), first + places[-1]
        if definition is None or same == len(some):
            return first + same, False
        # The last few tokens differ, as they may where white space meets a word. The length of their text decides.
        decode = functools.partial(library_of(definition, False).decode, skip_special_tokens=False)
        start, end = max(same - 1, 0), first + same
        wanted = len(decode(some[start:]))
        while end < len(ids) and len(decode(ids[first + start : end + 1])) <= wanted:
            end += 1
        return end, len(decode(ids[first + start : end])) < wanted

    mask = [False] * len(ids)
    for start, stop in (span for span in spans if span[0] < span[1]):
        (first, _), (end, is_cut) = tokens_before(start), tokens_before(stop)
        end = min(end + is_cut, len(ids))
        mask[first:end] = [True] * (end - first)
    return ids, mask


def _encode(text: str, definition: str | None) -> list[int]:
    try:
        if definition is None:
            return list(text.encode())
        return list(library_of(definition, False).encode(text, add_special_tokens=False).ids)
    except Exception as error:  # the library raises plain Exception
        raise InputError(f"the tokenizer refuses the text ({error!s:.200}). Fix the record.") from error
