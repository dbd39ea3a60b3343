"""Speculative decoding for LLMs in one jitted JAX step."""

import importlib
from typing import TYPE_CHECKING, Any, TypedDict

from jaxspec.engine_args import AsyncEngineArgs, EngineArgs
from jaxspec.outputs import CompletionOutput, Counter, Gauge, Histogram, Logprob, RequestOutput, ToolCall, Vector
from jaxspec.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from jaxspec.async_llm import AsyncLLM
    from jaxspec.llm import LLM

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "Counter",
    "EngineArgs",
    "Gauge",
    "Histogram",
    "Logprob",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TokensPrompt",
    "ToolCall",
    "Vector",
]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


def __getattr__(name: str) -> Any:
    # These are imported on first use, because they import JAX, which would add a second to `jaxspec --help`.
    if module := {"LLM": "jaxspec.llm", "AsyncLLM": "jaxspec.async_llm"}.get(name):
        return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'jaxspec' has no attribute {name!r}")
