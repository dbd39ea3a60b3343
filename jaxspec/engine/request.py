"""The host's record of one sample of one prompt, and the updates that callers receive about it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from jaxspec.grammar.tables import Grammar
from jaxspec.images.placed import PlacedImage
from jaxspec.outputs import FinishReason, Logprob, SpeculativeMetrics, sum_metrics
from jaxspec.sampling_params import SamplingParams
from jaxspec.text.detokenizer import Detokenizer

Scores = dict[int, Logprob]  # By token id.


class Round(NamedTuple):
    """One step of a request. It adds `accepted` drafts and then the target's own token."""

    drafted: int
    accepted: int
    sources: list[int] | None  # The `DraftSource` of each draft, if the drafter has several.


@dataclass(frozen=True)
class Update:
    """What a request has produced since its previous update. The engine keeps no reference to these values."""

    request: "Request"  # The receiver may read only the fields that never change.
    token_ids: list[int]
    text: str | None  # None if the request has no detokenizer.
    logprobs: list[Scores]
    chosen_logprobs: list[float]  # Of `token_ids`. Finding them in `logprobs` would delay the end of a large batch.
    prompt_logprobs: list[Scores]  # Only the first update has any.
    speculation: SpeculativeMetrics
    num_cached_tokens: int
    finish_reason: FinishReason | None
    stop_reason: int | str | None

    @property
    def ends_on_stop_string(self) -> bool:
        return self.finish_reason == "stop" and isinstance(self.stop_reason, str)

    @property
    def shown_ids(self) -> list[int]:
        """The tokens that the text is decoded from."""
        ends_on_stop_id = self.finish_reason == "stop" and not self.ends_on_stop_string
        return self.token_ids[:-1] if self.request.hides_stop_id(ends_on_stop_id) else self.token_ids


def merge_updates(updates: list[Update]) -> Update:
    """Joins consecutive updates of one request."""
    first, last = updates[0], updates[-1]
    if first is last:
        return first
    return replace(
        last,
        token_ids=[token for update in updates for token in update.token_ids],
        text=None if last.text is None else "".join(update.text or "" for update in updates),
        logprobs=[scores for update in updates for scores in update.logprobs],
        chosen_logprobs=[logprob for update in updates for logprob in update.chosen_logprobs],
        prompt_logprobs=first.prompt_logprobs,
        speculation=sum_metrics([update.speculation for update in updates]),
    )


# Receives the updates of some requests, or the error that ended all of them. It runs on the engine's thread, so it
# must neither block nor raise.
Sink = Callable[[Update | BaseException], None]


@dataclass(eq=False)
class Request:
    """Once it is submitted, only the engine's thread may change it. Steps in flight are not reflected in it yet."""

    tokens: list[int]  # The prompt followed by the output.
    params: SamplingParams
    max_length: int  # Includes the prompt.
    noise_key: int = 0  # The 64-bit key of the sampling noise.
    stop_ids: frozenset[int] = frozenset()  # The user's stop ids, and the model's unless `ignore_eos` is set.
    prediction: list[int] = field(default_factory=list)
    early_banned_ids: frozenset[int] = frozenset()  # Banned until `min_tokens`: the stop ids and all end tokens.
    bad_words: list[list[int]] = field(default_factory=list)
    grammar: Grammar | None = None
    images: tuple[PlacedImage, ...] = ()
    synthetic_rates: tuple[float, ...] = ()
    wants_prompt_logprobs: bool = False
    detokenizer: Detokenizer | None = None  # Set only for a stream or a request with stop strings.
    token_text: Callable[[int], str] | None = None  # Gives logprobs their `decoded_token`, if text is wanted.
    prompt_id: object = field(default_factory=object)  # The samples of one prompt have the same.
    sample_group: int = 0  # Requests with the same, unless it is 0, may draft from each other's text.
    rounds: list[Round] | None = None  # If it is a list, it gets every round. Read it once the request has finished.
    system_length: int = 0  # How many tokens precede a chat's first user message, if the prefix cache needs to know.
    streams: bool = False  # Whether each step gives an update. Otherwise only the last one does.
    is_interactive: bool = False  # Whether someone probably waits for it, and will send another. See `StandIns`.
    takes_turns: bool = False  # Whether its stream may skip steps while many others run. See `Pacer`.

    prompt_length: int = field(init=False)
    finish_reason: FinishReason | None = None
    stop_reason: int | str | None = None
    logprobs: list[Scores] = field(default_factory=list)  # Since the last update.
    chosen_logprobs: list[float] = field(default_factory=list)  # Since the last update.
    prompt_logprobs: list[Scores] = field(default_factory=list)  # Starts at the prompt's second token.
    speculation: SpeculativeMetrics = field(default_factory=SpeculativeMetrics)  # Since the last update.
    num_cached_tokens: int | None = None  # Counted when the request is first admitted.
    page_hashes: list[bytes] = field(default_factory=list)
    submitted_at: float = 0.0  # This and the next four are times from `time.perf_counter`.
    admitted_at: float | None = None
    first_token_at: float | None = None
    last_token_at: float = 0.0
    next_turn_at: float = 0.0
    _num_reported: int = 0  # The number of output tokens in earlier updates.

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None

    @property
    def lacks_prompt_logprobs(self) -> bool:
        return self.wants_prompt_logprobs and len(self.prompt_logprobs) < self.prompt_length - 1

    def extend(self, tokens: list[int], finish_reason: FinishReason | None, error: str | None = None) -> int:
        """Appends a step's tokens up to the first stop string, and returns how many were kept.

        `finish_reason` is set if the device ended the request at the last of these tokens. `error` says why it failed.
        """
        ends_on_stop_id = finish_reason == "stop"
        if self.detokenizer is not None:
            for i, token in enumerate(tokens[:-1] if self.hides_stop_id(ends_on_stop_id) else tokens):
                past_minimum = len(self.tokens) + i >= self.prompt_length + self.params.min_tokens
                stop = self.detokenizer.push(token, check_stop=past_minimum)
                if stop is not None:
                    self.tokens += tokens[: i + 1]
                    self.finish("stop", stop)
                    return i + 1
        self.tokens += tokens
        if ends_on_stop_id:
            self.finish("stop", tokens[-1] if tokens[-1] in (self.params.stop_token_ids or ()) else None)
        elif finish_reason is not None:
            self.finish(finish_reason, error)
        return len(tokens)

    def scored(self, token: int, logprob: float, rank: int) -> Logprob:
        return Logprob(logprob, rank, None if self.token_text is None else self.token_text(token))

    def hides_stop_id(self, ends_on_stop_id: bool) -> bool:
        """As in vLLM, the token that stops a request stays among its ids but is left out of its text."""
        return ends_on_stop_id and not self.params.include_stop_str_in_output

    def finish(self, reason: FinishReason, detail: int | str | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, detail
        if self.detokenizer is not None:
            self.detokenizer.finish()

    def take_update(self) -> Update:
        """Returns what is new since the last update, at a cost that does not depend on the earlier output."""
        first = self._num_reported == 0
        update = Update(
            request=self,
            token_ids=self.tokens[self.prompt_length + self._num_reported :],
            text=None if self.detokenizer is None else self.detokenizer.take_text(),
            logprobs=self.logprobs,
            chosen_logprobs=self.chosen_logprobs,
            prompt_logprobs=list(self.prompt_logprobs) if first else [],
            speculation=self.speculation,
            num_cached_tokens=self.num_cached_tokens or 0,
            finish_reason=self.finish_reason,
            stop_reason=self.stop_reason,
        )
        self._num_reported += len(update.token_ids)
        self.logprobs, self.chosen_logprobs, self.speculation = [], [], SpeculativeMetrics()
        return update
