"""What a drafter needs from the engine. This is plain Python, because the scheduler reads it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DrafterNeeds:
    taps: tuple[int, ...] = ()  # the target's hidden states that it reads, numbered as in `Model.forward`
    has_cache: bool = False  # it keeps data in the pages, so prompts must be prefilled for it too
    observes_every_step: bool = False  # it updates its cache at depth 0 too, so it never has to catch up
    reads_next_token: bool = False  # its cache at a position depends on the token after that position
    max_depth: int | None = None
    can_shard: bool = True  # if not, every device runs all of it
    has_kernels_in_cond: bool = False  # Pallas kernels run inside a `lax.cond`, which limits how a step is launched
