"""The results of generation. Their names and meanings follow vLLM."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, Literal

# "error" means that the model's logits were not finite, or that its grammar allowed no token. `stop_reason` says which.
FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class SpeculativeMetrics:
    """Counts of verification rounds. The token that prefill gives, and tokens cut off by a stop, are left out."""

    num_draft_tokens: int = 0
    acceptance_histogram: list[int] = field(default_factory=list)  # Entry i counts the rounds that accepted i drafts.

    @property
    def num_spec_steps(self) -> int:
        return sum(self.acceptance_histogram)

    @property
    def num_accepted_draft_tokens(self) -> int:
        return sum(accepted * rounds for accepted, rounds in enumerate(self.acceptance_histogram))

    @property
    def mean_acceptance_length(self) -> float:
        """The mean number of tokens per step, which counts the accepted drafts and the target's own token."""
        return 1 + self.num_accepted_draft_tokens / max(1, self.num_spec_steps)

    @property
    def draft_acceptance_rate(self) -> float:
        return self.num_accepted_draft_tokens / max(1, self.num_draft_tokens)


def sum_metrics(parts: list[SpeculativeMetrics]) -> SpeculativeMetrics:
    columns = zip_longest(*(part.acceptance_histogram for part in parts), fillvalue=0)
    return SpeculativeMetrics(sum(part.num_draft_tokens for part in parts), list(map(sum, columns)))


@dataclass
class RequestMetrics:
    speculative_decoding: SpeculativeMetrics  # Summed over the request's `n` samples.


@dataclass
class ToolCall:
    """A call, or in a stream a piece of one. Only the first piece has the id and the name."""

    index: int  # Its place among the calls of the reply.
    id: str | None
    name: str | None
    arguments: str  # JSON text.


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: FinishReason | None
    stop_reason: int | str | None
    # The parts of `text`, for a conversation or a structured output. Otherwise `content` is None.
    content: str | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None

    def as_message(self) -> dict[str, Any]:
        """Returns a whole reply in OpenAI's form, which can be appended to the conversation."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text if self.content is None else self.content}
        if self.reasoning:  # Clients and templates use either name.
            message |= {"reasoning": self.reasoning, "reasoning_content": self.reasoning}
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    metrics: RequestMetrics
    num_cached_tokens: int


@dataclass(frozen=True)
class Counter:
    """An entry of `LLM.get_metrics()`."""

    name: str
    value: int
    labels: dict[str, str] = field(default_factory=dict, hash=False)  # These tell apart the entries with one name.


@dataclass(frozen=True)
class Vector:
    """An entry of `LLM.get_metrics()` with a value per draft position."""

    name: str
    values: list[int]


@dataclass(frozen=True)
class Gauge:
    """An entry of `LLM.get_metrics()` that describes the present, and so can fall."""

    name: str
    value: float


@dataclass(frozen=True)
class Histogram:
    """An entry of `LLM.get_metrics()`. Each bucket counts the values up to its bound, and the last bound is "+Inf"."""

    name: str
    count: int
    sum: float
    buckets: dict[str, int]


Metric = Counter | Vector | Gauge | Histogram
