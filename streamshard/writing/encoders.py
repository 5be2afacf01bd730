"""The libraries that turn text into ids: tokenizers, which is the reference, and fastokens, which is held to it."""

from __future__ import annotations

import functools
import importlib.metadata
import itertools
import warnings
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from streamshard.errors import InputError, StreamshardError
from streamshard.format.nested import Ints, offsets_of

T = TypeVar("T")
Encoded = tuple[npt.NDArray[np.integer[Any]], Ints]  # The ids of all texts in a row, and how many each text has.

# Of each batch, the reference checks this share or this many characters, whichever is more. It is slow, so a larger
# sample would take as long as the rest of the conversion.
_CHECKED_SHARE = 1 / 256
_CHECKED_CHARACTERS = 4096

_MOST_ADDED_TOKENS = 128  # from each end of the list, since some tokenizers reserve thousands
# Text on which the libraries tend to disagree, and which a sample of ordinary text would miss.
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


class IdsDiffer(StreamshardError):
    """fastokens gave other ids than the reference, so none of its earlier ids can be trusted either."""


@dataclass(frozen=True)
class Encoder:
    """A tokenizer's definition, as JSON, and how to apply it, without framing. If `fast`, fastokens does the work."""

    definition: str
    literal_specials: bool = False
    fast: bool = field(default=False, repr=False)

    @property
    def reference(self) -> Any:
        """The tokenizer in the library tokenizers, whose ids are the right ones."""
        return library_of(self.definition, self.literal_specials)

    @property
    def library(self) -> str:
        """The name and version of the library that does the work."""
        name = "fastokens" if self.fast else "tokenizers"
        return f"{name} {importlib.metadata.version(name)}"

    def sped_up(self, stacklevel: int) -> Encoder:
        """A copy that uses fastokens, if that loads the tokenizer and passes the probes. tokenizers 1.0 needs none."""
        if _is_version_1():
            return self
        texts = probe_texts([token.content for token in self.reference.get_added_tokens_decoder().values()])
        if (encoded := self._by_fastokens(texts)) is None:
            return self
        try:
            self._compare(texts, encoded, range(len(texts)))
        except IdsDiffer as error:
            warnings.warn(f"{error} So tokenizers does the work, which is slower.", stacklevel=stacklevel + 1)
            return self
        return replace(self, fast=True)

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Tokenizes the texts. An `InputError` has the row of one that the tokenizer refuses."""
        encoded = self._by_fastokens(texts) if self.fast else None
        if encoded is None:
            return self._by_reference(texts)
        if rows := _sample(texts):
            self._compare(texts, encoded, rows)
        else:
            # A few long texts would otherwise go unchecked.
            opening = [texts[0][:_CHECKED_CHARACTERS]]
            if encoded_opening := self._by_fastokens(opening):
                self._compare(opening, encoded_opening, [0])
        return encoded

    def _by_reference(self, texts: Sequence[str]) -> Encoded:
        """Tokenizes the texts with the library tokenizers. An `InputError` has the row of one that it refuses."""
        library = self.reference
        settings = {"add_special_tokens": False}
        if _is_version_1():
            settings["encode_special_tokens"] = self.literal_specials
        encode_batch = library.encode_batch if _is_version_1() else library.encode_batch_fast
        try:
            encodings = encode_batch(texts, **settings)
        except Exception:  # the library raises plain Exception
            for row, text in enumerate(texts):
                try:
                    library.encode(text, **settings)
                except Exception as error:
                    reason = f"the tokenizer refuses the text ({error}). Use one that has a token for unknown text."
                    raise InputError(reason, row=row) from error
            raise
        counts = np.fromiter(map(len, encodings), np.int64, len(encodings))
        if _is_version_1():
            return np.concatenate([np.from_dlpack(one.ids_dlpack) for one in encodings]), counts
        return np.fromiter(itertools.chain.from_iterable(one.ids for one in encodings), np.int64), counts

    def _by_fastokens(self, texts: Sequence[str]) -> Encoded | None:
        """The ids, or None if fastokens fails. The reference then encodes the texts, or says what is wrong."""
        library = _fastokens_of(self.definition)
        if library is None:
            return None
        settings = {"add_special_tokens": False, "split_special_tokens": self.literal_specials}
        flat = _unless_failing(lambda: library.encode_batch_flat(texts, **settings))
        if flat is None:
            return None
        ids, offsets = flat
        return np.frombuffer(ids, "<u4"), np.diff(np.frombuffer(offsets, "<i8"))

    def _compare(self, texts: Sequence[str], encoded: Encoded, rows: Sequence[int]) -> None:
        """Raises `IdsDiffer` unless the reference gives these rows the same ids."""
        ids = encoded[0]
        offsets = offsets_of(encoded[1])
        reference = self.reference
        for row in rows:
            try:
                wanted = reference.encode(texts[row], add_special_tokens=False).ids
            except Exception:  # the library raises plain Exception
                wanted = None
            if ids[offsets[row] : offsets[row + 1]].tolist() != wanted:
                start = texts[row][:40]
                raise IdsDiffer(f"fastokens gives other ids than tokenizers for the text that starts with {start!r}.")


def probe_texts(added_tokens: Sequence[str]) -> list[str]:
    """Texts on which fastokens must match the reference: awkward pieces and added tokens, alone and in context."""
    tokens = dict.fromkeys([*added_tokens[:_MOST_ADDED_TOKENS], *added_tokens[-_MOST_ADDED_TOKENS:]])
    pieces = [*_PIECES, *tokens]
    return [
        "",
        "".join(map(chr, range(256))),
        *pieces,
        *(f"{piece}a{piece}b  {piece}  1{piece}'s\n{piece}{piece} " for piece in pieces),
        " ".join(token.upper() + token[:-1] for token in tokens),
    ]


def _sample(texts: Sequence[str]) -> list[int]:
    """The rows to check. The texts alone seed the draw, so a conversion that goes on finds a difference again."""
    characters = sum(map(len, texts))
    share = max(_CHECKED_SHARE, _CHECKED_CHARACTERS / max(characters, 1))
    random = np.random.default_rng([characters, zlib.crc32(texts[0].encode())])
    return list(np.flatnonzero(random.random(len(texts)) < share).tolist())


def _is_version_1() -> bool:
    """Whether tokenizers is 1.0 or later. Both lines are in use, since model libraries require 0.x."""
    import tokenizers

    return not tokenizers.__version__.startswith("0.")


@functools.lru_cache(3)
def library_of(definition: str, literal_specials: bool) -> Any:
    """The reference's tokenizer for a definition, made once in each process."""
    import tokenizers

    library = tokenizers.Tokenizer.from_str(definition)
    if _is_version_1():
        return library.compile()
    library.encode_special_tokens = literal_specials
    return library


@functools.lru_cache(1)
def _fastokens_of(definition: str) -> Any:
    """The tokenizer in fastokens, or None if that is not installed or does not know this kind."""
    try:
        import fastokens
    except ImportError:
        return None
    return _unless_failing(lambda: fastokens.Tokenizer.from_json_str(definition))


def _unless_failing(call: Callable[[], T]) -> T | None:
    """The result of a call into fastokens, or None after an error or a panic in its Rust code."""
    try:
        return call()
    except BaseException as error:
        if isinstance(error, Exception) or type(error).__name__ == "PanicException":
            return None
        raise
