"""Who runs next, in which slot and on which pages. Plain Python, planned from bounds on the lengths.

The device runs steps in the order of their launch. So a slot or page may be handed on as soon as the host is done
with its owner: whatever is still in flight for that owner happens before the next one's first step.
"""

from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from jaxspec.engine.batches import Chunk, Decode, Lease, Prefill, pack
from jaxspec.engine.limits import Limits
from jaxspec.engine.pages import PagePool, hash_pages
from jaxspec.engine.request import Request

# From the number of rows, their context and the most drafts that any can use, to the depth and the rows to run.
ChooseDepth = Callable[[int, int, int], tuple[int, int]]


@dataclass(frozen=True)
class DrafterNeeds:
    has_cache: bool = False
    observes: bool = False  # it is fed at depth 0 too, so it never has to catch up
    looks_ahead: bool = False  # its cache at a position depends on the token after it


class Scheduler:
    def __init__(self, limits: Limits, drafter: DrafterNeeds, choose_depth: ChooseDepth, caches_prefixes: bool) -> None:
        self.limits, self.drafter = limits, drafter
        self.choose_depth, self.caches_prefixes = choose_depth, caches_prefixes
        self.pool = PagePool(limits.num_pages)
        self.page_table = np.zeros((limits.num_slots, limits.pages_for(limits.max_model_len)), np.int32)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Lease] = {}  # oldest first
        self.free_slots = list(range(limits.num_slots))
        self.num_preemptions = 0

    def schedule(self) -> Prefill | Decode | None:
        """The next step, or None if there is nothing to do until a result arrives."""
        return self._schedule_prefill() or self._schedule_decode()

    def confirm_prefill(self, chunk: Chunk) -> None:
        """Call it once the request has taken the step's tokens; likewise `confirm_decode`."""
        lease = chunk.lease
        lease.least_pending -= chunk.ends_prompt
        lease.most_pending -= chunk.ends_prompt
        lease.drafter_confirmed = chunk.end
        # A NaN spoils its whole segment. If segments straddle pages, only finite logits show that a page is clean.
        is_clean = chunk.ends_prompt or self.limits.page_size % self.limits.segment_width == 0
        self._settle(lease, written=chunk.end if is_clean else 0)

    def confirm_decode(self, lease: Lease, depth: int, drafted: bool) -> None:
        length = len(lease.request.tokens)
        lease.least_pending -= 1
        lease.most_pending -= 1 + depth
        if drafted or self.drafter.observes:
            lease.drafter_confirmed = length - 2
        self._settle(lease, written=length - 1)

    def release(self, request: Request) -> None:
        """Frees what the request holds. One that has finished while waiting is dropped when its turn comes."""
        if lease := self.running.pop(request, None):
            lease.active = False
            self.pool.release(reversed(lease.pages))  # the end of a prefix is evicted before its beginning
            self.free_slots.append(lease.slot)

    def _schedule_prefill(self) -> Prefill | None:
        unfilled = [lease for lease in self.running.values() if lease.prefilled < lease.prefill_end]
        admitted = []
        # Prefill costs a pass over the weights however few it serves, so wait for a group of slots to come free.
        if unfilled or len(self.free_slots) >= min(len(self.waiting), self.limits.num_slots // 16):
            tokens = sum(lease.prefill_end - lease.prefilled for lease in unfilled)
            while tokens < self.limits.max_prefill_tokens and (lease := self._admit_next()):
                admitted.append(lease)
                tokens += lease.prefill_end - lease.prefilled
        wanted = [Chunk(lease, lease.prefilled, lease.prefill_end) for lease in unfilled + admitted]
        if not wanted:
            return None
        chunks = next(pack(wanted, self.limits))
        for chunk in chunks:
            chunk.lease.prefilled = chunk.end
            chunk.lease.least_pending += chunk.ends_prompt
            chunk.lease.most_pending += chunk.ends_prompt
        return Prefill(admitted, chunks)

    def _admit_next(self) -> Lease | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or not self.free_slots:
            return None
        request = self.waiting[0]
        length = len(request.tokens)
        # Prefill gives the first token and the target the last, so drafts need room for three.
        feeds_drafter = self.drafter.has_cache and request.max_length - length >= 3
        cached = self._cached_pages(request, feeds_drafter)
        needed = self.limits.pages_for(length) - sum(not self.pool.is_free(page) for page in cached)
        if needed + len(self.running) > self.pool.num_free:  # a spare page each, or admitting would soon preempt
            return None

        hit = len(cached) * self.limits.page_size
        lease = Lease(request, self.free_slots.pop(), length, hit, feeds_drafter, drafter_confirmed=hit)
        lease.pages, lease.num_published = [self.pool.share(page) for page in cached], len(cached)
        self.page_table[lease.slot, : len(cached)] = cached
        self._reserve(lease, length)
        self.running[self.waiting.popleft()] = lease
        if request.num_cached_tokens is None:
            request.num_cached_tokens = hit
        return lease

    def _schedule_decode(self) -> Prefill | Decode | None:
        ready = [lease for lease in self.running.values() if lease.room > 0]
        if not ready:
            return None
        bounds = [lease.length_bound for lease in ready]
        depth, num_rows = self.choose_depth(len(ready), max(bounds), max(lease.room for lease in ready) - 1)
        leases, context = [], 0
        for lease, bound in zip(ready[:num_rows], bounds, strict=False):
            positions = min(bound + depth, lease.request.max_length - 1)  # the final token is never fed
            if self._make_room(lease, positions):
                leases.append(lease)
                context = max(context, positions)
        if not leases:
            return None if any(lease.least_pending for lease in self.running.values()) else self.schedule()

        catch_up = []
        for lease in leases:
            if lease.drafter_behind and depth > 0:
                catch_up.append(Chunk(lease, lease.drafter_confirmed, lease.length_bound - 1))
            lease.drafter_behind = lease.feeds_drafter and depth == 0 and not self.drafter.observes
            lease.least_pending += 1
            lease.most_pending += 1 + depth
        return Decode(leases, depth, context, catch_up)

    def _make_room(self, lease: Lease, positions: int) -> bool:
        """Preempts the youngest requests for a length that is confirmed. For a mere bound, the row sits a step out."""
        while lease.active:
            if self._reserve(lease, positions):
                return True
            if lease.least_pending:
                return False
            youngest = next(reversed(self.running))
            self.release(youngest)
            self.waiting.appendleft(youngest)
            self.num_preemptions += 1
        return False

    def _reserve(self, lease: Lease, positions: int) -> bool:
        while len(lease.pages) * self.limits.page_size < positions:
            if not self.pool.num_free:
                return False
            self.page_table[lease.slot, len(lease.pages)] = page = self.pool.allocate()
            lease.pages.append(page)
        return True

    def _settle(self, lease: Lease, written: int) -> None:
        request = lease.request
        if self.caches_prefixes and request.finish_reason != "error":
            if lease.feeds_drafter:  # a drafter may write the last two positions again in its next round
                written = min(written, lease.drafter_confirmed, len(request.tokens) - 2)
            while lease.num_published < written // self.limits.page_size:
                key = self._page_key(request, lease.num_published, lease.feeds_drafter)
                self.pool.publish(key, lease.pages[lease.num_published])
                lease.num_published += 1
        if request.finished:
            self.release(request)

    def _cached_pages(self, request: Request, feeds_drafter: bool) -> list[int]:
        """The longest cached prefix that leaves the last token to compute, since its logits are needed."""
        pages: list[int] = []
        if self.caches_prefixes and not request.lacks_prompt_logprobs:
            for index in range((len(request.tokens) - 1) // self.limits.page_size):
                page = self.pool.find(self._page_key(request, index, with_drafter=True))
                if page is None and not feeds_drafter:
                    page = self.pool.find(self._page_key(request, index, with_drafter=False))
                if page is None:
                    break
                pages.append(page)
        return pages

    def _page_key(self, request: Request, index: int, with_drafter: bool) -> Hashable:
        hash_pages(request.tokens, self.limits.page_size, request.page_hashes)
        looks_ahead = with_drafter and self.drafter.looks_ahead
        following = request.tokens[(index + 1) * self.limits.page_size] if looks_ahead else None
        return request.page_hashes[index], with_drafter, following
