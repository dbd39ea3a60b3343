"""The pages of the sliding layers, which a request gives back as they leave its window.

These *window pages* have a pool and a page table of their own. Each belongs to one page of the main pool, and holds the
same positions. So requests that share a page share its window page too, and a window page that was given back stays in
the prefix cache, under its main page, until it is allocated again.

A request is admitted only if the pool has room for its whole window. Allocation then never fails, and never preempts.
"""

from collections import deque
from dataclasses import dataclass, field

from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.batches import Batch, Decode, Lease, PageEntry, Prefill
from jaxspec.engine.scheduling.limits import Limits
from jaxspec.engine.scheduling.pages import PagePool


@dataclass
class _Held:
    """A lease's window pages, for consecutive columns of its page table."""

    first: int
    pages: deque[int] = field(default_factory=deque)


class WindowPages:
    """Does nothing for a model without sliding layers."""

    def __init__(self, limits: Limits) -> None:
        self.limits, self.sizes = limits, limits.windows
        self.pool = PagePool(self.sizes.num_pages)
        self.promised = 0  # the most pages that the running requests can hold between steps
        self._held: dict[Lease, _Held] = {}
        self._unsent: dict[tuple[int, int], int] = {}  # by slot and column

    def has_room(self, request: Request) -> bool:
        return self.promised + self._share(request) <= self.sizes.shared_pages

    def restorable(self, pages: list[int], num_computed: int) -> list[int]:
        """The longest prefix of a hit whose last window is still cached. Only the first `num_computed` can be lost."""
        count = len(pages)
        while self.sizes.window:
            needed = range(self._first_column(count * self.limits.page_size), min(count, num_computed))
            lost = next((column for column in reversed(needed) if self.pool.find(pages[column]) is None), None)
            if lost is None:
                break
            count = lost
        return pages[:count]

    def admit(self, lease: Lease) -> None:
        if self.sizes.window:
            self.promised += self._share(lease.request)
            self._held[lease] = _Held(self._first_column(lease.prefilled))
            self._extend(lease, self.limits.pages_for(lease.prefilled))

    def release(self, lease: Lease) -> None:
        if held := self._held.pop(lease, None):
            self.promised -= self._share(lease.request)
            self.pool.release(held.pages)

    def may_decode(self, lease: Lease, positions: int) -> bool:
        """False if so many steps are in flight that the row would outgrow its share."""
        if not self.sizes.window:
            return True
        first = self._first_column(len(lease.request.tokens) - 1)
        return self.limits.pages_for(positions) - first <= self.sizes.pages_per_request

    def add_to(self, batch: Batch) -> Batch:
        """Moves the windows of the batch's requests, and gives it the new entries of the table."""
        if not self.sizes.window:
            return batch
        for lease in batch.leases if isinstance(batch, Decode) else batch.decoding:
            self._slide(lease, len(lease.request.tokens) - 1)
            self._extend(lease, len(lease.pages))
        if isinstance(batch, Prefill):
            for lease, _, end in batch.chunks:
                self._extend(lease, self.limits.pages_for(end))
            for lease, _, end in batch.chunks:  # Only a later step can get these pages.
                self._slide(lease, end)
        unsent, self._unsent = self._unsent, {}
        entries: list[PageEntry] = [PageEntry(*place, page) for place, page in unsent.items()]
        return batch._replace(new_window_pages=[*batch.new_window_pages, *entries])

    def _share(self, request: Request) -> int:
        return min(self.sizes.pages_per_request, self.limits.pages_for(request.max_length))

    def _first_column(self, position: int) -> int:
        """Of a step that starts at this position. A drafter may read the window of the position before."""
        return max(0, position - self.sizes.window) // self.limits.page_size

    def _slide(self, lease: Lease, position: int) -> None:
        held = self._held[lease]
        while held.first < self._first_column(position):
            self.pool.release([held.pages.popleft()])
            held.first += 1

    def _extend(self, lease: Lease, columns: int) -> None:
        """A window page may remain from an earlier use of its main page. The lease then overwrites both."""
        held = self._held[lease]
        for column in range(held.first + len(held.pages), columns):
            if (page := self.pool.find(lease.pages[column])) is None:
                page = self.pool.allocate()
                self.pool.publish(lease.pages[column], page)
            else:
                self.pool.share(page)
            held.pages.append(page)
            self._unsent[lease.slot, column] = page
