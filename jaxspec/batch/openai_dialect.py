"""OpenAI's batch files, answered in OpenAI's output format."""

from dataclasses import dataclass

from jaxspec import checks
from jaxspec.batch.request import Defaults, Record, Request, passed_through, usage
from jaxspec.batch.rows import PROMPT_FIELDS, Row
from jaxspec.outputs import CompletionOutput, Logprob, RequestOutput

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
_ENVELOPE = ("custom_id", "method", "url", "body")
_WITHOUT_EFFECT = ("model", "user", "metadata", "store", "service_tier")
_ONLY_VALUE = {"stream": False, "echo": False, "response_format": {"type": "text"}}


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
        url = checks.choice("url", row.fields.get("url"), [CHAT_URL, COMPLETIONS_URL])
        body = row.fields.get("body")
        if not isinstance(body, dict):
            checks.refuse("body", "an object", body)
        fields = {name: value for name, value in body.items() if name not in _WITHOUT_EFFECT and value is not None}
        for name, only in _ONLY_VALUE.items():
            if fields.pop(name, only) != only:
                checks.refuse(name, f"left out or {only}", body[name])
        if "max_completion_tokens" in fields:
            fields["max_tokens"] = fields.pop("max_completion_tokens")
        if "prompt_logprobs" in fields:
            raise ValueError("OpenAI's output format has no place for prompt_logprobs")
        if (needed := "messages" if url == CHAT_URL else "prompt") not in fields:
            raise ValueError(f"the body of a request to {url} must have {needed}")
        if url == CHAT_URL:
            alternatives = fields.pop("top_logprobs", 0)
            fields["logprobs"] = alternatives if checks.boolean("logprobs", fields.get("logprobs", False)) else None
        elif isinstance(fields["prompt"], list):
            fields["prompt_token_ids"] = fields.pop("prompt")
        return self.defaults.request(fields, row.number)

    def success(self, row: Row, output: RequestOutput) -> Record:
        is_chat = row.fields["url"] == CHAT_URL
        alternatives = row.fields["body"].get("top_logprobs") or 0
        choices = [
            {
                "index": sample.index,
                **(_chat_content(sample, alternatives) if is_chat else _text_content(sample)),
                "finish_reason": sample.finish_reason,
                "stop_reason": sample.stop_reason,
            }
            for sample in output.outputs
        ]
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{row.number}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,  # a real time would make a resumed job's file differ from an uninterrupted one's
            "model": self.model,
            "choices": choices,
            "usage": usage(output),
        }
        return _record(row, 200, body, None)

    def failure(self, row: Row, message: str) -> Record:
        return _record(row, 400, None, {"code": "invalid_request", "message": message})


def _record(row: Row, status_code: int, body: Record | None, error: Record | None) -> Record:
    record = {
        "id": f"batch_req_{row.number}",
        "custom_id": row.fields.get("custom_id"),
        "response": {"status_code": status_code, "request_id": f"req_{row.number}", "body": body},
        "error": error,
    }
    return record | passed_through(row, used=_ENVELOPE, reserved={"line", *record})


def _chat_content(sample: CompletionOutput, alternatives: int) -> Record:
    content: Record = {"message": {"role": "assistant", "content": sample.text}, "logprobs": None}
    if sample.logprobs is not None:
        tokens = []
        for token_id, candidates in zip(sample.token_ids, sample.logprobs, strict=True):
            likeliest = sorted(candidates.values(), key=lambda candidate: candidate.rank)[:alternatives]
            tokens.append({**_chat_token(candidates[token_id]), "top_logprobs": list(map(_chat_token, likeliest))})
        content["logprobs"] = {"content": tokens}
    return content


def _chat_token(token: Logprob) -> Record:
    text = token.decoded_token or ""
    return {"token": text, "logprob": token.logprob, "bytes": list(text.encode())}


def _text_content(sample: CompletionOutput) -> Record:
    content: Record = {"text": sample.text, "logprobs": None}
    if sample.logprobs is not None:
        chosen = [candidates[token] for token, candidates in zip(sample.token_ids, sample.logprobs, strict=True)]
        content["logprobs"] = {
            "tokens": [token.decoded_token for token in chosen],
            "token_logprobs": [token.logprob for token in chosen],
            "top_logprobs": [
                {token.decoded_token or "": token.logprob for token in candidates.values()}
                for candidates in sample.logprobs
            ],
        }
    return content
