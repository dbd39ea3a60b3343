"""Random numbers that depend only on a request's key, a position and a token id.

They do not depend on the batch, the speculation depth or the drafter. That is why, under coupled verification, a seed
always gives the same text.
"""

import enum

import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, UInt32

Ids = Int[Array, "*positions ids"]  # The same for all rows, or different at each position of each row.


class Stream(enum.IntEnum):
    """Independent sources of noise.

    The target samples with TOKEN, and so does the drafter under coupled verification. Rejection sampling draws its
    drafts with DRAFT. ACCEPT decides whether a draft is accepted, in the verifiers that do so at random.
    """

    TOKEN = 0
    DRAFT = 1
    ACCEPT = 2


def uniform(
    key: UInt32[Array, "rows 2"], stream: Stream, positions: Int[Array, "rows width"], ids: Ids
) -> Float[Array, "rows width ids"]:
    """Uniform numbers strictly between 0 and 1.

    Each is made from 64 random bits, so values near 0 are finely spaced. `gumbel` turns those into its largest values,
    which very unlikely tokens need in order to be sampled at their true rates.
    """
    counter = positions[..., None] * len(Stream) + int(stream)
    words = jnp.broadcast_arrays(*(x.astype(jnp.uint32) for x in (*key.T[..., None, None], counter, ids)))
    high, low = (word.astype(jnp.float32) for word in threefry2x32_p.bind(*words))
    return jnp.minimum((high + (low + 0.5) * 2.0**-32) * 2.0**-32, 1 - 2.0**-24)


def gumbel(
    key: UInt32[Array, "rows 2"], stream: Stream, positions: Int[Array, "rows width"], ids: Ids
) -> Float[Array, "rows width ids"]:
    return -jnp.log(-jnp.log1p(-uniform(key, stream, positions, ids)))
