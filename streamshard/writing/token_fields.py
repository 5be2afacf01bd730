"""Which fields a conversion tokenizes and how, from its options."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from streamshard.arguments import switch
from streamshard.errors import SettingsError
from streamshard.writing.arguments import field_names, location, one_name
from streamshard.writing.chats.templates import load_templates
from streamshard.writing.chats.tokens import Chats
from streamshard.writing.tokenize import FIELD, Tokenizer, load_tokenizer


@dataclass(frozen=True)
class TokenFields:
    """The tokenizer with its text fields, the chats, and the fields of tokens if there are several."""

    tokenizer: Tokenizer | None = None
    chats: Chats | None = None
    lengths: tuple[str, ...] = ()

    @property
    def reads(self) -> list[str]:
        chats, texts = self.chats.reads if self.chats else (), self.tokenizer.fields if self.tokenizer else ()
        return list(dict.fromkeys([*chats, *texts]))

    @property
    def made(self) -> list[str]:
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


def token_fields(
    name: object,
    storage_options: Mapping[str, Any] | None,
    *,
    text: object,
    chat: object,
    tools: object,
    prompt: object,
    chat_template: object,
    eos: object,
    eos_token: object,
    special_tokens: object,
    literal_specials: object,
    system: object = None,
    mentioned: Collection[str] = (),
) -> TokenFields:
    """Checks the options of `convert` that concern tokens, and loads the tokenizer `name` and its chat template.

    `special_tokens` and `literal_specials` are on unless they are False. `mentioned` has the fields that other options
    name, such as `keep` and `drop`.
    """
    texts, chats = field_names(text, "text"), field_names(chat, "chat")
    tools, prompt, eos_token = one_name(tools, "tools"), one_name(prompt, "prompt"), one_name(eos_token, "eos_token")
    system = one_name(system, "system")
    eos = switch(eos, "eos")
    framed = None if special_tokens is None else switch(special_tokens, "special_tokens")
    literal = None if literal_specials is None else switch(literal_specials, "literal_specials")
    frames = eos or eos_token is not None or framed
    file = None if chat_template is None else location(chat_template, "chat_template")
    if not chats and any(option is not None for option in (tools, prompt, system, file)):
        raise SettingsError(
            "--tools, --prompt, --system and --chat-template apply to chats. Name their field with --chat."
        )
    if name is None:
        if texts or frames or chats or literal:
            flags = "--chat and --literal-specials" if chats or literal else "--text, --eos and --special-tokens"
            raise SettingsError(f"{flags} need a tokenizer. Add --tokenizer bytes|NAME|FILE.")
        return TokenFields()
    if not isinstance(name, str | os.PathLike):
        raise SettingsError(
            f'tokenizer takes "bytes", the name of a Hugging Face model or the path of a tokenizer.json, not '
            f"{type(name).__name__}. Save a tokenizer that you have loaded, and pass its path."
        )
    if chats and frames and not texts:
        raise SettingsError("A chat gets its special tokens from its template. Leave out --eos and --special-tokens.")
    chats, texts = list(dict.fromkeys(chats)), list(dict.fromkeys(texts))
    name, fields = location(name, "tokenizer"), [*chats, *texts] or ["text"]
    if len(set(fields)) < len(fields) or tools in chats or prompt in chats or system in chats:
        raise SettingsError("--text, --chat, --tools, --prompt and --system name the same field twice. Name each once.")
    prefixes = {field: f"{field}_" if len(fields) > 1 else "" for field in fields}
    if framed is None:
        framed = name != "bytes"
    if literal is None:
        literal = True
    ending: dict[str, Any] = {"eos": eos, "eos_token": eos_token, "special_tokens": framed}
    tokenizer = replace(
        load_tokenizer(name, ",".join(fields), literal_specials=literal, storage_options=storage_options, **ending),
        fields={field: prefixes[field] + FIELD for field in fields if field not in chats},
    )
    lengths = tuple(prefix + FIELD for prefix in prefixes.values() if prefix)
    if not chats:
        return TokenFields(tokenizer, None, lengths)
    templates = load_templates(name, file, storage_options)
    if not texts and "eos_token" in templates.tokens:
        end = tokenizer.id_of(templates.tokens["eos_token"])
        tokenizer = replace(tokenizer, record=replace(tokenizer.record, eos=end))
    own = {field: prefixes[field] for field in chats}
    definition = tokenizer.encoder.definition if tokenizer.encoder else None
    return TokenFields(
        tokenizer, Chats(own, tools, prompt, system, templates, definition, literal, frozenset(mentioned)), lengths
    )
