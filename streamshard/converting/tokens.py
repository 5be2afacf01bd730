"""From the arguments of `convert` that concern tokens to a loaded tokenizer and chat template."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from streamshard.arguments import switch
from streamshard.converting.arguments import ConvertArguments
from streamshard.errors import SettingsError
from streamshard.inputs.processor import processor_of_worker
from streamshard.writing.arguments import field_names, location, one_name, optional_switch
from streamshard.writing.chats.images import USUAL_IMAGE_FIELDS, ChatImages
from streamshard.writing.chats.templates import Templates, load_templates
from streamshard.writing.chats.tokens import Chats
from streamshard.writing.token_fields import TokenFields
from streamshard.writing.tokenize import FIELD
from streamshard.writing.tokenizer_definition import framing_of
from streamshard.writing.tokenizer_loading import load_tokenizer


def load_token_fields(arguments: ConvertArguments, mentioned: Collection[str]) -> TokenFields:
    """Checks the arguments that concern tokens, and loads the tokenizer and its chat template.

    `mentioned` has the fields that other arguments name, such as `keep` and `drop`. A processor brings its own
    tokenizer, for a chat with images.
    """
    name = arguments.tokenizer
    processor = arguments.processor
    texts = field_names(arguments.text, "text")
    chats = field_names(arguments.chat, "chat")
    files = field_names(arguments.file, "file")
    tools = one_name(arguments.tools, "tools")
    prompt = one_name(arguments.prompt, "prompt")
    system = one_name(arguments.system, "system")
    eos = switch(arguments.eos, "eos")
    eos_token = one_name(arguments.eos_token, "eos_token")
    special_tokens = _either_flag("special_tokens", arguments.special_tokens, arguments.no_special_tokens)
    literal_specials = _either_flag("literal_specials", arguments.literal_specials, arguments.no_literal_specials)
    frames = eos or eos_token is not None or special_tokens
    file = None if arguments.chat_template is None else location(arguments.chat_template, "chat_template")
    if not chats and any(option is not None for option in (tools, prompt, system, file)):
        raise SettingsError(
            "--tools, --prompt, --system and --chat-template apply to chats. Name their field with --chat."
        )
    if processor is not None:
        _check_processor_fits(processor, name, chats, texts, files)
        name = processor
    if name is None:
        of_text = texts or frames or special_tokens is not None
        if of_text or chats or literal_specials is not None:
            flags = "--text, --eos and --special-tokens" if of_text else "--chat and --literal-specials"
            raise SettingsError(f"{flags} need a tokenizer. Add --tokenizer bytes|NAME|FILE.")
        return TokenFields()
    if not isinstance(name, str | os.PathLike):
        raise SettingsError(
            f'tokenizer takes "bytes", the name of a Hugging Face model or the path of a tokenizer.json, not '
            f"{type(name).__name__}. Save a tokenizer that you have loaded, and pass its path."
        )
    if chats and frames and not texts:
        raise SettingsError("A chat gets its special tokens from its template. Leave out --eos and --special-tokens.")
    chats = list(dict.fromkeys(chats))
    texts = list(dict.fromkeys(texts))
    name = location(name, "tokenizer")
    fields = [*chats, *texts] or ["text"]
    if len(set(fields)) < len(fields) or tools in chats or prompt in chats or system in chats:
        raise SettingsError("--text, --chat, --tools, --prompt and --system name the same field twice. Name each once.")
    prefixes = {field: f"{field}_" if len(fields) > 1 else "" for field in fields}
    processor_of_worker.cache_clear()
    loaded = None if processor is None else processor_of_worker(name)
    tokenizer = load_tokenizer(
        name,
        ",".join(fields),
        eos=eos,
        eos_token=eos_token,
        special_tokens=False if chats and not texts else special_tokens,
        literal_specials=literal_specials,
        storage_options=arguments.storage_options,
        in_place_of_file=loaded.definition if loaded else None,
    )
    tokenizer = replace(tokenizer, fields={field: prefixes[field] + FIELD for field in fields if field not in chats})
    lengths = tuple(prefix + FIELD for prefix in prefixes.values() if prefix)
    if not chats:
        return TokenFields(tokenizer, None, lengths)

    templates = load_templates(name, file, arguments.storage_options, loaded and loaded.chat_template)
    record = replace(tokenizer.record, chat_template=_digest_of(templates))
    if not texts and "eos_token" in templates.tokens:
        record = replace(record, eos=tokenizer.id_of(templates.tokens["eos_token"]))
    own = {field: prefixes[field] for field in chats}
    literal = literal_specials is not False
    images = None
    if loaded and tokenizer.definition:
        record = replace(record, processor=loaded.digest)
        framing = framing_of(json.loads(tokenizer.definition), record.vocabulary)
        images = ChatImages(name, tuple(files) or USUAL_IMAGE_FIELDS, tokenizer.definition, *framing)
    claimed = frozenset([*mentioned, *texts])
    chatting = Chats(own, tools, prompt, system, templates, tokenizer.definition, literal, claimed, images)
    return TokenFields(replace(tokenizer, record=record), chatting, lengths)


def _check_processor_fits(
    processor: object, tokenizer: object, chats: Sequence[str], texts: Sequence[str], files: Sequence[str]
) -> None:
    """Refuses a processor unless it is a name or path, given with one chat and no tokenizer or text."""
    if not isinstance(processor, str | os.PathLike):
        raise SettingsError(
            f"processor takes the name of a Hugging Face model or a local folder, not {type(processor).__name__}. "
            "Save a processor that you have loaded, and pass its folder."
        )
    if tokenizer is not None:
        raise SettingsError("--processor brings its own tokenizer. Leave out --tokenizer.")
    if len(set(chats)) != 1 or texts or len(files) > 1:
        raise SettingsError(
            "--processor takes one chat and its images. Pass one --chat, at most one --file, and no --text."
        )


def _digest_of(templates: Templates) -> str:
    """A hash of the templates and of the tokens that they name. Manifests store it, so it must stay as it is."""
    # Jinja drops one line break at the end, so a file and a tokenizer_config.json may hold the same template.
    sources = [source.removesuffix("\n") for source in (templates.default, templates.tool_use)]
    named = {name: token for name, token in templates.tokens.items() if any(name in source for source in sources)}
    return hashlib.sha256(json.dumps([sources, named], sort_keys=True).encode()).hexdigest()[:32]


def _either_flag(name: str, on: object, off: object) -> bool | None:
    """What the keywords of the flags --NAME and --no-NAME say, or None if both were left out."""
    wanted = optional_switch(on, name)
    if not switch(off, f"no_{name}"):
        return wanted
    if wanted:
        raise SettingsError(f"{name} and no_{name} exclude each other. Pass one.")
    return False
