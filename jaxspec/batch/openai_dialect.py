"""Reads the requests of an OpenAI batch file, and writes their results in OpenAI's output format."""

from dataclasses import dataclass
from typing import Any

from jaxspec import checks
from jaxspec.batch.fields import PROMPT_FIELDS, UNSUPPORTED_OPTIONS, check_options_are_off
from jaxspec.batch.request import Defaults, Record, Request, TokenBytes, copied_fields, usage
from jaxspec.batch.source import Row
from jaxspec.outputs import CompletionOutput, Logprob, RequestOutput
from jaxspec.sampling_params import MAX_LOGPROBS

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
ROW_FIELDS = ("custom_id", "method", "url", "body")
# These fields cannot change a result at any value, so they are accepted and ignored.
_WITHOUT_EFFECT = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "stream_options"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_salt", "priority", "request_id", "guided_decoding_backend"),
}
# In a plain row, most of the added names could be the user's own data. In a request's body they are always options.
_UNSUPPORTED = UNSUPPORTED_OPTIONS | {
    "documents": (),
    "modalities": (["text"],),
    "stream": (False,),
    "verbosity": ("medium",),
}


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
        if url == CHAT_URL:
            fields["logprobs"] = _num_alternatives(fields.get("logprobs", False), fields.pop("top_logprobs", 0))
        # vLLM adds special tokens to a text prompt by default. For a conversation, the template writes them.
        unsupported = _UNSUPPORTED | {"add_special_tokens": (url == COMPLETIONS_URL,)}
        check_options_are_off(fields, unsupported)
        fields = {name: value for name, value in fields.items() if name not in unsupported}
        if "prompt_logprobs" in fields:
            raise ValueError("OpenAI's output format has no place for prompt_logprobs")
        if (needed := "messages" if url == CHAT_URL else "prompt") not in fields:
            raise ValueError(f"the body of a request to {url} must have {needed}")
        if fields.get("tools"):  # Making the default explicit fails the row if the model's calls cannot be read.
            fields["tool_choice"] = fields.get("tool_choice") or "auto"
        if url == CHAT_URL:  # As in OpenAI's API, only the model's context limits a chat answer by default.
            return self.defaults.request(fields, row, max_tokens=None)
        return self.defaults.request(fields, row)

    def success(self, row: Row, output: RequestOutput, token_bytes: TokenBytes) -> Record:
        is_chat = row.fields["url"] == CHAT_URL
        alternatives = row.fields["body"].get("top_logprobs") or 0
        choices = [
            {
                "index": sample.index,
                **(_chat_content(sample, alternatives, token_bytes) if is_chat else _text_content(sample)),
                "finish_reason": _finish_reason(sample, row.fields["body"].get("tool_choice")),
                "stop_reason": sample.stop_reason,
            }
            for sample in output.outputs
        ]
        body = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{row.number}",
            "object": "chat.completion" if is_chat else "text_completion",
            "created": 0,  # A real time would make a resumed job's output differ from an uninterrupted job's.
            "model": self.model,
            "choices": choices,
            "usage": usage(output),
        }
        return _record(row, 200, body, None)

    def failure(self, row: Row, message: str) -> Record:
        return _record(row, 400, None, {"code": "invalid_request", "message": message})


def _num_alternatives(logprobs: Any, top_logprobs: Any) -> int | None:
    """Translates a chat request's two fields into the `logprobs` of `SamplingParams`."""
    count = checks.integer("top_logprobs", top_logprobs, 0, MAX_LOGPROBS)
    if checks.boolean("logprobs", logprobs):
        return count
    if count:
        raise ValueError("top_logprobs needs logprobs to be true")
    return None


def _finish_reason(sample: CompletionOutput, tool_choice: Any) -> str | None:
    """As in OpenAI's API, a reply ends with "stop" if the request named the tool to call."""
    has_chosen_calls = sample.tool_calls and sample.finish_reason == "stop" and not isinstance(tool_choice, dict)
    return "tool_calls" if has_chosen_calls else sample.finish_reason


def _record(row: Row, status_code: int, body: Record | None, error: Record | None) -> Record:
    record = {
        "id": f"batch_req_{row.number}",
        "custom_id": row.fields.get("custom_id"),
        "response": {"status_code": status_code, "request_id": f"req_{row.number}", "body": body},
        "error": error,
    }
    return record | copied_fields(row, used=ROW_FIELDS, reserved={"line", *record})


def _chat_content(sample: CompletionOutput, alternatives: int, token_bytes: TokenBytes) -> Record:
    def entry(token_id: int, token: Logprob) -> Record:
        return {"token": token.decoded_token or "", "logprob": token.logprob, "bytes": list(token_bytes(token_id))}

    content: Record = {"message": sample.as_message(), "logprobs": None}
    if sample.logprobs is not None:
        tokens = []
        for token_id, candidates in zip(sample.token_ids, sample.logprobs, strict=True):
            likeliest = [entry(*candidate) for candidate in _by_rank(candidates)[:alternatives]]
            tokens.append({**entry(token_id, candidates[token_id]), "top_logprobs": likeliest})
        content["logprobs"] = {"content": tokens}
    return content


def _text_content(sample: CompletionOutput) -> Record:
    content: Record = {"text": sample.text, "logprobs": None}
    if sample.logprobs is not None:
        chosen = [candidates[token] for token, candidates in zip(sample.token_ids, sample.logprobs, strict=True)]
        content["logprobs"] = {
            "tokens": [token.decoded_token for token in chosen],
            "token_logprobs": [token.logprob for token in chosen],
            "top_logprobs": [_logprobs_by_text(candidates) for candidates in sample.logprobs],
        }
    return content


def _logprobs_by_text(candidates: dict[int, Logprob]) -> dict[str, float]:
    """Two tokens can have the same text. The less likely one is then named `token_id:N`, so that both are kept."""
    logprobs: dict[str, float] = {}
    for token_id, token in _by_rank(candidates):
        text = token.decoded_token
        logprobs[f"token_id:{token_id}" if text is None or text in logprobs else text] = token.logprob
    return logprobs


def _by_rank(candidates: dict[int, Logprob]) -> list[tuple[int, Logprob]]:
    return sorted(candidates.items(), key=lambda candidate: candidate[1].rank)
