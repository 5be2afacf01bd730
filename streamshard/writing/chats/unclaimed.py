"""Refusing a record that keeps a part of its chat in a field which no option names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from streamshard.errors import SettingsError
from streamshard.writing.chats.records import plain
from streamshard.writing.chats.turns import Turn, leaves, text_of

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


def check_unclaimed(sample: Mapping[str, Any], names: Collection[str], turns: list[Turn]) -> None:
    """Raises a `SettingsError` if one of these fields seems to hold something that the turns lack."""
    for name in names:
        option, value = USUAL_FIELDS.get(name), sample.get(name)
        if value is not None and _is_missing(option, plain(value, name, from_table=False), turns):
            part = _PARTS[option] if option else "a part of the prompt"
            remedy = f"Pass --{option} {name} to put it in" if option else "Join it to the prompt in a sample_transform"
            raise SettingsError(
                f'The field "{name}" seems to hold {part}, which is not in the chat. {remedy}, or leave it out of the '
                f"chat with --drop {name} or --keep {name}."
            )


def _is_missing(option: str | None, value: Any, turns: list[Turn]) -> bool:
    if option is None:
        longest = max(leaves(value), key=len, default="").strip()
        return isinstance(value, str | list) and not any(longest in text_of(turn) for turn in turns)
    if option == "prompt":
        return isinstance(value, str | list) and bool(value) and not any(turn["role"] == "user" for turn in turns)
    return isinstance(value, str) and value.strip() not in (text_of(turns[0]) if turns else "")
