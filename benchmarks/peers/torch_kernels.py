"""The PyTorch baseline's operations, with alternatives where only a measurement can tell which is faster.

Each operation is compiled separately, so all layers share its compilation and nothing is fused across operations.
In a larger region, Inductor would recompute an activation in every block of the matrix product that reads it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention, noop_mask
from torch.nn.functional import linear, silu

torch._dynamo.config.recompile_limit = 64  # Each function is compiled once for each weight shape.

compiled = functools.partial(torch.compile, fullgraph=True, dynamic=False)
tuned = functools.partial(compiled, options={"coordinate_descent_tuning": True})
autotuned = functools.partial(compiled, options={"max_autotune_gemm": True})


class Norm(NamedTuple):
    gain: Tensor
    eps: float

    def apply(self, x: Tensor) -> Tensor:
        x32 = x.float()
        return (x32 * torch.rsqrt(x32.square().mean(-1, keepdim=True) + self.eps) * self.gain).to(x.dtype)


class Gemm:
    """Matrix products for any number of tokens. They use cuBLAS, or with `autotune` an Inductor template if faster."""

    def __init__(self, autotune: bool) -> None:
        self.linear = autotuned(_linear) if autotune else linear
        self.add = autotuned(_add_linear) if autotune else _add_linear_in_place

    def normed(self, x: Tensor, norm: Norm, weight: Tensor) -> Tensor:
        return self.linear(_normalize(x, norm), weight)

    def gated(self, x: Tensor, norm: Norm, gate_up: Tensor) -> Tensor:
        return _swiglu(self.normed(x, norm, gate_up))


class Gemv:
    """Matrix products for one token, as reductions tuned by coordinate descent. Each is one kernel, with its norm."""

    @staticmethod
    @tuned
    def normed(x: Tensor, norm: Norm, weight: Tensor) -> Tensor:
        return _normed_gemv(x, norm, weight).to(x.dtype)

    @staticmethod
    def gated(x: Tensor, norm: Norm, gate_up: Tensor) -> Tensor:
        # The weight is split before the compiled function, because Inductor tells the GPU to cache any input that a
        # kernel loads from twice.
        return _gated_gemv(x, norm, *gate_up.chunk(2))

    @staticmethod
    @tuned
    def add(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return (residual + (x.float() * weight).sum(1)).to(x.dtype)


class Kernels(NamedTuple):
    products: Gemm | Gemv  # Its `add` may overwrite the residual.
    # Takes queries [heads, width, dim], keys and values [kv_heads, capacity, dim] and the first query's position.
    # Returns [width * heads * dim].
    attend: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@compiled
def rotate_and_store(qkv: Tensor, norms: tuple[Norm, ...], rope: Tensor, cache: Tensor, start: Tensor) -> Tensor:
    """Returns the queries. Keys and values share `cache` [2 * kv_heads, capacity, dim], so one kernel writes both."""
    positions = start + torch.arange(len(qkv), device=qkv.device)
    cos, sin = rope[:, positions]
    stored, _, dim = cache.shape
    heads = qkv.view(len(qkv), -1, dim).transpose(0, 1)
    queries, keys, entries = heads[:-stored], heads[-stored:], heads[-stored:]
    if norms:
        queries, keys = norms[0].apply(queries), norms[1].apply(keys)

    def rotate(x: Tensor) -> Tensor:
        return (x * cos + x.roll(dim // 2, -1) * sin).to(x.dtype)

    is_key = torch.arange(stored, device=qkv.device)[:, None, None] < stored // 2
    cache[:, positions] = torch.where(is_key, rotate(keys), entries)
    return rotate(queries).contiguous()


def attend_bmm(queries: Tensor, keys: Tensor, values: Tensor, start: Tensor) -> Tensor:
    """Query heads that share a KV head become rows of one product, so the cache is not copied for each of them."""
    heads, width, dim = queries.shape
    scores = torch.bmm(queries.view(len(keys), -1, dim), keys.mT)
    weights = _causal_softmax(scores.view(heads, width, -1), dim**-0.5, start)
    return torch.bmm(weights.view_as(scores), values).view_as(queries).transpose(0, 1).flatten()


def attend_flex(queries: Tensor, keys: Tensor, values: Tensor, start: Tensor) -> Tensor:
    """For so few queries Inductor picks its decoding kernel, which splits the context over the whole GPU."""
    return _flex(queries, keys, values, start, _full_block_mask(queries.shape[1], keys.shape[1], keys.device))


@functools.cache
def _full_block_mask(width: int, capacity: int, device: torch.device) -> BlockMask:
    """A mask that keeps every block. Without any mask, the kernel would give the whole context to its first split."""
    return create_block_mask(noop_mask, None, None, width, capacity, device)


@compiled
def _flex(queries: Tensor, keys: Tensor, values: Tensor, start: Tensor, blocks: BlockMask) -> Tensor:
    def causal(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return torch.where(key <= start + query, score, -torch.inf)

    attended = flex_attention(queries[None], keys[None], values[None], causal, blocks, enable_gqa=True)
    return attended[0].transpose(0, 1).flatten()


@compiled
def _causal_softmax(scores: Tensor, scale: float, start: Tensor) -> Tensor:
    query, key = (torch.arange(size, device=scores.device) for size in scores.shape[1:])
    return torch.where(key <= start + query[:, None], scores.float() * scale, -torch.inf).softmax(-1).to(scores.dtype)


@compiled
def _normalize(x: Tensor, norm: Norm) -> Tensor:
    return norm.apply(x)


@compiled
def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


@tuned
def _gated_gemv(x: Tensor, norm: Norm, gate: Tensor, up: Tensor) -> Tensor:
    return (silu(_normed_gemv(x, norm, gate)) * _normed_gemv(x, norm, up)).to(x.dtype)


def _normed_gemv(x: Tensor, norm: Norm, weight: Tensor) -> Tensor:
    # Each output row computes the norm's sum of squares again, which is cheaper than launching a kernel for it.
    x32 = x.float().expand_as(weight)
    return ((x32 * norm.gain * weight).sum(1) * torch.rsqrt(x32.square().mean(1) + norm.eps))[None]


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight)


def _add_linear(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return residual + linear(x, weight)


def _add_linear_in_place(residual: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return residual.addmm_(x, weight.T)
