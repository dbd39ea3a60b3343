"""The prefix cache's snapshots, for a model that keeps state in its slot as well as in pages.

Such a prefix can be restored only where both its pages and a copy of the slot's state exist. Snapshots are taken
between the chunks of a prefill and never while decoding. So they hold no draft, and a hit computes what a miss would.
"""

import math
from collections import OrderedDict

from jaxspec.engine.request import Request
from jaxspec.engine.scheduling.limits import Limits

# A chat's next turn repeats the prompt except for its last few tokens, such as those that open a block of reasoning.
UNREPEATED_TOKENS = 8
# A long prompt is often a document and then a question, which the next prompt replaces. This allows for the question.
QUESTION_TOKENS = 256


class SnapshotPool:
    """Says which prefix each of the device's snapshots holds. A prefix is named by the hash of its last page.

    Snapshots that no request has restored are evicted first, so that many unrelated prompts cannot evict a shared one.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._unused: OrderedDict[bytes, int] = OrderedDict()  # next to be evicted first
        self._used: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, prefix: bytes) -> bool:
        return prefix in self._unused or prefix in self._used

    def add(self, prefix: bytes) -> int:
        """Returns the snapshot that the prefix's state must be copied to."""
        count = len(self._unused) + len(self._used)
        self._unused[prefix] = count if count < self._size else self._unused.popitem(last=False)[1]
        return self._unused[prefix]

    def use(self, prefix: bytes) -> int:
        """Returns the prefix's snapshot. At most half of them count as used, which leaves room for new ones."""
        snapshot = self._used.pop(prefix) if prefix in self._used else self._unused.pop(prefix)
        self._used[prefix] = snapshot
        if len(self._used) > self._size // 2:
            self._unused.update([self._used.popitem(last=False)])
        return snapshot


def snapshot_positions(request: Request, shared_length: int, limits: Limits) -> list[int]:
    """The lengths of the prefixes that later prompts are likely to repeat, in ascending order.

    `shared_length` is the length of the longest prefix that another request is known to have. Each position ends a page
    and a segment, so that the segments after a hit start where they would without it.
    """
    repeated = request.prompt_length - UNREPEATED_TOKENS
    # A prefill that runs alone is cut at this position anyway.
    document = _round_down(request.prompt_length - QUESTION_TOKENS, limits.max_prefill_tokens)
    # With EAGLE, a page is a hit only if the token after it matches too.
    system_prompt = request.system_length - 1
    last_image = request.images[-1].end if request.images else 0
    stride = math.lcm(limits.page_size, limits.segment_width)
    lengths = repeated, document, system_prompt, last_image, shared_length
    positions = {_round_down(min(length, repeated), stride) for length in lengths}
    return sorted(position for position in positions if position > 0)


def _round_down(number: int, multiple: int) -> int:
    return number - number % multiple
