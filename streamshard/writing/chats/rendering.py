"""Rendering a chat template in Jinja's sandbox, with the variables and filters that Hugging Face gives it."""

from __future__ import annotations

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from streamshard.errors import InputError, SettingsError
from streamshard.writing.chats.turns import Turn

MAX_CHAT_CHARACTERS = 16_000_000

_NOW = datetime.datetime(2024, 7, 26)  # The real date would give other tokens each day.
_GENERATION = "the generation"  # A template cannot spell this name, so it cannot replace what it stands for.
_NO_EOS = "it writes eos_token, which the tokenizer does not name. Add eos_token to its tokenizer_config.json"


class ChatTemplate:
    """A compiled template, with the special tokens that it may name, such as `eos_token`."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        self.source = source
        self.tokens = tokens
        self._compiled = _compile(source)

    def render(self, turns: Sequence[Turn], tools: Any = None, prompting: bool = False, around_blocks: str = "") -> str:
        """The chat's text. `prompting` adds the generation prompt, and `around_blocks` encloses generation blocks."""
        variables = {
            "eos_token": _Unprintable(_NO_EOS),
            **self.tokens,
            "messages": turns,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": prompting,
            _GENERATION: lambda caller: around_blocks + caller() + around_blocks,
        }
        try:
            text = self._compiled.render(variables)
            if len(text) > MAX_CHAT_CHARACTERS:
                _raise(f"it makes more than {MAX_CHAT_CHARACTERS:,} characters")
        except MemoryError:
            raise
        except Exception as error:
            said = str(error) if isinstance(error, jinja2.TemplateError) else repr(error)
            raise template_fault(f"raised an error: {json.dumps(said[:300], ensure_ascii=False)}") from error
        return text


def template_fault(problem: str) -> InputError:
    """The error for a record on which the chat template has this problem."""
    return InputError(
        f"the chat template {problem}. Fix the record, or pass another --chat-template or --on-error skip."
    )


def _compile(source: str) -> jinja2.Template:
    """Compiles a chat template in Jinja's sandbox, with the functions that Hugging Face gives templates."""
    jinja = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    jinja.globals.update(raise_exception=_raise, strftime_now=_NOW.strftime)
    jinja.filters["tojson"] = _tojson
    # These two would give other tokens in each run.
    del jinja.filters["random"], jinja.globals["lipsum"]
    try:
        template = jinja.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError) as error:
        line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise SettingsError(
            f"The chat template cannot be compiled{line}: {str(error)[:300].rstrip('.')}. Fix it, or pass another "
            "with --chat-template."
        ) from error
    except ValueError as error:  # Jinja works out constants while it compiles.
        raise template_fault(f"raised an error: {error!s:.300}") from error
    template.globals = dict(template.globals)  # Each rendering copies them, which is slow for Jinja's ChainMap.
    return template


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, which would spend half of its time on asking again whether an attribute is safe."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Jinja's verdict on whether a template may read this attribute, remembered for each type and name."""
        key = type(obj), attr  # Jinja decides by these two.
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class _Unprintable(jinja2.Undefined):
    """A missing `eos_token`, which a template may test for, but not write."""

    def __str__(self) -> str:
        _raise(_NO_EOS)


class _Generation(Extension):
    """`{% generation %}`, with which a template marks what the assistant says."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        """Parses a generation block into a call that gets its body."""
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        function = nodes.Getitem(nodes.ContextReference(), nodes.Const(_GENERATION), "load")
        return nodes.CallBlock(nodes.Call(function, [], [], None, None), [], [], body).set_lineno(line)


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """The filter `tojson` as Hugging Face defines it, which escapes no HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise(message: str) -> NoReturn:
    """The function `raise_exception`, with which a template refuses a chat."""
    raise jinja2.TemplateError(message)
