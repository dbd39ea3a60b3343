"""Describes the replies that a request permits, as an expression for the grammar compiler."""

import json
import re
from collections.abc import Collection
from typing import NoReturn

from jaxspec.grammar.expressions import (
    Braces,
    Concat,
    Either,
    Expression,
    FreeText,
    Json,
    Marker,
    Regex,
    Repeat,
    Tags,
    Text,
)
from jaxspec.replies.delimiters import Delimiter, Gap, Spelling
from jaxspec.replies.parser import ReplyFormat
from jaxspec.replies.template import CallFormat
from jaxspec.replies.tools import Tool, ToolUse
from jaxspec.structured_outputs import schema_text

_WHITESPACE = Regex("[ \n]{0,2}")  # It is bounded, so that a model cannot pad until `max_tokens`.
_NOTHING = Text("")
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}
_ANY_TAGS = {"type": "object", "additionalProperties": {"type": "string"}}
# A tag's pattern that a grammar can follow. What stands round its two groups must be simple too.
_TAG_PATTERN = re.compile(r"(?s)(?P<start>.*)\(\?P<key>(?P<key>[^()]*)\)(?P<middle>.*)\(\?P<value>\.\*\?\)(?P<end>.*)")


class AllowedReplies:
    def __init__(self, form: ReplyFormat, special_tokens: Collection[str]) -> None:
        self._form, self._special_tokens = form, special_tokens

    def expression(self, answer: Expression | None, use: ToolUse | None) -> Expression:
        """`answer` describes the content. At least one of the two arguments restricts the reply."""
        form = self._form
        body = answer if use is None or form.calls is None else self._answer_or_calls(answer, use, form.calls)
        assert body is not None
        if form.reasoning is None:
            return body
        close = form.reasoning.close
        reasoning: Expression = Concat((FreeText(_first_texts(close)), self._written(close), _WHITESPACE))
        if not form.starts_in_reasoning:
            reasoning = Either((Concat((self._written(form.reasoning.open), reasoning)), _NOTHING))
        return Concat((reasoning, body))

    def arguments(self, tool: Tool, use: ToolUse) -> Expression:
        """Unless a call is required, a tool that is not strict takes any arguments, as it would without a grammar."""
        form, is_enforced = self._form.calls, tool.is_strict or use.is_required
        if form is None or form.argument_tag is None:
            return Json(json.dumps(_schema_of(tool) if is_enforced else {"type": "object"}))
        return Concat((_WHITESPACE, self._tags(form, _schema_of(tool) if is_enforced else _ANY_TAGS)))

    def _tags(self, form: CallFormat, schema: dict) -> Tags:
        assert form.argument_tag is not None and form.close is not None
        if not (parts := _TAG_PATTERN.fullmatch(form.argument_tag.pattern.pattern)):
            _refuse(form.argument_tag)
        start, middle, end = (Delimiter.from_pattern(parts[name]) for name in ("start", "middle", "end"))
        written = self._written(start), self._written(middle), self._written(end)
        # The reader would end a value at any of these, even inside a JSON string.
        endings = tuple(text for part in (end, form.close) for each in part.spellings for text in _texts(each))
        is_trimmed = Gap.WHITESPACE in (*middle.spellings[0][-1:], *end.spellings[0][:1])
        return Tags(Json(json.dumps(schema), without=endings), parts["key"], *written, _WHITESPACE, is_trimmed)

    def _answer_or_calls(self, answer: Expression | None, use: ToolUse, form: CallFormat) -> Expression:
        calls = self._calls(use, form)
        if use.is_required:
            return calls
        if answer is not None:
            return Either((answer, calls))
        if not self._form.calls_follow_content:  # Any text that starts as a call does would be read as one.
            return Either((calls, Regex(rf"(?s)(?!\s|{form.open.pattern.pattern}).*")))
        # If this text could also open the reasoning, a call in the reasoning would count as a real one.
        reasoning = _first_texts(self._form.reasoning.open) if self._form.reasoning else ()
        return Concat((FreeText(_first_texts(form.open) + reasoning), Either((calls, _NOTHING))))

    def _calls(self, use: ToolUse, form: CallFormat) -> Expression:
        close = self._written(form.close) if form.close else _NOTHING
        tools = [(tool.name, self.arguments(tool, use)) for tool in use.tools.values()]
        call: Expression
        if form.name_group is not None:
            call = Either(tuple(Concat((self._written(form.open, name), arguments)) for name, arguments in tools))
        else:
            call = Either(tuple(_call_object(form, name, arguments) for name, arguments in tools))
            if form.is_list:
                call = Concat((Text("["), Repeat(call, Regex(", ?")) if use.allows_many else call, Text("]")))
            call = Concat((self._written(form.open), _WHITESPACE, call))
        call = Concat((call, _WHITESPACE, close)) if form.close else call
        return Repeat(call, _WHITESPACE) if use.allows_many and form.repeats else call

    def _written(self, delimiter: Delimiter, tool_name: str = "") -> Expression:
        if not delimiter.spellings:
            _refuse(delimiter)
        gaps: dict[Gap, Expression] = {
            Gap.WHITESPACE: _WHITESPACE,
            Gap.LINE_BREAK: Text("\n"),
            Gap.TOOL_NAME: Text(tool_name),
        }
        return Either(
            tuple(
                Concat(tuple(gaps[piece] if isinstance(piece, Gap) else self._markers(piece) for piece in spelling))
                for spelling in delimiter.spellings
            )
        )

    def _markers(self, text: str) -> Expression:
        """Splits the text at the special tokens that it holds."""
        special = sorted((token for token in self._special_tokens if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, special))})", text) if special else [text]
        return Concat(tuple(Marker(piece) for piece in pieces if piece))


def _refuse(delimiter: Delimiter) -> NoReturn:
    raise ValueError(f"no grammar can be made from the response template's {delimiter.pattern.pattern!r}")


def _schema_of(tool: Tool) -> dict:
    schema = json.loads(schema_text(f"the parameters of the tool {tool.name!r}", tool.parameters or _NO_ARGUMENTS))
    if schema.setdefault("type", "object") != "object":
        raise ValueError(f"the parameters of the tool {tool.name!r} must have the type 'object'")
    return schema


def _call_object(form: CallFormat, name: str, arguments: Expression) -> Expression:
    head = json.dumps({form.name_key: name, form.arguments_key: None}, ensure_ascii=False)[1 : -len("null}")]
    return Braces(Concat((Text(head), arguments)))


def _first_texts(delimiter: Delimiter) -> tuple[str, ...]:
    """The fixed text that each spelling starts with. Free text ends there."""
    return tuple(texts[0] for texts in map(_texts, delimiter.spellings) if texts)


def _texts(spelling: Spelling) -> list[str]:
    return [piece for piece in spelling if isinstance(piece, str)]
