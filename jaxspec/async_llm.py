"""The interface for asyncio, with the methods of vLLM's `AsyncLLM`."""

import asyncio
import os
from collections.abc import AsyncGenerator, Collection, Iterable
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Self

from jaxspec import checks, vllm_options
from jaxspec.async_stream import AsyncStream
from jaxspec.config import EngineConfig
from jaxspec.engine.metrics import read_metrics
from jaxspec.engine_args import EngineArgs
from jaxspec.frontend import Frontend, Prompt
from jaxspec.outputs import CompletionOutput, Metric, RequestOutput
from jaxspec.sampling_params import RequestOutputKind, SamplingParams
from jaxspec.text.tokenizer import Tokenizer


class AsyncLLM:
    """It takes the options of `LLM`. Only building it and `shutdown` block the event loop."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineConfig.from_options(model=model, **options))
        self._streams: dict[str, AsyncStream] = {}  # By request id.

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self, prompt: Prompt, sampling_params: SamplingParams, request_id: str, **others: Any
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields outputs as `sampling_params.output_kind` says. Closing or cancelling it aborts the request."""
        checks.supported_options("generate", others, ("prompt", "sampling_params", "request_id"), vllm_options.GENERATE)
        if checks.text("request_id", request_id) in self._streams:
            raise ValueError(f"request_id {request_id!r} belongs to a request that has not finished")
        if not isinstance(sampling_params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", sampling_params)
        params = sampling_params.clone()
        streams = params.output_kind is not RequestOutputKind.FINAL_ONLY
        stream = self._streams[request_id] = AsyncStream(self._frontend.engine)
        try:
            # Tokenising a long prompt, or compiling a grammar, would hold up the event loop.
            generation = await asyncio.to_thread(self._frontend.prepare, prompt, params, streams=streams)
            generation.request_id, last = request_id, None
            if streams:
                async with aclosing(stream.read([generation])) as batches:
                    async for batch in batches:
                        is_cumulative = params.output_kind is RequestOutputKind.CUMULATIVE
                        last = _joined([last] if last and is_cumulative else [], [output for _, output in batch])
                        if not last.finished:
                            yield last
            else:
                (last,) = await stream.finish([generation])
        finally:
            del self._streams[request_id]
        assert last is not None
        yield last  # The id is free by now, since a caller may stop reading here and use it again.

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Each request gets a last output, with the finish reason "abort". An unknown id is ignored."""
        for name in [request_id] if isinstance(request_id, str) else checks.items("request_id", request_id, "ids"):
            if stream := self._streams.get(name):
                stream.abort()

    async def check_health(self) -> None:
        """Raises if the engine has been shut down, or has failed for good."""
        self._frontend.engine.check_health()

    async def update_weights(self, weights: Any, *, drafter: bool = False) -> None:
        await asyncio.to_thread(self._frontend.control.update_weights, weights, drafter)

    async def reset_prefix_cache(self) -> bool:
        await asyncio.to_thread(self._frontend.control.reset_prefix_cache)
        return True

    async def sleep(self, level: int = 1, mode: str = "abort") -> None:
        await asyncio.to_thread(self._frontend.control.sleep, level, mode)

    async def wake_up(self, tags: Collection[str] | None = None) -> None:
        await asyncio.to_thread(self._frontend.control.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._frontend.control.is_sleeping

    def get_metrics(self) -> list[Metric]:
        return read_metrics(self._frontend.engine.loop)

    def get_tokenizer(self) -> Tokenizer:
        return self._frontend.tokenizer

    def shutdown(self) -> None:
        """Stops the engine and frees the device's memory. Requests that are still running raise a ValueError."""
        self._frontend.close()


def _joined(earlier: list[RequestOutput], new: list[RequestOutput]) -> RequestOutput:
    outputs = earlier + new
    samples: dict[int, CompletionOutput] = {}
    for piece in (piece for output in outputs for piece in output.outputs):
        samples[piece.index] = _continued(samples[piece.index], piece) if piece.index in samples else piece
    prompt_logprobs = next((output.prompt_logprobs for output in outputs if output.prompt_logprobs), None)
    return replace(outputs[-1], outputs=[samples[index] for index in sorted(samples)], prompt_logprobs=prompt_logprobs)


def _continued(start: CompletionOutput, piece: CompletionOutput) -> CompletionOutput:
    def join(name: str) -> Any:
        first, second = getattr(start, name), getattr(piece, name)
        return second if first is None else first if second is None else first + second

    return replace(piece, **{name: join(name) for name in ("text", "token_ids", "logprobs", "content", "reasoning")})
