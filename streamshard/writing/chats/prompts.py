"""The system turn and the prompt that a record keeps in fields beside its chat.

They go before the chat, without repeating what it has already. A field of this kind that no option names is refused.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from streamshard.errors import SettingsError
from streamshard.writing.chats.records import bad_record, plain
from streamshard.writing.chats.turns import Turn, function_of, leading_instructions, leaves, text_of

# The usual names of such fields, each with the option that would put it in the chat.
USUAL_FIELDS = {
    **dict.fromkeys(
        ("system", "system_prompt", "system_message", "system_instruction", "System", "systemPrompt"), "system"
    ),
    **dict.fromkeys(("prompt", "question", "instruction"), "prompt"),
}
# Alpaca, Dolly and LLaMA-Factory keep the rest of a prompt under these names.
BESIDE_PROMPT = ("input", "context", "history")
_PARTS = {"system": "the system's turn", "prompt": "the question"}


def joined(system: list[Turn], prompt: list[Turn], chat: list[Turn], field: str) -> tuple[list[Turn], int]:
    """The whole conversation, and how many of its first turns are the prompt's."""
    if not system and not prompt:
        return chat, 0
    prompt_system, prompt = _split_system(prompt)
    chat_system, chat = _split_system(chat)
    systems = [turns for turns in (chat_system, prompt_system, system) if turns]
    if any(_gist(turns) != _gist(systems[0]) for turns in systems):
        raise bad_record(field, "gets two system turns that differ, from --system, --prompt or the chat itself")
    system = systems[0] if systems else []
    missing, end = _overlap(prompt, chat)
    return [*system, *prompt[:missing], *chat], len(system) + end


def _split_system(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """A chat's leading system turns, without empty ones, and then its other turns."""
    system = leading_instructions(turns)
    return [turn for turn in system if text_of(turn).strip()], turns[len(system) :]


def _overlap(prompt: list[Turn], chat: list[Turn]) -> tuple[int, int]:
    """How many of the prompt's first turns the chat lacks, and where the prompt ends once it has them."""
    asked = _gist(prompt)
    said = _gist(chat)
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


def check_unclaimed(sample: Mapping[str, Any], names: Collection[str], turns: list[Turn]) -> None:
    """Raises a `SettingsError` if one of these fields seems to hold something that the turns lack."""
    for name in names:
        option = USUAL_FIELDS.get(name)
        value = sample.get(name)
        if value is not None and _is_missing(option, plain(value, name, from_table=False), turns):
            part = _PARTS[option] if option else "a part of the prompt"
            remedy = f"Pass --{option} {name} to put it in" if option else "Join it to the prompt in a sample_transform"
            raise SettingsError(
                f'The field "{name}" seems to hold {part}, which is not in the chat. {remedy}, or leave it out of the '
                f"chat with --drop {name} or --keep {name}."
            )


def _is_missing(option: str | None, value: Any, turns: list[Turn]) -> bool:
    """Whether a field's value, such as a system prompt, seems to be a part of the chat that the turns lack."""
    if option is None:
        longest = max(leaves(value), key=len, default="").strip()
        return isinstance(value, str | list) and not any(longest in text_of(turn) for turn in turns)
    if option == "prompt":
        return isinstance(value, str | list) and bool(value) and not any(turn["role"] == "user" for turn in turns)
    first_text = text_of(turns[0]) if turns else ""
    return isinstance(value, str) and value.strip() not in first_text
