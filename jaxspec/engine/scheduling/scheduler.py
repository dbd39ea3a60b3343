"""Plans each step: which requests run, in which slots and on which pages.

Results arrive a few steps late, so it plans from upper bounds on the lengths. The device runs steps in the order of
their launch. A released slot or page can therefore go to another request at once: any step still in flight for the
previous request runs before the new request's first step.
"""

from collections import deque
from collections.abc import Callable, Hashable

from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.batches import Chunk, Decode, Lease, PageEntry, Prefill, pack
from jaxspec.engine.scheduling.grammar_pool import GrammarPool
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.engine.scheduling.pages import PagePool, hash_pages

# Takes the number of ready rows, their longest context, and the most drafts that any of them has room for.
# Returns the depth, and how many of the rows to run.
ChooseDepth = Callable[[int, int, int], tuple[int, int]]


class Scheduler:
    def __init__(self, limits: Limits, drafter: DrafterNeeds, choose_depth: ChooseDepth, caches_prefixes: bool) -> None:
        self.limits, self.drafter = limits, drafter
        self.choose_depth, self.caches_prefixes = choose_depth, caches_prefixes
        self.pool = PagePool(limits.num_pages)
        self.grammars = GrammarPool()
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Lease] = {}  # oldest first
        self.free_slots = list(range(limits.num_slots))
        self.num_preemptions = 0
        self._unsent_pages: dict[tuple[int, int], int] = {}  # by slot and column, so that the latest entry wins

    def schedule(self) -> Prefill | Decode | None:
        """The next step, or None if there is nothing to do until a result arrives."""
        return self._schedule_prefill() or self._schedule_decode()

    def confirm_prefill(self, chunk: Chunk) -> None:
        """Records a finished step. Call this, or `confirm_decode`, after the request has received the step's tokens."""
        lease = chunk.lease
        lease.least_pending -= chunk.ends_prompt
        lease.most_pending -= chunk.ends_prompt
        lease.drafter_confirmed = chunk.end
        # A NaN can spread to earlier positions of its segment. If a segment can span two pages, publish nothing until
        # the prompt's logits have proved finite.
        can_publish = chunk.ends_prompt or self.limits.page_size % self.limits.segment_width == 0
        self._publish_and_release(lease, written=chunk.end if can_publish else 0)

    def confirm_decode(self, lease: Lease, depth: int, drafted: bool) -> None:
        length = len(lease.request.tokens)
        lease.least_pending -= 1
        lease.most_pending -= 1 + depth
        if drafted or self.drafter.observes_every_step:
            lease.drafter_confirmed = length - 2
        self._publish_and_release(lease, written=length - 1)

    def release(self, request: Request) -> None:
        """Frees what the request holds. If it is still waiting, it is dropped when it reaches the front."""
        if lease := self.running.pop(request, None):
            lease.active = False
            self.pool.release(reversed(lease.pages))  # so that the end of a prefix is evicted before its beginning
            self.free_slots.append(lease.slot)
            if request.grammar is not None:
                self.grammars.release(request.grammar)

    def _schedule_prefill(self) -> Prefill | None:
        unfilled = [lease for lease in self.running.values() if lease.prefilled < lease.prefill_end]
        admitted = []
        # A prefill reads all the weights however few requests it serves, so wait until several slots are free.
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
        return Prefill(admitted, chunks, self._take_unsent_pages(), self.grammars.take_unsent(), self.grammars.in_use)

    def _admit_next(self) -> Lease | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or not self.free_slots:
            return None
        request = self.waiting[0]
        length = len(request.tokens)
        # Skip the drafter if fewer than three tokens remain. The first and last are never drafted.
        feeds_drafter = self.drafter.has_cache and request.max_length - length >= 3
        cached = self._cached_pages(request, feeds_drafter)
        needed = self.limits.pages_for(length) - sum(not self.pool.is_free(page) for page in cached)
        # Leave a spare page for each running request. Otherwise this request would soon be preempted again.
        if needed + len(self.running) > self.pool.num_free:
            return None
        grammar_block = 0 if request.grammar is None else self.grammars.acquire(request.grammar)
        if grammar_block is None:
            return None

        hit = len(cached) * self.limits.page_size
        lease = Lease(request, self.free_slots.pop(), length, hit, feeds_drafter, drafter_confirmed=hit)
        lease.grammar_block = grammar_block
        for page in cached:
            self._add_page(lease, self.pool.share(page))
        lease.num_published = len(cached)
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
            lease.drafter_behind = lease.feeds_drafter and depth == 0 and not self.drafter.observes_every_step
            lease.least_pending += 1
            lease.most_pending += 1 + depth
        return Decode(leases, depth, context, catch_up, self._take_unsent_pages(), self.grammars.in_use)

    def _make_room(self, lease: Lease, positions: int) -> bool:
        """Reserves pages for the row, preempting the newest requests if it must. Returns whether the row can run."""
        while lease.active:
            if self._reserve(lease, positions):
                return True
            # If pages run out while the row has steps in flight, skip it. It may need fewer once they finish.
            if lease.least_pending:
                return False
            newest = next(reversed(self.running))
            self.release(newest)
            self.waiting.appendleft(newest)
            self.num_preemptions += 1
        return False

    def _reserve(self, lease: Lease, positions: int) -> bool:
        while len(lease.pages) * self.limits.page_size < positions:
            if not self.pool.num_free:
                return False
            self._add_page(lease, self.pool.allocate())
        return True

    def _add_page(self, lease: Lease, page: int) -> None:
        self._unsent_pages[lease.slot, len(lease.pages)] = page
        lease.pages.append(page)

    def _take_unsent_pages(self) -> list[PageEntry]:
        unsent, self._unsent_pages = self._unsent_pages, {}
        return [PageEntry(slot, column, page) for (slot, column), page in unsent.items()]

    def _publish_and_release(self, lease: Lease, written: int) -> None:
        """Adds the full pages among the first `written` positions to the prefix cache, and frees a finished request."""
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
        """The pages of the longest cached prefix. It excludes the last token, whose logits must be computed."""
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
        """Covers everything that the page's content depends on, and whether it holds the drafter's data too."""
        hash_pages(request.tokens, self.limits.page_size, request.page_hashes)
        reads_next = with_drafter and self.drafter.reads_next_token
        following = request.tokens[(index + 1) * self.limits.page_size] if reads_next else None
        return request.page_hashes[index], with_drafter, following
