"""Engines of one size, so that they share their compiled programs, and a model whose text is known."""

import itertools

import numpy as np

from jaxspec import LLM, SamplingParams
from tests.tiny import BOS, EOS, write_model

MAX_LENGTH = 96
# The pool holds two of the longest requests, and prefill takes 32 tokens at a time.
SIZES = {
    "max_model_len": MAX_LENGTH,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 32,
    "block_size": 8,
    "num_gpu_blocks_override": 24,
}
# The byte-level alphabet begins with the bytes that stand for themselves.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = _PRINTABLE + [byte for byte in range(256) if byte not in _PRINTABLE]


def tokens(text):
    return [_BYTES.index(byte) for byte in text.encode()]


def token(character):
    (only,) = tokens(character)
    return only


SCRIPTS = [
    tokens("abcdefghijk!#$%"),
    tokens("lmnopqrstuv?&()"),
    [*tokens("0123456789_"), EOS, *tokens("+-*")],
    [*tokens("AB"), BOS, *tokens("Cé한D😀EFGHIJKLMNOP")],
]


def write_reciter(folder, scripts):
    """A model that follows each token of a script with the next. No token may lead to two others."""

    def edit(tensors):
        for name in tensors:
            if name.endswith(("o_proj", "down_proj", "lm_head")):
                tensors[name] = np.zeros_like(tensors[name])
        embeddings = tensors["model.embed_tokens"]
        for before, after in itertools.chain(*map(itertools.pairwise, scripts)):
            tensors["lm_head"][after] += embeddings[before] / np.linalg.norm(embeddings[before])

    return write_model(folder, edit=edit)


def make_llm(model, speculative_config=None, **options):
    return LLM(model, speculative_config=speculative_config, dtype="float32", **SIZES | options)


def generate(llm, prompt, **options):
    return llm.generate(prompt, SamplingParams(**options))[0]


def complete(llm, prompt, **options):
    return generate(llm, prompt, **options).outputs[0]


def counter(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")
