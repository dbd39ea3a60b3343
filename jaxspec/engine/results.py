"""Copies a step's results into its requests, and updates the counters."""

import ctypes
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxspec.engine.device.transfer import StepOutput
from jaxspec.engine.request import Request, Round, Scores
from jaxspec.engine.scheduling.batches import Decode, Lease, Prefill
from jaxspec.engine.scheduling.scheduler import Scheduler
from jaxspec.engine.timings import Timings
from jaxspec.outputs import FinishReason, SpeculativeMetrics
from jaxspec.sampling.logprobs import Logprobs
from jaxspec.sampling.rows import NO_TOKEN
from jaxspec.step.state import Finish

NOT_FINITE = "the model's logits were not finite"
ENDINGS: dict[int, tuple[FinishReason | None, str | None]] = {
    Finish.NOT_YET: (None, None),
    Finish.STOP: ("stop", None),
    Finish.LENGTH: ("length", None),
    Finish.NOT_FINITE: ("error", NOT_FINITE),
    Finish.NO_TOKEN_ALLOWED: ("error", "the grammar allows none of the model's tokens after this text"),
}

# Python walks its whole heap whenever the objects that it tracks have grown by a quarter, and the device idles for the
# tenths of a second that this takes. A token's logprobs cannot form a cycle, so they need no tracking.
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


@dataclass
class Counters:
    """Totals since the engine started. Only the engine's thread writes them, and any thread may read them."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    decoding_steps: int = 0  # A launch of several rounds counts once for each.
    rounds_with_drafts: int = 0  # Both `rounds_with_*` counters exclude each request's last round.
    rounds_with_accepted: int = 0
    speculation: SpeculativeMetrics = field(default_factory=SpeculativeMetrics)
    timings: Timings = field(default_factory=Timings)

    @property
    def rounds(self) -> int:
        return self.speculation.num_spec_steps

    @property
    def accepted_drafts(self) -> int:
        return self.speculation.num_accepted_draft_tokens


class Results:
    """One step's results on the host. The constructor waits for the step to finish."""

    def __init__(self, output: StepOutput, scheduler: Scheduler, counters: Counters) -> None:
        self.output, self.scheduler, self.counters = output, scheduler, counters
        tokens, drafts, finish, self.sources = output.tokens.to_host()
        self.tokens, self.drafts, self.finish = _without_padding(tokens), _without_padding(drafts), finish.tolist()
        self.accepted: list[int] = []  # The number of accepted drafts for each row that has not finished.
        self.to_report: dict[Request, None] = {}  # The requests whose callers are due an update, each once.
        self._logprobs: Logprobs | None = None
        self._received_at = time.perf_counter()

    def deliver_prefill(self, batch: Prefill) -> None:
        limits, first_token = self.scheduler.limits, 0
        self.counters.decoding_steps += bool(batch.decoding)
        self._deliver_round(batch.decoding, depth=0, max_depth=None, first_row=0)
        for row, chunk in enumerate(batch.chunks, len(batch.decoding)):
            request = chunk.lease.request
            if chunk.lease.active and not request.finished:
                if request.lacks_prompt_logprobs:
                    self._take_prompt_logprobs(request, chunk.end, offset=first_token - chunk.start)
                if chunk.ends_prompt:
                    if len(request.tokens) == request.prompt_length:
                        self.counters.prompt_tokens += request.prompt_length
                        self.counters.cached_tokens += request.num_cached_tokens or 0
                    self._extend(request, row)
                self.scheduler.confirm_prefill(chunk)
            first_token += limits.segments_for(chunk.end - chunk.start) * limits.segment_width

    def deliver_decode(self, batch: Decode, max_depth: int | None) -> None:
        """`max_depth` is None for an engine without a drafter, which has no rounds to count."""
        self.counters.decoding_steps += batch.rounds
        for first_row in range(0, len(self.tokens), len(self.tokens) // batch.rounds):
            self._deliver_round(batch.leases, batch.depth, max_depth, first_row)

    def _deliver_round(self, leases: Sequence[Lease], depth: int, max_depth: int | None, first_row: int) -> None:
        for row, lease in enumerate(leases, first_row):
            request, drafts = lease.request, self.drafts[row]
            if lease.active and not request.finished:
                accepted = self._extend(request, row) - 1
                if max_depth is not None and accepted >= 0:
                    # A correct draft that ends the request counts as the target's token. Later drafts are not counted.
                    ends_on_draft = request.finished and drafts[accepted : accepted + 1] == request.tokens[-1:]
                    drafted = accepted if ends_on_draft else len(drafts)
                    for metrics in (request.speculation, self.counters.speculation):
                        _count_round(metrics, max_depth, drafted, accepted)
                    if request.rounds is not None:
                        sources = None if self.sources is None else self.sources[row, :drafted].tolist()
                        request.rounds.append(Round(drafted, accepted, sources))
                if not request.finished:
                    self.accepted.append(accepted)
                    self.counters.rounds_with_accepted += accepted > 0
                    self.counters.rounds_with_drafts += bool(drafts)
                self.scheduler.confirm_decode(lease, depth, drafted=bool(drafts))

    def _extend(self, request: Request, row: int) -> int:
        tokens = self.tokens[row]
        kept = request.extend(tokens, *ENDINGS[self.finish[row]])
        self.counters.generated_tokens += kept
        self.counters.timings.record_tokens(request, self._received_at)
        if (count := request.params.logprobs) is not None:
            self._logprobs = self._logprobs or self.output.logprobs.to_host()
            for i in range(kept):
                scores = _scores(request, self._logprobs, (row, i), tokens[i], count)
                request.logprobs.append(scores)
                request.chosen_logprobs.append(scores[tokens[i]].logprob)
        if request.finished or (request.streams and kept):
            self.to_report[request] = None
        return kept

    def _take_prompt_logprobs(self, request: Request, end: int, offset: int) -> None:
        assert self.output.prompt_logprobs is not None
        logprobs, width = self.output.prompt_logprobs.to_host(), self.scheduler.limits.segment_width
        for position in range(len(request.prompt_logprobs), min(end, request.prompt_length - 1)):
            index, token = divmod(position + offset, width), request.tokens[position + 1]
            request.prompt_logprobs.append(
                _scores(request, logprobs, index, token, request.params.prompt_logprobs or 0)
            )


def _without_padding(tokens: np.ndarray) -> list[list[int]]:
    return [row[: row.index(NO_TOKEN)] if NO_TOKEN in row else row for row in tokens.tolist()]


def _count_round(metrics: SpeculativeMetrics, max_depth: int, drafted: int, accepted: int) -> None:
    if not metrics.acceptance_histogram:
        metrics.acceptance_histogram = [0] * (max_depth + 1)
    metrics.acceptance_histogram[accepted] += 1
    metrics.num_draft_tokens += max(drafted, accepted)  # Synthetic acceptance can accept more than was drafted.


def _scores(request: Request, logprobs: Logprobs, index: tuple[int, int], token: int, count: int) -> Scores:
    """Returns the entry of the chosen token, followed by those of the `count` most likely allowed tokens."""
    scores = {token: request.scored(token, logprobs.chosen.item(*index), logprobs.rank.item(*index))}
    if count:
        top = zip(logprobs.top_ids[index][:count].tolist(), logprobs.top[index][:count].tolist(), strict=True)
        for rank, (other, logprob) in enumerate(top, 1):
            if logprob > -np.inf:
                scores[other] = request.scored(other, logprob, rank)
    for each in (*scores.values(), scores):
        _untrack(each)
    return scores
