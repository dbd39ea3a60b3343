"""How the supported families mark up their replies, for checkpoints that have no `response_template` of their own.

The anchor in the prompt chooses the template, and not the architecture: a fine-tuned model often has another family's
chat format. The first template also serves a prompt that has none of the anchors.
"""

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
