"""Answers requests for chat completions and text completions."""

import asyncio
import functools
import logging
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from jaxspec import checks
from jaxspec.async_stream import AsyncStream
from jaxspec.engine.results import NOT_FINITE
from jaxspec.frontend import Frontend
from jaxspec.generation import Generation
from jaxspec.outputs import RequestOutput
from jaxspec.protocol.body import CHAT_URL, Style, read_requests, read_style
from jaxspec.protocol.fields import STRUCTURE_FIELDS, check_options_are_off
from jaxspec.protocol.request import Request
from jaxspec.protocol.response import ResponseWriter, sample_error
from jaxspec.server.bodies import error_content, json_response, read_body
from jaxspec.server.settings import Settings

logger = logging.getLogger("jaxspec")

# The engine's thread searches for stop strings after every token, so a huge list would slow down every client.
MAX_STOP_STRINGS, MAX_STOP_LENGTH = 64, 256
# These change nothing in a batch job. On a server, they would promise isolation from other clients or a place ahead.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {"cache_salt": (), "priority": (0,)}
QUICK_BODY_BYTES = 4096
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_DONE = b"data: [DONE]\n\n"


class Completions:
    """An ASGI application. A Starlette endpoint would not learn that its client has left until it responds."""

    def __init__(self, frontend: Frontend, settings: Settings) -> None:
        self._frontend, self._settings = frontend, settings
        self._sampling_defaults = frontend.sampling_defaults()
        self._num_open = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = HttpRequest(scope, receive)
        body = await read_body(http, self._settings)
        style = replace(read_style(body, is_chat=scope["path"] == CHAT_URL), reports_cache=True)
        with self._places(1):
            async with _until_client_leaves(receive):
                await self._answer(http, body, style, send)

    async def _answer(self, http: HttpRequest, body: dict[str, Any], style: Style, send: Send) -> None:
        prepare = functools.partial(self._prepare, body, style)
        generations = prepare() if _is_quick_to_prepare(http, body) else await asyncio.to_thread(prepare)
        model, name, created = self._settings.model_names[0], uuid.uuid4().hex, int(time.time())
        writer = ResponseWriter(style, lambda: self._frontend.tokenizer, name=name, model=model, created=created)
        stream = AsyncStream(self._frontend.engine)
        with self._places(sum(len(generation.requests) for generation in generations) - 1):
            if style.streams:
                await _send_events(stream, generations, writer, send)
                return
            with _as_engine_failure():
                outputs = await stream.finish(generations)
            response = await asyncio.to_thread(lambda: json_response(writer.whole(list(map(_checked, outputs)))))
        await response(http.scope, http.receive, send)

    def _prepare(self, body: dict[str, Any], style: Style) -> list[Generation]:
        """Tokenises and compiles grammars. Every mistake in a request is found here."""
        check_options_are_off(body, _UNSUPPORTED)
        # As in OpenAI's API, only the model's context limits a chat answer by default.
        defaults = ({"max_tokens": None} if style.is_chat else {}) | self._sampling_defaults
        requests = read_requests(body, style, defaults)
        self._check_limits(requests)
        for request in requests:
            request.template_options = {**self._settings.template_options, **request.template_options}
        return [request.prepare(self._frontend, streams=style.streams) for request in requests]

    def _check_limits(self, requests: list[Request]) -> None:
        params, most = requests[0].params, self._settings.max_open_requests
        if len(requests) * checks.integer("n", params.n, 1, self._settings.max_n) > most:
            raise ValueError(f"{len(requests)} prompts with n={params.n} exceed the limit of {most} samples")
        if any(len(stop) > MAX_STOP_LENGTH for stop in checks.items("stop", params.stop, "strings", MAX_STOP_STRINGS)):
            raise ValueError(f"each entry of stop may have at most {MAX_STOP_LENGTH} characters")

    @contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if self._num_open + count > (most := self._settings.max_open_requests):
            raise HTTPException(429, f"the server has reached its limit of {most} open requests", {"retry-after": "1"})
        self._num_open += count
        try:
            yield
        finally:
            self._num_open -= count


def _is_quick_to_prepare(http: HttpRequest, body: dict[str, Any]) -> bool:
    """Whether it is one sample of a short text, with no grammar or image. That takes about a millisecond.

    On a thread, each request of a burst would wait for the event loop twice, and the device would be idle meanwhile.
    """
    messages = body["messages"] if isinstance(body.get("messages"), list) else []
    texts = [isinstance(message, dict) and message.get("content") for message in messages] or [body.get("prompt")]
    is_plain = all(isinstance(text, str) for text in texts) and not any(map(body.get, ("tools", *STRUCTURE_FIELDS)))
    is_short = 0 < int(http.headers.get("content-length", 0)) <= QUICK_BODY_BYTES
    return is_plain and is_short and body.get("n") in (None, 1)


@asynccontextmanager
async def _until_client_leaves(receive: Receive) -> AsyncIterator[None]:
    """Once the body has been read, the only message left to receive is that the connection has ended."""

    async def watch() -> None:
        await receive()
        deadline.reschedule(0)

    watching = asyncio.create_task(watch())
    try:
        async with asyncio.timeout(None) as deadline:
            yield
    except TimeoutError:
        if not deadline.expired():
            raise
    finally:
        watching.cancel()


async def _send_events(stream: AsyncStream, generations: list[Generation], writer: ResponseWriter, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    n = len(generations[0].requests)
    try:
        with _as_engine_failure():
            async with aclosing(stream.read(generations)) as batches:
                async for batch in batches:
                    chunks = (chunk for i, output in batch for chunk in writer.chunks(i * n, _checked(output)))
                    await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
        last = writer.last_chunks()
    except HTTPException as error:  # The status has been sent, so the error becomes an event.
        last = [error_content(error)]
    await send({"type": "http.response.body", "body": _events(last) + _DONE})


def _events(chunks: Iterable[dict[str, Any]]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks])


def _checked(output: RequestOutput) -> RequestOutput:
    if (reason := sample_error(output)) is not None:
        raise HTTPException(500 if reason == NOT_FINITE else 400, reason)
    return output


@contextmanager
def _as_engine_failure() -> Iterator[None]:
    """The request has been checked by now, so even a ValueError is not the client's fault."""
    try:
        yield
    except HTTPException:
        raise
    except Exception as error:
        logger.exception("the engine failed a request")
        raise HTTPException(500, f"the engine failed: {error}") from error
