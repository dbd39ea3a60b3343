"""Random models for what the trained family lacks: biases, q/k norms, tied embeddings, EAGLE-1 and DSpark."""

from dataclasses import replace

import numpy as np

from jaxspec import LLM
from jaxspec.loading.native.checkpoint import save_native
from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.models.llama import Llama
from jaxspec.specs.weights import shapes_of
from tests.drafters.layouts import random_tensors
from tests.engine.harness import loop_of

EXTRAS = {"qk_norm": True, "qkv_bias": True, "out_bias": True, "mlp_bias": True}
TARGET = Llama(256, 64, 256, num_layers=2, num_heads=8, num_kv_heads=4, head_dim=64, max_positions=256, **EXTRAS)


def head(method, **options):
    return DraftNetConfig(**vars(TARGET), method=method, target_hidden_size=TARGET.hidden_size, **options)


CONFIGS = {
    "target": TARGET,
    "tied": replace(TARGET, tie_embeddings=True),
    "odd vocabulary": replace(TARGET, vocab_size=257),
    "odd draft": replace(TARGET, num_heads=3, num_kv_heads=1),
    "eagle": head("eagle", taps=(2,), fc_bias=True),
    "eagle3": head("eagle3", taps=(0, 1)),
    "dflash": head("dflash", taps=(0, 1), block_size=4),
    "dspark": head("dspark", taps=(0, 1), block_size=3, sample_from_anchor=True, markov_rank=4),
}


def runner_of(model, shards, drafter=None, **options):
    llm = LLM(model, speculative_config=drafter, tensor_parallel_size=shards, skip_tokenizer_init=True, **options)
    runner = loop_of(llm).runner
    runner.close = lambda: None  # The runner outlives the LLM, which closes when it is dropped.
    return runner


def write_family(folder):
    for seed, (name, config) in enumerate(CONFIGS.items()):
        weights = random_tensors(shapes_of(config.weights()), seed)
        weights |= {name: x - np.float32(1) for name, x in weights.items() if name.endswith(".bias")}
        save_native(folder / name, config, weights)
    return folder
