"""Runs a template in the Jinja dialect of Hugging Face's chat templates, within limits of time and size.

Jinja's sandbox keeps a template away from Python's objects, but lets it run for ever. Templates are rendered on any
thread, where no signal can interrupt them, so each loop iteration, call, filter and operator checks the limits.
"""

import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import lru_cache, wraps
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from jaxspec import checks

MAX_TEMPLATE_LENGTH = 200_000
MAX_VALUE_LENGTH = 16_000_000  # This applies to the prompt, and to each string or list built on the way.
MAX_INTEGER_BITS = 10_000
MAX_CPU_SECONDS = 5  # The thread's own CPU time is counted, so a busy machine causes no refusal.

# These filters and string methods take the size of their result as an argument.
_SIZED_BY_ARGUMENT = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "zfill"}

_deadlines: ContextVar[tuple[float, float]] = ContextVar("deadlines")  # These are in wall time and in CPU time.


class Template:
    """A compiled template, with the names of the variables that it uses and the words that it may look for."""

    def __init__(self, source: str) -> None:
        tree = _ENVIRONMENT.parse(source)
        self.variables = {node.name for node in tree.find_all(nodes.Name)}
        self.keys_and_literals = {node.attr for node in tree.find_all(nodes.Getattr)}
        self.keys_and_literals |= {node.value for node in tree.find_all(nodes.Const)}
        self._compiled = _ENVIRONMENT.from_string(_InsertChecks().visit(tree).set_environment(_ENVIRONMENT))

    def render(self, variables: Mapping[str, Any]) -> str:
        return _run_within_limits(self._compiled.render, variables)


@lru_cache(maxsize=32)
def compile_template(source: str) -> Template:
    if len(source) > MAX_TEMPLATE_LENGTH:
        raise ValueError(f"the chat template is longer than the limit of {MAX_TEMPLATE_LENGTH:,} characters")
    return _run_within_limits(Template, source)  # Jinja evaluates constant expressions while it compiles.


def _run_within_limits(function: Callable[[Any], Any], argument: Any) -> Any:
    _deadlines.set((time.monotonic() + MAX_CPU_SECONDS, time.thread_time() + MAX_CPU_SECONDS))
    try:
        return function(argument)
    except Exception as error:  # A template is a program, so it can raise any exception.
        raise ValueError(f"the chat template failed: {' '.join(str(error).split()) or type(error).__name__}") from error


def _check_limits(value: Any) -> Any:
    """Returns the value, unless it is too large or the template's time is up."""
    # The CPU clock is slow to read, and cannot pass its deadline before the wall clock does.
    wall_deadline, cpu_deadline = _deadlines.get()
    if time.monotonic() > wall_deadline and time.thread_time() > cpu_deadline:
        _raise_exception(f"it ran past the limit of {MAX_CPU_SECONDS} seconds")
    if isinstance(value, str | bytes | list | tuple):
        _check_length(len(value))
    elif isinstance(value, int):
        _check_bits(value.bit_length())
    return value


def _check_length(length: int) -> None:
    if length > MAX_VALUE_LENGTH:
        _raise_exception(f"it built a value longer than the limit of {MAX_VALUE_LENGTH:,} characters or items")


def _check_bits(bits: int) -> None:
    if bits > MAX_INTEGER_BITS:
        _raise_exception(f"it built an integer longer than the limit of {MAX_INTEGER_BITS:,} bits")


def _check_size_arguments(name: str, arguments: Iterable[Any]) -> None:
    if name in _SIZED_BY_ARGUMENT:
        _check_length(max((argument for argument in arguments if isinstance(argument, int)), default=0))


def _limited_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    position = 2 if hasattr(function, "jinja_pass_arg") else 1  # The options follow the filtered value.

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        _check_size_arguments(name, (*args[position:], *kwargs.values()))
        return _check_limits(function(*args, **kwargs))

    return limited


class _LimitedEnvironment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self) -> None:
        # The optimizer would evaluate the checks of constants once, at compile time, and remove them.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        filters: dict[str, Any] = self.filters | {"tojson": _to_json}
        self.filters = {name: _limited_filter(name, function) for name, function in filters.items()}
        self.filters["check_limits"] = _check_limits
        self.globals |= {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
        del self.globals["lipsum"]  # It writes any amount of filler text in one call.

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(function, BuiltinMethodType):
            _check_size_arguments(function.__name__, (*args, *kwargs.values()))
        return _check_limits(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Checks a repetition or a power before computing it, because one alone can exhaust the memory."""
        match operator, left, right:
            case ("*", str() | list() | tuple() as items, int(count)) | (
                "*",
                int(count),
                str() | list() | tuple() as items,
            ):
                _check_length(len(items) * count)
            case "**", int(), int():
                _check_bits((left.bit_length() - 1) * right)
        return _check_limits(super().call_binop(context, operator, left, right))

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Jinja calls this to join the output of a template, a macro or a block."""
        kept, length = [], 0
        for piece in pieces:
            length += len(piece)
            _check_length(length)
            kept.append(piece)
        return "".join(kept)


class _InsertChecks(NodeTransformer):
    """Adds checks to loops and to the `~` operator, for which Jinja's sandbox has no hook."""

    def visit_For(self, loop: nodes.For) -> nodes.Node:
        self.generic_visit(loop)
        loop.body.insert(0, nodes.ExprStmt(self._checked(nodes.Const(None, lineno=loop.lineno)), lineno=loop.lineno))
        return loop

    def visit_Concat(self, concat: nodes.Concat) -> nodes.Node:
        return self._checked(self.generic_visit(concat))

    @staticmethod
    def _checked(value: nodes.Node) -> nodes.Filter:
        return nodes.Filter(value, "check_limits", [], [], None, None, lineno=value.lineno)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. In a prompt, it only outputs its body."""

    tags = {"generation"}  # noqa: RUF012  # The base class declares a mutable set.

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's filter, which escapes HTML and sorts keys. Models were trained on plain JSON."""
    checks.known_names("tojson", options, ["indent", "separators", "sort_keys"])
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


_ENVIRONMENT = _LimitedEnvironment()
