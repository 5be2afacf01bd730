"""Refusing a record that keeps a part of its chat in a field which no option names."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from streamshard.errors import SettingsError
from streamshard.writing.chats.records import plain
from streamshard.writing.chats.turns import Turn, text_of

# The usual names of such fields, each with the option that would put it in the chat.
USUAL_FIELDS = {
    **dict.fromkeys(
        ("system", "system_prompt", "system_message", "system_instruction", "System", "systemPrompt"), "system"
    ),
    "prompt": "prompt",
}
_PARTS = {"system": "the system's turn", "prompt": "the question"}


def check_unclaimed(sample: Mapping[str, Any], names: Collection[str], turns: list[Turn]) -> None:
    """Raises a `SettingsError` if one of these fields seems to hold something that the turns lack."""
    for name in names:
        option, value = USUAL_FIELDS[name], sample.get(name)
        if value is not None and _is_missing(option, plain(value, name, from_table=False), turns):
            raise SettingsError(
                f'The field "{name}" seems to hold {_PARTS[option]}, which is not in the chat. Pass --{option} {name} '
                f"to put it in, or leave it out of the chat with --drop {name} or --keep {name}."
            )


def _is_missing(option: str, value: Any, turns: list[Turn]) -> bool:
    if option == "prompt":
        return isinstance(value, str | list) and bool(value) and not any(turn["role"] == "user" for turn in turns)
    return isinstance(value, str) and value.strip() not in (text_of(turns[0]) if turns else "")
