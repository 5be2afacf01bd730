"""Finding a tokenizer's chat templates, and the special tokens that they may name."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streamshard.errors import SettingsError
from streamshard.inputs.files import options_for
from streamshard.storage.redaction import shown
from streamshard.storage.store import Store
from streamshard.writing.chats.sandbox import compiled
from streamshard.writing.tokenizer_files import is_missing, locate

MAX_CHARACTERS = 256 << 10


@dataclass(frozen=True)
class Templates:
    """The source of the template for chats without tools and with them, and special tokens such as `eos_token`."""

    default: str
    tool_use: str
    tokens: dict[str, str]


def load_templates(tokenizer: str, file: str | None, storage_options: Mapping[str, Any] | None) -> Templates:
    """Takes the template in `file`, or else those that Hugging Face would take for this tokenizer."""
    fetch = None if tokenizer == "bytes" else locate(tokenizer, storage_options)
    config = _settings(fetch, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _settings(fetch, "special_tokens_map.json")
    if file is not None:
        store = Store(file, options_for(file, storage_options))
        if (text := _text(lambda _: store.read(""), shown(file))) is None:
            raise SettingsError(
                f"--chat-template takes the path of a Jinja file, and there is no {shown(file)!r:.200}."
            )
        named = (
            _named(_settings(lambda _: store.read(""), shown(file))) if file.endswith(".json") else {"default": text}
        )
    else:
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        named = {name: text for name, path in files.items() if (text := _text(fetch, path))} or _named(config)
    if not named.get("default"):
        where = f'The tokenizer "{shown(tokenizer)}"' if file is None else shown(file)
        what = (
            f"only the chat templates {', '.join(named)}, and no default" if any(named.values()) else "no chat template"
        )
        raise SettingsError(f"{where} has {what}. Pass the file of one with --chat-template.")
    extra = config.get("extra_special_tokens")
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    tokens |= extra if isinstance(extra, dict) else {}
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
    sources = (_checked(named.get(name, named["default"]), file or tokenizer) for name in ("default", "tool_use"))
    return Templates(next(sources), next(sources), {name: one for name, one in tokens.items() if isinstance(one, str)})


def _text(fetch: Callable[[str], bytes] | None, name: str) -> str | None:
    try:
        return fetch(name).decode("utf-8-sig") if fetch else None
    except Exception as error:
        # Going on after any other failure could give another template than the last conversion got.
        if not is_missing(error):
            raise SettingsError(f"{name} cannot be read ({error}). --chat needs it.") from error
        return None


def _settings(fetch: Callable[[str], bytes] | None, name: str) -> dict[str, Any]:
    text = _text(fetch, name)
    try:
        return {**json.loads(text or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingsError(f"{name} is not a JSON object ({error}). Fix the file.") from error


def _named(config: Mapping[str, Any]) -> dict[str, Any]:
    given = config.get("chat_template") or {}
    if isinstance(given, list):
        return {str(one.get("name")): one.get("template") for one in given if isinstance(one, dict)}
    return given if isinstance(given, dict) else {"default": given}


def _checked(source: Any, origin: str) -> str:
    try:
        if not isinstance(source, str) or len(source) > MAX_CHARACTERS:
            raise ValueError(f"it is not text of up to {MAX_CHARACTERS:,} characters")
        compiled(source)
    except Exception as error:
        line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
        raise SettingsError(
            f"The chat template of {shown(origin)} cannot be compiled{line}: {str(error)[:300].rstrip('.')}. Fix it, "
            "or pass another with --chat-template."
        ) from error
    return source
