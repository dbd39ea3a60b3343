"""AdamW on float32 weights. Its state is plain named arrays, so saved states do not depend on optax's version."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array

from jaxspec.models.base import Network
from jaxspec.specs.weights import Weights, WeightSpec

WARM_UP_SHARE = 0.04
MAX_GRADIENT_NORM = 1.0
WEIGHT_DECAY = 0.1


class TrainState(NamedTuple):
    step: Any
    weights: dict[str, Any]
    mean: dict[str, Any]
    variance: dict[str, Any]

    @classmethod
    def start(cls, weights: dict[str, np.ndarray]) -> "TrainState":
        zeros = {name: np.zeros_like(weight) for name, weight in weights.items()}
        return cls(np.zeros((), np.int32), weights, zeros, zeros)


def initial_weights(network: Network, seed: int) -> dict[str, np.ndarray]:
    """Draws the weights with NumPy, to avoid compiling. Matrices that add to the residual stream start smaller."""
    rng = np.random.default_rng(seed)

    def draw(spec: WeightSpec) -> np.ndarray:
        if (constant := spec.constant_value(np.float32)) is not None:
            return constant
        gain = 0.1 if spec.init == "residual" else 0.5
        return rng.standard_normal(spec.shape, np.float32) * (gain / math.sqrt(spec.shape[-1]))

    return {spec.name: draw(spec) for spec in network.weights() if spec.init != "range"}


def learning_rate(peak: float, progress: float) -> np.float32:
    """Returns a rate that rises linearly to `peak`, and then falls to 0, as `progress` goes from 0 to 1.

    It is computed outside the compiled step, so that `progress` can also be a share of a time limit.
    """
    return np.float32(peak * np.interp(progress, [0, WARM_UP_SHARE, 1], [0, 1, 0]))


def adamw_step(state: TrainState, loss_of: Callable[[Weights], Array], rate: Array) -> tuple[TrainState, Array]:
    loss, gradients = jax.value_and_grad(loss_of)(state.weights)
    gradients, _ = optax.clip_by_global_norm(MAX_GRADIENT_NORM).update(gradients, optax.EmptyState())
    moments = optax.ScaleByAdamState(state.step, state.mean, state.variance)
    directions, moments = optax.scale_by_adam(b2=0.95).update(gradients, moments)

    def update(weight: Array, direction: Array) -> Array:
        return weight - rate * (direction + WEIGHT_DECAY * weight if weight.ndim == 2 else direction)

    return TrainState(moments.count, jax.tree.map(update, state.weights, directions), moments.mu, moments.nu), loss
