"""A device in plain Python. Each cache position holds the tokens that its keys and values would depend on."""

import zlib
from typing import NamedTuple

from jaxspec.engine.scheduling.batches import Prefill

STOP, WRONG = 0, -7


def next_token(tokens):
    """The model. Its few tokens make different requests meet in the prefix cache."""
    draw = zlib.crc32(bytes(tokens)) % 25
    return STOP if draw == 0 else 1 + draw % 2


def ending(request, tokens):
    return "stop" if tokens[-1] in request.stop_ids else "length" if len(tokens) == request.max_length else None


def run_alone(request):
    tokens = request.tokens[: request.prompt_length]
    while True:
        tokens.append(next_token(tokens))
        if ending(request, tokens):
            return tokens


class Row(NamedTuple):
    tokens: list[int]
    ending: str | None = None
    drafted: bool = False


class Device:
    """Runs each step as it is launched, which keeps their order; only the results are late."""

    def __init__(self, scheduler, random):
        self.scheduler, self.needs, self.random = scheduler, scheduler.drafter, random
        self.tokens, self.live = {}, {}  # by slot
        self.target, self.drafter = {}, {}  # by page and offset
        self.page_table = {}  # by slot and column
        self.sliding, self.window_table = {}, {}  # as `target` and `page_table`, for the sliding layers
        self.begun = set()  # the leases that have read their pages
        self.states, self.snapshots = {}, {}  # the tokens that a recurrent state has taken in

    def launch(self, batch):
        self.page_table |= {(slot, column): page for slot, column, page in batch.new_pages}
        self.window_table |= {(slot, column): page for slot, column, page in batch.new_window_pages}
        if isinstance(batch, Prefill):
            for lease in batch.admitted:
                self.tokens[lease.slot], self.live[lease.slot] = lease.request.tokens[: lease.prefill_end], True
            limits = self.scheduler.limits
            segments = sum(limits.segments_for(chunk.end - chunk.start) for chunk in batch.chunks)
            assert 0 < segments * limits.segment_width <= limits.max_prefill_tokens
            assert not batch.decoding or segments + limits.segments_for(len(batch.decoding)) <= limits.mixed_segments
            self.states |= {slot: self.snapshots[snapshot] for slot, snapshot in batch.restores}
            self._slide([(lease, self.tokens[lease.slot][:end], start) for lease, start, end in batch.chunks])
            rows = [self._decode(lease, 0, limits.max_model_len) for lease in batch.decoding]
            rows += [self._prefill(chunk) for chunk in batch.chunks]
            self.snapshots |= {snapshot: self.states[slot] for slot, snapshot in batch.saves}
            assert len(self.snapshots) <= limits.num_snapshots
            return rows
        for lease, start, end in batch.catch_up:
            assert not self.needs.observes_every_step, "the features to catch up on are gone"
            self._feed_drafter(lease, self.tokens[lease.slot], start, end)
        return [self._decode(lease, batch.depth, batch.context) for lease in batch.leases]

    def _prefill(self, chunk):
        lease, start, end = chunk
        tokens = self.tokens[lease.slot]
        self.begun.add(lease)
        self._forward(self.target, lease, tokens[:end], start)
        self._roll_state(lease, start, end)
        row = self._advance(lease, 1) if chunk.ends_prompt else Row([])
        if lease.feeds_drafter:
            self._feed_drafter(lease, tokens, start, end)
        return row

    def _decode(self, lease, depth, context):
        if not self.live[lease.slot]:
            return Row([])
        tokens = self.tokens[lease.slot]
        length = len(tokens)
        usable = min(depth, lease.request.max_length - length - 1)
        assert length + usable <= context
        right, guess = self.random.choice([usable, self.random.randint(0, usable)]), list(tokens)
        for i in range(usable):
            guess.append(next_token(guess) if i < right else WRONG)
        if usable and self.needs.has_cache:
            self._propose(lease, guess, length, usable)
        self._forward(self.target, lease, guess, length - 1)
        self._slide([(lease, guess, length - 1)])
        row = self._advance(lease, right + 1)
        self._roll_state(lease, length - 1, len(tokens) - 1)
        if self.needs.observes_every_step:
            self._feed_drafter(lease, tokens, length - 1, len(tokens) - 1)
        return row._replace(drafted=usable > 0)

    def _slide(self, runs):
        """A sliding layer writes all of a pass's keys before it reads any. An assistant reads one position more."""
        size, window = self.scheduler.limits.page_size, self.scheduler.limits.windows.window

        def places(lookback):
            for lease, tokens, start in runs if window else ():
                for position in range(max(0, start - lookback), len(tokens)):
                    yield (self.window_table[lease.slot, position // size], position % size), tokens[: position + 1]

        self.sliding.update(places(0))
        assert all(self.sliding.get(place) == content for place, content in places(window)), "a lost window was read"

    def _roll_state(self, lease, start, end):
        tokens = self.tokens[lease.slot]
        if self.scheduler.limits.has_slot_state:
            assert start == 0 or self.states[lease.slot] == tokens[:start], "a state of other tokens was read"
            self.states[lease.slot] = tokens[:end]

    def _propose(self, lease, guess, length, usable):
        """What a head writes from its own states is never what the target's features would give."""
        assert lease.feeds_drafter
        if not self.needs.observes_every_step:
            self._feed_drafter(lease, guess, length - 2, length + usable - 1)
        elif self.needs.reads_next_token:
            self._feed_drafter(lease, guess[:length] + [WRONG] * usable, length - 2, length + usable - 2)
        else:
            self._feed_drafter(lease, guess[: length - 1] + [WRONG] * (usable + 1), length - 1, length + usable)

    def _feed_drafter(self, lease, tokens, start, end):
        ahead = self.needs.reads_next_token
        self._forward(self.drafter, lease, tokens[: end + ahead], start, ahead, reads=lease.feeds_drafter)

    def _advance(self, lease, count):
        tokens, new = self.tokens[lease.slot], []
        while len(new) < count and self.live[lease.slot]:
            new.append(next_token(tokens))
            tokens.append(new[-1])
            self.live[lease.slot] = not ending(lease.request, tokens)
        return Row(new, ending(lease.request, tokens))

    def _forward(self, cache, lease, tokens, start, ahead=0, reads=True):
        """Reads every position before `start`, and writes the rest. Each also depends on `ahead` later tokens."""
        scheduler, size = self.scheduler, self.scheduler.limits.page_size
        for position in range(0 if reads else start, len(tokens) - ahead):
            page = self.page_table[lease.slot, position // size]
            assert page == lease.pages[position // size]
            place, content = (page, position % size), tokens[: position + 1 + ahead]
            if position < start:
                assert cache.get(place) == content, "a stale position was read"
            else:
                owner, *twins = (other for other in scheduler.running.values() if page in other.pages)
                assert owner is lease and not any(twin in self.begun for twin in twins)
                assert page not in scheduler.pool._key_of, "a published page was written"
                cache[place] = content if reads else None


def deliver(scheduler, batch, rows):
    is_prefill = isinstance(batch, Prefill)
    leases, depth, chunks = (batch.decoding, 0, batch.chunks) if is_prefill else (batch.leases, batch.depth, [])
    for lease, row in zip(leases, rows[: len(leases)], strict=True):
        if lease.active:
            lease.request.extend(row.tokens, row.ending)
            scheduler.confirm_decode(lease, depth, row.drafted)
    for chunk, row in zip(chunks, rows[len(leases) :], strict=True):
        if chunk.lease.active:
            chunk.lease.request.extend(row.tokens, row.ending)
            scheduler.confirm_prefill(chunk)
