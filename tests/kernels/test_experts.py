"""Each form of the experts against a loop in NumPy. A CPU runs the forms of a GPU too."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec_kernels.experts import Experts, mix, reference, route, scratch_bytes
from jaxspec_kernels.experts.tiles import group_into_tiles
from jaxspec_kernels.linear import FP8, Projection
from jaxspec_kernels.linear.reference import dequantize

COUNT, CHOSEN, HIDDEN, WIDTH = 7, 3, 12, 10
FORMS = {"by tile": reference.by_tile, "by pair": reference.by_pair, "through all": reference.through_all}
SCALES = {"plain": None, "fp8 rows": (1,), "fp8 blocks": (2, 2)}  # the rows and columns that share a scale


def random_experts(block=None, count=COUNT, hidden=HIDDEN, width=WIDTH):
    random = np.random.default_rng(0)

    def projection(*shape):
        weight = random.standard_normal(shape, np.float32) * shape[1] ** -0.5
        if block is None:
            return Projection(jnp.asarray(weight))
        grid = [size // step for size, step in zip(shape, block, strict=False)]
        return Projection(jnp.asarray(weight, FP8), jnp.asarray(random.uniform(0.5, 2, grid), jnp.float32))

    return Experts(projection(count * 2 * width, hidden), projection(count * hidden, width))


def random_inputs(tokens, count=COUNT, hidden=HIDDEN):
    """Every token prefers expert 2, which therefore needs several tiles."""
    random = np.random.default_rng(1)
    logits = random.standard_normal((tokens, count), np.float32) + np.float32(9) * (np.arange(count) == 2)
    return jnp.asarray(random.standard_normal((tokens, hidden), np.float32)), jnp.asarray(logits)


def expected_outputs(x, experts, chosen):
    gate_up, down = (np.asarray(p.weight if p.scale is None else dequantize(p.weight, p.scale)) for p in experts)

    def run(token, expert):
        gate, up = np.split(np.split(gate_up, COUNT)[expert] @ token, 2)
        return np.split(down, COUNT)[expert] @ (gate / (1 + np.exp(-gate)) * up)

    return np.array([[run(token, e) for e in own] for token, own in zip(np.asarray(x), chosen.tolist(), strict=True)])


@pytest.mark.parametrize(("tokens", "scales"), [(1, "fp8 blocks"), (37, "fp8 rows"), (300, "plain")])
@pytest.mark.parametrize("form", FORMS)
def test_every_pair_gets_its_experts_output(form, tokens, scales):
    experts, (x, logits) = random_experts(SCALES[scales]), random_inputs(tokens)
    chosen = route(logits, jnp.ones(tokens, bool), CHOSEN, renormalize=True).experts
    outputs = jax.jit(functools.partial(FORMS[form], reference.run_expert))(x, experts, chosen)
    np.testing.assert_allclose(outputs, expected_outputs(x, experts, chosen), atol=1e-4)


@pytest.mark.parametrize("renormalize", [True, False])
def test_nans_in_padding_and_in_unchosen_experts_reach_no_token(renormalize):
    experts, (x, logits), is_real = random_experts(), random_inputs(9), np.arange(9) % 3 > 0
    logits = logits.at[:, [0, -1]].set(-30)
    probabilities = np.asarray(jax.nn.softmax(logits))
    chosen = np.argsort(-probabilities)[:, :CHOSEN]
    shares = np.take_along_axis(probabilities, chosen, axis=1)
    shares /= shares.sum(axis=1, keepdims=True) if renormalize else 1
    expected = (expected_outputs(x, experts, chosen) * shares[..., None]).sum(axis=1) * is_real[:, None]

    @jax.jit
    def run(x, logits, experts):
        return mix(x, experts, route(logits, jnp.asarray(is_real), CHOSEN, renormalize=renormalize), fp8_input=False)

    down = Projection(experts.down.weight.at[:HIDDEN].set(jnp.nan).at[-HIDDEN:].set(jnp.nan))
    outputs = run(x.at[~is_real].set(jnp.nan), logits.at[~is_real].set(jnp.nan), experts._replace(down=down))
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


jitted_tiles = jax.jit(group_into_tiles, static_argnums=(1, 2))
own_experts = st.lists(st.integers(0, 4), min_size=2, max_size=2, unique=True) | st.just([5, 5])  # 5 is padding


@pytest.mark.parametrize("size", [1, 4, 11])
@settings(deadline=None)
@given(st.lists(own_experts, min_size=11, max_size=11))
def test_tiles_hold_any_routing_and_only_touched_experts_have_one(size, chosen):
    chosen = np.array(chosen, np.int32)
    tiles, (tokens, places) = jax.device_get(jitted_tiles(jnp.asarray(chosen), 5, size)), np.nonzero(chosen < 5)
    rows = tiles.rows[tokens, places]
    assert tiles.in_use == sum(-(-np.bincount(chosen[tokens, places]) // size)) and (rows < tiles.in_use * size).all()
    np.testing.assert_array_equal(tiles.tokens.reshape(-1)[rows], tokens)
    np.testing.assert_array_equal(tiles.experts[rows // size], chosen[tokens, places])


@pytest.mark.parametrize(("form", "tokens"), [("by tile", 1), ("by tile", 600), ("by pair", 2), ("through all", 600)])
def test_the_budget_covers_the_compiled_temporaries(form, tokens):
    count, hidden, chosen = 32, 256, 4
    experts, (x, _) = random_experts(None, count, hidden, width=96), random_inputs(tokens, count, hidden)
    run = jax.jit(lambda *operands: FORMS[form](reference.run_expert, *operands).sum(axis=1))
    used = run.lower(x, experts, jnp.zeros((tokens, chosen), jnp.int32)).compile().memory_analysis().temp_size_in_bytes
    assert used <= sum(scratch_bytes(tokens, each.weight.shape, count, chosen, 4) for each in experts)
