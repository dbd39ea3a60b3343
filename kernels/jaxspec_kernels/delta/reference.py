"""The gated delta rule in plain XLA, one token at a time, with the convolution before it and the norm after it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxspec_kernels.attention import Segments
from jaxspec_kernels.delta.operands import (
    LENGTH_EPS,
    DeltaInputs,
    DeltaParameters,
    DeltaState,
    Heads,
    continues_run,
    log_decay,
)


class Updates(NamedTuple):
    """What the recurrence takes from each token, in float32. Padding is all zeros, which changes no matrix."""

    q: Float[Array, "*tokens key_heads key"]
    k: Float[Array, "*tokens key_heads key"]
    v: Float[Array, "*tokens heads value"]
    log_decay: Float[Array, "*tokens heads"]
    strength: Float[Array, "*tokens heads"]

    def by_head(self) -> "Updates":
        """Gives each head a copy of the query and the key that it shares with its neighbours."""
        q, k = (jnp.repeat(x, self.v.shape[-2] // x.shape[-2], axis=-2) for x in (self.q, self.k))
        return self._replace(q=q, k=k)


def by_token(
    inputs: DeltaInputs, parameters: DeltaParameters, state: DeltaState, segments: Segments, width: int
) -> tuple[Float[Array, "tokens outputs"], DeltaState]:
    """Every segment must have a slot of its own."""

    def add_token(matrix: Array, token: Updates) -> tuple[Array, Array]:
        q, k, v, decay, strength = token
        matrix *= jnp.exp(decay)[..., None, None]
        change = strength[..., None] * (v - (matrix * k[..., None, :]).sum(axis=-1))
        matrix += change[..., None] * k[..., None, :]
        return matrix, (matrix * q[..., None, :]).sum(axis=-1)

    updates, history = prepare(inputs, parameters, state, segments, width)
    tokens = jax.tree.map(lambda x: x.swapaxes(0, 1), updates.by_head())
    matrices, outputs = lax.scan(add_token, read_slots(state.matrix, segments.rows, segments.starts), tokens)
    matrix = state.matrix.at[jnp.where(segments.counts > 0, segments.rows, len(history))].set(matrices, mode="drop")
    return finish(outputs.swapaxes(0, 1), inputs, parameters, segments), DeltaState(matrix, history)


def read_slots(per_slot: Array, slots: Array, starts: Array) -> Array:
    """A segment at position 0 starts from zeros. They are selected, since the slot's last request may have left NaN."""
    stored = per_slot.at[slots].get(mode="clip")
    return jnp.where(jnp.expand_dims(starts > 0, range(slots.ndim, stored.ndim)), stored, 0)


def prepare(
    inputs: DeltaInputs, parameters: DeltaParameters, state: DeltaState, segments: Segments, width: int
) -> tuple[Updates, Float[Array, "slots heads past mixed"]]:
    """Returns the updates as `[segments, width, ...]`, and the history after each run's last real token."""
    heads, (slots, _, past, _), count = Heads.of(parameters, state), state.history.shape, len(segments.rows)
    projected, gates = (x[: count * width].reshape(count, width, -1) for x in inputs)
    raw, continues = projected[..., : len(parameters.convolution)], continues_run(segments)

    before = _by_channel(read_slots(state.history, segments.rows, segments.starts).swapaxes(1, 2), heads)
    if width >= past:  # Narrower segments never continue a run.
        before = jnp.where(continues[:, None, None], jnp.roll(raw[:, width - past :], 1, axis=0), before)
    window = jnp.concatenate([before, raw], axis=1)
    last = _by_head(window[jnp.arange(count)[:, None], segments.counts[:, None] + jnp.arange(past)], heads)
    ends_run = (segments.counts > 0) & ~jnp.roll(continues, -1)
    history = state.history.at[jnp.where(ends_run, segments.rows, slots)].set(last.swapaxes(1, 2), mode="drop")

    taps = parameters.convolution[:, 0].T.astype(jnp.float32)
    mixed = jax.nn.silu(sum(window[:, i : i + width] * tap for i, tap in enumerate(taps)))
    q, k, v = _split_channels(mixed, heads)
    q, k = (x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + LENGTH_EPS) for x in (q, k))
    decay = log_decay(gates[..., : heads.value_heads], parameters.log_rate, parameters.decay_bias)
    updates = (
        q * heads.key_dim**-0.5,
        k,
        v,
        decay,
        jax.nn.sigmoid(gates[..., heads.value_heads : 2 * heads.value_heads]),
    )
    is_real = segments.is_real(width)
    return Updates(*(jnp.where(jnp.expand_dims(is_real, range(2, x.ndim)), x, 0) for x in updates)), history


def finish(
    outputs: Float[Array, "segments width heads value"],
    inputs: DeltaInputs,
    parameters: DeltaParameters,
    segments: Segments,
) -> Float[Array, "tokens outputs"]:
    """Applies the norm and the output gate, and gives zeros for padding."""
    count, width, _, _ = outputs.shape
    gate = inputs.projected[: count * width, len(parameters.convolution) :].reshape(outputs.shape)
    gated = parameters.norm(outputs.astype(jnp.float32)) * jax.nn.silu(gate.astype(jnp.float32))
    gated = jnp.where(segments.is_real(width)[..., None, None], gated, 0).astype(gate.dtype)
    return jnp.pad(gated.reshape(count * width, -1), [(0, len(inputs.projected) - count * width), (0, 0)])


def _split_channels(channels: Float[Array, "*tokens channels"], heads: Heads) -> list[Array]:
    """The queries, keys and values, each with an axis for its heads."""
    keys, sizes = heads.key_heads * heads.key_dim, (heads.key_dim, heads.key_dim, heads.value_dim)
    parts = jnp.split(channels, [keys, 2 * keys], axis=-1)
    return [x.reshape(*x.shape[:-1], -1, size) for x, size in zip(parts, sizes, strict=True)]


def _by_head(channels: Float[Array, "*tokens channels"], heads: Heads) -> Float[Array, "*tokens heads mixed"]:
    """Puts each head's query, key and value side by side, as in the history."""
    parts = _split_channels(channels, heads)
    return jnp.concatenate([jnp.repeat(x, heads.value_heads // x.shape[-2], axis=-2) for x in parts], axis=-1)


def _by_channel(by_head: Float[Array, "*tokens heads mixed"], heads: Heads) -> Float[Array, "*tokens channels"]:
    q, k, v = jnp.split(by_head, [heads.key_dim, 2 * heads.key_dim], axis=-1)
    q, k = (x[..., :: heads.value_heads // heads.key_heads, :] for x in (q, k))
    return jnp.concatenate([x.reshape(*x.shape[:-2], -1) for x in (q, k, v)], axis=-1)
