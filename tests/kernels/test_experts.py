"""XLA's forms of the experts against NumPy, and the kernel run interpreted, lowered for CUDA, and on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec_kernels.experts import Experts, Rule, mix, norm_and_logits, reference, route, route_and_mix, scratch_bytes
from jaxspec_kernels.experts.tiles import group_into_tiles
from jaxspec_kernels.linear import FP8, Norm, Projection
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
        routes = route(logits, jnp.asarray(is_real), CHOSEN, renormalize=renormalize)
        return mix(x, experts, routes, kernels="xla", fp8_input=False)

    down = Projection(experts.down.weight.at[:HIDDEN].set(jnp.nan).at[-HIDDEN:].set(jnp.nan))
    outputs = run(x.at[~is_real].set(jnp.nan), logits.at[~is_real].set(jnp.nan), experts._replace(down=down))
    np.testing.assert_allclose(outputs, expected, atol=1e-5)


sorted_tiles = jax.jit(group_into_tiles, static_argnums=(1, 2))
own_experts = st.lists(st.integers(0, 4), min_size=2, max_size=2, unique=True) | st.just([5, 5])  # 5 is padding


@pytest.mark.parametrize("size", [1, 4, 11])
@settings(deadline=None)
@given(st.lists(own_experts, min_size=11, max_size=11))
def test_tiles_hold_any_routing_and_only_touched_experts_have_one(size, chosen):
    chosen = np.array(chosen, np.int32)
    tiles, (tokens, places) = jax.device_get(sorted_tiles(jnp.asarray(chosen), 5, size)), np.nonzero(chosen < 5)
    rows = tiles.rows[tokens, places]
    assert sum(tiles.experts < 5) == sum(-(-np.bincount(chosen[tokens, places]) // size))
    np.testing.assert_array_equal(tiles.tokens.reshape(-1)[rows], tokens)
    np.testing.assert_array_equal(tiles.experts[rows // size], chosen[tokens, places])


@pytest.mark.parametrize(("form", "tokens"), [("by tile", 1), ("by tile", 600), ("by pair", 2), ("through all", 600)])
def test_the_budget_covers_the_compiled_temporaries(form, tokens):
    count, hidden, chosen = 32, 256, 4
    experts, (x, _) = random_experts(None, count, hidden, width=96), random_inputs(tokens, count, hidden)
    run = jax.jit(lambda *operands: FORMS[form](reference.run_expert, *operands).sum(axis=1))
    used = run.lower(x, experts, jnp.zeros((tokens, chosen), jnp.int32)).compile().memory_analysis().temp_size_in_bytes
    assert used <= sum(scratch_bytes(tokens, each.weight.shape, count, chosen, 4) for each in experts)


# The tokens, the experts, the hidden size, the width, and the rows and columns that share a scale.
SMALL = {
    "one token": (1, 5, 64, 64, None),
    "one token that the blocks route": (1, 32, 64, 64, None),
    "drafts with a tile for each expert": (4, 5, 128, 64, None),
    "drafts with a tile for each pair": (4, 32, 64, 64, None),
    "a batch": (12, 9, 64, 64, None),
    "an expert with two sorted tiles": (36, 9, 64, 64, None),
    "fp8": (2, 4, 256, 128, (1,)),
    "a grid of scales": (9, 4, 128, 256, (128, 128)),
}
LARGE = {
    "30B, one token": (1, 128, 2048, 768, None),
    "30B, drafts": (4, 128, 2048, 768, None),
    "30B, a batch": (32, 128, 2048, 768, None),
    "30B, prefill": (512, 128, 2048, 768, None),
    "35B in fp8, one token": (1, 256, 2048, 512, (128, 128)),
    "35B in fp8, a batch": (32, 256, 2048, 512, (128, 128)),
    "35B in fp8, drafts": (4, 256, 2048, 512, (128, 128)),
    "35B in fp8, prefill": (2048, 256, 2048, 512, (128, 128)),
    "35B with a scale for each row": (128, 256, 2048, 512, (1,)),
}


def mix_with_padding(kernels, x, logits, experts):
    is_real, rule = jnp.arange(len(x)) % 4 < 3, Rule(2 if logits.shape[1] < 100 else 8, renormalizes=True)
    return route_and_mix(x, experts, logits, is_real, rule, kernels=kernels, fp8_input=False)


def check_kernel(case, kernels):
    tokens, count, hidden, width, block = case
    (x, logits), experts = random_inputs(tokens, count, hidden), random_experts(block, count, hidden, width)
    narrow = experts if block else jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), experts)
    run = jax.jit(mix_with_padding, static_argnums=0)
    exact, ours = run("xla", x, logits, experts), run(kernels, x.astype(jnp.bfloat16), logits, narrow)
    errors = np.linalg.norm(np.asarray(ours, np.float32) - exact, axis=-1)
    assert (errors <= 2e-2 * np.linalg.norm(exact, axis=-1)).all()


@pytest.mark.parametrize("name", SMALL)
def test_kernel_interpreted(name):
    check_kernel(SMALL[name], "interpret")


@pytest.mark.parametrize("name", [*SMALL, *(pytest.param(name, marks=pytest.mark.slow) for name in LARGE)])
def test_kernel_lowers_for_cuda(name):
    tokens, count, hidden, width, block = (SMALL | LARGE)[name]

    def projection(*shape):
        grid = block and jax.ShapeDtypeStruct(
            [size // step for size, step in zip(shape, block, strict=False)], "float32"
        )
        return Projection(jax.ShapeDtypeStruct(shape, FP8 if block else jnp.bfloat16), grid)

    experts = Experts(projection(count * 2 * width, hidden), projection(count * hidden, width))
    x, logits = random_inputs(tokens, count, hidden)
    traced = jax.jit(mix_with_padding, static_argnums=0).trace("pallas", x.astype(jnp.bfloat16), logits, experts)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "dot_general" not in text


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL | LARGE)
def test_kernel_on_the_gpu(name):
    check_kernel((SMALL | LARGE)[name], "pallas")


ROUTER_KERNELS = ["interpret", pytest.param("pallas", marks=pytest.mark.gpu)]


def routes_in_kernels(logits, is_real, rule, kernels):
    from jaxspec_kernels.experts import router

    return router.route(logits, is_real.astype(jnp.int32), rule=rule, interpret=kernels == "interpret")


@pytest.mark.parametrize(("count", "rule"), [(32, Rule(4, True)), (128, Rule(8, True)), (512, Rule(10, False))])
@pytest.mark.parametrize("kernels", ROUTER_KERNELS)
def test_the_kernel_routes_as_xla_does_also_in_ties(kernels, count, rule):
    logits = np.random.default_rng(0).standard_normal((8, count), np.float32)
    logits[1], logits[2], logits[3], logits[4] = 0, np.ceil(abs(logits[2])), np.floor(logits[3]) - 200, np.nan
    is_real = jnp.arange(6) < 5
    ours = routes_in_kernels(jnp.asarray(logits), is_real, rule, kernels)
    exact = route(jnp.asarray(logits[:6]), is_real, rule.chosen, renormalize=rule.renormalizes)
    np.testing.assert_array_equal(ours.experts, exact.experts)
    np.testing.assert_allclose(ours.shares, exact.shares, rtol=1e-4)


def router_operands(tokens, count, hidden, adds_one):
    random = np.random.default_rng(0)
    shapes = (tokens, hidden), hidden, (count, hidden), count
    x, gain, weight, bias = (jnp.asarray(random.standard_normal(shape), jnp.bfloat16) for shape in shapes)
    return 3 * x, Norm(gain, 1e-6, adds_one), Projection(weight * hidden**-0.5, bias=bias if adds_one else None)


@pytest.mark.parametrize(("adds_one", "small", "large"), [(False, 256, 2048), (True, 256, 2048), (True, 320, 2880)])
@pytest.mark.parametrize("kernels", ROUTER_KERNELS)
def test_the_kernel_gives_the_norm_and_the_routers_logits(kernels, adds_one, small, large):
    x, norm, router = router_operands(*((2, 8, small) if kernels == "interpret" else (8, 128, large)), adds_one)
    normed, logits = jax.tree.map(
        lambda y: np.asarray(y, np.float32), norm_and_logits(x, norm, router, kernels=kernels)
    )
    np.testing.assert_allclose(normed, np.asarray(norm(x), np.float32), rtol=2**-6)
    bias = np.asarray(router.bias, np.float32) if adds_one else 0
    np.testing.assert_allclose(logits, normed @ np.asarray(router.weight, np.float32).T + bias, atol=1e-4)


@pytest.mark.parametrize(("tokens", "kernels"), [(1, 3), (4, 4), (32, 4)])
def test_a_small_batch_needs_few_kernels_and_no_sort(tokens, kernels):
    count, hidden, width = 32, 192, 64
    experts = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), random_experts(None, count, hidden, width))

    def layer(x, norm, router, experts):
        x, logits = norm_and_logits(x, norm, router, kernels="pallas")
        return route_and_mix(
            x, experts, logits, jnp.ones(tokens, bool), Rule(4, False), kernels="pallas", fp8_input=False
        )

    traced = jax.jit(layer).trace(*router_operands(max(tokens, 8), count, hidden, True), experts)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @mosaic_gpu") == kernels
    assert not any(name in text for name in ("top_k", "stablehlo.sort", "stablehlo.gather", "stablehlo.reduce"))
