"""Finding a tokenizer's chat templates, and the special tokens that they may name."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from streamshard.errors import SettingsError
from streamshard.storage.redaction import shown
from streamshard.storage.store import Store
from streamshard.writing.tokenizer_loading import USUAL_END_TOKENS, locate

MAX_CHARACTERS = 256 << 10

_NAMES = ("default", "tool_use")
_END_OF_TEXT = "<|endoftext|>"
_GPT2 = {"bos_token": _END_OF_TEXT, "eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT}
_LLAMA = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
# Older tokenizers, such as GPT-2's, name these tokens in no file.
_IMPLIED = {
    ("gpt2", "gptj", "gptneo", "gptneox", "gptbigcode", "codegen"): _GPT2,
    ("qwen2", "qwen3"): {"eos_token": _END_OF_TEXT, "unk_token": _END_OF_TEXT, "pad_token": _END_OF_TEXT},
    ("llama", "codellama", "mistral"): _LLAMA,
    ("bart", "roberta", "xlmroberta"): {**_LLAMA, "cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>"},
    ("gemma",): {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>", "pad_token": "<pad>"},
    ("t5",): {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"},
    ("bert", "distilbert"): {"cls_token": "[CLS]", "sep_token": "[SEP]", "unk_token": "[UNK]", "pad_token": "[PAD]"},
}
_IMPLIED_NAMES = sorted({name for tokens in _IMPLIED.values() for name in tokens})


@dataclass(frozen=True)
class Templates:
    """The source of the template for chats without tools and with them, and special tokens such as `eos_token`."""

    default: str
    tool_use: str
    tokens: dict[str, str]


def load_templates(
    tokenizer: str, file: str | None, storage_options: Mapping[str, Any] | None, of_processor: Any = None
) -> Templates:
    """Takes the template in `file`, or else a processor's, or those that Hugging Face would take for this tokenizer."""
    fetch = None if tokenizer == "bytes" else locate(tokenizer, storage_options)
    config = _settings(fetch, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _settings(fetch, "special_tokens_map.json")
    if file is not None:
        store = Store(file, storage_options)
        if (text := _text(lambda _: store.read(""), shown(file))) is None:
            raise SettingsError(
                f"--chat-template takes the path of a Jinja file, and there is no {shown(file)!r:.200}."
            )
        named = (
            _named(_settings(lambda _: store.read(""), shown(file))) if file.endswith(".json") else {"default": text}
        )
    elif of_processor:
        named = _named({"chat_template": of_processor})
    else:
        files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
        named = {name: text for name, path in files.items() if (text := _text(fetch, path))} or _named(config)
    if not named.get("default"):
        where = f'The tokenizer "{shown(tokenizer)}"' if file is None else shown(file)
        what = (
            f"only the chat templates {', '.join(named)}, and no default" if any(named.values()) else "no chat template"
        )
        raise SettingsError(f"{where} has {what}. Pass the file of one with --chat-template.")
    default, tool_use = (_checked(named.get(name, named["default"]), file or tokenizer) for name in _NAMES)
    return Templates(default, tool_use, _special_tokens(config, fetch, default + tool_use))


def _special_tokens(config: Mapping[str, Any], fetch: Callable[[str], bytes] | None, sources: str) -> dict[str, str]:
    """The tokens in the tokenizer's settings, and those that the templates name and the settings take for granted."""
    tokens = {name: value for name, value in config.items() if name.endswith("_token")}
    if isinstance(extra := config.get("extra_special_tokens"), dict):
        tokens |= extra
    missing = [name for name in _IMPLIED_NAMES if name in sources and name not in tokens]
    if missing and fetch:
        implied = _implied_tokens(config, fetch)
        tokens |= {name: implied.get(name) for name in missing}
    tokens = {name: value.get("content") if isinstance(value, dict) else value for name, value in tokens.items()}
    return {name: token for name, token in tokens.items() if isinstance(token, str)}


def _implied_tokens(config: Mapping[str, Any], fetch: Callable[[str], bytes]) -> dict[str, str]:
    """The tokens that Hugging Face has in the class of this tokenizer. With no such class, the usual end token."""
    model = _settings(fetch, "config.json")
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    family = re.sub("tokenizer(fast)?$|_", "", str(name).lower())
    for families, tokens in _IMPLIED.items():
        if family in families:
            return tokens
    added = _settings(fetch, "tokenizer.json").get("added_tokens", ())
    usual = [token["content"] for token in added if token["content"] in USUAL_END_TOKENS]
    return {"eos_token": usual[0]} if len(usual) == 1 else {}


def _text(fetch: Callable[[str], bytes] | None, name: str) -> str | None:
    """The text of one of the tokenizer's files, or None if it has no such file."""
    try:
        return fetch(name).decode("utf-8-sig") if fetch else None
    except FileNotFoundError:
        return None
    except Exception as error:
        # Going on after any other failure could give another template than the last conversion got.
        raise SettingsError(f"{name} cannot be read ({error}). --chat needs it.") from error


def _settings(fetch: Callable[[str], bytes] | None, name: str) -> dict[str, Any]:
    """The JSON object in one of the tokenizer's files, which is empty if it has no such file."""
    text = _text(fetch, name)
    try:
        return {**json.loads(text or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingsError(f"{name} is not a JSON object ({error}). Fix the file.") from error


def _named(config: Mapping[str, Any]) -> dict[str, Any]:
    """The chat templates in a tokenizer_config.json, by name. A single one is called "default"."""
    given = config.get("chat_template") or {}
    if isinstance(given, list):
        return {str(one.get("name")): one.get("template") for one in given if isinstance(one, dict)}
    return given if isinstance(given, dict) else {"default": given}


def _checked(source: Any, origin: str) -> str:
    """A template's source, checked to be text within the limit of size."""
    if not isinstance(source, str) or len(source) > MAX_CHARACTERS:
        raise SettingsError(
            f"The chat template of {shown(origin)} is not text of up to {MAX_CHARACTERS:,} characters. Pass another "
            "with --chat-template."
        )
    return source
