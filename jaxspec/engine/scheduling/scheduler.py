"""Plans each step: which requests run, in which slots and on which pages.

Results arrive a few steps late, so it plans from upper bounds on the lengths. The device runs steps in the order of
their launch. A released slot or page can therefore go to another request at once: any step still in flight for the
previous request runs before the new request's first step.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterator

from jaxspec.drafters.needs import DrafterNeeds
from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.batches import Batch, Chunk, Decode, Lease, PageEntry, Prefill, SnapshotEntry, pack
from jaxspec.engine.scheduling.grammar_pool import GrammarPool
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.engine.scheduling.pages import PagePool, hash_pages
from jaxspec.engine.scheduling.snapshots import SnapshotPool, snapshot_positions
from jaxspec.engine.scheduling.turns import next_turn
from jaxspec.engine.scheduling.windows import WindowPages

# Takes the number of ready rows, their longest context, and the most drafts that any of them has room for.
# Returns the depth, and how many of the rows to run.
ChooseDepth = Callable[[int, int, int], tuple[int, int]]
# Takes a prefill pass. Returns the number of segments to cut it to, or None to leave it.
ChooseSegments = Callable[[list[Chunk]], int | None]


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        drafter: DrafterNeeds,
        choose_depth: ChooseDepth,
        caches_prefixes: bool,
        choose_segments: ChooseSegments = lambda _: None,
        may_mix: Callable[[], bool] = lambda: True,
    ) -> None:
        self.limits, self.drafter, self.may_mix = limits, drafter, may_mix
        self.choose_depth, self.choose_segments, self.caches_prefixes = choose_depth, choose_segments, caches_prefixes
        self.pool = PagePool(limits.num_pages)
        self.windows = WindowPages(limits)
        self.snapshots = SnapshotPool(limits.num_snapshots)
        self.grammars = GrammarPool()
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Lease] = {}  # oldest first
        self.free_slots = list(range(limits.num_slots))
        self.num_preemptions = 0
        self._unsent_pages: dict[tuple[int, int], int] = {}  # by slot and column, so that the latest entry wins
        self._unsent_leases: list[Lease] = []
        self._unsent_restores: list[SnapshotEntry] = []
        self._last_was_prefill = False
        self._steps_since_admission = 0

    def schedule(self) -> Prefill | Decode | None:
        """The next step, or None if there is nothing to do until a result arrives."""
        chunks, preemptions = self._admit(), self.num_preemptions
        turn = next_turn(
            chunks,
            self._ready() if chunks else [],
            self.limits,
            num_waiting=len(self.waiting),
            num_free_slots=len(self.free_slots),
            steps_since_admission=self._steps_since_admission,
            follows_prefill=self._last_was_prefill,
            may_mix=self.may_mix,
        )
        self._last_was_prefill = False
        self._steps_since_admission += 1
        decode = None if turn == "prefill" else self._schedule_decode()
        if decode and turn == "decode":
            return self._with_new_pages(decode)
        # If no row could decode, the prompts run alone, even on a decoding turn.
        if prefill := self._schedule_prefill(decode.leases if decode else []):
            self._last_was_prefill = not decode
            return self._with_new_pages(prefill)
        if decode:  # Its rows have preempted all the prompts that it was to be mixed with.
            return self._with_new_pages(decode)
        # The rows may have preempted themselves. With no step in flight, no result would prompt another attempt.
        is_idle = not any(lease.least_pending for lease in self.running.values())
        return self.schedule() if is_idle and self.num_preemptions > preemptions else None

    def repeat(self, batch: Decode, rounds: int) -> Decode:
        """Makes the step just scheduled run several rounds, if no other request would wait and every row has room."""
        tokens = (rounds - 1) * (batch.depth + 1)
        if self.waiting or len(batch.leases) < len(self.running):
            return batch
        for lease in batch.leases:
            end = lease.length_bound + tokens
            fits = end <= lease.request.max_length and self.windows.may_decode(lease, end - 1)
            if not fits or not self._reserve(lease, end - 1):
                return batch
        for lease in batch.leases:
            lease.least_pending += rounds - 1
            lease.most_pending += tokens
        return self._with_new_pages(batch._replace(rounds=rounds, context=batch.context + tokens))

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
            lease.drafter_confirmed = length - (depth + 1 if self.drafter.rereads_round else 2)
        self._publish_and_release(lease, written=length - 1)

    def release(self, request: Request) -> None:
        """Frees what the request holds. If it is still waiting, it is dropped when it reaches the front."""
        if lease := self.running.pop(request, None):
            lease.active = False
            self.pool.release(reversed(lease.pages))  # so that the end of a prefix is evicted before its beginning
            self.windows.release(lease)
            self.free_slots.append(lease.slot)
            if request.grammar is not None:
                self.grammars.release(request.grammar)
            if lease.prefilled < lease.prefill_end:  # Those that counted on its prefill must start again.
                unwritten = lease.pages[lease.prefilled // self.limits.page_size]
                for other in reversed([other for other in self._twins(lease.prompt_key) if unwritten in other.pages]):
                    self._requeue(other.request)

    def _requeue(self, request: Request) -> None:
        self.release(request)
        self.waiting.appendleft(request)

    def _admit(self) -> list[Chunk]:
        """Admits requests until the unfinished prompts fill a pass, and returns those.

        The device learns of the new requests with the next prefill.
        """
        chunks = self._unfinished_prompts()
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        while tokens < self.limits.max_prefill_tokens and (lease := self._admit_next()):
            self._unsent_leases.append(lease)
            self._steps_since_admission = 0
            chunks.append(self._next_chunk(lease))
            tokens += chunks[-1].end - chunks[-1].start
        return chunks

    def _unfinished_prompts(self) -> list[Chunk]:
        return [self._next_chunk(lease) for lease in self.running.values() if lease.prefilled < lease.prefill_end]

    def _schedule_prefill(self, decoding: list[Lease]) -> Prefill | None:
        if not (chunks := self._unfinished_prompts()):
            return None
        if decoding:
            chunks = next(pack(chunks, self.limits, self.limits.prompt_segments_beside(len(decoding))))
        else:
            chunks = next(pack(chunks, self.limits))
            if segments := self.choose_segments(chunks):
                chunks = next(pack(chunks, self.limits, segments))
        for chunk in chunks:
            chunk.lease.prefilled = chunk.end
            chunk.lease.least_pending += chunk.ends_prompt
            chunk.lease.most_pending += chunk.ends_prompt
        saves = [
            SnapshotEntry(lease.slot, self.snapshots.add(self._prefix(lease.request, end)))
            for lease, _, end in chunks
            if self._lacks_snapshot(lease, end)
        ]
        admitted, restores = [lease for lease in self._unsent_leases if lease.active], self._unsent_restores
        self._unsent_leases, self._unsent_restores = [], []
        new_grammars = self.grammars.take_unsent()
        return Prefill(admitted, chunks, new_grammars, self.grammars.in_use, restores, saves, decoding=decoding)

    def _next_chunk(self, lease: Lease) -> Chunk:
        """The rest of the prompt, or the part of it before the next snapshot."""
        pauses = (end for end in lease.snapshot_positions if end > lease.prefilled and self._lacks_snapshot(lease, end))
        return Chunk(lease, lease.prefilled, next(pauses, lease.prefill_end))

    def _admit_next(self) -> Lease | None:
        while self.waiting and self.waiting[0].finished:
            self.waiting.popleft()
        if not self.waiting or not self.free_slots or not self.windows.has_room(self.waiting[0]):
            return None
        request = self.waiting[0]
        length = len(request.tokens)
        # Skip the drafter if fewer than three tokens remain. The first and last are never drafted.
        feeds_drafter = self.drafter.has_cache and request.max_length - length >= 3
        published, prompt_key = self._cached_pages(request, feeds_drafter), self._prompt_key(request)
        twin = next((twin for twin in self._twins(prompt_key) if twin.feeds_drafter >= feeds_drafter), None)
        if twin is not None and self._is_worth_waiting_for(twin):
            return None
        found = max(published, self._pages_of_twin(request, twin), key=len)
        computed = len(found) if twin is None or found is published else twin.prefilled // self.limits.page_size
        with_window = self.windows.restorable(found, computed)
        cached = self._restorable(request, with_window)
        needed = self.limits.pages_for(length) - sum(not self.pool.is_free(page) for page in cached)
        # Leave a spare page for each running request. Otherwise this request would soon be preempted again.
        if needed + len(self.running) > self.pool.num_free:
            return None
        grammar_block = 0 if request.grammar is None else self.grammars.acquire(request.grammar)
        if grammar_block is None:
            return None

        hit = len(cached) * self.limits.page_size
        lease = Lease(request, self.free_slots.pop(), length, hit, feeds_drafter, drafter_confirmed=hit)
        lease.grammar_block, lease.prompt_key = grammar_block, prompt_key
        for page in cached:
            self._add_page(lease, self.pool.share(page))
        lease.num_published = min(len(cached), len(published))
        self.pool.withdraw(published[len(with_window) :])  # The pages that it computes again take their place.
        self._reserve(lease, length)
        self.windows.admit(lease)
        self.running[self.waiting.popleft()] = lease
        if self.limits.num_snapshots:
            shared_pages = max(len(found), self._pages_shared_with_next(request))
            lease.snapshot_positions = snapshot_positions(request, shared_pages * self.limits.page_size, self.limits)
            if hit:
                self._unsent_restores.append(SnapshotEntry(lease.slot, self.snapshots.use(self._prefix(request, hit))))
        if request.num_cached_tokens is None:
            request.num_cached_tokens = hit if self.caches_prefixes else 0
        return lease

    def _ready(self) -> list[Lease]:
        return [lease for lease in self.running.values() if lease.prefilled == lease.prefill_end and lease.room > 0]

    def _schedule_decode(self) -> Decode | None:
        ready = self._ready()
        if not ready:
            return None
        bounds = [lease.length_bound for lease in ready]
        depth, num_rows = self.choose_depth(len(ready), max(bounds), max(lease.room for lease in ready) - 1)
        rows = list(zip(ready, bounds, strict=True))
        if num_rows < len(rows):  # The rows take turns.
            rows.sort(key=lambda row: (row[0].least_pending, row[0].request.last_token_at))
        leases, context = [], 0
        for lease, bound in rows[:num_rows]:
            positions = min(bound + depth, lease.request.max_length - 1)  # the final token is never fed
            if self.windows.may_decode(lease, positions) and self._make_room(lease, positions):
                leases.append(lease)
                context = max(context, positions)
        leases = [lease for lease in leases if lease.active]  # A later row may have preempted an earlier one.
        if not leases:
            return None

        catch_up = []
        for lease in leases:
            is_too_shallow = lease.feeds_drafter and self.drafter.rereads_round and depth < lease.last_depth
            if (lease.drafter_behind or is_too_shallow) and depth > 0:
                start = max(lease.drafter_confirmed, lease.prefill_end)
                catch_up.append(Chunk(lease, start, lease.length_bound - 1))
            lease.drafter_behind = lease.feeds_drafter and depth == 0 and not self.drafter.observes_every_step
            lease.last_depth = depth
            lease.least_pending += 1
            lease.most_pending += 1 + depth
        return Decode(leases, depth, context, catch_up, self.grammars.in_use)

    def _make_room(self, lease: Lease, positions: int) -> bool:
        """Reserves pages for the row, preempting the newest requests if it must. Returns whether the row can run."""
        while lease.active:
            if self._reserve(lease, positions):
                return True
            # If pages run out while the row has steps in flight, skip it. It may need fewer once they finish.
            if lease.least_pending:
                return False
            self._requeue(next(reversed(self.running)))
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

    def _with_new_pages(self, batch: Batch) -> Batch:
        unsent, self._unsent_pages = self._unsent_pages, {}
        entries: list[PageEntry] = [PageEntry(slot, column, page) for (slot, column), page in unsent.items()]
        return self.windows.add_to(batch._replace(new_pages=[*batch.new_pages, *entries]))

    def _publish_and_release(self, lease: Lease, written: int) -> None:
        """Adds the full pages among the first `written` positions to the prefix cache, and frees a finished request."""
        request = lease.request
        if self.caches_prefixes and request.finish_reason != "error":
            if lease.feeds_drafter:  # a drafter's latest positions may still hold rejected drafts
                written = min(written, lease.drafter_confirmed, len(request.tokens) - 2)
            if self.limits.num_snapshots:  # the pages after the last snapshot could not be restored
                written = min(written, max(lease.snapshot_positions, default=0))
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

    def _prompt_key(self, request: Request) -> Hashable:
        """Is equal for *twins*: the samples of one prompt, and with prefix caching any requests with equal prompts."""
        whole_pages = request.prompt_length - request.prompt_length % self.limits.page_size
        if not self.caches_prefixes or not whole_pages:
            return request.prompt_id
        return self._prefix(request, whole_pages), *request.tokens[whole_pages : request.prompt_length]

    def _twins(self, prompt_key: Hashable) -> Iterator[Lease]:
        return (lease for lease in self.running.values() if lease.prompt_key == prompt_key)

    def _pages_of_twin(self, request: Request, twin: Lease | None) -> list[int]:
        """The pages before the prompt's last token. They need not have been computed yet.

        The twin is older, so its chunks go first, and within a pass each layer writes all keys before it reads any.
        """
        if twin is None or request.lacks_prompt_logprobs:
            return []
        length = request.prompt_length - 1
        if self.limits.has_slot_state:  # A snapshot is restored before a pass, so it must come from an earlier one.
            length = min(length, twin.prefilled) if self.limits.num_snapshots else 0
        return twin.pages[: length // self.limits.page_size]

    def _is_worth_waiting_for(self, twin: Lease) -> bool:
        """Whether the twin's last snapshot is to come. Waiting leaves a pass part empty, so it must save enough."""
        position = max(twin.snapshot_positions, default=0)
        return twin.prefilled < position and position >= self.limits.max_prefill_tokens // 8

    def _restorable(self, request: Request, pages: list[int]) -> list[int]:
        """If the model keeps state in its slot, a hit ends at the last of the cached pages that has a snapshot."""
        count = len(pages)
        while self.limits.num_snapshots and count and request.page_hashes[count - 1] not in self.snapshots:
            count -= 1
        return pages[:count]

    def _pages_shared_with_next(self, request: Request) -> int:
        """How many pages the next waiting request could take from this one, once they are published."""
        if not self.waiting:
            return 0
        following = self.waiting[0]
        most = (min(len(request.tokens), len(following.tokens)) - 1) // self.limits.page_size
        differing = (i for i in range(most) if self._page_key(request, i, True) != self._page_key(following, i, True))
        return next(differing, most)

    def _lacks_snapshot(self, lease: Lease, position: int) -> bool:
        return position in lease.snapshot_positions and self._prefix(lease.request, position) not in self.snapshots

    def _prefix(self, request: Request, length: int) -> bytes:
        """The hash of the request's first `length` tokens, which must be whole pages."""
        hash_pages(request.tokens, request.images, self.limits.page_size, request.page_hashes)
        return request.page_hashes[length // self.limits.page_size - 1]

    def _page_key(self, request: Request, index: int, with_drafter: bool) -> Hashable:
        """Covers everything that the page's content depends on, and whether it holds the drafter's data too."""
        end, reads_next = (index + 1) * self.limits.page_size, with_drafter and self.drafter.reads_next_token
        return self._prefix(request, end), with_drafter, request.tokens[end] if reads_next else None
