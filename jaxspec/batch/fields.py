"""The field names that have a meaning in a row, including the options that jaxspec does not support."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxspec import vllm_options
from jaxspec.sampling_params import SamplingParams

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
SAMPLING_FIELDS = tuple(option.name for option in dataclasses.fields(SamplingParams))
OPTION_FIELDS = (*SAMPLING_FIELDS, "max_completion_tokens", "chat_template_kwargs")
GUIDED_FIELDS = ("guided_json", "guided_regex", "guided_choice")  # vLLM's older names.
STRUCTURE_FIELDS = ("structured_outputs", "response_format", *GUIDED_FIELDS)
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")
INTEGER_FIELDS = (
    *("n", "top_k", "seed", "min_tokens", "max_tokens", "max_completion_tokens"),
    *("logprobs", "prompt_logprobs"),
)
# These options change what the model is given, and not how its answer is sampled. Only the first two are supported.
PROMPT_OPTIONS = (
    *("chat_template_kwargs", "tools"),
    *("add_generation_prompt", "add_special_tokens", "chat_template", "continue_final_message", "documents"),
    *("functions", "multi_modal_data", "prompt_embeds", "reasoning_effort", "suffix", "truncate_prompt_tokens"),
)

# These options of other programs would change the result. Each is listed with its "off" values.
# A null, an empty string, an empty list and an empty object count as off, except as in `_ON_WHEN_EMPTY`.
UNSUPPORTED_OPTIONS: dict[str, tuple[Any, ...]] = {
    # OpenAI's requests.
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": (),
    "reasoning_effort": (),
    "suffix": (),
    "top_logprobs": (0,),
    "web_search_options": (),
    # vLLM's requests and prompts.
    **vllm_options.SAMPLING,
    "add_generation_prompt": (True,),
    "chat_template": (),
    "continue_final_message": (False,),
    "extra_body": (),
    "guided_grammar": (),
    "guided_whitespace_pattern": (),
    "lora_request": (),
    "multi_modal_data": (),
    "prompt_embeds": (),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "sampling_params": (),
    "structural_tag": (),
    "vllm_xargs": (),
    # transformers' `generate`, and APIs modelled on it.
    "do_sample": (True,),
    "max_new_tokens": (),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "stop_sequences": (),
    "typical_p": (1,),
}
_ON_WHEN_EMPTY = ("web_search_options",)  # An empty object means "search with the default settings".
# These names are also common for columns of data. A string is no valid value for any of them but `suffix`.
DATA_WHEN_TEXT = ("documents", "echo", "functions", "suffix", "tools")


def check_options_are_off(fields: Mapping[str, Any], options: Mapping[str, tuple[Any, ...]]) -> None:
    """Raises ValueError if a field is one of the unsupported `options` and is not turned off."""
    for name, value in fields.items():
        if name not in options or (name == "best_of" and value == fields.get("n")):
            continue
        empty_values: tuple[Any, ...] = (None, "", []) if name in _ON_WHEN_EMPTY else (None, "", [], {})
        if value not in (*empty_values, *options[name]):
            allowed = "".join(f" or {off_value!r}" for off_value in options[name])
            raise ValueError(
                f"jaxspec does not support {name!r}, so {name} must be left out{allowed}, not {reprlib.repr(value)}"
            )
