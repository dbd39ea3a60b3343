"""Flat rows, answered with flat records."""

import reprlib
from dataclasses import dataclass

from jaxspec.batch.request import Defaults, Record, Request, passed_through, usage
from jaxspec.batch.rows import PROMPT_FIELDS, SAMPLING_FIELDS, Row
from jaxspec.outputs import CompletionOutput, RequestOutput

# Options of vLLM and OpenAI that would change the text. Passing them through would be ignoring them.
_UNSUPPORTED = ("bad_words", "structured_outputs", "response_format", "max_completion_tokens")
_OPTIONS = {*SAMPLING_FIELDS, "chat_template_kwargs", *_UNSUPPORTED}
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
        options = {name: value for name, value in row.fields.items() if name in _OPTIONS and name not in prompts}
        if self.column:
            prompts = {"prompt": prompts[self.column]}
        return self.defaults.request(options | prompts, row.number)

    def success(self, row: Row, output: RequestOutput) -> Record:
        choices = [_choice(sample) for sample in output.outputs]
        result = {**choices[0], "usage": usage(output)}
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
        # An unreadable row may have had an id, and its number could be another row's id.
        row_id = row.number if given_id is None and not row.error else given_id
        others = passed_through(row, used={"id", *_OPTIONS, *self._prompt_fields}, reserved=_RESULT_FIELDS)
        return {"id": row_id, **result, **others}


def _choice(sample: CompletionOutput) -> Record:
    choice: Record = {"text": sample.text, "finish_reason": sample.finish_reason}
    if sample.logprobs is not None or not sample.text:  # without text, as with `detokenize` off, the ids are the result
        choice["token_ids"] = sample.token_ids
    if sample.logprobs is not None:
        choice["logprobs"] = sample.logprobs
    return choice
