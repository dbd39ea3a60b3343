"""What the scheduler hands to the device."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxspec.engine.limits import Limits, fit
from jaxspec.engine.request import Request


@dataclass(eq=False)
class Lease:
    """A request's stay in a slot. Each stay is a new object, so a late result cannot reach the slot's next owner."""

    request: Request
    slot: int
    prefill_end: int  # the request's length when it was admitted
    prefilled: int  # how far prefill has been launched
    feeds_drafter: bool
    pages: list[int] = field(default_factory=list)
    num_published: int = 0
    active: bool = True

    # What the steps in flight will add to the request's confirmed length, unless it stops.
    least_pending: int = 0
    most_pending: int = 0

    drafter_confirmed: int = 0  # how many positions the drafter's cache is known to hold
    drafter_behind: bool = False  # it sat out a step, and must catch up before it drafts

    @property
    def length_bound(self) -> int:
        return min(len(self.request.tokens) + self.most_pending, self.request.max_length)

    @property
    def room(self) -> int:
        """At most this many tokens are left to generate once the steps in flight are done."""
        return self.request.max_length - len(self.request.tokens) - self.least_pending


class Chunk(NamedTuple):
    lease: Lease
    start: int
    end: int

    @property
    def ends_prompt(self) -> bool:
        return self.end == self.lease.prefill_end


class Prefill(NamedTuple):
    admitted: list[Lease]
    chunks: list[Chunk]


class Decode(NamedTuple):
    leases: list[Lease]
    depth: int
    context: int  # a bound on the positions in use
    catch_up: list[Chunk]  # for the drafter, before the step


def pack(chunks: list[Chunk], limits: Limits) -> Iterator[list[Chunk]]:
    """Cuts chunks into prefill passes. A pass that would be over half padding takes the next smaller bucket."""
    queue, buckets = deque(chunks), limits.segment_buckets
    left = sum(limits.segments_for(chunk.end - chunk.start) for chunk in queue)
    while queue:
        index = buckets.index(fit(buckets, left))
        free = buckets[index - 1 if index and 2 * left <= buckets[index] else index]
        left -= free
        packed = []
        while queue and free:
            lease, start, end = queue.popleft()
            cut = min(end, start + free * limits.segment_width)
            packed.append(Chunk(lease, start, cut))
            free -= limits.segments_for(cut - start)
            if cut < end:
                queue.appendleft(Chunk(lease, cut, end))
        yield packed
