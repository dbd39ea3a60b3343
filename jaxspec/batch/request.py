"""What a row asks of the model, checked as far as it can be without the model."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from jaxspec import checks
from jaxspec.batch.rows import SAMPLING_FIELDS, Row
from jaxspec.outputs import RequestOutput
from jaxspec.sampling_params import SamplingParams

Record = dict[str, Any]

# Arguments of the chat call itself, which a row must not reach.
_NOT_TEMPLATE_VARIABLES = {"self", "messages", "conversation", "params", "streams", "chat_template"}


@dataclass
class Request:
    prompt: Any  # as `LLM.generate` takes it; None for a conversation
    messages: list[Any] | None
    template_options: dict[str, Any]
    params: SamplingParams


class Dialect(Protocol):
    """A way to spell requests and their results."""

    id_field: str

    def request(self, row: Row) -> Request: ...
    def success(self, row: Row, output: RequestOutput) -> Record: ...
    def failure(self, row: Row, message: str) -> Record: ...


@dataclass(frozen=True)
class Defaults:
    """What the command line says for rows that do not say it themselves."""

    sampling: Mapping[str, Any]
    seed: int | None = None
    chat: bool = False  # send a plain prompt as a user's message

    def request(self, fields: Mapping[str, Any], row_number: int) -> Request:
        """`fields` holds one kind of prompt, and options. A null is the same as a missing field."""
        options = {name: value for name, value in fields.items() if value is not None}
        text, messages, ids = (options.pop(name, None) for name in ("prompt", "messages", "prompt_token_ids"))
        if [text, messages, ids].count(None) != 2:
            raise ValueError("the row must have exactly one of prompt, messages and prompt_token_ids")
        template_options = _template_options(options.pop("chat_template_kwargs", {}))

        checks.known_names("a request", options, SAMPLING_FIELDS)
        params = SamplingParams(**{**self.sampling, **options})
        if params.seed is None and self.seed is not None:
            params.seed = row_seed(self.seed, row_number)

        if ids is not None:
            ids = checks.token_ids("prompt_token_ids", ids) or checks.refuse("prompt_token_ids", "one or more ids", ids)
            return Request({"prompt_token_ids": ids}, None, {}, params)
        if messages is not None:
            if not (isinstance(messages, list) and messages and all(isinstance(turn, dict) for turn in messages)):
                checks.refuse("messages", "a list of one or more objects with role and content", messages)
            return Request(None, messages, template_options, params)
        if not checks.text("prompt", text).strip():
            raise ValueError("the prompt is empty")
        if self.chat:
            return Request(None, [{"role": "user", "content": text}], template_options, params)
        return Request(text, None, {}, params)


def _template_options(options: Any) -> dict[str, Any]:
    if not isinstance(options, dict):
        checks.refuse("chat_template_kwargs", "an object", options)
    if taken := options.keys() & _NOT_TEMPLATE_VARIABLES:
        raise ValueError(f"chat_template_kwargs cannot set {min(taken)!r}")
    return options


def row_seed(job_seed: int, row_key: int | str) -> int:
    """Hashed, so that jobs with nearby seeds share no noise. Resumed jobs rely on this never changing."""
    return int.from_bytes(hashlib.sha256(f"{job_seed}/{row_key}".encode()).digest()[:8]) >> 1


def usage(output: RequestOutput) -> Record:
    prompt, completion = len(output.prompt_token_ids), sum(len(sample.token_ids) for sample in output.outputs)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def passed_through(row: Row, *, used: Collection[str], reserved: Collection[str]) -> Record:
    """The row's other fields. One that is named like a part of the result gets the prefix `input_`."""
    others = {name: value for name, value in row.fields.items() if name not in used}
    return {free_name(name, row.fields) if name in reserved else name: value for name, value in others.items()}


def free_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
