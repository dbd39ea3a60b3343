"""What a step hands back to the host.

A receipt has a new address at every step, and each kernel that touches it must then be updated in the CUDA graph. XLA
lends an output's memory to any value that is dead before the output is written, such as the page table that every
layer reads. So a step reserves its receipt before it does anything else.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxspec.engine.parcel import Parcel
from jaxspec.sampling_params import MAX_LOGPROBS
from jaxspec.step.state import Emitted


class Receipt(NamedTuple):
    """What a step emitted, still on the device. The host fetches the logprobs only if a request wants them."""

    tokens: Parcel  # with the drafts and the endings
    logprobs: Parcel
    prompt_logprobs: Parcel | None = None


class BlankReceipt(NamedTuple):
    tokens: Array
    logprobs: Array

    def fill(self, emitted: Emitted) -> Receipt:
        parcels = Parcel.of((emitted.tokens, emitted.drafts, emitted.finish)), Parcel.of(emitted.logprobs)
        return Receipt(*map(_write_into, self, parcels))


def reserve_receipt(plan: Any, positions: int) -> tuple[Any, BlankReceipt]:
    """Whatever reads the returned plan comes after the reservation."""
    # With a word to spare, filling is an update in place. XLA would turn an exact fit into a new array.
    sizes = 2 * positions + 1, (2 + 2 * MAX_LOGPROBS) * positions + 1
    return lax.optimization_barrier((plan, BlankReceipt(*(jnp.zeros(size, jnp.int32) for size in sizes))))


def _write_into(blank: Array, parcel: Parcel) -> Parcel:
    return replace(parcel, words=lax.dynamic_update_slice(blank, parcel.words, [0]))
