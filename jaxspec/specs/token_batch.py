"""The input of a forward pass."""

from dataclasses import dataclass
from typing import NamedTuple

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
        return as_tokens(per_token, 2, kernels, padding)

    def unflatten(self, flat: Array) -> Array:
        return flat[: self.tokens.size].reshape(*self.tokens.shape, *flat.shape[1:])
