"""The pool of cache pages. It is also the prefix cache: a free page keeps its content until it is allocated again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence

from jaxspec.images.placed import PlacedImage


class PagePool:
    def __init__(self, num_pages: int) -> None:
        self._users = [0] * num_pages
        self._free: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_pages))  # next to be allocated first
        self._page_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return len(self._free)

    def is_free(self, page: int) -> bool:
        return page in self._free

    def allocate(self) -> int:
        page, _ = self._free.popitem(last=False)
        self.withdraw([page])
        self._users[page] = 1
        return page

    def share(self, page: int) -> int:
        self._free.pop(page, None)
        self._users[page] += 1
        return page

    def release(self, pages: Iterable[int]) -> None:
        """Unpublished pages are reused first. Published ones are evicted after them, least recently used first."""
        for page in pages:
            self._users[page] -= 1
            if self._users[page] == 0:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._key_of)

    def publish(self, key: Hashable, page: int) -> None:
        """Offers a full page, which nothing will write again, to later requests."""
        if key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key

    def withdraw(self, pages: Iterable[int]) -> None:
        """Takes the pages out of the prefix cache, so that others can be published under their keys."""
        for page in pages:
            if page in self._key_of:
                del self._page_of[self._key_of.pop(page)]

    def find(self, key: Hashable) -> int | None:
        return self._page_of.get(key)


def hash_pages(tokens: list[int], images: Sequence[PlacedImage], page_size: int, hashes: list[bytes]) -> None:
    """Extends `hashes` to all the full pages. Each hash covers its page and everything before it."""
    for start in range(len(hashes) * page_size, len(tokens) - page_size + 1, page_size):
        previous = hashes[-1] if hashes else b""
        content = array("I", tokens[start : start + page_size]).tobytes()  # A signed array is slower to fill.
        for image in images:  # All images have the same token, so their pixels must be hashed too.
            if start <= image.start < start + page_size:
                content += image.start.to_bytes(4) + image.digest
        hashes.append(hashlib.sha256(previous + content).digest())
