"""Which fields a conversion tokenizes, and how."""

from __future__ import annotations

from dataclasses import dataclass, replace

from streamshard.writing.chats.tokens import Chats
from streamshard.writing.tokenize import Tokenizer


@dataclass(frozen=True)
class TokenFields:
    """The tokenizer with its text fields, the chats, and the fields of tokens if there are several."""

    tokenizer: Tokenizer | None = None
    chats: Chats | None = None
    lengths: tuple[str, ...] = ()

    @property
    def reads(self) -> list[str]:
        """The input's fields that are tokenized, or that add to a chat."""
        chats = self.chats.reads if self.chats else ()
        texts = self.tokenizer.fields if self.tokenizer else ()
        return list(dict.fromkeys([*chats, *texts]))

    @property
    def made(self) -> list[str]:
        """The names of the fields that tokenizing adds."""
        return [*(self.chats.makes if self.chats else ()), *(self.tokenizer.fields.values() if self.tokenizer else ())]

    @property
    def library(self) -> str | None:
        """The library that tokenizes, with its version. Bytes need none."""
        return self.tokenizer.encoder.library if self.tokenizer and self.tokenizer.encoder else None

    def sped_up(self, stacklevel: int) -> TokenFields:
        """A copy that uses fastokens for the texts, where it fits. Chats gain nothing, as the template is slower."""
        if not (self.tokenizer and self.tokenizer.encoder and self.tokenizer.fields):
            return self
        return replace(self, tokenizer=replace(self.tokenizer, encoder=self.tokenizer.encoder.sped_up(stacklevel + 1)))
