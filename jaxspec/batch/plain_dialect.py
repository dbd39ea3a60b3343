"""Reads rows that hold the prompt and its options as top-level fields, and writes their results in the same style."""

import reprlib
from dataclasses import dataclass

from jaxspec.batch.fields import DATA_WHEN_TEXT
from jaxspec.batch.request import DEFAULT_MAX_TOKENS, Defaults, Record, copied_fields
from jaxspec.batch.source import Row
from jaxspec.outputs import CompletionOutput, RequestOutput
from jaxspec.protocol.choices import GetTokenizer
from jaxspec.protocol.fields import (
    OPTION_FIELDS,
    PROMPT_FIELDS,
    STRUCTURE_FIELDS,
    TOOL_FIELDS,
    UNSUPPORTED_OPTIONS,
    check_options_are_off,
)
from jaxspec.protocol.request import Request, read_request
from jaxspec.protocol.response import usage

_READ_FIELDS = {*OPTION_FIELDS, *STRUCTURE_FIELDS, *TOOL_FIELDS}
_RESULT_FIELDS = {"line", "text", "finish_reason", "usage", "error", "choices", "token_ids"}


@dataclass
class PlainDialect:
    defaults: Defaults
    column: str | None
    id_field: str = "id"

    def request(self, row: Row) -> Request:
        prompts = {name: row.fields[name] for name in self._prompt_fields if row.fields.get(name) is not None}
        if not prompts:
            if any(name in row.fields for name in self._prompt_fields):
                raise ValueError("the prompt is empty")
            found = f"the row has no {self.column or 'prompt'!r} field, only {reprlib.repr(list(row.fields))}"
            raise ValueError(f"{found}; name the prompts' field with --column")
        data = {name for name in DATA_WHEN_TEXT if isinstance(row.fields.get(name), str)}
        others = {name: value for name, value in row.fields.items() if name not in prompts and name not in data}
        check_options_are_off(others, UNSUPPORTED_OPTIONS)
        options = {name: value for name, value in others.items() if name in _READ_FIELDS}
        if self.column:
            prompts = {"prompt": prompts[self.column]}
        fields, sampling = options | prompts, {"max_tokens": DEFAULT_MAX_TOKENS, **self.defaults.sampling}
        return self.defaults.for_row(read_request(fields, sampling, as_chat=self.defaults.chat), fields, row)

    def success(self, row: Row, output: RequestOutput, get_tokenizer: GetTokenizer) -> Record:
        choices = [_choice(sample) for sample in output.outputs]
        completion_tokens = sum(len(sample.token_ids) for sample in output.outputs)
        result = {**choices[0], "usage": usage(len(output.prompt_token_ids), completion_tokens)}
        if len(choices) > 1:
            result["choices"] = choices
        if output.prompt_logprobs is not None:
            result["prompt_logprobs"] = output.prompt_logprobs
        return self._record(row, result)

    def failure(self, row: Row, message: str) -> Record:
        return self._record(row, {"error": message})

    @property
    def _prompt_fields(self) -> tuple[str, ...]:
        return (self.column,) if self.column else PROMPT_FIELDS

    def _record(self, row: Row, result: Record) -> Record:
        given_id = row.fields.get("id")
        # An unreadable row gets no default id. It may have had its own, and its number may be another row's id.
        row_id = row.number if given_id is None and not row.error else given_id
        others = copied_fields(
            row, used={"id", *OPTION_FIELDS, *self._prompt_fields}, reserved={*_RESULT_FIELDS, *result}
        )
        return {"id": row_id, **result, **others}


def _choice(sample: CompletionOutput) -> Record:
    choice: Record = {"text": sample.text, "finish_reason": sample.finish_reason}
    if sample.tool_calls or sample.content not in (None, sample.text):
        choice["parsed_reply"] = sample.as_message()
    # If there is no text, as when `detokenize` is off, the token ids are the only result.
    if sample.logprobs is not None or not sample.text:
        choice["token_ids"] = sample.token_ids
    if sample.logprobs is not None:
        choice["logprobs"] = sample.logprobs
    return choice
