"""What a request's recurrent layers hold, at the published 27B shape."""

import jax
import jax.numpy as jnp

from jaxspec.bench.models import folder_of
from jaxspec.loading.checkpoint import open_checkpoint
from jaxspec.specs.caches import CacheSizes, arrays_of, bytes_per
from jaxspec.specs.token_batch import TokenBatch
from jaxspec_kernels.attention import Segments

ROWS, DEPTH, PAGE, MIB = 8, 6, 64, 2**20


def bytes_per_row(arrays):
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays)) // ROWS


def test_a_request_holds_one_state_and_small_records():
    """A copy of the state for each verified token would take over 1,000 MiB."""
    model = open_checkpoint(folder_of("qwen3.5-27b")).config

    def verify():
        weights = {spec.name: jnp.zeros(spec.shape, spec.dtype or jnp.bfloat16) for spec in model.weights()}
        caches, rows = (
            CacheSizes(ROWS, ROWS, PAGE, jnp.bfloat16).zeros(arrays_of(model.caches(), PAGE)),
            jnp.arange(ROWS),
        )
        segments = Segments(rows[:, None], rows, jnp.full(ROWS, 9), jnp.full(ROWS, DEPTH + 1))
        batch = TokenBatch(jnp.zeros((ROWS, DEPTH + 1), jnp.int32), segments, has_drafts=True)
        result = model.forward(weights, caches, batch, "xla")
        layers = zip(result.caches, result.records, strict=True)
        return list(zip(*((cache, record.inputs) for cache, record in layers if record is not None), strict=True))

    state, records = map(bytes_per_row, jax.eval_shape(verify))
    print(f"{state / MIB:.1f} MiB of state and {records / MIB:.1f} MiB of records")
    assert 144 * MIB < state + records < 170 * MIB
    assert state == bytes_per("slot", arrays_of(model.caches(), PAGE), jnp.bfloat16)  # The budget counts the same.
    assert records == (DEPTH + 1) * sum(cache.record_bytes(item_bytes=2) for cache in model.caches())
