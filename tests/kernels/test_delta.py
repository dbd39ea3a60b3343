"""One suite for the gated delta rule: its XLA forms, and its kernels interpreted, lowered for CUDA and on a GPU."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec_kernels import delta
from jaxspec_kernels.attention import Segments
from jaxspec_kernels.delta import DeltaInputs, DeltaParameters, DeltaState
from jaxspec_kernels.linear import Norm

DIM, SLOTS, TAPS = 128, 5, 4


class Case(NamedTuple):
    operation: str
    width: int
    segments: list  # the slot, start and count of each
    key_heads: int = 1
    heads: int = 2
    keys_are_alike: bool = False


STEP = [(3, 70, 3), (SLOTS, 0, 0), (0, 0, 2)]
RUNS = [(1, 0, 32), (1, 32, 32), (1, 64, 2), (4, 9, 1), (2, 40, 32), (SLOTS, 0, 0)]
SMALL = {
    "decode": Case("decode", 1, [(2, 5, 1), (SLOTS, 0, 0), (1, 0, 1)], key_heads=2, heads=4),
    "verify": Case("verify", 3, STEP),
    "commit": Case("commit", 4, STEP),
    "prefill": Case("prefill", 32, RUNS, heads=1),
}
LARGE = {
    "27B verify": Case("verify", 7, [(3, 70, 7), (1, 5, 4)], 16, 48),
    "27B prefill": Case("prefill", 32, [(1, 32 * i + 7, 32) for i in range(9)] + RUNS[3:], 16, 48),
    "alike keys": Case("prefill", 32, [(1, 32 * i, 32) for i in range(8)], keys_are_alike=True),
}


def make_operands(case):
    """Padding, and every slot in which a request starts, hold NaN."""
    rng, (slots, starts, counts) = np.random.default_rng(0), np.array(case.segments, np.int32).T
    tokens, channels = len(slots) * case.width, (2 * case.key_heads + case.heads) * DIM

    def normal(*shape, dtype=jnp.bfloat16):
        return rng.standard_normal(shape, np.float32).astype(dtype)

    inputs = DeltaInputs(normal(tokens, channels + case.heads * DIM), normal(tokens, 2 * case.heads, dtype=np.float32))
    if case.keys_are_alike:
        inputs.projected[:] = inputs.projected[0] + inputs.projected / 8
    state = DeltaState(normal(SLOTS, case.heads, DIM, DIM, dtype=np.float32), normal(SLOTS, case.heads, 3, 3 * DIM))
    shared, sharers = state.history[..., : 2 * DIM], case.heads // case.key_heads
    shared[:] = shared[:, ::sharers].repeat(sharers, axis=1)  # Heads that share a key have equal copies of its history.
    for array in inputs:
        array[(np.arange(case.width) >= counts[:, None]).ravel()] = np.nan
    for array in state:
        array[slots[(starts == 0) & (counts > 0)]] = np.nan
    rates, bias = np.linspace(-5, 1, case.heads, dtype=np.float32), normal(case.heads, dtype=np.float32)
    parameters = DeltaParameters(normal(channels, 1, TAPS), rates, bias, Norm(normal(DIM), 1e-6))
    segments = Segments(np.zeros((SLOTS, 1), np.int32), slots, starts, counts)
    return jax.tree.map(jnp.asarray, (inputs, parameters, state, segments))


def by_the_equations(case):
    """The outputs and the state, one token and one head at a time in float64."""
    inputs, parameters, state, _ = jax.tree.map(lambda x: np.array(x, np.float64), make_operands(case))
    outputs = np.zeros((len(inputs.projected), case.heads, DIM))
    projected, taps = inputs.projected.reshape(len(outputs), -1, DIM), parameters.convolution.reshape(-1, DIM, TAPS)

    def silu(x):
        return x / (1 + np.exp(-x))

    for index, (slot, start, count) in enumerate(case.segments):
        for offset, head in np.ndindex(count, case.heads):
            token, key_head = index * case.width + offset, head // (case.heads // case.key_heads)
            matrix, history = state.matrix[slot, head], state.history[slot, head]
            if start + offset == 0:
                matrix[:], history[:] = 0, 0
            own = [key_head, case.key_heads + key_head, 2 * case.key_heads + head]
            window = np.vstack([history, projected[token, own].ravel()])
            history[:] = window[1:]
            q, k, v = silu((window.T * taps[own].reshape(-1, TAPS)).sum(axis=1)).reshape(3, DIM)
            q, k = (x / np.sqrt(x @ x + 1e-6) for x in (q, k))
            a, b = inputs.gates[token, [head, case.heads + head]]
            matrix *= np.exp(-np.exp(parameters.log_rate[head]) * np.logaddexp(0, a + parameters.decay_bias[head]))
            matrix += np.outer((v - matrix @ k) / (1 + np.exp(-b)), k)
            out, gate = matrix @ q / np.sqrt(DIM), silu(projected[token, own[2] + case.heads])
            outputs[token, head] = out / np.sqrt(np.mean(out**2) + 1e-6) * parameters.norm.gain * gate
    outputs = outputs.reshape(len(outputs), -1)
    return {"verify": outputs, "commit": state}.get(case.operation, (outputs, state))


def call(case, kernels):
    return jax.jit(functools.partial(getattr(delta, case.operation), width=case.width, kernels=kernels))


def check(case, kernels, tolerance=2e-2):
    results = call(case, kernels)(*make_operands(case))
    for got, want in zip(jax.tree.leaves(results), jax.tree.leaves(by_the_equations(case)), strict=True):
        got, want = (np.asarray(x, np.float64).reshape(len(x), -1) for x in (got, want))
        assert (np.linalg.norm(got - want, axis=1) <= tolerance * np.linalg.norm(want, axis=1)).all()


@pytest.mark.parametrize("kernels", ["xla", "interpret"])
@pytest.mark.parametrize("name", SMALL)
def test_results_follow_the_equations(name, kernels):
    check(SMALL[name], kernels, tolerance=5e-3)


@pytest.mark.parametrize(
    "case",
    [SMALL["prefill"], LARGE["alike keys"]._replace(heads=1), Case("prefill", 8, [(1, 5, 8), (1, 13, 2)], 2, 4)],
    ids=["runs", "alike keys", "shared keys"],
)
def test_the_chunked_kernel_interpreted(case, monkeypatch):
    from jaxspec_kernels.delta import hopper_chunked

    by_chunk = hopper_chunked.by_chunk
    monkeypatch.setattr(hopper_chunked, "by_chunk", lambda *operands, interpret: by_chunk(*operands, interpret=True))
    check(case, "pallas")


@pytest.mark.parametrize("name", SMALL)
def test_kernel_lowers_for_cuda(name):
    traced = call(SMALL[name], "pallas").trace(*make_operands(SMALL[name]))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL | LARGE)
def test_kernel_on_the_gpu(name):
    check((SMALL | LARGE)[name], "pallas")


@pytest.mark.gpu
def test_a_token_gets_the_same_bits_from_prefill_verify_commit_and_decode():
    case = Case("prefill", 4, [(1, 9, 4), (1, 13, 4)])
    inputs, parameters, state, segments = make_operands(case)
    outputs, final = call(case, "invariant")(inputs, parameters, state, segments)

    def run(operation, first, count, state):
        tokens = jax.tree.map(lambda x: x[first : first + count], inputs)
        segment = Segments(segments.page_table, *jnp.array([[1], [9 + first], [count]]))
        return call(Case(operation, count, []), "invariant")(tokens, parameters, state, segment)

    np.testing.assert_array_equal(run("verify", 0, 7, state), outputs[:7])
    last, state = run("decode", 7, 1, run("commit", 0, 7, state))
    jax.tree.map(np.testing.assert_array_equal, (last, state), (outputs[7:], final))
