"""Rotary position embeddings."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxspec.models.config import LinearScaling, Llama3Scaling, ModelConfig, YarnScaling
from jaxspec_kernels.qkv import Rotation


def rotation_at(positions: Int[Array, "*tokens"], config: ModelConfig) -> Rotation:
    angles = positions[..., None].astype(jnp.float32) * _frequencies(config).astype(np.float32)
    gain = config.rope_scaling.attention_factor if isinstance(config.rope_scaling, YarnScaling) else 1.0
    return Rotation(jnp.cos(angles) * gain, jnp.sin(angles) * gain)


def _frequencies(config: ModelConfig) -> np.ndarray:
    """Each scaling slows a share of every frequency by its factor; they differ in the share left as it is."""
    dim, theta, scaling = config.head_dim, config.rope_theta, config.rope_scaling
    frequencies = theta ** (-np.arange(0, dim, 2) / dim)
    match scaling:
        case None:
            return frequencies
        case LinearScaling():
            kept = np.zeros_like(frequencies)
        case Llama3Scaling():
            turns = scaling.original_max_positions * frequencies / (2 * math.pi)
            kept = np.interp(turns, [scaling.low_freq_factor, scaling.high_freq_factor], [0, 1])
        case YarnScaling():
            # The indices of the pairs that turn beta_fast and beta_slow times over the original context.
            fast, slow = (
                dim * math.log(scaling.original_max_positions / (2 * math.pi * beta), theta) / 2
                for beta in (scaling.beta_fast, scaling.beta_slow)
            )
            if scaling.truncate:
                fast, slow = math.floor(fast), math.ceil(slow)
            fast, slow = max(fast, 0), min(slow, dim - 1)
            kept = 1 - np.clip((np.arange(dim // 2) - fast) / ((slow - fast) or 1e-3), 0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)
