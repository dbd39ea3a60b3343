"""Per-request options, with vLLM's names and meanings."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from jaxspec import checks, vllm_options
from jaxspec.structured_outputs import StructuredOutputsParams, read_structured_outputs

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

# These limits exist because arrays on the device have fixed widths.
MAX_LOGPROBS = 20
MAX_STOP_TOKEN_IDS = 128
MAX_LISTED_TOKENS = 1024  # Applies to logit_bias and to allowed_token_ids separately.
MAX_BAD_WORDS, MAX_BAD_WORD_TOKENS = 64, 16

MAX_SAMPLES = 16384
GREEDY_BELOW = 1e-5


class RequestOutputKind(enum.Enum):
    """What each output of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0  # Everything so far.
    DELTA = 1  # Only what is new.
    FINAL_ONLY = 2  # There is one output, at the end.


@checks.named_options(lambda options: {**vllm_options.SAMPLING, "best_of": (options.get("n", 1),)})
@dataclass(kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. `docs/api.md` describes each field."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    min_tokens: int = 0
    max_tokens: int | None = 16
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    prediction: str | None = None
    structured_outputs: StructuredOutputsParams | None = None
    bad_words: Sequence[str] | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        for flag in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens", "detokenize"):
            setattr(self, flag, checks.boolean(flag, getattr(self, flag)))
        for count in ("logprobs", "prompt_logprobs"):
            setattr(self, count, _check_num_logprobs(count, getattr(self, count)))
        if self.prediction is not None:
            checks.text("prediction", self.prediction)
        if not isinstance(self.output_kind, RequestOutputKind):
            checks.refuse("output_kind", "a RequestOutputKind", self.output_kind)
        self._check_randomness()
        self._check_adjustments()
        self._check_stops()
        self.structured_outputs = read_structured_outputs(self.structured_outputs)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    def clone(self) -> Self:
        """Returns an independent copy. The fields are checked again, because the caller may have changed them."""
        return type(self)(**vars(self))  # This also refuses an attribute with a misspelt name.

    def _check_randomness(self) -> None:
        self.n = checks.integer("n", self.n, 1, MAX_SAMPLES)
        self.temperature = checks.number("temperature", self.temperature, 0, 2)
        self.top_k = checks.integer("top_k", self.top_k, -1)
        self.top_p = checks.number("top_p", self.top_p, 0, 1, exclude_low=True)
        self.min_p = checks.number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            self.seed = None if checks.integer("seed", self.seed) == -1 else int(self.seed)
        if self.is_greedy and self.n > 1:
            checks.refuse("n", "1 when temperature is 0", self.n)

    def _check_adjustments(self) -> None:
        self.presence_penalty = checks.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = checks.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = checks.number("repetition_penalty", self.repetition_penalty, 1e-20, 1e20)
        if self.allowed_token_ids is not None:
            allowed = checks.token_ids("allowed_token_ids", self.allowed_token_ids, most=MAX_LISTED_TOKENS)
            self.allowed_token_ids = allowed or checks.refuse("allowed_token_ids", "None or not empty", allowed)
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                checks.refuse("logit_bias", "a dict from token id to bias", self.logit_bias)
            ids = checks.token_ids("logit_bias", map(_token_id_from_key, self.logit_bias), most=MAX_LISTED_TOKENS)
            self.logit_bias = dict(zip(ids, map(_check_bias, self.logit_bias.values()), strict=True))
        words = checks.items("bad_words", () if self.bad_words is None else self.bad_words, "strings", MAX_BAD_WORDS)
        self.bad_words = [checks.text("each entry of bad_words", word) for word in words]
        if not all(word.strip() for word in self.bad_words):
            checks.refuse("bad_words", "free of blank strings", self.bad_words)

    def _check_stops(self) -> None:
        if self.max_tokens is not None:
            self.max_tokens = checks.integer("max_tokens", self.max_tokens, 1)
        self.min_tokens = checks.integer("min_tokens", self.min_tokens, 0, self.max_tokens or math.inf)
        stop_ids = () if self.stop_token_ids is None else self.stop_token_ids
        self.stop_token_ids = checks.token_ids("stop_token_ids", stop_ids, most=MAX_STOP_TOKEN_IDS)
        stops = () if self.stop is None else [self.stop] if isinstance(self.stop, str) else self.stop
        self.stop = [checks.text("each entry of stop", stop) for stop in checks.items("stop", stops, "strings")]
        if "" in self.stop:
            checks.refuse("stop", "free of empty strings", self.stop)
        if self.stop and not self.detokenize:
            checks.refuse("detokenize", "True when there are stop strings", self.detokenize)


def _check_num_logprobs(field: str, value: Any) -> int | None:
    if isinstance(checks.plain(value), bool):  # vLLM reads True as 1.
        return 1 if value else None
    return None if value is None else checks.integer(field, value, 0, MAX_LOGPROBS)


def _token_id_from_key(key: Any) -> Any:
    """Accepts a token id written as a string, because the keys of a JSON object are always strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _check_bias(bias: Any) -> float:
    bans = isinstance(checks.plain(bias), float) and bias == -math.inf
    return -math.inf if bans else checks.number("each bias in logit_bias", bias, -1e30, 1e30)
