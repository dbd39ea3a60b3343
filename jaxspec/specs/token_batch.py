"""The input of a forward pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxspec_kernels import Kernels
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.linear import as_tokens

Ids = Int[Array, "segments width"]
Hidden = Float[Array, "segments width hidden"]
Features = Float[Array, "segments width tapped"]  # the hidden states of several layers, side by side
Flat = Float[Array, "tokens hidden"]  # the result of `TokenBatch.flatten`


class ImageTokens(NamedTuple):
    is_image: Bool[Array, "segments width"]
    embeddings: Hidden  # where `is_image` is true, they replace the tokens' own


class Wanted(NamedTuple):
    """The tokens whose final states will be read. A model may leave those of the others unfinished."""

    tokens: Int[Array, "rows"]  # among the flattened ones
    is_all: Bool[Array, ""]  # if set, every token's is read

    def map(self, function: Callable[..., Flat], x: Flat, *others: Array) -> Flat:
        """`function(x, *others)` for the wanted tokens, and `x` for the rest. It must treat each token alone."""

        def only_wanted() -> Flat:
            return x.at[self.tokens].set(function(*(each[self.tokens] for each in (x, *others))))

        return lax.cond(self.is_all, lambda: function(x, *others), only_wanted)


@dataclass(frozen=True)
class TokenBatch:
    """Segments of consecutive tokens, padded to one width. `segments` gives each one's slot, start and length.

    Decoding has one segment for each request. Prefill may have several for one request, in order of position.
    """

    tokens: Ids
    segments: Segments
    # If true, a segment's later tokens may be rejected. A cache that cannot be rolled back must stay unchanged, and
    # its layer returns records for `CacheSpec.commit`.
    has_drafts: bool = False
    # Only for a model with a vision tower. RoPE adds the shifts to the positions, for time, row and column.
    images: ImageTokens | None = None
    rope_shifts: Int[Array, "segments #width #3"] | None = None
    # If it is less than all tokens, the layers get only the real ones, packed into this many: a multiple of 8.
    budget: int | None = None
    # The page table of the sliding layers, if they have a pool of their own.
    window_table: Int[Array, "slots max_pages"] | None = None
    wanted: Wanted | None = None  # None is all

    @property
    def width(self) -> int:
        return self.tokens.shape[1]

    @property
    def slots(self) -> Int[Array, "segments"]:
        """Each segment's slot. For an empty segment it is arbitrary, and may be out of range."""
        return self.segments.rows

    @property
    def positions(self) -> Ids:
        return self.segments.positions(self.width)

    def flatten(self, per_token: Array, kernels: Kernels, padding: int = 0) -> Array:
        """Concatenates the segments, and pads them to the number of tokens that the kernels need."""
        flat = as_tokens(per_token, 2, kernels, padding)
        return pack_tokens(flat, self.segments, self.width, self.budget or len(flat), padding)

    def unflatten(self, flat: Array) -> Array:
        flat = unpack_tokens(flat, self.segments, self.width, "xla")
        return flat[: self.tokens.size].reshape(*self.tokens.shape, *flat.shape[1:])

    def map_real(self, function: Callable[[Array], Array], per_token: Array) -> Array:
        """Applies a function that treats each token alone, without spending it on what the budget leaves out.

        Padding repeats its segment's first result. Logits of zero would tie, and defeat the sampler's shortlists.
        """
        if self.budget in (None, self.tokens.size):
            return function(per_token)
        results, counts = function(self.flatten(per_token, "xla")), self.segments.counts
        offsets = jnp.where(self.segments.is_real(self.width), jnp.arange(self.width), 0)
        return results.at[(prefix_sums(counts) - counts)[:, None] + offsets].get(mode="clip")


def prefix_sums(values: Array) -> Array:
    """`cumsum` along a short last axis. JAX lowers that to a loop, which a GPU's `cond` must not contain."""
    return jnp.where(jnp.tri(values.shape[-1], dtype=bool), values[..., None, :], 0).sum(axis=-1)


def real_tokens(counts: Int[Array, "segments"], size: int) -> tuple[Int[Array, "size"], Int[Array, "size"]]:
    """The segment and the offset of each real token, in order. After the last, the segment is out of range."""
    index, ends = jnp.arange(size), prefix_sums(counts)
    segment = (index[:, None] >= ends).sum(axis=1)
    return segment, index - (ends - counts).at[segment].get(mode="clip")


def pack_tokens(flat: Array, segments: Segments, width: int, size: int, padding: int = 0) -> Array:
    """Leaves out the padding of each segment, unless `size` has room for it."""
    if size >= len(segments.counts) * width:
        return flat
    segment, offset = real_tokens(segments.counts, size)
    index = jnp.where(segment < len(segments.counts), segment * width + offset, len(flat))
    return flat.at[index].get(mode="fill", fill_value=padding)


def unpack_tokens(flat: Array, segments: Segments, width: int, kernels: Kernels) -> Array:
    """Undoes `pack_tokens`, for an operation that needs equally wide segments. Their padding is zeros."""
    if len(flat) >= len(segments.counts) * width:
        return flat
    firsts = prefix_sums(segments.counts) - segments.counts
    index = jnp.where(segments.is_real(width), firsts[:, None] + jnp.arange(width), len(flat))
    return flat.at[as_tokens(index, 2, kernels, len(flat))].get(mode="fill", fill_value=0)
