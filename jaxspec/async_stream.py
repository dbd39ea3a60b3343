"""Carries the engine's updates to coroutines."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Sequence

from jaxspec.engine.request import Request, Update, merge_updates
from jaxspec.engine.thread import Engine
from jaxspec.generation import Generation
from jaxspec.outputs import RequestOutput


class AsyncStream:
    """Runs some generations for one reader. Updates that it has yet to read are joined into one."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._owners: dict[Request, int] = {}  # The index of each request's generation.
        self._inbox: deque[Update | BaseException] = deque()
        self._event_loop, self._has_items = asyncio.get_running_loop(), asyncio.Event()
        self._was_aborted = False

    async def read(self, generations: Sequence[Generation]) -> AsyncGenerator[list[tuple[int, RequestOutput]], None]:
        """Yields what is new, with the index of its generation. Closing or cancelling it aborts the requests."""
        async with contextlib.aclosing(self._updates(generations)) as batches:
            async for updates in batches:
                owners = (self._owners[update.request] for update in updates)
                yield [(i, generations[i].apply(update)) for i, update in zip(owners, updates, strict=True)]

    async def finish(self, generations: Sequence[Generation]) -> list[RequestOutput]:
        """Returns the outputs of generations that do not stream. Cancelling it aborts the requests."""
        async with contextlib.aclosing(self._updates(generations)) as batches:
            updates = [update async for batch in batches for update in batch]

        def build_outputs() -> list[RequestOutput]:
            for update in updates:
                generations[self._owners[update.request]].apply(update)
            return [generation.output() for generation in generations]

        return await asyncio.to_thread(build_outputs)  # A long output with logprobs would hold up other streams.

    def abort(self) -> None:
        """Ends the requests with a last update, also if they are submitted later."""
        self._was_aborted = True
        self._engine.end(self._owners)

    async def _updates(self, generations: Sequence[Generation]) -> AsyncGenerator[list[Update], None]:
        """Yields one update for each request that has produced something."""
        self._owners = {request: i for i, generation in enumerate(generations) for request in generation.requests}
        num_unfinished = len(self._owners)
        for request in self._owners:
            request.takes_turns = request.is_interactive = True
        try:
            self._engine.submit(self._owners, self._put)
            if self._was_aborted:
                self.abort()
            while num_unfinished:
                while not self._inbox:
                    self._has_items.clear()
                    await self._has_items.wait()
                updates = self._take()
                num_unfinished -= sum(update.finish_reason is not None for update in updates)
                yield updates
        finally:
            if num_unfinished:
                self._engine.abort(self._owners)

    def _put(self, item: Update | BaseException) -> None:
        """Runs on the engine's thread."""
        self._inbox.append(item)
        with contextlib.suppress(RuntimeError):  # The event loop has been closed.
            self._event_loop.call_soon_threadsafe(self._has_items.set)

    def _take(self) -> list[Update]:
        by_request: dict[Request, list[Update]] = {}
        for _ in range(len(self._inbox)):
            if isinstance(item := self._inbox.popleft(), BaseException):
                raise item
            by_request.setdefault(item.request, []).append(item)
        return list(map(merge_updates, by_request.values()))
