"""Adding the tokens and the loss mask of each of a sample's chats."""

from __future__ import annotations

import functools
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from streamshard.errors import InputError
from streamshard.writing.chats import sandbox
from streamshard.writing.chats.mask import masked_tokens
from streamshard.writing.chats.spans import MARK, spans_of
from streamshard.writing.chats.templates import Templates
from streamshard.writing.chats.turns import (
    Turn,
    as_parts,
    as_text,
    bad,
    is_learned,
    plain,
    says_something,
    tools_of,
    turns_of,
)
from streamshard.writing.tokenize import FIELD, already_there

MASK = "loss_mask"

# Put inside a special token's spelling, it hides the token. The normalizer, which runs later, takes it out again.
_BREAK = "\ufdd0"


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
    mentioned: frozenset[str]

    @property
    def reads(self) -> list[str]:
        return [name for name in (*self.prefixes, self.tools, self.prompt, self.system) if name is not None]

    @property
    def makes(self) -> list[str]:
        return [prefix + name for prefix in self.prefixes.values() for name in (FIELD, MASK)]

    def add_tokens(self, sample: Mapping[str, Any], from_table: bool) -> dict[str, Any]:
        """The sample with the new fields, and with the chats as JSON text, whose type is the same in every sample."""
        for name in self.makes:
            if sample.get(name) is not None:
                raise already_there(name)
        given = {name: plain(sample.get(name), name, from_table) for name in self.reads}
        for name in self.reads:
            if given[name] is None and name not in (self.tools, self.system):
                raise bad(name, f"is missing or null. The fields are {', '.join(map(str, sample)) or 'not there'}")
        tools = None if self.tools is None else tools_of(given[self.tools], self.tools)
        prompt = [] if self.prompt is None else turns_of(given[self.prompt], self.prompt, "user")
        added = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in given.items()
            if value is not None and not isinstance(sample[name], str)
        }
        for name, prefix in self.prefixes.items():
            turns = turns_of(given[name], name, None if self.prompt is None else "assistant")
            # Many preference sets have the prompt in a field of its own, and at the start of both answers too.
            turns = turns if turns[: len(prompt)] == prompt else [*prompt, *turns]
            system = turns_of(given[self.system], self.system, "system") if self.system and given[self.system] else []
            turns = [*system, *turns]
            try:
                added[prefix + FIELD], added[prefix + MASK] = self._tokenized(
                    name, turns, len(system) + len(prompt), tools
                )
            except InputError as error:
                if error.field is not None:
                    raise
                raise InputError(f'in "{name}", {error.reason}', field=name) from error.__cause__
        return {**sample, **added}

    def _tokenized(self, field: str, turns: list[Turn], unlearned: int, tools: list[Any] | None) -> tuple[Any, Any]:
        learned = [number for number in range(unlearned, len(turns)) if is_learned(turns[number])]
        if not any(says_something(turns[number]) for number in learned):
            raise bad(field, "has nothing to learn, since the assistant says nothing in it")
        source = self.templates.default if tools is None else self.templates.tool_use
        takes_text, takes_parts = _forms(source, tuple(self.templates.tokens.items()))
        if not takes_parts:
            turns = [as_text(turn, field) for turn in turns]
        elif not takes_text:
            turns = [as_parts(turn) for turn in turns]
        added, special = _patterns(self.definition)
        if self.literal_specials:
            turns, tools = _hidden(turns, special), _hidden(tools, special)
        deadline = time.thread_time() + sandbox.MAX_SECONDS

        def render(turns: Sequence[Turn], prompting: bool = False, mark: str = "") -> str:
            variables = _variables(self.templates.tokens, turns, tools, prompting)
            return sandbox.render(source, variables, deadline, mark)

        text = render(turns)
        spans = spans_of(render, turns, text, learned, added, "endgeneration" in source)
        definition = self.definition
        if definition and self.literal_specials and _BREAK in text:
            definition = _with_breaks(definition)
        ids, mask = masked_tokens(text, spans, definition, added)
        if not any(mask):
            raise bad(field, "has nothing to learn, since the chat template leaves out what the assistant says")
        return ids, mask


def _variables(tokens: Mapping[str, str], turns: Sequence[Turn], tools: Any, prompting: bool) -> dict[str, Any]:
    return {**tokens, "messages": turns, "tools": tools, "documents": None, "add_generation_prompt": prompting}


@functools.lru_cache(4)
def _forms(source: str, tokens: tuple[tuple[str, str], ...]) -> tuple[bool, bool]:
    """Whether the template takes content as text, and as a list of parts. Some print a list as Python would."""

    def takes(turns: list[Turn]) -> bool:
        deadline = time.thread_time() + sandbox.MAX_SECONDS
        try:
            text = sandbox.render(source, _variables(dict(tokens), turns, None, False), deadline)
        except InputError:
            return False
        return text.count(MARK) >= len(turns) and not re.search(f"text['\"]: ['\"]{MARK}", text)

    turns = [{"role": role, "content": MARK} for role in ("user", "assistant")]
    return takes(turns), takes([as_parts(turn) for turn in turns])


@functools.lru_cache(1)
def _patterns(definition: str | None) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """What matches an added token, and what matches the first character of a special one."""
    tokens = [one for one in json.loads(definition or "{}").get("added_tokens", ()) if one["content"].strip()]
    tokens.sort(key=lambda one: -len(one["content"]))
    added = "|".join(re.escape(one["content"]) for one in tokens)
    special = "|".join(re.escape(one["content"]) for one in tokens if one["special"])
    return re.compile(added or "(?!)"), re.compile(f"(?={special or '(?!)'}).", re.DOTALL)


def _hidden(value: Any, special: re.Pattern[str]) -> Any:
    """A copy in which the tokenizer sees no special token."""
    if isinstance(value, dict):
        return {_hidden(key, special): _hidden(item, special) for key, item in value.items()}
    if isinstance(value, list):
        return [_hidden(item, special) for item in value]
    return special.sub(rf"\g<0>{_BREAK}", value) if isinstance(value, str) else value


@functools.lru_cache(1)
def _with_breaks(definition: str) -> str:
    """The tokenizer with a normalizer that takes out the breaks, once it has looked for special tokens."""
    settings = json.loads(definition)
    steps = [{"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}, settings.get("normalizer")]
    settings["normalizer"] = {"type": "Sequence", "normalizers": [step for step in steps if step]}
    for token in settings["added_tokens"]:
        token["normalized"] &= not token["special"]
    return json.dumps(settings)
