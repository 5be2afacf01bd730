"""Adding the tokens and the loss mask of each of a sample's chats."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from streamshard.errors import InputError
from streamshard.inputs.processor import IMAGES, IMAGES_END
from streamshard.inputs.unreadable import raising_faults
from streamshard.writing.chats import specials
from streamshard.writing.chats.images import ChatImages
from streamshard.writing.chats.marks import Span
from streamshard.writing.chats.mask import masked_tokens
from streamshard.writing.chats.prompts import BESIDE_PROMPT, USUAL_FIELDS, check_unclaimed, joined
from streamshard.writing.chats.records import bad_record, is_learned, plain, tools_of, turns_of
from streamshard.writing.chats.sandbox import Sandbox
from streamshard.writing.chats.spans import ChatRenderer
from streamshard.writing.chats.templates import Templates
from streamshard.writing.chats.turns import Turn, says_something
from streamshard.writing.tokenize import FIELD, already_there

MASK = "loss_mask"


@dataclass(frozen=True)
class _Chat:
    """A chat that is ready for its template, with the numbers of its learned turns and the tokenizer for its text."""

    field: str
    turns: list[Turn]
    tools: list[Any] | None
    learned: set[int]
    definition: str | None


@dataclass(frozen=True)
class _ChatRecord:
    """A sample, and the chats that were read from it."""

    sample: dict[str, Any]
    chats: list[_Chat]


@dataclass(frozen=True)
class Chats:
    """How to tokenize chats. `prefixes` has each chat's field, and what goes before the names of its new fields."""

    prefixes: dict[str, str]
    tools: str | None
    prompt: str | None
    system: str | None
    templates: Templates
    definition: str | None  # the tokenizer, as JSON; None for bytes
    literal_specials: bool
    mentioned: frozenset[str]  # The fields that other options name.
    images: ChatImages | None = None
    _sandbox: Sandbox[tuple[str, list[Span]]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        templates = self.templates
        added = specials.added_tokens(self.definition)
        renderer = ChatRenderer(templates.default, templates.tool_use, templates.tokens, added)
        object.__setattr__(self, "_sandbox", Sandbox(renderer))

    @property
    def reads(self) -> list[str]:
        """The input's fields that hold a chat or a part of one, or that may."""
        image_fields = (*self.images.fields, IMAGES) if self.images else ()
        return [*self._named, *self._unclaimed, *image_fields]

    @property
    def makes(self) -> list[str]:
        """The names of the fields that tokenizing the chats adds."""
        names = (FIELD, MASK, IMAGES_END) if self.images else (FIELD, MASK)
        return [prefix + name for prefix in self.prefixes.values() for name in names]

    @property
    def _named(self) -> list[str]:
        """The fields that `chat`, `tools`, `prompt` and `system` name."""
        return [name for name in (*self.prefixes, self.tools, self.prompt, self.system) if name is not None]

    @functools.cached_property
    def _unclaimed(self) -> list[str]:
        """The usual names of fields with a part of a chat, unless an option says what becomes of that part."""
        claimed = self.mentioned.union(self._named)
        given = {"system": self.system, "prompt": self.prompt}
        names = [name for name, option in USUAL_FIELDS.items() if given[option] is None]
        if self.prompt is not None:
            names += BESIDE_PROMPT
        return [name for name in names if name not in claimed]

    def tokenize(self, samples: Iterable[Mapping[str, Any]], from_table: bool) -> Iterator[dict[str, Any] | InputError]:
        """Each sample with the new fields, or the error that makes it a bad record."""
        records: list[_ChatRecord | InputError] = []
        for sample in samples:
            try:
                with raising_faults():
                    records.append(self._read(sample, from_table))
            except InputError as error:
                records.append(error)
        chats = [chat for record in records if isinstance(record, _ChatRecord) for chat in record.chats]
        rendered = self._sandbox.map((chat.turns, chat.tools, chat.learned) for chat in chats)
        for record in records:
            if isinstance(record, InputError):
                yield record
                continue
            results = [self._tokenized(chat, next(rendered), record.sample) for chat in record.chats]
            for prefix, result in zip(self.prefixes.values(), results, strict=True):
                if isinstance(result, InputError):
                    yield result
                    break
                record.sample.update({prefix + name: value for name, value in result.items()})
            else:
                yield record.sample

    def _read(self, sample: Mapping[str, Any], from_table: bool) -> _ChatRecord:
        """A sample's chats, checked and ready for their template. A bad record raises `InputError`."""
        for name in self.makes:
            if sample.get(name) is not None:
                raise already_there(name)
        if self.images:
            sample = self.images.gathered(sample)
        given = {name: plain(sample.get(name), name, from_table) for name in self._named}
        for name, value in given.items():
            if value is None and name not in (self.tools, self.system):
                fields = ", ".join(map(str, sample)) or "not there"
                raise bad_record(name, f"is missing or null. The fields are {fields}")
        tools = None if self.tools is None else tools_of(given[self.tools], self.tools)
        prompt = [] if self.prompt is None else turns_of(given[self.prompt], self.prompt, "user")
        system = turns_of(given[self.system], self.system, "system") if self.system and given[self.system] else []
        # As JSON text, a chat has the same type in every sample.
        as_json = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in given.items()
            if value is not None and not isinstance(sample[name], str)
        }
        chats = []
        for name in self.prefixes:
            chat = turns_of(given[name], name, None if self.prompt is None else "assistant")
            turns, unlearned = joined(system, prompt, chat, name)
            check_unclaimed(sample, self._unclaimed, turns)
            if self.images:
                turns = self.images.placed(turns, len(sample[IMAGES]), name)
            chats.append(self._prepared(name, turns, unlearned, tools))
        return _ChatRecord({**sample, **as_json}, chats)

    def _prepared(self, name: str, turns: list[Turn], unlearned: int, tools: list[Any] | None) -> _Chat:
        """A chat ready to render, with its learned turns worked out. The first `unlearned` turns are the prompt's.

        Under `literal_specials`, a special token that the chat spells is hidden, so that it is tokenized as text.
        """
        learned = {number for number in range(unlearned, len(turns)) if is_learned(turns[number], name)}
        if not any(says_something(turns[number]) for number in learned):
            raise bad_record(name, "has nothing to learn, since the assistant says nothing in it")
        definition = self.definition
        special = specials.added_tokens(definition, only_special=True)
        if definition and self.literal_specials and specials.spells_special(turns, tools, special):
            turns = [specials.hidden_turn(turn, special) for turn in turns]
            tools = specials.hidden(tools, special)
            definition = specials.removing_breaks(definition)
        return _Chat(name, turns, tools, learned, definition)

    def _tokenized(
        self, chat: _Chat, rendered: tuple[str, list[Span]] | InputError, sample: Mapping[str, Any]
    ) -> dict[str, Any] | InputError:
        """The chat's new fields, or the error that makes its sample a bad record."""
        image_fields: dict[str, Any] = {}
        try:
            if isinstance(rendered, InputError):
                raise rendered
            text, spans = rendered
            if self.images:
                ids, mask, images_end = self.images.tokenized(text, spans, chat.definition, sample[IMAGES])
                image_fields[IMAGES_END] = images_end
            else:
                ids, mask = masked_tokens(text, spans, chat.definition, specials.added_tokens(self.definition))
        except InputError as error:
            return InputError(f'in "{chat.field}", {error.reason}', field=chat.field)
        if not mask.any():
            problem = "has nothing to learn, since the chat template leaves out what the assistant says"
            return bad_record(chat.field, problem)
        return {FIELD: ids, MASK: mask, **image_fields}
