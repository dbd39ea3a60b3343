"""One prompt's `n` requests, and their results in the form that users see."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from jaxspec.engine.request import Request, Scores
from jaxspec.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, SpeculativeMetrics
from jaxspec.text.detokenizer import decode_completion
from jaxspec.text.tokenizer import Tokenizer


@dataclass(eq=False)
class Generation:
    request_id: str
    prompt: str | None
    requests: list[Request]
    tokenizer: Tokenizer | None  # None if no text is wanted
    _streamed: dict[int, "_Progress"] = field(default_factory=dict)

    @property
    def finished(self) -> bool:
        return all(request.finished for request in self.requests)

    def output(self) -> RequestOutput:
        completions = [self._completion(index, _Progress()) for index in range(len(self.requests))]
        return self._request_output(completions, with_prompt_logprobs=True)

    def news(self) -> list[RequestOutput]:
        """What has happened since the last call: an output for each sample that has news."""
        outputs = []
        for index, request in enumerate(self.requests):
            progress = self._streamed.get(index, _Progress())
            if not progress.finished and (request.finished or _num_output_tokens(request) > progress.tokens):
                # Prompt logprobs come once, with the first news of the sample that computes them.
                with_prompt_logprobs = index == 0 and index not in self._streamed
                completion = self._completion(index, progress)
                self._streamed[index] = progress.after(completion)
                output = self._request_output([completion], with_prompt_logprobs)
                all_told = sum(progress.finished for progress in self._streamed.values()) == len(self.requests)
                outputs.append(replace(output, finished=all_told))
        return outputs

    def _request_output(self, completions: list[CompletionOutput], with_prompt_logprobs: bool) -> RequestOutput:
        first = self.requests[0]
        wants_logprobs = with_prompt_logprobs and first.wants_prompt_logprobs
        histograms = zip_longest(*(request.speculation.acceptance_histogram for request in self.requests), fillvalue=0)
        num_draft_tokens = sum(request.speculation.num_draft_tokens for request in self.requests)
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=first.tokens[: first.prompt_length],
            prompt_logprobs=[None, *self._logprobs(first.prompt_logprobs)] if wants_logprobs else None,
            outputs=completions,
            finished=self.finished,
            metrics=RequestMetrics(SpeculativeMetrics(num_draft_tokens, [sum(rounds) for rounds in histograms])),
            num_cached_tokens=first.num_cached_tokens or 0,
        )

    def _completion(self, index: int, since: "_Progress") -> CompletionOutput:
        request = self.requests[index]
        token_ids = request.tokens[request.prompt_length + since.tokens :]
        logprobs = cumulative = None
        if request.params.logprobs is not None:
            logprobs = self._logprobs(request.logprobs[since.tokens :])
            cumulative = sum((at[token].logprob for at, token in zip(logprobs, token_ids, strict=True)), since.logprob)
        text = self._text(request)[since.characters :]
        return CompletionOutput(
            index, text, token_ids, cumulative, logprobs, request.finish_reason, request.stop_reason
        )

    def _text(self, request: Request) -> str:
        if self.tokenizer is None:
            return ""
        if request.detokenizer is not None:
            return request.detokenizer.text
        end = -1 if request.hides_stop_id(request.finish_reason == "stop") else None
        prompt, output = request.tokens[: request.prompt_length], request.tokens[request.prompt_length : end]
        return decode_completion(self.tokenizer, prompt, output, skip_special_tokens=request.params.skip_special_tokens)

    def _logprobs(self, positions: Iterable[Scores]) -> list[dict[int, Logprob]]:
        def decoded(token: int) -> str | None:
            return None if self.tokenizer is None else self.tokenizer.decode([token])

        return [{token: Logprob(*score, decoded(token)) for token, score in scores.items()} for scores in positions]


@dataclass(frozen=True)
class _Progress:
    """How much of a sample a stream has handed out."""

    tokens: int = 0
    characters: int = 0
    logprob: float = 0.0
    finished: bool = False

    def after(self, news: CompletionOutput) -> "_Progress":
        tokens, characters = self.tokens + len(news.token_ids), self.characters + len(news.text)
        return _Progress(tokens, characters, news.cumulative_logprob or 0.0, news.finished())


def _num_output_tokens(request: Request) -> int:
    return len(request.tokens) - request.prompt_length
