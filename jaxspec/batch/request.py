"""The request that a row makes, and the code that both dialects use to build it and to write its result."""

import hashlib
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from jaxspec import checks
from jaxspec.batch.fields import SAMPLING_FIELDS
from jaxspec.batch.source import Row
from jaxspec.batch.structured_fields import check_schemas_are_text, with_structured_outputs
from jaxspec.outputs import RequestOutput
from jaxspec.replies.tools import ToolUse, read_tool_use
from jaxspec.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxspec.text.tokenizer import Tokenizer

Record = dict[str, Any]
TokenBytes = Callable[[int], bytes]  # Returns the UTF-8 bytes of a token id.

DEFAULT_MAX_TOKENS = 256


@dataclass
class Request:
    prompt: Any  # A prompt as `LLM.generate` takes it, or None for a conversation.
    messages: list[Any] | None
    template_options: dict[str, Any]
    params: SamplingParams
    tool_use: ToolUse | None = None

    def check_template_uses_tools(self, tokenizer: "Tokenizer") -> None:
        """Raises ValueError if the request has tools and the chat template leaves them out of the prompt."""
        if not self.template_options.get("tools"):
            return
        prompt = tokenizer.render_chat(self.messages, self.template_options)
        try:
            prompt_without_tools = tokenizer.render_chat(self.messages, self.template_options | {"tools": None})
        except ValueError:  # A template that fails without tools does use them.
            return
        if prompt == prompt_without_tools:
            raise ValueError("the model's chat template ignores tools, so the model would not see them")


class Dialect(Protocol):
    """A layout of input rows and their results: jaxspec's plain one, or OpenAI's."""

    id_field: str

    def request(self, row: Row) -> Request: ...
    def success(self, row: Row, output: RequestOutput, token_bytes: TokenBytes) -> Record: ...
    def failure(self, row: Row, message: str) -> Record: ...


@dataclass(frozen=True)
class Defaults:
    """The command line's options, which apply to rows that do not set their own."""

    sampling: Mapping[str, Any]
    seed: int | None = None
    chat: bool = False  # Whether to send a plain prompt through the chat template, as a user's message.

    def request(self, fields: Mapping[str, Any], row: Row, max_tokens: int | None = DEFAULT_MAX_TOKENS) -> Request:
        """Builds the request from a row's prompt and options. A null is the same as a missing field.

        `max_tokens` applies if neither the row nor the command line sets a limit.
        """
        options = {name: value for name, value in fields.items() if value is not None}
        text, messages, ids = (options.pop(name, None) for name in ("prompt", "messages", "prompt_token_ids"))
        if [text, messages, ids].count(None) != 2:
            raise ValueError("the row must have exactly one of prompt, messages and prompt_token_ids")
        if isinstance(text, list):
            text, ids = _read_prompt_list(text)
        template_options = _template_options(options.pop("chat_template_kwargs", {}), options.pop("tools", None))
        tool_use = read_tool_use(
            template_options.get("tools"),
            options.pop("tool_choice", None) or None,
            options.pop("parallel_tool_calls", None),
        )
        if row.is_columnar:
            check_schemas_are_text(options, tool_use)
        if template_options and messages is None and (ids is not None or not self.chat):
            name = "tools" if "tools" in template_options else "chat_template_kwargs"
            raise ValueError(f"only a chat template can use {name}; give the row messages, or a prompt with --chat")

        params = SamplingParams(**{"max_tokens": max_tokens, **self.sampling, **_sampling_options(options)})
        if params.seed is None and self.seed is not None:
            params.seed = row_seed(self.seed, row.number)

        if ids is not None:
            ids = checks.token_ids("prompt_token_ids", ids) or checks.refuse("prompt_token_ids", "one or more ids", ids)
            return Request({"prompt_token_ids": ids}, None, {}, params)
        if messages is not None:
            if not (isinstance(messages, list) and messages and all(isinstance(turn, dict) for turn in messages)):
                checks.refuse("messages", "a list of one or more objects with role and content", messages)
            return Request(None, messages, template_options, params, tool_use)
        if not checks.text("prompt", text).strip():
            raise ValueError("the prompt is empty")
        if self.chat:
            return Request(None, [{"role": "user", "content": text}], template_options, params, tool_use)
        return Request(text, None, {}, params)


def _read_prompt_list(items: list[Any]) -> tuple[Any, Any]:
    """Returns the text and the token ids, one of them None, of a list of ids or a list that holds one prompt."""
    if not items or not isinstance(items[0], int | str | list):
        checks.refuse("prompt", "a string or a list of token ids", items)
    if isinstance(items[0], int):
        return None, items
    if len(items) > 1:
        raise ValueError(f"prompt holds {len(items)} prompts; give each a row of its own")
    return (items[0], None) if isinstance(items[0], str) else (None, items[0])


def _template_options(variables: Any, tools: Any) -> dict[str, Any]:
    if not isinstance(variables, dict):
        checks.refuse("chat_template_kwargs", "an object", variables)
    if "chat_template" in variables:  # A template is a program or a file's path, and a row of data may choose neither.
        raise ValueError("chat_template_kwargs cannot set 'chat_template'")
    return {**variables, "tools": tools} if tools else variables


def _sampling_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options as `SamplingParams` takes them, translating those that are in OpenAI's form."""
    options = with_structured_outputs(options)
    if "max_completion_tokens" in options:
        options["max_tokens"] = checks.integer("max_completion_tokens", options.pop("max_completion_tokens"), 1)
    if options.get("logprobs") is False:
        options["logprobs"] = None
    if isinstance(prediction := options.get("prediction"), dict):
        content = prediction.get("content")
        if isinstance(content, list) and all(isinstance(part, dict) for part in content):
            content = "".join(checks.text("each part of prediction.content", part.get("text")) for part in content)
        options["prediction"] = checks.text("prediction.content", content)
    checks.known_names("a request", options, SAMPLING_FIELDS)
    return options


def row_seed(job_seed: int, row_key: int | str) -> int:
    """Returns a row's seed. It is a hash, so that jobs with nearby seeds do not share row seeds.

    The formula must not change, or a job resumed by a later release would give other text.
    """
    return int.from_bytes(hashlib.sha256(f"{job_seed}/{row_key}".encode()).digest()[:8]) >> 1


def usage(output: RequestOutput) -> Record:
    prompt, completion = len(output.prompt_token_ids), sum(len(sample.token_ids) for sample in output.outputs)
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def copied_fields(row: Row, *, used: Collection[str], reserved: Collection[str]) -> Record:
    """Returns the fields to copy into the result. One whose name the result also uses gets the prefix `input_`."""
    others = {name: value for name, value in row.fields.items() if name not in used}
    return {unused_name(name, row.fields) if name in reserved else name: value for name, value in others.items()}


def unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"input_{name}"
    return name
