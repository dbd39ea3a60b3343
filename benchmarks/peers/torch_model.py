"""The PyTorch baseline's decoder and EAGLE-3 head, for one sequence, with random weights and a random cache."""

import math
from typing import Any

import torch
from torch import Tensor

from peers.torch_kernels import Kernels, Norm, compiled, rotate_and_store

Config = dict[str, Any]


class Layer:
    def __init__(self, config: Config, rope: Tensor, inputs: int) -> None:
        hidden, inner, (_, capacity, dim) = config["hidden_size"], config["intermediate_size"], rope.shape
        heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.attention_norm, self.mlp_norm = _norm(config, hidden), _norm(config, hidden)
        self.qk_norms = (_norm(config, dim), _norm(config, dim)) if config["model_type"] == "qwen3" else ()
        self.qkv, self.out = _random_matrix((heads + 2 * kv_heads) * dim, inputs), _random_matrix(hidden, heads * dim)
        self.gate_up, self.down = _random_matrix(2 * inner, hidden), _random_matrix(hidden, inner)
        self.rope, self.cache = rope, torch.randn(2 * kv_heads, capacity, dim, dtype=torch.bfloat16)

    def __call__(self, kernels: Kernels, x: Tensor, start: Tensor) -> Tensor:
        return self.after_projection(kernels, x, kernels.products.normed(x, self.attention_norm, self.qkv), start)

    def after_projection(self, kernels: Kernels, x: Tensor, qkv: Tensor, start: Tensor) -> Tensor:
        products, (keys, values) = kernels.products, self.cache.chunk(2)
        queries = rotate_and_store(qkv, self.qk_norms, self.rope, self.cache, start)
        x = products.add(x, kernels.attend(queries, keys, values, start).view(len(x), -1), self.out)
        return products.add(x, products.gated(x, self.mlp_norm, self.gate_up), self.down)


class Decoder:
    def __init__(self, config: Config, capacity: int) -> None:
        if config["model_type"] not in ("llama", "qwen3"):
            raise ValueError(f"the baseline runs llama and qwen3 shapes, not {config['model_type']!r}")
        hidden, vocab, rope = config["hidden_size"], config["vocab_size"], _rope_table(config, capacity)
        self.embedding, self.norm = _random_matrix(vocab, hidden), _norm(config, hidden)
        self.layers = [Layer(config, rope, hidden) for _ in range(config["num_hidden_layers"])]
        self.lm_head = self.embedding if config.get("tie_word_embeddings") else _random_matrix(vocab, hidden)

    def __call__(
        self, kernels: Kernels, tokens: Tensor, start: Tensor, taps: tuple[int, ...] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """Returns the logits, and the inputs of the layers listed in `taps`."""
        x, features = self.embedding[tokens], []
        for index, layer in enumerate(self.layers):
            features += [x.clone() for tap in taps if tap == index]
            x = layer(kernels, x, start)
        return kernels.products.normed(x, self.norm, self.lm_head), features


class EagleDrafter:
    """Position i takes the target's features at i and the token at i + 1, and predicts the token at i + 2."""

    def __init__(self, config: Config, target: Decoder, capacity: int) -> None:
        hidden, depth = config["hidden_size"], len(target.layers)
        if "draft_vocab_size" not in config or config["num_hidden_layers"] != 1 or hidden != target.lm_head.shape[1]:
            raise ValueError("the drafter must be an EAGLE-3 head of one layer, as wide as the target")
        self.taps = (min(2, depth - 1), depth // 2, max(depth - 3, 0))
        self.embedding, self.fc = target.embedding, _random_matrix(hidden, len(self.taps) * hidden)
        self.layer = Layer(config, _rope_table(config, capacity), 2 * hidden)
        self.state_norm, self.norm = _norm(config, hidden), _norm(config, hidden)
        self.lm_head = _random_matrix(config["draft_vocab_size"], hidden)
        self.token_ids = torch.randperm(len(target.embedding))[: len(self.lm_head)]

    def fuse(self, features: list[Tensor]) -> Tensor:
        return torch.cat(features, -1) @ self.fc.T

    def __call__(self, kernels: Kernels, tokens: Tensor, state: Tensor, start: Tensor) -> Tensor:
        joined = _normalize_and_concatenate(self.embedding, tokens, self.layer.attention_norm, state, self.state_norm)
        return self.layer.after_projection(kernels, state, joined @ self.layer.qkv.T, start)

    def draft(self, kernels: Kernels, state: Tensor) -> Tensor:
        return self.token_ids[kernels.products.normed(state, self.norm, self.lm_head).argmax(-1)]


@compiled
def _normalize_and_concatenate(
    embedding: Tensor, tokens: Tensor, token_norm: Norm, state: Tensor, state_norm: Norm
) -> Tensor:
    return torch.cat([token_norm.apply(embedding[tokens]), state_norm.apply(state)], -1)


def _random_matrix(rows: int, inputs: int) -> Tensor:
    return torch.empty(rows, inputs, dtype=torch.bfloat16).normal_(std=inputs**-0.5)


def _norm(config: Config, size: int) -> Norm:
    return Norm(torch.ones(size, dtype=torch.bfloat16), config["rms_norm_eps"])


def _rope_table(config: Config, capacity: int) -> Tensor:
    """Returns cosines and sines as [2, capacity, dim]. The first half of the sines is negated for the rotation."""
    dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    frequencies = float(config.get("rope_theta", 10000)) ** (-torch.arange(0, dim, 2) / dim)
    if (scaling := config.get("rope_scaling") or {}).get("rope_type") == "llama3":
        low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
        turns = frequencies * scaling["original_max_position_embeddings"] / math.tau
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = frequencies * (kept + (1 - kept) / scaling["factor"])
    angles = torch.arange(capacity)[:, None] * torch.cat([-frequencies, frequencies])
    return torch.stack([angles.cos(), angles.sin()])
