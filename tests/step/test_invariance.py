"""With `batch_invariant`, a request's bits do not depend on what else the engine does."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import folder_of
from jaxspec.frontend import Frontend

OPTIONS = {"batch_invariant": True, "load_format": "dummy", "skip_tokenizer_init": True, "max_model_len": 768}
SAMPLING = [{"temperature": 0}, {}, {"top_p": 0.8}, {"top_k": 50, "top_p": 0.9, "repetition_penalty": 1.2}]


def bits(output):
    completion = output.outputs[0]
    return completion.token_ids, [{token: s.logprob.hex() for token, s in step.items()} for step in completion.logprobs]


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [3, pytest.param(32, marks=pytest.mark.slow)])
def test_a_crowd_with_drafts_and_cache_hits_equals_each_request_alone(layers, tmp_path, monkeypatch):
    config = json.loads(Path(folder_of("llama-3.1-8b"), "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
    rng = np.random.default_rng(0)
    shared = rng.integers(100_000, size=500).tolist()
    prompts = [
        {"prompt_token_ids": shared[: rng.integers(500)] + rng.integers(100_000, size=1 + i % 9).tolist()}
        for i in range(100)
    ]
    params = [SamplingParams(max_tokens=12, seed=i, logprobs=5, ignore_eos=True, **SAMPLING[i % 4]) for i in range(100)]
    with LLM(tmp_path, max_num_seqs=1, max_num_batched_tokens=128, enable_prefix_caching=False, **OPTIONS) as llm:
        llm.warmup()  # compiles in parallel
        alone = llm.generate(prompts, params)

    # Random weights make no text that could be looked up, so most of the answer is given as a prediction.
    hinted = [
        replace(each, prediction=str(out.outputs[0].token_ids[:9])) for each, out in zip(params, alone, strict=True)
    ]
    monkeypatch.setattr(Frontend, "_encode_prediction", lambda _, text: json.loads(text))
    speculative = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    with LLM(tmp_path, speculative_config=speculative, max_num_seqs=32, max_num_batched_tokens=336, **OPTIONS) as llm:
        llm.warmup()
        crowd = llm.generate(prompts, hinted)
    assert sum(out.num_cached_tokens for out in crowd) > 1000
    assert sum(out.metrics.speculative_decoding.num_accepted_draft_tokens for out in crowd) > 300
    assert [i for i in range(100) if bits(crowd[i]) != bits(alone[i])] == []


def test_it_is_refused_where_it_cannot_be_kept(tiny_model):
    with pytest.raises(ValueError, match="batch_invariant=True needs the Pallas kernels throughout, but kernels is"):
        LLM(tiny_model, batch_invariant=True, kernels="xla")
    with pytest.raises(ValueError, match="batch_invariant=True needs the Pallas kernels throughout, but they need"):
        LLM(tiny_model, batch_invariant=True, dtype="float32")
    with pytest.raises(ValueError, match="'coupled', not 'standard'"):
        LLM(
            tiny_model,
            batch_invariant=True,
            speculative_config={"method": "ngram", "rejection_sample_method": "standard"},
        )
