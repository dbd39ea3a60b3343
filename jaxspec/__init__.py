"""Speculative decoding for LLMs in one jitted JAX step."""

from typing import TYPE_CHECKING, Any, TypedDict

from jaxspec.outputs import CompletionOutput, Counter, Logprob, RequestOutput, ToolCall, Vector
from jaxspec.sampling_params import SamplingParams, StructuredOutputsParams

if TYPE_CHECKING:
    from jaxspec.llm import LLM

__all__ = [
    "LLM",
    "CompletionOutput",
    "Counter",
    "Logprob",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TokensPrompt",
    "ToolCall",
    "Vector",
]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


def __getattr__(name: str) -> Any:
    # `LLM` is imported on first use, because it imports JAX, which would add a second to `jaxspec --help`.
    if name == "LLM":
        from jaxspec.llm import LLM

        return LLM
    raise AttributeError(f"module 'jaxspec' has no attribute {name!r}")
