"""Every family with experts, against transformers and against its own plain decoding."""

import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.layers.vocabulary import LM_HEAD
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.native.checkpoint import save_native
from jaxspec.loading.random import random_weights
from jaxspec.models.families import FAMILIES, parse_config
from jaxspec.specs.caches import CacheSizes, arrays_of
from jaxspec.specs.token_batch import TokenBatch
from jaxspec.training.draft_net import net_config
from jaxspec.training.programs import tapped_states
from jaxspec.training.settings import Settings
from jaxspec_kernels.attention import Segments
from tests.engine.harness import generate, metrics_of
from tests.experts.families import HYBRIDS, NAMES, OPTIONS, config_of, every_family, job
from tests.hybrid.harness import (
    MTP,
    acceptance_histogram,
    assert_same,
    logprobs_of,
    make_llm,
    plain_decoder,
    with_pages,
)
from tests.models.test_hybrid import recorded
from tests.models.test_logits import FIXTURES, relative_error

JOBS = [job(length, 30, seed) for seed, length in enumerate([41, 41, 9, 44, 37, 3])]
PAIRS = [(name, drafter) for name in NAMES for drafter in ("ngram", "draft_model", "eagle3", "dflash")]
PAIRS += [(name, drafter) for name in HYBRIDS for drafter in ("mtp", "mtp unpadded")]


@functools.cache
def plain_outputs(name):
    return plain_decoder(FIXTURES / name, **OPTIONS)(JOBS)


@every_family()
def test_logits_match_transformers(name):
    assert relative_error(name) < 1e-5


@every_family("qwen3_5_moe")
def test_greedy_text_matches_transformers(name):
    expected, drafter = recorded(name), MTP if name in HYBRIDS else None
    params = SamplingParams(temperature=0, max_tokens=len(expected["greedy"]), detokenize=False)
    with make_llm(
        FIXTURES / name, drafter, max_num_seqs=1, block_size=128, num_gpu_blocks_override=1, **OPTIONS
    ) as llm:
        (output,) = llm.generate({"prompt_token_ids": expected["tokens"].tolist()}, params)
    assert list(output.outputs[0].token_ids) == expected["greedy"].tolist()


@every_family("granitemoe")
def test_training_finds_the_models_logits_from_its_final_state(name):
    target, expected = open_checkpoint(FIXTURES / name), recorded(name)
    weights = load_weights(target, jnp.float32)
    (states,) = tapped_states(target.config, (), weights, jnp.asarray(expected["tokens"])[None])
    np.testing.assert_allclose(states @ weights[LM_HEAD].T, expected["logits"], atol=1e-3)


def test_granites_taps_are_not_left_divided_by_its_residual_multiplier():
    target, tokens = open_checkpoint(FIXTURES / "granitemoe"), jnp.arange(5)
    weights, hidden = load_weights(target, jnp.float32), target.config.hidden_size
    (states,) = tapped_states(target.config, (0,), weights, tokens[None])
    embedded = weights["embed.weight"][tokens] * config_of("granitemoe")["embedding_multiplier"]
    np.testing.assert_allclose(states[:, :hidden], embedded, rtol=1e-5)


def speculative_config(name, drafter, folder):
    if drafter == "draft_model":  # It has experts too.
        return {"model": FIXTURES / "qwen3_moe"}
    if drafter not in ("eagle3", "dflash"):
        return {"method": drafter.split()[0], "disable_padded_drafter_batch": "unpadded" in drafter}
    net = net_config(open_checkpoint(FIXTURES / name).config, Settings(method=drafter, layers=1))
    assert net.experts is None
    save_native(folder, net, random_weights(net, jnp.float32, seed=0))
    return {"model": folder}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "drafter"), PAIRS)
def test_a_drafter_gives_the_plain_text_under_preemption_and_prefix_hits(name, drafter, tmp_path):
    with make_llm(FIXTURES / name, speculative_config(name, drafter, tmp_path / "net"), **OPTIONS) as llm:
        outputs = generate(with_pages(llm, 32), JOBS) + generate(llm, JOBS[:2])
        assert metrics_of(llm)["num_preemptions"] > 0
    assert_same(outputs, plain_outputs(name) + plain_outputs(name)[:2])
    assert any(output.num_cached_tokens for output in outputs)
    assert acceptance_histogram(outputs)[0] > 0 and acceptance_histogram(outputs)[1:].any()


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("drafter", [None, {"method": "ngram", "num_speculative_tokens": 3}], ids=["plain", "ngram"])
def test_published_weights_give_the_greedy_text_of_transformers(drafter):
    records = [json.loads(line) for line in (Path(__file__).parents[1] / "data/granite-1b-a400m-greedy.jsonl").open()]
    sizes = {"dtype": "float32", "max_model_len": 256, "max_num_seqs": len(records), "max_num_batched_tokens": 128}
    with LLM("ibm-granite/granite-3.1-1b-a400m-instruct", speculative_config=drafter, **sizes) as llm:
        prompts = [{"prompt_token_ids": record["prompt_token_ids"]} for record in records]
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=32, logprobs=0))
    for record, output in zip(records, outputs, strict=True):
        (sample,) = output.outputs
        assert (sample.token_ids, sample.text) == (record["token_ids"], record["text"]), record["id"]
        assert logprobs_of(sample) == pytest.approx(record["logprobs"], abs=2e-3)
    assert drafter is None or acceptance_histogram(outputs)[1:].any()


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("mixtral", {"num_experts_per_tok": 6}, "num_experts_per_tok"),
        ("mixtral", {"num_local_experts": 10**9}, "num_local_experts"),
        ("mixtral", {"sliding_window": 16}, "sliding_window"),
        ("mixtral", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 16}, "sliding_window"),
        ("qwen3_moe", {"moe_intermediate_size": None}, "moe_intermediate_size"),
        ("qwen3_moe", {"mlp_only_layers": ["first"]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("granitemoe", {"residual_multiplier": 0}, "residual_multiplier"),
        ("qwen3_5_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_5_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_next", {"shared_expert_intermediate_size": None}, "shared_expert_intermediate_size"),
    ],
)
def test_a_config_that_would_compute_something_else_is_refused(name, changes, named):
    config = config_of(name)
    config.get("text_config", config).update(changes)
    with pytest.raises(ValueError, match=named):
        parse_config(config)


def test_a_text_only_export_is_the_model_without_its_tower():
    whole = config_of("qwen3_5_moe")
    export = whole["text_config"] | {"architectures": ["Qwen3_5MoeForCausalLM"]}
    assert parse_config(whole).vision is not None and parse_config(export) == parse_config(whole).text_only()


def test_a_refusal_names_the_architecture_and_lists_those_that_run():
    with pytest.raises(ValueError, match="not 'Qwen2MoeForCausalLM'") as refusal:
        parse_config(config_of("qwen3_moe") | {"architectures": ["Qwen2MoeForCausalLM"]})
    assert all(name in str(refusal.value) for family in FAMILIES.values() for name in family.architectures.values())


@every_family("mixtral")
def test_packed_tokens_are_routed_as_padded_ones(name):
    target, counts = open_checkpoint(FIXTURES / name, text_only=True), jnp.array([1, 4, 0, 2])
    model, tokens = target.config, jnp.arange(16).reshape(4, 4)
    segments = Segments(jnp.arange(4)[:, None], jnp.arange(4), jnp.zeros(4, int), counts)

    @functools.partial(jax.jit, static_argnums=1)
    def states(weights, budget):
        caches = CacheSizes(4, 4, 4, jnp.float32).zeros(arrays_of(model.caches(), 4))
        hidden = model.forward(weights, caches, TokenBatch(tokens, segments, True, budget=budget), "xla").hidden
        return jnp.where(segments.is_real(4)[..., None], hidden, 0)

    weights = load_weights(target, jnp.float32)
    np.testing.assert_allclose(states(weights, 8), states(weights, None), atol=1e-5)
