"""Putting a record's system turn and prompt before its chat, without repeating what the chat has already."""

from __future__ import annotations

import itertools

from streamshard.writing.chats.records import bad
from streamshard.writing.chats.turns import INSTRUCTORS, Turn, function_of, text_of


def joined(system: list[Turn], prompt: list[Turn], chat: list[Turn], field: str) -> tuple[list[Turn], int]:
    """The whole conversation, and how many of its first turns are the prompt's."""
    if not system and not prompt:
        return chat, 0
    prompt_system, prompt = _split(prompt)
    chat_system, chat = _split(chat)
    systems = [turns for turns in (chat_system, prompt_system, system) if turns]
    if any(_gist(turns) != _gist(systems[0]) for turns in systems):
        raise bad(field, "gets two system turns that differ, from --system, --prompt or the chat itself")
    system = systems[0] if systems else []
    missing, end = _overlap(prompt, chat)
    return [*system, *prompt[:missing], *chat], len(system) + end


def _split(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    system = list(itertools.takewhile(lambda turn: turn["role"] in INSTRUCTORS, turns))
    return [turn for turn in system if text_of(turn).strip()], turns[len(system) :]


def _overlap(prompt: list[Turn], chat: list[Turn]) -> tuple[int, int]:
    """How many of the prompt's first turns the chat lacks, and where the prompt ends once it has them."""
    asked, said = _gist(prompt), _gist(chat)
    for missing in range(len(asked)):
        if asked[missing:] == said[: len(asked) - missing]:
            return missing, len(asked)
    if asked and chat and chat[0]["role"] == "user":
        # The prompt may repeat a later question of a chat that is whole.
        for end in range(len(said) - 1, len(asked), -1):
            if said[end - len(asked) : end] == asked:
                return 0, end
    return len(asked), len(asked)


def _gist(turns: list[Turn]) -> list[object]:
    """What the turns say, whatever their form, their further keys and the white space around them."""
    return [
        (turn["role"], text_of(turn).strip(), [function_of(call) for call in turn.get("tool_calls", ())])
        for turn in turns
    ]
