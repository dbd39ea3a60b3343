"""Builds the outputs that users see from the engine's updates for one prompt."""

from collections.abc import Callable, Collection, Generator
from queue import SimpleQueue
from typing import Any, NoReturn, Self

from jaxspec.engine.request import Request, Update
from jaxspec.engine.thread import Engine
from jaxspec.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, SpeculativeMetrics, sum_metrics
from jaxspec.replies.parser import Reply, ReplyFormat, ReplyParser
from jaxspec.replies.reader import ReplyReader
from jaxspec.text.detokenizer import Detokenizer, decode_completion
from jaxspec.text.tokenizer import Tokenizer


class Generation:
    """One prompt and the requests for its `n` samples. It is used only on the caller's thread."""

    def __init__(
        self,
        request_id: str,
        prompt: str | None,
        requests: list[Request],
        tokenizer: Tokenizer | None,
        reply_format: ReplyFormat | None,
    ) -> None:
        self.request_id, self.prompt, self.requests = request_id, prompt, requests
        self._tokenizer = tokenizer  # None if no text is wanted.
        self._prompt_token_ids = list(requests[0].tokens)
        # A grammar has checked the output's bytes alone, so the prompt must not change how they are decoded.
        self._text_context = self._prompt_token_ids if requests[0].grammar is None else None
        self._reply_format = reply_format
        self._readers: dict[int, ReplyReader] = {}  # By sample index.
        self._indices = {request: index for index, request in enumerate(requests)}
        self._latest: dict[int, CompletionOutput] = {}  # By sample index.
        self._num_unfinished = len(requests)
        self._speculation = SpeculativeMetrics()
        self._num_cached_tokens = 0
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        for request in requests:
            request.prompt_id = requests[0].prompt_id
            request.token_text = None if tokenizer is None else tokenizer.token_text
            if tokenizer is not None and (request.streams or request.params.stop):
                request.detokenizer = self._new_detokenizer()

    @property
    def all_finished(self) -> bool:
        return self._num_unfinished == 0

    def interactive(self) -> Self:
        """Marks it as a turn of a conversation, which should not wait for the compiler."""
        for request in self.requests:
            request.is_interactive = True
        return self

    def apply(self, update: Update) -> RequestOutput:
        """Records an update, and returns an output that holds only what the update adds."""
        index, prompt_logprobs = self._indices[update.request], None
        if index == 0 and index not in self._latest:
            self._num_cached_tokens = update.num_cached_tokens
            if update.request.wants_prompt_logprobs:
                prompt_logprobs = self._prompt_logprobs = [None, *update.prompt_logprobs]
        self._num_unfinished -= update.finish_reason is not None
        self._speculation = sum_metrics([self._speculation, update.speculation])
        self._latest[index] = self._completion(index, update)
        return self._request_output([self._latest[index]], prompt_logprobs)

    def output(self) -> RequestOutput:
        """Returns the whole result of a finished generation that does not stream, and so had one update per sample."""
        return self._request_output([self._latest[index] for index in range(len(self.requests))], self._prompt_logprobs)

    def _request_output(
        self, completions: list[CompletionOutput], prompt_logprobs: list[dict[int, Logprob] | None] | None
    ) -> RequestOutput:
        return RequestOutput(
            request_id=self.request_id,
            prompt=self.prompt,
            prompt_token_ids=self._prompt_token_ids,
            prompt_logprobs=prompt_logprobs,
            outputs=completions,
            finished=self.all_finished,
            metrics=RequestMetrics(self._speculation),
            num_cached_tokens=self._num_cached_tokens,
        )

    def _completion(self, index: int, update: Update) -> CompletionOutput:
        logprobs = cumulative = None
        if update.request.params.logprobs is not None:
            logprobs = update.logprobs
            earlier = self._latest[index].cumulative_logprob if index in self._latest else None
            cumulative = sum(update.chosen_logprobs, earlier or 0.0)
        text = self._decode_whole(update) if update.text is None else update.text
        completion = CompletionOutput(
            index, text, update.token_ids, cumulative, logprobs, update.finish_reason, update.stop_reason
        )
        if self._tokenizer is not None and self._reply_format is not None:
            reply = self._read_reply(self._reply_format, index, update, text)
            completion.content, completion.tool_calls = reply.content, reply.tool_calls
            completion.reasoning = reply.reasoning or None
        return completion

    def _read_reply(self, form: ReplyFormat, index: int, update: Update, text: str) -> Reply:
        if form.reasoning is None and form.calls is None:
            return Reply("", text, [])
        if index not in self._readers:
            assert self._tokenizer is not None
            detokenizer = self._new_detokenizer(form.delimiter_ids(self._tokenizer.special_tokens))
            self._readers[index] = ReplyReader(detokenizer, ReplyParser(form, f"{self.prompt} {index}"))
        is_last = update.finish_reason is not None
        reader = self._readers.pop(index) if is_last else self._readers[index]
        return reader.read(update.shown_ids, is_last=is_last, ends_on_stop_string=update.ends_on_stop_string)

    def _new_detokenizer(self, never_skipped: Collection[int] = ()) -> Detokenizer:
        assert self._tokenizer is not None
        params = self.requests[0].params
        return Detokenizer(
            self._tokenizer,
            self._text_context,
            skip_special_tokens=params.skip_special_tokens,
            stop=params.stop or (),
            include_stop=params.include_stop_str_in_output,
            never_skipped=never_skipped,
        )

    def _decode_whole(self, update: Update) -> str:
        if self._tokenizer is None:
            return ""
        skip = update.request.params.skip_special_tokens
        return decode_completion(self._tokenizer, self._text_context, update.shown_ids, skip_special_tokens=skip)


class Stream(Generator[RequestOutput, None, None]):
    """Yields an output for each update of a generation, which starts at the first read.

    It is a class because Python cannot close a generator function while another thread waits inside it.
    """

    def __init__(self, engine: Engine, generation: Generation, on_output: Callable[[], None]) -> None:
        self._engine, self._generation, self._on_output = engine, generation, on_output
        self._updates: SimpleQueue[Update | BaseException | None] = SimpleQueue()  # None wakes a waiting reader.
        self._started = self._closed = False

    def send(self, value: None) -> RequestOutput:
        if self._closed or self._generation.all_finished:
            raise StopIteration
        try:
            if not self._started:
                self._started = True
                self._engine.submit(self._generation.requests, self._updates.put)
            update = self._updates.get()
            if update is None:
                raise StopIteration
            if isinstance(update, BaseException):
                raise update
            self._on_output()
            return self._generation.apply(update)
        except BaseException:
            self.close()
            raise

    def throw(self, error: Any, value: Any = None, traceback: Any = None, /) -> NoReturn:
        self.close()
        raise error if value is None else value

    def close(self) -> None:
        """Aborts the requests. Any thread may call this, and so may the garbage collector."""
        self._closed = True
        self._updates.put(None)
        if not self._generation.all_finished:
            self._engine.abort(self._generation.requests)

    __del__ = close
