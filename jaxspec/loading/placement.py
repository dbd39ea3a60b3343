"""Puts weights on the device one at a time, in the form that the engine runs them in."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from jaxspec.models.config import ModelConfig
from jaxspec.models.layers import Weights

FP8 = jnp.float8_e4m3fn


@dataclass(frozen=True)
class Placement:
    fp8: bool = False

    def place(self, config: ModelConfig, name: str, weight: ArrayLike) -> Weights:
        placed = {name: jax.device_put(weight)}
        if stem := self._quantized_as(config, name, placed[name].ndim):
            placed[f"{stem}.weight"], placed[f"{stem}.scale"] = quantize(placed[name])
        return jax.block_until_ready(placed)  # or the copies before this one would pile up

    def size(self, config: ModelConfig, item_bytes: int) -> int:
        """The bytes that a model's weights take."""
        sizes = {}
        for name, (rows, *rest) in config.weight_shapes().items():
            columns = rest[0] if rest else 1
            sizes[name] = rows * columns * item_bytes
            if stem := self._quantized_as(config, name, 1 + len(rest)):
                sizes[f"{stem}.weight"] = rows * (columns + 4)
        return sum(sizes.values())

    def _quantized_as(self, config: ModelConfig, name: str, ndim: int) -> str | None:
        """Embeddings are only looked up, so they stay as they are. One that is also the LM head gets a copy."""
        if not self.fp8 or ndim != 2:
            return None
        if name == "embed.weight" and config.tie_embeddings:
            return "head"
        return None if "embed" in name else name.removesuffix(".weight")


AS_STORED = Placement()


@jax.jit
def quantize(weight: Float[Array, "outputs inputs"]) -> tuple[Float[Array, "outputs inputs"], Float[Array, "outputs"]]:
    """Scales each row to fill the range of FP8."""
    largest = jnp.abs(weight).max(axis=1).astype(jnp.float32)
    scale = jnp.where(largest > 0, largest / float(jnp.finfo(FP8).max), 1)
    return (weight / scale[:, None]).astype(FP8), scale
