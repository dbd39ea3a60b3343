"""A toy family with a recurrent layer, written as a new family would be: it changes nothing outside this file.

After the usual layers, each token's state gains a decaying sum of the states of all tokens before it. A length cannot
undo that sum, so only `commit` keeps rejected drafts out of it.
"""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import lax

from jaxspec.models import llama
from jaxspec.models.families import Family
from jaxspec.specs.caches import ArraySpec

DECAY = 0.9


def add_tokens(sums, inputs, batch, counts):
    """Returns the slots' sums after each run's first `counts` tokens, and the sum that each token sees."""

    def add_run(sums, run):
        slot, start, count, run_inputs = run

        def add_token(total, token):
            x, is_real = token
            return jnp.where(is_real, DECAY * total + x, total), total

        first = jnp.where(start == 0, 0, sums[slot])
        total, seen = lax.scan(add_token, first, (run_inputs, jnp.arange(batch.width) < count))
        return sums.at[jnp.where(count > 0, slot, len(sums))].set(total, mode="drop"), seen

    return lax.scan(add_run, sums, (batch.slots, batch.segments.starts, counts, inputs))


@dataclass(frozen=True)
class RunningSum:
    size: int

    def arrays(self, page_size):
        return ArraySpec("slot", (self.size,))

    def commit(self, cache, records, batch, kept):
        return add_tokens(cache, records, batch, kept)[0]

    def record_bytes(self, item_bytes):
        return self.size * item_bytes

    def why_no_kernel(self, page_size):
        return None

    def xla_scratch_bytes(self, segments, width, context, item_bytes):
        return 0

    def operations_per_token(self, context):
        return 2 * self.size


@dataclass(frozen=True)
class RunningSumModel(llama.Llama):
    def caches(self):
        return (*super().caches(), RunningSum(self.hidden_size))

    def forward(self, weights, caches, batch, kernels, taps=()):
        result = super().forward(weights, caches[:-1], replace(batch, wanted=None), kernels, taps)
        updated, seen = add_tokens(caches[-1], result.hidden, batch, batch.segments.counts)
        sums, records = (caches[-1], result.hidden) if batch.has_drafts else (updated, None)
        return result._replace(
            hidden=result.hidden + seen / 2, caches=(*result.caches, sums), records=(*result.records, records)
        )


def parse(raw, model_type):
    return RunningSumModel(**vars(llama.parse(raw, "llama")))


FAMILY = Family(RunningSumModel, {"running_sum": "RunningSumForCausalLM"}, parse)
