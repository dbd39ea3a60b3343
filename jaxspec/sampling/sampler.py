"""Chooses tokens from logits.

Sampling options are arrays, and the program branches on them on the device. So a batch only spends time on the options
that its requests use.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxspec.sampling.adjust import Logits, adjust, wants_adjusting
from jaxspec.sampling.chunks import argmax
from jaxspec.sampling.filters import apply_filters, wants_filtering
from jaxspec.sampling.logprobs import Logprobs, score_if_wanted, unscored
from jaxspec.sampling.noise import Stream, gumbel
from jaxspec.sampling.rows import Rows
from jaxspec.sampling.shortlist import best_in_nucleus, best_in_top_k, has_small_top_k

Tokens = Int[Array, "rows width"]

# A batch with at least this many logits spends its time on passes over them, so extra branches that avoid a pass are
# worthwhile. A smaller batch spends its time on the branches, so it takes as few as possible.
LARGE_BATCH_LOGITS = 4_000_000
LARGE_VOCABULARY = 16_384  # A shortlist would hold most of a smaller one.


def sample(logits: Logits, drafts: Int[Array, "rows depth"], rows: Rows) -> Tokens:
    """Returns the token that plain decoding would choose at each position if the drafts before it were accepted."""
    return lax.switch(
        _sampling_branch(rows),
        [
            lambda: argmax(logits),
            lambda: draw(scale(logits, rows), rows),
            lambda: _draw_processed(logits, drafts, rows),
        ],
    )


def sample_and_score(logits: Logits, drafts: Int[Array, "rows depth"], rows: Rows) -> tuple[Tokens, Logprobs]:
    """Samples as `sample` does, and computes the tokens' logprobs if any row wants them.

    Sampling and scoring each take a branch, and on a GPU a branch costs as much as ten small kernels. So a small batch
    first takes one combined branch, which is the only one unless a row wants logprobs or processed logits.
    """

    def with_two_branches() -> tuple[Tokens, Logprobs]:
        tokens = sample(logits, drafts, rows)
        return tokens, score_if_wanted(logits, tokens, rows)

    def with_one_branch() -> tuple[Tokens, Logprobs]:
        return lax.switch(
            jnp.where(rows.any(rows.settings.num_logprobs >= 0), 2, _sampling_branch(rows)),
            [
                lambda: (argmax(logits), unscored(logits)),
                lambda: (draw(scale(logits, rows), rows), unscored(logits)),
                with_two_branches,
            ],
        )

    return lax.platform_dependent(
        cpu=with_two_branches, default=with_one_branch if logits.size < LARGE_BATCH_LOGITS else with_two_branches
    )


def _sampling_branch(rows: Rows) -> Int[Array, ""]:
    """Returns 2 if any row needs its logits processed, else 1 if any needs noise, and 0 if all are plainly greedy."""
    return jnp.where(
        rows.any(wants_adjusting(rows) | wants_filtering(rows)), 2, rows.any(rows.settings.temperature > 0)
    )


def _draw_processed(logits: Logits, drafts: Int[Array, "rows depth"], rows: Rows) -> Tokens:
    """Samples with penalties and filters. The full search runs only if the shortlists leave a row without a token."""
    logits = _adjust_if_wanted(logits, drafts, rows)

    def from_full_vocabulary() -> Tokens:
        return draw(apply_filters(scale(logits, rows), rows), rows)

    def from_nucleus() -> tuple[Tokens, Array]:
        scaled = scale(logits, rows)
        return best_in_nucleus(scaled, _with_noise(scaled, rows), rows)

    if logits.shape[-1] < LARGE_VOCABULARY:
        return from_full_vocabulary()
    nothing = jnp.zeros(logits.shape[:-1], jnp.int32), jnp.zeros(logits.shape[:-1], bool)
    is_small = has_small_top_k(rows)
    tokens, found = lax.cond(rows.any(is_small), lambda: best_in_top_k(logits, rows), lambda: nothing)
    if logits.size >= LARGE_BATCH_LOGITS:
        others, found_other = lax.cond(rows.any(~is_small & (rows.settings.top_k == 0)), from_nucleus, lambda: nothing)
        tokens, found = jnp.where(found, tokens, others), found | found_other
    # In 64-bit mode, argmax is int64.
    return lax.cond(rows.any(~found.all(axis=1)), from_full_vocabulary, lambda: tokens.astype(int))


def process(logits: Logits, drafts: Int[Array, "rows depth"], rows: Rows) -> Logits:
    """Applies penalties and biases, then the temperature, then the filters. vLLM uses the same order."""
    return apply_filters(scale(_adjust_if_wanted(logits, drafts, rows), rows), rows)


def _adjust_if_wanted(logits: Logits, drafts: Int[Array, "rows depth"], rows: Rows) -> Logits:
    return lax.cond(rows.any(wants_adjusting(rows)), lambda: adjust(logits, drafts, rows), lambda: logits)


def scale(logits: Float[Array, "rows width ids"], rows: Rows) -> Float[Array, "rows width ids"]:
    """Divides by the temperature. Greedy rows are left unchanged."""
    temperature = rows.settings.temperature
    return logits / jnp.where(temperature > 0, temperature, 1)[:, None, None]


def draw(
    logits: Float[Array, "rows width ids"],
    rows: Rows,
    stream: Stream = Stream.TOKEN,
    offset: Int[Array, ""] | int = 0,
    ids: Int[Array, "ids"] | None = None,
) -> Tokens:
    """Samples an index into the logits by adding Gumbel noise and taking the argmax. Greedy rows get no noise.

    The noise depends on the position, and the first logits are for the position `offset` past each row's end. If the
    logits cover a reduced vocabulary, `ids` gives the target's token id for each, so that they get the target's noise.
    """
    return argmax(_with_noise(logits, rows, stream, offset, ids))


def _with_noise(
    logits: Float[Array, "rows width ids"],
    rows: Rows,
    stream: Stream = Stream.TOKEN,
    offset: Int[Array, ""] | int = 0,
    ids: Int[Array, "ids"] | None = None,
) -> Float[Array, "rows width ids"]:
    s = rows.settings
    ids = jnp.arange(logits.shape[-1]) if ids is None else ids
    noise = gumbel(s.key, stream, rows.next_positions(logits.shape[1]) + offset, ids)
    return logits + jnp.where(s.temperature[:, None, None] > 0, noise, 0)
