"""Reads the requests of an OpenAI batch file, and writes their results in OpenAI's output format."""

from dataclasses import dataclass

from jaxspec import checks
from jaxspec.batch.request import DEFAULT_MAX_TOKENS, Defaults, Record, copied_fields
from jaxspec.batch.source import Row
from jaxspec.outputs import RequestOutput
from jaxspec.protocol.body import CHAT_URL, COMPLETIONS_URL, Style, read_requests, read_style
from jaxspec.protocol.choices import GetTokenizer
from jaxspec.protocol.fields import PROMPT_FIELDS, check_options_are_off
from jaxspec.protocol.request import Request
from jaxspec.protocol.response import ResponseWriter

ROW_FIELDS = ("custom_id", "method", "url", "body")


def is_openai_row(row: Row) -> bool:
    return {"custom_id", "body"} <= row.fields.keys() and row.fields.keys().isdisjoint(PROMPT_FIELDS)


@dataclass
class OpenAIDialect:
    defaults: Defaults
    model: str
    id_field: str = "custom_id"

    def request(self, row: Row) -> Request:
        checks.text("custom_id", row.fields.get("custom_id"))
        checks.choice("method", row.fields.get("method", "POST"), ["POST"])
        checks.choice("url", row.fields.get("url"), [CHAT_URL, COMPLETIONS_URL])
        body = row.fields.get("body")
        if not isinstance(body, dict):
            checks.refuse("body", "an object", body)
        check_options_are_off(body, {"stream": (False,)})
        style = _style_of(row)
        # As in OpenAI's API, only the model's context limits a chat answer by default.
        sampling = {"max_tokens": None if style.is_chat else DEFAULT_MAX_TOKENS, **self.defaults.sampling}
        request, *others = read_requests(body, style, sampling, as_chat=self.defaults.chat)
        if others:
            raise ValueError(f"prompt holds {1 + len(others)} prompts; give each a row of its own")
        return self.defaults.for_row(request, body, row)

    def success(self, row: Row, output: RequestOutput, get_tokenizer: GetTokenizer) -> Record:
        # A real time would make a resumed job's output differ from an uninterrupted job's.
        writer = ResponseWriter(_style_of(row), get_tokenizer, name=str(row.number), model=self.model, created=0)
        return _record(row, 200, writer.whole([output]), None)

    def failure(self, row: Row, message: str) -> Record:
        return _record(row, 400, None, {"code": "invalid_request", "message": message})


def _style_of(row: Row) -> Style:
    return read_style(row.fields["body"], is_chat=row.fields["url"] == CHAT_URL)


def _record(row: Row, status_code: int, body: Record | None, error: Record | None) -> Record:
    record = {
        "id": f"batch_req_{row.number}",
        "custom_id": row.fields.get("custom_id"),
        "response": {"status_code": status_code, "request_id": f"req_{row.number}", "body": body},
        "error": error,
    }
    return record | copied_fields(row, used=ROW_FIELDS, reserved={"line", *record})
