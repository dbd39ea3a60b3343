"""How the supported families mark up their replies, for checkpoints that have no `response_template` of their own.

The anchor in the prompt chooses the template, and not the architecture: a fine-tuned model often has another family's
chat format. The first template also serves a prompt that has none of the anchors.
"""

from collections.abc import Iterable
from typing import Any

_THINKING = {"open": "<think>", "close": "</think>"}

# Qwen2.5, Qwen3, SmolLM and the Hermes fine-tunes.
_CHATML = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "reasoning_content": _THINKING,
        "tool_calls": {"open": "<tool_call>", "close": "</tool_call>", "content": "json", "repeats": True},
    },
}

# Qwen3.5 and its successors, and Qwen3-Coder. Only one line break is dropped at each end of a value, so code keeps its
# indentation.
_CHATML_WITH_TAGS = {
    "start_anchor": _CHATML["start_anchor"],
    "fields": {
        "reasoning_content": _THINKING,
        "tool_calls": {
            "open_pattern": r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
            "close_pattern": r"</function>\s*</tool_call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": {"name": "{name}", "arguments": "{content}"},
        },
    },
}

_LLAMA_3 = {
    "start_anchor": "<|start_header_id|>assistant<|end_header_id|>\n\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"(?:<\|python_tag\|>)?\s*(?=\{)",
            "content": "json",
            "transform": {"name": "{content.name}", "arguments": "{content.parameters}"},
        },
    },
}

_MISTRAL = {
    "start_anchor": ["[/INST]", "[/TOOL_RESULTS]"],
    "fields": {
        "tool_calls": {
            "open": "[TOOL_CALLS]",
            "content": "json",
            "transform_each": True,
            "transform": {"name": "{name}", "arguments": "{arguments}"},
        },
    },
}

_DEEPSEEK_R1_DISTILL = {
    "start_anchor": "<\N{FULLWIDTH VERTICAL LINE}Assistant\N{FULLWIDTH VERTICAL LINE}>",
    "fields": {"reasoning_content": _THINKING},
}

BUILT_IN: tuple[dict[str, Any], ...] = (_CHATML, _LLAMA_3, _MISTRAL, _DEEPSEEK_R1_DISTILL)


def built_in_for(chat_templates: Iterable[str]) -> tuple[dict[str, Any], ...]:
    """Both ChatML formats have one anchor. The checkpoint's chat template tells them apart, as no user writes that."""
    has_tags = any("<parameter=" in source for source in chat_templates)
    return (_CHATML_WITH_TAGS, *BUILT_IN[1:]) if has_tags else BUILT_IN
