"""Random numbers that depend only on a request's key, a position and a token id.

Nothing about the batch, the depth or the drafter enters, which is why a seed means one text.
"""

import enum

import jax.numpy as jnp
from jax.extend.random import threefry2x32_p
from jaxtyping import Array, Float, Int, UInt32


class Stream(enum.IntEnum):
    """Independent sources of noise. Coupled verification uses only the first, for target and drafter alike."""

    TOKEN = 0
    DRAFT = 1
    ACCEPT = 2


def uniform(
    key: UInt32[Array, "rows 2"], stream: Stream, positions: Int[Array, "rows width"], ids: Int[Array, "ids"]
) -> Float[Array, "rows width ids"]:
    """In (0, 1). Near 0 it resolves 64 bits, which gives the Gumbel noise its long tail."""
    counter = positions[..., None] * len(Stream) + int(stream)
    words = jnp.broadcast_arrays(*(x.astype(jnp.uint32) for x in (*key.T[..., None, None], counter, ids)))
    high, low = (word.astype(jnp.float32) for word in threefry2x32_p.bind(*words))
    return jnp.minimum((high + (low + 0.5) * 2.0**-32) * 2.0**-32, 1 - 2.0**-24)


def gumbel(
    key: UInt32[Array, "rows 2"], stream: Stream, positions: Int[Array, "rows width"], ids: Int[Array, "ids"]
) -> Float[Array, "rows width ids"]:
    return -jnp.log(-jnp.log1p(-uniform(key, stream, positions, ids)))
