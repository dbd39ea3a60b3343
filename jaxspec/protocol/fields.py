"""The field names that have a meaning in a request, including the options that jaxspec does not support."""

import dataclasses
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxspec import vllm_options
from jaxspec.sampling_params import SamplingParams

PROMPT_FIELDS = ("prompt", "messages", "prompt_token_ids")
SAMPLING_FIELDS = tuple(option.name for option in dataclasses.fields(SamplingParams) if option.name != "output_kind")
OPTION_FIELDS = (*SAMPLING_FIELDS, "max_completion_tokens", "chat_template_kwargs")
GUIDED_FIELDS = ("guided_json", "guided_regex", "guided_choice")  # vLLM's older names.
STRUCTURE_FIELDS = ("structured_outputs", "response_format", *GUIDED_FIELDS)
TOOL_FIELDS = ("tools", "tool_choice", "parallel_tool_calls")

# These options of other programs would change the result. Each is listed with its "off" values.
# A blank value counts as off too. `body.py` reads a few of them before it checks the rest.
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
# Here an empty object means "search with the default settings", and "any JSON".
_ON_WHEN_EMPTY = ("web_search_options", "guided_json")


def is_blank(name: str, value: Any) -> bool:
    """Whether the field counts as left out."""
    return value in (None, "", []) or (value == {} and name not in _ON_WHEN_EMPTY)


def check_options_are_off(fields: Mapping[str, Any], options: Mapping[str, tuple[Any, ...]]) -> None:
    """Raises ValueError if a field is one of the unsupported `options` and is not turned off."""
    for name, value in fields.items():
        if name not in options or (name == "best_of" and value == fields.get("n")):
            continue
        if not is_blank(name, value) and value not in options[name]:
            allowed = "".join(f" or {off_value!r}" for off_value in options[name])
            raise ValueError(
                f"jaxspec does not support {name!r}, so {name} must be left out{allowed}, not {reprlib.repr(value)}"
            )
