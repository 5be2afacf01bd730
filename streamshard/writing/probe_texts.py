"""Texts on which tokenizer libraries tend to disagree, and which a sample of ordinary text would miss."""

from __future__ import annotations

from collections.abc import Sequence

_MOST_ADDED_TOKENS = 128  # from each end of the list, since some tokenizers reserve thousands
_PIECES = (
    # White space, and what only some libraries take for it
    *(" ", "   ", "\t", "\n", "\r\n", " \n\n ", "\x0b", "\x1c", "\x85", "\xa0", "\u180e", "\u2028", "\u3000"),
    *("\0", "\u200b", "\ufeff", "\ufffd", "\u2581"),
    # Contractions, also with a letter that folds to "s", and numbers
    *("'s", "'LL", "'\u017f", "\u2019t", "1234567", "3.14", "\xb2", "\u2167", "\u0663\u0664"),
    # What normalizers compose, reorder or replace
    *("\xe9", "e\u0301", "a\u0307\u0323", "\u212b", "\ufb01", "\uff21", "\u0130", "\u1112\u1161\u11ab"),
    # Scripts with marks or without spaces, and emoji
    *("\u0939\u093f\u0902\u0926\u0940", "\u0e19\u0e49\u0e33", "\u4e2d\u6587\u3002", "\U0001f469\u200d\U0001f4bb"),
    # Letters that came with Unicode 14, 15, 15.1, 16 and 17, a private character and an unassigned one
    *("\u0870", "\U00011f04", "\U0002ebf0", "\U000105c0", "\U00010940", "\ue000", "\U000e0080"),
    *("camelCaseHTTPWord", "...", "!\n/", "a" * 300, " " * 100),
)


def probe_texts(added_tokens: Sequence[str]) -> list[str]:
    """Each awkward piece and added token by itself, and between letters, digits and white space."""
    tokens = dict.fromkeys([*added_tokens[:_MOST_ADDED_TOKENS], *added_tokens[-_MOST_ADDED_TOKENS:]])
    pieces = [*_PIECES, *tokens]
    return [
        "",
        "".join(map(chr, range(256))),
        *pieces,
        *(f"{piece}a{piece}b  {piece}  1{piece}'s\n{piece}{piece} " for piece in pieces),
        " ".join(token.upper() + token[:-1] for token in tokens),
    ]
