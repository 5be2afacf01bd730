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

MAX_SOURCE_CHARACTERS = 256 << 10

_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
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
    config = _read_settings(fetch, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:
        config |= _read_settings(fetch, "special_tokens_map.json")
    if file is not None:
        named = _templates_in_file(file, storage_options)
    elif of_processor:
        named = _templates_in_settings({"chat_template": of_processor})
    else:
        named = {name: text for name, path in _FILES.items() if (text := _read_text(fetch, path))}
        if not named:
            named = _templates_in_settings(config)
    if not named.get("default"):
        where = f'The tokenizer "{shown(tokenizer)}"' if file is None else shown(file)
        what = "no chat template"
        if any(named.values()):
            what = f"only the chat templates {', '.join(named)}, and no default"
        raise SettingsError(f"{where} has {what}. Pass the file of one with --chat-template.")
    origin = file or tokenizer
    default = _checked(named["default"], origin)
    tool_use = _checked(named.get("tool_use", default), origin)
    return Templates(default, tool_use, _special_tokens(config, fetch, default + tool_use))


def _templates_in_file(file: str, storage_options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The templates in the file of --chat-template, by name. It holds Jinja, or a tokenizer's settings as JSON."""
    store = Store(file, storage_options)

    def fetch(_name: str) -> bytes:
        return store.read("")

    text = _read_text(fetch, shown(file))
    if text is None:
        raise SettingsError(f"--chat-template takes the path of a Jinja file, and there is no {shown(file)!r:.200}.")
    if file.endswith(".json"):
        return _templates_in_settings(_read_settings(fetch, shown(file)))
    return {"default": text}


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
    model = _read_settings(fetch, "config.json")
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or model.get("model_type")
    family = re.sub("tokenizer(fast)?$|_", "", str(name).lower())
    for families, tokens in _IMPLIED.items():
        if family in families:
            return tokens
    added = _read_settings(fetch, "tokenizer.json").get("added_tokens", ())
    usual = [token["content"] for token in added if token["content"] in USUAL_END_TOKENS]
    return {"eos_token": usual[0]} if len(usual) == 1 else {}


def _read_text(fetch: Callable[[str], bytes] | None, name: str) -> str | None:
    """The text of one of the tokenizer's files, or None if it has no such file."""
    try:
        return fetch(name).decode("utf-8-sig") if fetch else None
    except FileNotFoundError:
        return None
    except Exception as error:
        # Going on after any other failure could give another template than the last conversion got.
        raise SettingsError(f"{name} cannot be read ({error}). --chat needs it.") from error


def _read_settings(fetch: Callable[[str], bytes] | None, name: str) -> dict[str, Any]:
    """The JSON object in one of the tokenizer's files, which is empty if it has no such file."""
    text = _read_text(fetch, name)
    try:
        return {**json.loads(text or "{}")}
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingsError(f"{name} is not a JSON object ({error}). Fix the file.") from error


def _templates_in_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """The chat templates in a tokenizer_config.json, by name. A single one is called "default"."""
    given = config.get("chat_template") or {}
    if isinstance(given, list):
        return {str(one.get("name")): one.get("template") for one in given if isinstance(one, dict)}
    return given if isinstance(given, dict) else {"default": given}


def _checked(source: Any, origin: str) -> str:
    """A template's source, checked to be text within the limit of size."""
    if not isinstance(source, str) or len(source) > MAX_SOURCE_CHARACTERS:
        raise SettingsError(
            f"The chat template of {shown(origin)} is not text of up to {MAX_SOURCE_CHARACTERS:,} characters. Pass "
            "another with --chat-template."
        )
    return source
