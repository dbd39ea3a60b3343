"""The kernels for hundreds of tokens, interpreted, lowered for CUDA, and on a GPU."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

from jaxspec_kernels.attention import MANY_SPLITS, Segments, paged_attention, prefill
from jaxspec_kernels.linear import tiled
from jaxspec_kernels.qkv import hopper as qkv
from tests.kernels import test_attention as attention
from tests.kernels import test_projections as projections

# A request that two segments share, one that ends within a pair, padding on either side of a pair, and a late chunk.
SPANS = [(0, 120, 16), (0, 136, 16), (0, 152, 3), (1, 0, 9), (1, 0, 0), (2, 450, 16), (2, 466, 5), (0, 70, 0)]
ATTENTION = {
    "one split": attention.Case(SPANS, 16, dim=128),
    "three splits, small pages": attention.Case(SPANS, 16, page_size=32, splits=3, scale=0.1),
    "pages that a tile does not divide": attention.Case(SPANS[:4], 16, heads=7, page_size=192),
}
PROJECTIONS = {
    "gated": projections.Case(256, 384, 512, "norm adds_one gated"),
    "residual": projections.Case(328, 128, 256, "residual"),
    "logits": projections.Case(256, 64, 256, "norm float32"),
    "qkv": projections.Case(192, 128, 6 * 128, "norm head_norms", dim=128),
}
LARGE_PROJECTIONS = {
    "wide tiles": projections.Case(1024, 1024, 5120, "residual"),
    "wide and gated": projections.Case(512, 4096, 10240, "norm gated"),
    "8B gate": projections.Case(256, 4096, 28672, "norm gated"),
    "27B gate": projections.Case(256, 5120, 34816, "norm adds_one gated"),
    "8B qkv": projections.Case(2048, 4096, 6144, "norm", dim=128),
    "1B qkv": projections.Case(512, 2048, 3072, "norm head_norms", dim=64),
}


def prefill_kernel(case, interpret=False):
    def attend(q, pages, segments, **_):
        options = {"width": case.width, "scale": case.scale, "splits": case.splits}
        return prefill.paged_attention(q, pages, segments, **options, interpret=interpret)

    return attend


def check_that_nans_stay_with_their_token(interpret):
    case = attention.Case([(0, 50, 16), (0, 66, 16)], 16)
    q, pages, segments, _ = attention.make_inputs(case, jnp.bfloat16)
    attend = functools.partial(prefill_kernel(case, interpret), q.reshape(32, 4, 64), segments=segments)
    clean, with_nans = attend(pages), attend(pages.at[segments.page_table[0, 1], :, :, 6].set(jnp.nan))
    np.testing.assert_array_equal(with_nans[:20], clean[:20])
    assert jnp.isnan(with_nans[20:]).all()


def store_row_by_row(ref, rows, first, matrix, interpret):
    """The interpreted `store_rows` rewrites all rows, and would undo what another group stores at the same time."""

    @pl.loop(0, len(rows))
    def _(i):
        @pl.when(rows[i, 0] < ref.shape[0])
        def _():
            ref[rows[i, 0], pl.ds(first, matrix.shape[1])] = matrix[i].astype(ref.dtype)


def interpret_all():
    for case in ATTENTION.values():
        attention.check(prefill_kernel(case, interpret=True), case, jnp.bfloat16, 1e-2)
    check_that_nans_stay_with_their_token(interpret=True)
    tiled.MULTIPROCESSORS = 3  # so that a block takes several tiles, and the gated case's last tile overlaps
    assert tiled.choose_width(256, 512) == 192
    qkv.store_rows = store_row_by_row
    for case in PROJECTIONS.values():
        projections.check(case, "interpret")


def test_interpreted():
    """Each group that waits holds one of XLA's threads, and a process sets the number of those when it starts."""
    command = [sys.executable, "-c", f"from {__name__} import *; interpret_all()"]
    subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | {"PJRT_NPROC": "16"}, check=True, timeout=600
    )


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_lowers_for_cuda(name):
    q, pages, segments, _ = attention.make_inputs(ATTENTION[name], jnp.bfloat16)
    traced = jax.jit(prefill_kernel(ATTENTION[name])).trace(q.reshape(-1, *q.shape[2:]), pages, segments)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def lowers_to_the_tiled_kernel(case, kernels):
    function, operands = projections.make_call(case)
    traced = jax.jit(functools.partial(function, kernels=kernels)).trace(**operands)
    return "tiled_mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("name", PROJECTIONS)
def test_an_invariant_projection_lowers_to_the_tiled_kernel(name):
    assert lowers_to_the_tiled_kernel(PROJECTIONS[name], "invariant")


@pytest.mark.parametrize(
    ("name", "tokens", "outputs", "is_tiled"),
    [
        *[("gated", 256, 28672, True), ("gated", 192, 28672, False), ("gated", 256, 34816, False)],
        *[("residual", 256, 28672, False), ("qkv", 256, 28672, False)],
    ],
)
def test_otherwise_it_does_only_where_it_saves_a_pass_and_divides_evenly(name, tokens, outputs, is_tiled):
    case = PROJECTIONS[name]._replace(tokens=tokens, inputs=64, outputs=outputs)
    assert lowers_to_the_tiled_kernel(case, "pallas") == is_tiled


@pytest.mark.gpu
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_on_the_gpu(name):
    attention.check(prefill_kernel(ATTENTION[name]), ATTENTION[name], jnp.bfloat16, 1e-2)


@pytest.mark.gpu
def test_nans_stay_with_their_token_on_the_gpu():
    check_that_nans_stay_with_their_token(interpret=False)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_a_prefill_attends_with_the_bits_of_decoding(dim):
    spans = [(row, first + 16 * i, 16) for row, first in enumerate([0, 2203]) for i in range(17)]
    q, pages, segments, _ = attention.make_inputs(attention.Case(spans, 16, 32, 8, dim), jnp.bfloat16)
    assert MANY_SPLITS * 64 < 2203  # so that each split has several tiles
    attend = jax.jit(functools.partial(paged_attention, kernels="invariant"), static_argnames="width")
    together = attend(q.reshape(-1, 32, dim), pages, segments, width=16).reshape(q.shape)
    for segment, (row, start, _) in enumerate(spans):
        token = segment % 16
        alone = Segments(segments.page_table, *jnp.array([[row], [start + token], [1]]))
        np.testing.assert_array_equal(
            attend(q[segment, token, None], pages, alone, width=1)[0], together[segment, token]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROJECTIONS | LARGE_PROJECTIONS)
def test_a_tiled_projection_has_the_bits_of_a_streamed_one(name):
    function, operands = projections.make_call((PROJECTIONS | LARGE_PROJECTIONS)[name])
    per_token = {name: operands.get(name) for name in ("x", "residual", "rotation", "write_indices")}
    few = {name: jax.tree.map(lambda x: x[-8:], each) for name, each in per_token.items() if each is not None}
    project = jax.jit(functools.partial(function, kernels="invariant"))
    together = project(**operands)
    if "pages" in operands:  # Writing the last tokens again must then change nothing.
        together, _, pages = together
        alone, _, rewritten = project(**operands | few | {"pages": pages})
        np.testing.assert_array_equal(rewritten, pages)
    else:
        alone = project(**operands | few)
    np.testing.assert_array_equal(together[-8:], alone)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LARGE_PROJECTIONS)
def test_a_tiled_projection_on_the_gpu(name):
    projections.check(LARGE_PROJECTIONS[name], "invariant")
