"""Rendering an untrusted chat template with the settings of Hugging Face, within limits on its output and work."""

from __future__ import annotations

import datetime
import functools
import json
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from streamshard.errors import InputError

MAX_CHARACTERS = 16_000_000  # in the output, or in any one value
MAX_STEPS = 1_000_000
MAX_SECONDS = 60  # of CPU time, for all the renderings of one chat
_MAX_MADE = 16 * MAX_CHARACTERS  # in all values together
_MAX_BITS = 4096
_NOW = datetime.datetime(2024, 7, 26)  # The real date would give other tokens each day.
# These can make a huge value in one step, or vary between runs, and chat templates do without them.
_LEFT_OUT = {
    *("batch", "center", "lipsum", "pprint", "random", "round", "slice", "urlize", "wordwrap"),
    *("expandtabs", "ljust", "rjust", "to_bytes", "translate", "zfill", "encode"),
}
_MAKING = nodes.Add, nodes.Mul, nodes.Mod, nodes.Concat, nodes.Call, nodes.Filter, nodes.List, nodes.Dict, nodes.Tuple
_CONTAINERS: tuple[Any, ...] = list, tuple, dict, type({}.items()), type({}.values())
# A template cannot spell these names, so it cannot replace what they stand for.
_WORK, _COUNTED, _GENERATION = "the work", "counted", "the generation"


def render(source: str, variables: Mapping[str, Any], deadline: float, mark: str = "") -> str:
    """The template's output, with `mark` around each generation block. `deadline` is a `time.thread_time()`."""
    own = {_WORK: _Work(deadline), _GENERATION: lambda caller: mark + caller() + mark}
    try:
        text = compiled(source).render({**variables, **own})
        _allow(len(text))
    except Exception as error:
        said = str(error) if isinstance(error, jinja2.TemplateError) else repr(error)
        raise InputError(
            f"the chat template raised an error: {json.dumps(said[:300], ensure_ascii=False)}. Fix the record, or pass "
            "another --chat-template or --on-error skip."
        ) from error
    return text


@functools.lru_cache(4)
def compiled(source: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols], optimized=False)
    sandbox.globals.update(raise_exception=_raise, strftime_now=_strftime_now, namespace=_Namespace)
    sandbox.filters.update({"tojson": _tojson, _COUNTED: _counted})
    for name in ("replace", "join", "indent", "format"):
        sandbox.filters[name] = _checked(name, sandbox.filters[name])
    for name in _LEFT_OUT:
        sandbox.filters.pop(name, None)
        sandbox.globals.pop(name, None)
    return sandbox.from_string(_Counting().visit(sandbox.parse(source)).set_environment(sandbox))


@dataclass
class _Work:
    deadline: float
    steps: int = 0
    made: int = 0

    def count(self, value: Any) -> None:
        """Counts a step for the value and for each one inside it, and the characters of their text."""
        self.steps += 1
        if isinstance(value, str):
            self.made += len(value)
            if self.made > _MAX_MADE or len(value) > MAX_CHARACTERS:
                _allow(max(self.made, len(value)))
        elif isinstance(value, _CONTAINERS):
            for item in value.items() if isinstance(value, dict) else value:
                self.count(item)
        if self.steps > MAX_STEPS:
            raise SecurityError(f"it takes more than {MAX_STEPS:,} steps")
        if not self.steps % 64 and time.thread_time() > self.deadline:
            raise SecurityError(f"it takes more than {MAX_SECONDS} s")


@jinja2.pass_context
def _counted(context: Context, value: Any) -> Any:
    context.parent[_WORK].count(value)
    return value


class _Counting(NodeTransformer):
    """Rewrites a template so that each turn of a loop, and each value that it makes or prints, is counted."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        def counted(value: nodes.Expr) -> nodes.Expr:
            return nodes.Filter(value, _COUNTED, [], [], None, None, lineno=node.lineno)

        call = node.call if isinstance(node, nodes.CallBlock) else None
        node = super().generic_visit(node)
        if isinstance(node, nodes.CallBlock) and call:
            node.call = call  # Jinja needs a bare call here.
        elif isinstance(node, nodes.For):
            # The test runs for every item, even one that the body does not get.
            node.body.insert(0, nodes.ExprStmt(counted(nodes.Const(None)), lineno=node.lineno))
            node.test = node.test and nodes.And(counted(nodes.Const(True)), node.test, lineno=node.lineno)
        elif isinstance(node, nodes.Output):
            node.nodes = [counted(one) for one in node.nodes]
        elif isinstance(node, _MAKING) and getattr(node, "ctx", "load") == "load":
            return counted(node)
        return node


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also refuses, before it is made, a value that would be far larger than those that it is made of."""

    intercepted_binops = frozenset({"*", "**", "%"})

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _LEFT_OUT and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise SecurityError(f"it makes a number of more than {_MAX_BITS:,} bits")
        elif operator == "%":
            _foresee("format", left, right)
        elif operator == "*":
            for items, times in ((left, right), (right, left)):
                _allow(len(items) * times if isinstance(items, str | list | tuple) and isinstance(times, int) else 0)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # Jinja wraps str.format.
        if isinstance(text := getattr(method, "__self__", None), str):
            if method.__name__ == "join" and args:
                _foresee("join", items := list(args[0]), text)
                args = (items, *args[1:])
            else:
                own = {name: value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")}
                _foresee(method.__name__.removesuffix("_map"), text, *args, *own.values())
        return super().call(context, function, *args, **kwargs)


def _checked(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """The filter, which first checks how much it would make."""
    first = int(hasattr(function, "jinja_pass_arg"))

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        value, others = list(args[first]) if name == "join" else args[first], args[first + 1 :]
        _foresee(name, value if name == "join" else str(value), *others, *kwargs.values())
        return function(*args[:first], value, *others, **kwargs)

    return checked


def _foresee(name: str, value: Any, *args: Any) -> None:
    """Refuses an operation that repeats its arguments so often that the result could be too large."""
    if name == "join":
        times = len(value)
    elif not isinstance(value, str):
        return
    elif name == "replace":
        times = max((value.count(one) for one in args if isinstance(one, str) and (one or one is args[0])), default=0)
    elif name == "indent":
        times, args = len(value.splitlines()), tuple(_spaces(one) for one in args)
    elif name == "format":
        if re.search(r"%(\([^)]{0,99}\))?[-+ #.\d]{0,9}(\*|\d{4})|:[^{}]{0,9}(\{|\d{4})[^\s]{0,99}\}", value):
            raise SecurityError("it formats a value to a width that is not a small number")
        times = value.count("%") + value.count("{")
    else:
        return
    _allow(times * max((len(str(one)) for one in args), default=0))


def _spaces(width: Any) -> Any:
    _allow(width if isinstance(width, int) else 0)
    return " " * width if isinstance(width, int) else width


def _allow(characters: int) -> None:
    if characters > MAX_CHARACTERS:
        raise SecurityError(f"it makes more than {MAX_CHARACTERS:,} characters")


class _Generation(Extension):
    """`{% generation %}`, with which a template marks what the assistant says."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        function = nodes.Getitem(nodes.ContextReference(), nodes.Const(_GENERATION), "load")
        return nodes.CallBlock(nodes.Call(function, [], [], None, None), [], [], body).set_lineno(line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # Its content is not counted, and may be vast when it is spelled out.


def _tojson(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    if len(str(_spaces(indent))) + len(str(separators)) > 64:
        raise SecurityError("it gives tojson an indent or separators of more than 64 characters")
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _strftime_now(format: str) -> str:
    return _NOW.strftime(format)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
