"""One suite for paged attention, run on the reference, the interpreted kernel and the kernel on a GPU."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec_kernels.attention import Segments, hopper, join, paged_attention, reference, write_pages


class Case(NamedTuple):
    spans: list  # Each segment's (row, start, count).
    width: int
    heads: int = 4
    kv_heads: int = 1
    dim: int = 64
    page_size: int = 64
    splits: int | None = 1
    causal: bool = True
    is_fp8: bool = False
    window: int | None = None
    scale: float | None = None
    has_sinks: bool = False

    @property
    def options(self):
        return {"width": self.width, "causal": self.causal, "window": self.window, "scale": self.scale}

    def sinks(self, dtype):
        return jnp.linspace(-2, 6, self.heads).astype(dtype) if self.has_sinks else None


SMALL = {
    "decode at page edges": Case([(0, 0, 1), (1, 63, 1), (2, 64, 1), (3, 127, 1), (4, 128, 1)], 1, dim=128),
    "ragged verify": Case([(0, 62, 4), (1, 5, 1), (2, 77, 0), (3, 190, 3)], 4, heads=6, kv_heads=2),
    "prefill chunks": Case([(0, 50, 16), (0, 66, 16), (0, 82, 3), (1, 0, 9)], 16),
    "several row blocks": Case([(0, 120, 16), (1, 0, 11)], 16, heads=7, splits=2),
    "a partial row block": Case([(0, 55, 17), (1, 0, 14)], 17),
    "more heads than a block has rows": Case([(0, 70, 2)], 2, heads=71),
    "split context": Case([(0, 254, 4), (1, 2, 2), (2, 9, 0)], 4, dim=128, splits=3),
    "not causal": Case([(0, 60, 8), (1, 3, 5), (2, 9, 0)], 8, splits=2, causal=False),
    "a KV head for each query head": Case([(0, 100, 2)], 2, heads=2, kv_heads=2, splits=2),
    "small pages": Case([(0, 15, 2), (1, 143, 1)], 2, page_size=16, splits=2),
    "large heads": Case([(0, 126, 4), (1, 3, 2)], 4, heads=6, dim=256, splits=2),
    "large pages": Case([(0, 127, 2), (1, 200, 1)], 2, page_size=128),
    "FP8 pages": Case([(0, 190, 4), (1, 3, 2)], 4, dim=128, is_fp8=True),
    "FP8 pages, small heads": Case([(0, 62, 4), (1, 3, 2)], 4, page_size=16, splits=2, is_fp8=True),
    "FP8 pages, large heads": Case([(0, 126, 4)], 4, dim=256, is_fp8=True),
    "a window": Case([(0, 226, 4), (1, 227, 2), (2, 98, 4), (3, 300, 0)], 4, window=100, scale=0.2),
    "a window over splits": Case([(0, 510, 4), (1, 3, 1)], 4, heads=3, splits=3, window=130, page_size=16),
    "a window narrower than a segment": Case([(0, 120, 16), (0, 136, 9)], 16, heads=7, window=5, page_size=32),
    "sinks": Case([(0, 130, 4), (1, 0, 2), (2, 9, 0)], 4, heads=6, kv_heads=2, splits=2, has_sinks=True),
    "sinks and a window": Case([(0, 70, 16), (1, 0, 5)], 16, heads=6, kv_heads=2, window=8, has_sinks=True),
    "a sink in a split without keys": Case([(0, 100, 1)], 1, splits=2, window=8, has_sinks=True),
    "a window, large heads": Case([(0, 190, 4)], 4, heads=2, dim=256, window=70, page_size=16, is_fp8=True),
    "heads in two parts": Case([(0, 190, 4), (1, 3, 2)], 4, dim=512, splits=2, scale=0.03),
    "FP8 pages, heads in two parts": Case([(0, 70, 2)], 2, dim=512, page_size=32, is_fp8=True),
}
LLAMA = {"heads": 32, "kv_heads": 8, "dim": 128, "splits": None}
LARGE = {
    "one long row": Case([(0, 8190, 4)], 4, **LLAMA),
    "a large batch": Case([(row, row * 31 % 1100, row % 9) for row in range(70)], 8, **LLAMA),
    "a large batch on small pages": Case([(row, row * 37, row % 3) for row in range(20)], 2, **LLAMA, page_size=32),
    "large heads, one split": Case([(0, 500 + 32 * i, 32) for i in range(8)], 32, heads=24, kv_heads=4, dim=256),
    "a large batch on FP8 pages": Case([(row, row * 31 % 1100, 1) for row in range(70)], 1, **LLAMA, is_fp8=True),
    "windows and sinks": Case(
        [(row, row * 97, 4) for row in range(9)], 4, 64, 8, splits=None, window=128, has_sinks=True
    ),
    "long windows": Case([(row, 900 + row * 97, 4) for row in range(9)], 4, 32, 16, 256, splits=None, window=1024),
    "long rows of heads in two parts": Case([(0, 3000, 4), (1, 1023, 3)], 4, 32, 4, 512, splits=None),
    "a short prompt": Case([(0, 16 * i, 16) for i in range(16)], 16, **LLAMA),
    "a long chunk": Case([(0, 1000 + 16 * i, 16) for i in range(32)], 16, **LLAMA | {"dim": 64}),
}


def make_inputs(case, dtype):
    """Returns queries, shuffled pages with NaN wherever no query may look, segments, and each row's keys and values."""
    rng = np.random.default_rng(0)
    rows, starts, counts = np.array(case.spans, np.int32).T
    lengths = [max((s + c) * (c > 0) for r, s, c in case.spans if r == row) for row in range(rows.max() + 1)]
    pages_per_row = max(lengths) // case.page_size + 2
    table = rng.permutation(len(lengths) * pages_per_row).reshape(len(lengths), -1).astype(np.int32)
    stored = jnp.float8_e4m3fn if case.is_fp8 else dtype
    pages = np.full((table.size, case.kv_heads, 2, case.page_size, case.dim), np.nan, stored)
    dense = [rng.standard_normal((length, case.kv_heads, 2, case.dim)).astype(stored) for length in lengths]
    for row, kv in enumerate(dense):
        page, offset = np.divmod(np.arange(len(kv)), case.page_size)
        first = min((start for r, start, count in case.spans if r == row and count), default=0)
        oldest = max(0, first - case.window + 1) if case.window else 0
        pages[table[row, page[oldest:]], :, :, offset[oldest:]] = kv[oldest:]
        table[row, : oldest // case.page_size] = table.size  # The interpreter raises if it reads such a page.
    q = (2 * rng.standard_normal((len(rows), case.width, case.heads, case.dim))).astype(dtype)
    return jnp.asarray(q), jnp.asarray(pages), Segments(*map(jnp.asarray, (table, rows, starts, counts))), dense


def exact_attention(query, kv, scale=None, sinks=None):
    query, kv = query.astype(np.float64), kv.astype(np.float64)
    grouped = query.reshape(kv.shape[1], -1, query.shape[-1])
    weights = np.exp(grouped @ kv[:, :, 0].transpose(1, 2, 0) * (scale or query.shape[-1] ** -0.5))
    sunk = 0 if sinks is None else np.exp(np.float64(sinks)).reshape(kv.shape[1], -1, 1)
    return (weights / (weights.sum(-1, keepdims=True) + sunk) @ kv[:, :, 1].swapaxes(0, 1)).reshape(query.shape)


def kernel(case, interpret=False):
    def attend(q, pages, segments, sinks, **options):
        return hopper.paged_attention(
            q, pages, segments, None, sinks, **options, splits=case.splits, interpret=interpret
        )

    return attend


def check(attention, case, dtype, tolerance):
    q, pages, segments, dense = make_inputs(case, dtype)
    sinks = case.sinks(dtype)
    out = attention(q.reshape(-1, *q.shape[2:]), pages, segments, sinks=sinks, **case.options)
    out = np.asarray(out).astype(np.float64).reshape(q.shape)
    assert np.isfinite(out).all()
    for segment, (row, start, count) in enumerate(case.spans):
        for token in range(count):
            seen = dense[row][: start + (token + 1 if case.causal else count)][-(case.window or 0) :]
            want = exact_attention(np.asarray(q)[segment, token], seen, case.scale, sinks)
            assert np.linalg.norm(out[segment, token] - want) < tolerance * np.linalg.norm(want), (segment, token)


@pytest.mark.parametrize("name", SMALL)
def test_reference(name):
    check(
        jax.jit(functools.partial(paged_attention, kernels="xla"), static_argnames=tuple(SMALL[name].options)),
        SMALL[name],
        np.float32,
        1e-5,
    )


@pytest.mark.parametrize("causal", [True, False])
def test_reference_on_a_long_prefill_with_gaps(causal):
    spans = [(0, 0, 0), *((0, start, 16) for start in range(48, 1000, 64)), *((1, 64 * i, 1) for i in range(16))]
    check(reference.paged_attention, Case(spans, 16, causal=causal), np.float32, 1e-5)


@pytest.mark.parametrize(
    ("seed", "page_size", "window"),
    [(0, 16, None), (1, 48, None), (2, 64, None), (3, 256, None), (4, 16, 21), (5, 48, 150)],
)
def test_reference_on_chunks_of_any_length_between_empty_segments(seed, page_size, window):
    """A CPU joins a chunk's segments into tiles, so the chunks begin and end at every place in a tile."""
    rng, spans = np.random.default_rng(seed), []
    for row, length in enumerate(rng.permutation([1, 16, 17, 70, 128, 129, 300])):
        first = rng.integers(200)
        spans += [(row, first + offset, min(16, length - offset)) for offset in range(0, length, 16)]
        spans += [(rng.integers(7), rng.integers(200), 0)] * rng.integers(3)
    check(
        reference.paged_attention,
        Case(spans, 16, heads=6, kv_heads=2, page_size=page_size, window=window),
        np.float32,
        1e-5,
    )


def test_reference_in_groups(monkeypatch):
    monkeypatch.setattr(reference, "MAX_GATHERED_ON_A_CPU", 600)
    check(reference.paged_attention, SMALL["decode at page edges"], np.float32, 1e-5)


@pytest.mark.parametrize("name", SMALL)
def test_kernel_interpreted(name):
    case = SMALL[name]
    check(kernel(case, interpret=True), case, jnp.bfloat16, 1e-2)


def test_a_block_of_the_join_can_take_several_spans(monkeypatch):
    monkeypatch.setattr(join, "MIN_BLOCKS", 2)
    case = SMALL["small pages"]._replace(heads=8)
    check(kernel(case, interpret=True), case, jnp.bfloat16, 1e-2)


@pytest.mark.parametrize("name", SMALL)
def test_kernel_lowers_for_cuda(name):
    case = SMALL[name]
    q, pages, segments, _ = make_inputs(case, jnp.bfloat16)
    q = q.reshape(-1, *q.shape[2:])
    traced = jax.jit(functools.partial(kernel(case), **case.options)).trace(q, pages, segments, case.sinks(q.dtype))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text
    assert "L2::evict_first" in text


@pytest.mark.gpu
@pytest.mark.parametrize("name", SMALL | LARGE)
def test_kernel_on_the_gpu(name):
    case = (SMALL | LARGE)[name]
    check(kernel(case), case, jnp.bfloat16, 1e-2)


@pytest.mark.parametrize("kernels", ["xla", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("start", [10, 61], ids=["within a tile", "across two tiles"])
@pytest.mark.parametrize("width", [4, 16])
def test_a_draft_with_nans_affects_only_itself_and_later_tokens(kernels, start, width):
    q, pages, segments, _ = make_inputs(Case([(0, start, width)], width), jnp.bfloat16)
    attend = jax.jit(lambda pages: paged_attention(q[0], pages, segments, width, kernels=kernels))
    clean, with_nans = attend(pages), attend(pages.at[segments.page_table[0, 0], :, :, start + 2].set(jnp.nan))
    np.testing.assert_array_equal(with_nans[:2], clean[:2])
    assert jnp.isnan(with_nans[2:]).all()


@pytest.mark.parametrize("kernels", ["xla", "interpret", pytest.param("pallas", marks=pytest.mark.gpu)])
def test_a_gate_multiplies_the_output_by_its_sigmoid(kernels):
    q, pages, segments, _ = make_inputs(Case([(0, 70, 3)], 3, heads=2, dim=256), jnp.bfloat16)
    gate, plain = q[0, ::-1], paged_attention(q[0], pages, segments, 3, kernels="xla")
    gated = paged_attention(q[0], pages, segments, 3, kernels=kernels, gate=gate)
    np.testing.assert_allclose(np.float32(gated), np.float32(plain) / (1 + np.exp(-np.float32(gate))), atol=2e-2)


@pytest.mark.parametrize("kernels", ["interpret", pytest.param("invariant", marks=pytest.mark.gpu)])
def test_a_tokens_window_gives_the_same_bits_wherever_its_segment_starts(kernels):
    case = Case([(0, 380, 8)], 8, window=190, has_sinks=True)  # The last token's window begins a tile later.
    q, pages, segments, _ = make_inputs(case, jnp.bfloat16)
    attend = functools.partial(paged_attention, kernels=kernels, window=case.window, sinks=case.sinks(q.dtype))
    alone = segments._replace(starts=segments.starts + 7, counts=segments.counts - 7)
    np.testing.assert_array_equal(attend(q[0], pages, segments, 8)[7:], attend(q[0, 7:], pages, alone, 1))


def test_write_stores_the_real_tokens_and_nothing_else():
    table = jnp.array([[3, 1], [0, 2]])
    segments = Segments(table, rows=jnp.array([0, 1, 1]), starts=jnp.array([3, 7, 100]), counts=jnp.array([3, 1, 0]))
    k, v = np.random.default_rng(0).standard_normal((2, 3, 3, 2, 8), np.float32)
    want = np.zeros((4, 2, 2, 4, 8), np.float32)
    for page, offset, token in [(3, 3, (0, 0)), (1, 0, (0, 1)), (1, 1, (0, 2)), (2, 3, (1, 0))]:
        want[page, :, 0, offset], want[page, :, 1, offset] = k[token], v[token]
    pages = jnp.zeros_like(want)
    np.testing.assert_array_equal(
        write_pages(pages, jnp.asarray(k), jnp.asarray(v), segments.write_indices(3, pages)), want
    )
