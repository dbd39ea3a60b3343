"""The code that both dialects use to build a row's request and to write its result."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from jaxspec.batch.source import Row
from jaxspec.outputs import RequestOutput
from jaxspec.protocol.choices import GetTokenizer
from jaxspec.protocol.request import Request, split_prompts
from jaxspec.replies.tools import ToolUse

Record = dict[str, Any]

DEFAULT_MAX_TOKENS = 256
_SCHEMA_PATHS = [("guided_json",), ("structured_outputs", "json"), ("response_format", "json_schema", "schema")]


class Dialect(Protocol):
    """A layout of input rows and their results: jaxspec's plain one, or OpenAI's."""

    id_field: str

    def request(self, row: Row) -> Request: ...
    def success(self, row: Row, output: RequestOutput, get_tokenizer: GetTokenizer) -> Record: ...
    def failure(self, row: Row, message: str) -> Record: ...


@dataclass(frozen=True)
class Defaults:
    """The command line's options, which apply to rows that do not set their own."""

    sampling: Mapping[str, Any]
    seed: int | None = None
    chat: bool = False  # Whether to send a plain prompt through the chat template, as a user's message.

    def for_row(self, request: Request, fields: Mapping[str, Any], row: Row) -> Request:
        """Gives the request that was read from `fields` its row's seed, and makes the checks that only a row needs."""
        if row.is_columnar:
            _check_schemas_are_text(fields, request.tool_use)
        if isinstance(text := split_prompts(fields.get("prompt"))[0], str) and not text.strip():
            raise ValueError("the prompt is empty")
        if request.params.seed is None and self.seed is not None:
            request.params.seed = row_seed(self.seed, row.number)
        return request


def _check_schemas_are_text(options: Mapping[str, Any], tool_use: ToolUse | None) -> None:
    """For a row from Parquet or Ray, whose objects have the keys of all rows in the column, in one order."""
    for path in _SCHEMA_PATHS:
        value: Any = options
        for name in path:
            value = value.get(name) if isinstance(value, Mapping) else None
        if isinstance(value, Mapping):
            raise ValueError(f"{'.'.join(path)} must be JSON text here, because a column of objects changes a schema")
    if tool_use is not None and tool_use.needs_grammar:
        raise ValueError(
            "tool calls cannot be enforced here, because a column of objects changes a schema; use JSON Lines"
        )


def row_seed(job_seed: int, row_key: int | str) -> int:
    """Returns a row's seed. It is a hash, so that jobs with nearby seeds do not share row seeds.

    The formula must not change, or a job resumed by a later release would give other text.
    """
    return int.from_bytes(hashlib.sha256(f"{job_seed}/{row_key}".encode()).digest()[:8]) >> 1


def copied_fields(row: Row, *, used: Collection[str], reserved: Collection[str]) -> Record:
    """Returns the fields to copy into the result. One whose name the result also uses gets the prefix `input_`."""
    others = {name: value for name, value in row.fields.items() if name not in used}
    return {unused_name(name, row.fields) if name in reserved else name: value for name, value in others.items()}


def unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
