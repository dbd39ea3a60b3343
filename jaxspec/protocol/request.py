"""One prompt with its options, read from the fields of a JSON object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from jaxspec import checks
from jaxspec.protocol.fields import PROMPT_FIELDS, SAMPLING_FIELDS
from jaxspec.protocol.structured_fields import with_structured_outputs
from jaxspec.replies.tools import ToolUse, read_tool_use
from jaxspec.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxspec.frontend import Frontend, Generation
    from jaxspec.text.tokenizer import Tokenizer


@dataclass
class Request:
    prompt: Any  # A prompt as `LLM.generate` takes it, or None for a conversation.
    messages: list[Any] | None
    template_options: dict[str, Any]
    params: SamplingParams
    tool_use: ToolUse | None = None

    def prepare(self, frontend: "Frontend", *, streams: bool = False) -> "Generation":
        if self.messages is None:
            return frontend.prepare(self.prompt, self.params, streams=streams)
        self.check_template_uses_tools(frontend.tokenizer)
        return frontend.prepare_chat(self.messages, self.params, self.template_options, self.tool_use, streams=streams)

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


def read_request(fields: Mapping[str, Any], sampling_defaults: Mapping[str, Any], *, as_chat: bool = False) -> Request:
    """A null is the same as a missing field. With `as_chat`, a text prompt becomes a user's message."""
    options = {name: value for name, value in fields.items() if value is not None}
    text, messages, ids = (options.pop(name, None) for name in PROMPT_FIELDS)
    if [text, messages, ids].count(None) != 2:
        raise ValueError("a request must have exactly one of prompt, messages and prompt_token_ids")
    if isinstance(text, list):
        prompts = split_prompts(text)
        if len(prompts) > 1:
            raise ValueError(f"prompt holds {len(prompts)} prompts; give each a row of its own")
        text, ids = (prompts[0], None) if isinstance(prompts[0], str) else (None, prompts[0])
    template_options = _template_options(options.pop("chat_template_kwargs", {}), options.pop("tools", None))
    tool_use = read_tool_use(
        template_options.get("tools"),
        options.pop("tool_choice", None) or None,
        options.pop("parallel_tool_calls", None),
    )
    if template_options and messages is None and (ids is not None or not as_chat):
        name = "tools" if "tools" in template_options else "chat_template_kwargs"
        raise ValueError(f"only a chat template can use {name}; give messages, or in a batch job a prompt with --chat")
    params = SamplingParams(**{**sampling_defaults, **_sampling_options(options)})

    if ids is not None:
        ids = checks.token_ids("prompt_token_ids", ids) or checks.refuse("prompt_token_ids", "one or more ids", ids)
        return Request({"prompt_token_ids": ids}, None, {}, params)
    if messages is not None:
        if not (isinstance(messages, list) and messages and all(isinstance(turn, dict) for turn in messages)):
            checks.refuse("messages", "a list of one or more objects with role and content", messages)
        return Request(None, messages, template_options, params, tool_use)
    if as_chat:
        return Request(
            None, [{"role": "user", "content": checks.text("prompt", text)}], template_options, params, tool_use
        )
    return Request(checks.text("prompt", text), None, {}, params)


def split_prompts(prompt: Any) -> list[Any]:
    """Returns each prompt of the field `prompt`, which is a string, a list of ids, or a list of either."""
    if not isinstance(prompt, list) or (prompt and isinstance(prompt[0], int)):
        return [prompt]
    if not prompt or not all(isinstance(item, str | list) for item in prompt):
        checks.refuse("prompt", "a string or a list of token ids, or a list of either", prompt)
    return prompt


def _template_options(variables: Any, tools: Any) -> dict[str, Any]:
    if not isinstance(variables, dict):
        checks.refuse("chat_template_kwargs", "an object", variables)
    if "chat_template" in variables:  # A template is a program or a file's path, and a request may choose neither.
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
