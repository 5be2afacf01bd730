"""Tokenizing a rendered chat, and finding the tokens of some spans of its text.

Since tokenizers 1.0, an encoding has no offsets. So a place in the text is found by tokenizing the text before it,
from the last added token on: what follows such a token is tokenized without regard to what went before it.
"""

from __future__ import annotations

import bisect
import collections
import functools
import itertools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamshard.errors import InputError
from streamshard.format.nested import Ints
from streamshard.writing.chats.marks import Span
from streamshard.writing.encoders import library_of

Masked = tuple[Ints, NDArray[np.bool_]]


def masked_tokens(text: str, spans: list[Span], definition: str | None, added: re.Pattern[str]) -> Masked:
    """The ids, and whether each token has a character in a span. `added` matches the tokenizer's added tokens."""
    if definition is None:
        return _masked_bytes(text, spans)
    library = library_of(definition, False)
    ids = _encode(text, library)
    anchors = _anchors(text, ids, library, added)

    def tokens_before(place: int) -> tuple[int, bool]:
        """How many tokens end by this place, and whether the next one begins before it."""
        anchor = max(bisect.bisect_left(anchors, (place, 0)) - 1, 0)
        character, first = anchors[anchor]
        prefix = _encode(text[character:place], library)
        in_whole = ids[first : first + len(prefix)]
        if prefix == in_whole:
            return first + len(prefix), False
        # The last few tokens differ, as they may where white space meets a word. The length of their text decides.
        pairs = enumerate(zip(prefix, in_whole, strict=False))
        same = next((n for n, (one, other) in pairs if one != other), len(ids) - first)
        decode = functools.partial(library.decode, skip_special_tokens=False)
        start = max(same - 1, 0)
        end = first + same
        wanted = len(decode(prefix[start:]))
        while end < len(ids) and len(decode(ids[first + start : end + 1])) <= wanted:
            end += 1
        return end, len(decode(ids[first + start : end])) < wanted

    mask = np.zeros(len(ids), np.bool_)
    for start, stop in spans:
        if start >= stop:
            continue
        first, _ = tokens_before(start)
        end, is_cut = tokens_before(stop)
        if is_cut:
            end += 1
        mask[first:end] = True
    return np.array(ids, np.int64), mask


def _masked_bytes(text: str, spans: list[Span]) -> Masked:
    """The text's UTF-8 bytes as ids, and whether each lies in a span."""
    edges = [0, *itertools.chain.from_iterable(sorted(spans)), len(text)]
    rising_edges = itertools.accumulate(edges, max)  # Spans may overlap.
    try:
        stretches = [text[start:stop].encode() for start, stop in itertools.pairwise(rising_edges)]
    except UnicodeEncodeError as error:
        raise InputError(
            "the text has half of a surrogate pair, which is not valid Unicode. Fix the record."
        ) from error
    ids = np.frombuffer(b"".join(stretches), np.uint8).astype(np.int64)
    # Every other stretch is a span.
    mask = b"".join(bytes([number % 2]) * len(stretch) for number, stretch in enumerate(stretches))
    return ids, np.frombuffer(mask, np.bool_)


def _anchors(text: str, ids: list[int], library: Any, added: re.Pattern[str]) -> list[tuple[int, int]]:
    """The places that are known both in the text and in the ids: the start, and that of each added token."""
    places = collections.defaultdict(list)
    for found in added.finditer(text):
        places[found[0]].append(found.start())
    starts = [(0, 0)]
    for token, characters in places.items():
        token_id = library.token_to_id(token)
        index = -1
        # The counts differ if the tokenizer does not take each spelling for the token, or has other ways to give it.
        if ids.count(token_id) == len(characters):
            for character in characters:
                index = ids.index(token_id, index + 1)
                starts.append((character, index))
    return sorted(starts)


def _encode(text: str, library: Any) -> list[int]:
    """The ids of a text, with no special tokens added. A refusal is an `InputError`."""
    try:
        return list(library.encode(text, add_special_tokens=False).ids)
    except Exception as error:  # the library raises plain Exception
        raise InputError(f"the tokenizer refuses the text ({error!s:.200}). Fix the record.") from error
