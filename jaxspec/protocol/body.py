"""Reads the body of a request for a chat completion or a text completion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxspec import checks
from jaxspec.protocol.fields import UNSUPPORTED_OPTIONS, check_options_are_off
from jaxspec.protocol.request import Request, read_request, split_prompts
from jaxspec.sampling_params import MAX_LOGPROBS

CHAT_URL = "/v1/chat/completions"
COMPLETIONS_URL = "/v1/completions"
MAX_PROMPTS = 1024

# These fields cannot change a result at any value, so they are accepted and ignored.
_WITHOUT_EFFECT = {
    *("user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    *("cache_salt", "priority", "request_id", "guided_decoding_backend"),
}
# These fields choose the model and the form of the response.
_RESPONSE_FIELDS = {"model", "stream", "stream_options", "return_token_ids", "return_tokens_as_token_ids"}
_TEMPLATE_FLAGS = ("add_generation_prompt", "continue_final_message")
# In a plain row, these names could be the user's own data. In a request's body they are always options.
_UNSUPPORTED = UNSUPPORTED_OPTIONS | {"documents": (), "modalities": (["text"],), "verbosity": ("medium",)}


@dataclass(frozen=True, kw_only=True)
class Style:
    """What a body asks of its response."""

    is_chat: bool
    streams: bool = False
    ends_with_usage: bool = False  # Whether a stream's last chunk holds the usage.
    repeats_usage: bool = False  # Whether every chunk of a stream does.
    echoes: bool = False  # Whether each choice starts with its prompt.
    only_echoes: bool = False  # `max_tokens` is 0. The engine generates one token, which is left out.
    num_alternatives: int = 0  # For each token of a chat's logprobs.
    names_tool: bool = False
    returns_token_ids: bool = False
    names_tokens_by_id: bool = False
    reports_cache: bool = False  # Whether the usage says how much of the prompt was cached, which varies between runs.


def read_style(body: Mapping[str, Any], *, is_chat: bool) -> Style:
    def flag(fields: Mapping[str, Any], name: str) -> bool:
        return fields.get(name) is not None and checks.boolean(name, fields[name])

    stream_options = body.get("stream_options") or {}
    if not isinstance(stream_options, Mapping):
        checks.refuse("stream_options", "an object", stream_options)
    # OpenAI's obfuscation only pads the chunks, and a client may turn it off.
    usage_flags = ("include_usage", "continuous_usage_stats")
    checks.supported_options("stream_options", stream_options, usage_flags, {"include_obfuscation": (False,)})
    echoes = not is_chat and flag(body, "echo")
    return Style(
        is_chat=is_chat,
        streams=flag(body, "stream"),
        ends_with_usage=flag(stream_options, "include_usage"),
        repeats_usage=flag(stream_options, "continuous_usage_stats"),
        echoes=echoes,
        only_echoes=echoes and body.get("max_tokens") == 0,
        num_alternatives=checks.integer("top_logprobs", body.get("top_logprobs") or 0, 0, MAX_LOGPROBS),
        names_tool=isinstance(body.get("tool_choice"), dict),
        returns_token_ids=flag(body, "return_token_ids"),
        names_tokens_by_id=flag(body, "return_tokens_as_token_ids"),
    )


def read_requests(
    body: Mapping[str, Any], style: Style, sampling_defaults: Mapping[str, Any], *, as_chat: bool = False
) -> list[Request]:
    """Returns a request for each prompt. A null is the same as a missing field."""
    ignored = _WITHOUT_EFFECT | _RESPONSE_FIELDS
    fields = {name: value for name, value in body.items() if name not in ignored and value is not None}
    (_translate_chat_fields if style.is_chat else _translate_text_fields)(fields, style)
    # vLLM adds special tokens to a text prompt by default. For a conversation, the template writes them.
    unsupported = _UNSUPPORTED | {"add_special_tokens": (not style.is_chat,)}
    check_options_are_off(fields, unsupported)
    fields = {name: value for name, value in fields.items() if name not in unsupported}
    if body.get("prompt_logprobs") is not None:
        raise ValueError("OpenAI's output format has no place for prompt_logprobs; use a text completion with echo")
    if (needed := "messages" if style.is_chat else "prompt") not in fields:
        raise ValueError(
            f"the body of a request to {CHAT_URL if style.is_chat else COMPLETIONS_URL} must have {needed}"
        )
    if style.is_chat:
        return [read_request(fields, sampling_defaults)]
    prompts = checks.items("prompt", split_prompts(fields["prompt"]), "prompts", MAX_PROMPTS)
    # The options are read once, since they may hold a large schema.
    first = read_request(fields | {"prompt": prompts[0]}, sampling_defaults, as_chat=as_chat)
    return [first, *(Request(prompt, None, {}, first.params) for prompt in prompts[1:])]


def _translate_chat_fields(fields: dict[str, Any], style: Style) -> None:
    fields.pop("top_logprobs", None)
    if checks.boolean("logprobs", fields.pop("logprobs", False)):
        fields["logprobs"] = style.num_alternatives
    elif style.num_alternatives:
        raise ValueError("top_logprobs needs logprobs to be true")
    if fields.get("tools"):  # Making the default explicit fails the request if the model's calls cannot be read.
        fields["tool_choice"] = fields.get("tool_choice") or "auto"
    flags = {name: checks.boolean(name, fields.pop(name)) for name in _TEMPLATE_FLAGS if name in fields}
    # Defaults are left out, because a training run stores a hash of its prompts' template options.
    changed = {name: value for name, value in flags.items() if (value,) != UNSUPPORTED_OPTIONS[name]}
    if changed and isinstance(variables := fields.get("chat_template_kwargs", {}), dict):
        fields["chat_template_kwargs"] = variables | changed


def _translate_text_fields(fields: dict[str, Any], style: Style) -> None:
    if style.echoes:
        del fields["echo"]
        fields["prompt_logprobs"] = fields.get("logprobs")
    if style.only_echoes:
        fields["max_tokens"] = 1
