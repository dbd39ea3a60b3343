"""The batches that the scheduler plans, and its record of each running request."""

from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.limits import Limits, fit
from jaxspec.grammar.tables import Grammar

MAX_PADDING_SEGMENTS = 16  # On a GPU, this many take about as long as reading the weights once more.


@dataclass(eq=False)
class Lease:
    """A request's use of a slot, from admission to release.

    A step's results name the lease and not the slot, so a late result cannot reach the slot's next request.
    """

    request: Request
    slot: int
    prefill_end: int  # the request's length when it was admitted
    prefilled: int  # the position up to which prefill has been launched
    feeds_drafter: bool  # whether its prompt is prefilled for the drafter too
    prompt_key: Hashable = None  # equal for requests that can share their prompt's pages
    pages: list[int] = field(default_factory=list)
    num_published: int = 0  # how many of its first pages are in the prefix cache
    snapshot_positions: list[int] = field(default_factory=list)  # where its prefill pauses for a snapshot
    grammar_block: int = 0  # where its grammar, if it has one, starts in the pool
    active: bool = True  # false once it is released

    # Bounds on the tokens that the steps in flight will add to the request, unless it stops.
    least_pending: int = 0
    most_pending: int = 0

    drafter_confirmed: int = 0  # how many positions the drafter's cache is known to hold
    drafter_behind: bool = False  # a step ran without the drafter, so its cache must be filled before it drafts
    last_depth: int = 0  # of its latest decoding step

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


class PageEntry(NamedTuple):
    """An entry of the page table, which the device must get before the step that it comes with."""

    slot: int
    column: int
    page: int


class SnapshotEntry(NamedTuple):
    """A copy between a slot's state and a snapshot."""

    slot: int
    snapshot: int


class Prefill(NamedTuple):
    admitted: list[Lease]
    chunks: list[Chunk]
    new_grammars: list[tuple[Grammar, int]]  # each with its first block in the pool
    has_grammars: bool
    restores: list[SnapshotEntry]  # before the step
    saves: list[SnapshotEntry]  # after the step
    stand_in: tuple[int, int] | None = None  # the segments and table width of a larger program to run it with
    new_pages: Sequence[PageEntry] = ()
    new_window_pages: Sequence[PageEntry] = ()
    decoding: Sequence[Lease] = ()  # the rows of a mixed step that get one more token; they come before the chunks


class Decode(NamedTuple):
    leases: list[Lease]
    depth: int
    context: int  # an upper bound on the positions that any row uses
    catch_up: list[Chunk]  # positions to prefill for the drafter before the step
    has_grammars: bool
    stand_in: tuple[int, int] | None = None  # the rows and table width of a larger program to run it with
    rounds: int = 1
    new_pages: Sequence[PageEntry] = ()
    new_window_pages: Sequence[PageEntry] = ()


Batch = TypeVar("Batch", Prefill, Decode)


def pack(chunks: list[Chunk], limits: Limits, segments: int | None = None) -> Iterator[list[Chunk]]:
    """Cuts chunks into prefill passes. If `segments` is given, every pass has that size.

    A pass uses the next smaller bucket if half of it would be padding, or if its padding would cost more than a pass.
    """
    queue, buckets = deque(chunks), [segments] if segments else limits.segment_buckets
    left = sum(limits.segments_for(chunk.end - chunk.start) for chunk in queue)
    while queue:
        index = buckets.index(fit(buckets, left))
        padding = buckets[index] - left
        free = buckets[index - 1 if index and (padding >= left or padding > MAX_PADDING_SEGMENTS) else index]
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
