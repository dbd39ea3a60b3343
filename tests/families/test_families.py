"""Every family, against transformers and against its own plain decoding."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import SamplingParams
from jaxspec.layers.vocabulary import LM_HEAD, lm_head_arrays
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.native.checkpoint import save_native
from jaxspec.loading.random import random_weights
from jaxspec.models.families import FAMILIES, parse_config
from jaxspec.training.draft_net import net_config
from jaxspec.training.programs import tapped_states
from jaxspec.training.settings import Settings
from tests.engine.harness import generate, metrics_of
from tests.families.fixtures import MODELS, NAMES, OPTIONS, SLIDING, config_of, every_family, job, own_drafter
from tests.hybrid.harness import (
    acceptance_histogram,
    assert_same,
    make_llm,
    plain_decoder,
    with_pages,
)
from tests.models.test_hybrid import recorded
from tests.models.test_logits import FIXTURES, relative_error

JOBS = [job(length, 30, seed) for seed, length in enumerate([41, 41, 9, 44, 37, 3])]
PAIRS = [(name, drafter) for name in NAMES for drafter in ("ngram", "draft_model", "eagle3", "dflash")]
PAIRS += [(name, drafter) for name in NAMES if own_drafter(name) for drafter in ("own", "auto")]
PAIRS += [(name, "mtp unpadded") for name in NAMES if MODELS[name].mtp_head()]
# These share their drafters' code with EAGLE-3 and DFlash, so one family for each kind of cache is enough.
PAIRS += [(name, drafter) for name in ("gemma4-small", "deepseek_v3", "qwen3_5_moe") for drafter in ("eagle", "dspark")]


@functools.cache
def plain_outputs(name):
    return plain_decoder(FIXTURES / name, **OPTIONS)(JOBS)


@every_family()
def test_logits_match_transformers(name):
    assert relative_error(name) < 1e-5


@every_family("qwen3_5_moe")
def test_greedy_text_matches_transformers(name):
    expected, drafter = recorded(name), own_drafter(name)
    params = SamplingParams(temperature=0, max_tokens=len(expected["greedy"]), detokenize=False)
    with make_llm(
        FIXTURES / name, drafter, max_num_seqs=1, block_size=128, num_gpu_blocks_override=1, **OPTIONS
    ) as llm:
        (output,) = llm.generate({"prompt_token_ids": expected["tokens"].tolist()}, params)
    assert list(output.outputs[0].token_ids) == expected["greedy"].tolist()


@every_family("granitemoe")
def test_training_finds_the_models_logits_from_its_final_state(name):
    """It does without a cap on the logits, which keeps their order."""
    target, expected = open_checkpoint(FIXTURES / name), recorded(name)
    weights = load_weights(target, jnp.float32)
    (states,) = tapped_states(target.config, (), weights, jnp.asarray(expected["tokens"])[None])
    logits, cap = states @ lm_head_arrays(weights)[LM_HEAD].T, getattr(target.config, "logit_cap", None)
    np.testing.assert_allclose(cap * np.tanh(logits / cap) if cap else logits, expected["logits"], atol=1e-3)


def speculative_config(name, drafter, folder):
    if drafter == "draft_model":  # It has a window or experts too.
        return {"model": FIXTURES / ("qwen2-sliding" if name in SLIDING else "qwen3_moe")}
    if drafter in ("own", "auto"):
        return own_drafter(name) | ({"method": "auto"} if drafter == "auto" else {})
    if drafter not in ("eagle", "eagle3", "dflash", "dspark"):
        return {"method": drafter.split()[0], "disable_padded_drafter_batch": "unpadded" in drafter}
    net = net_config(MODELS[name], Settings(method="eagle3" if "eagle" in drafter else "dflash", layers=1))
    if drafter == "eagle":
        net = replace(net, method="eagle", taps=(MODELS[name].num_layers,), fc_norm=False, norm_output=False)
    if drafter == "dspark":
        net = replace(net, method="dspark", markov_rank=4)
    assert net.experts is None and net.sliding_window is None
    save_native(folder, net, random_weights(net, jnp.float32, seed=0))
    return {"model": folder}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "drafter"), PAIRS)
def test_a_drafter_gives_the_plain_text_under_preemption_and_prefix_hits(name, drafter, tmp_path):
    """The texts are several windows long, so drafts are accepted and rejected after a window has moved."""
    with make_llm(FIXTURES / name, speculative_config(name, drafter, tmp_path / "net"), **OPTIONS) as llm:
        outputs = generate(with_pages(llm, 32), JOBS) + generate(llm, JOBS[:2])
        assert metrics_of(llm)["num_preemptions"] > 0
    assert_same(outputs, plain_outputs(name) + plain_outputs(name)[:2])
    assert any(output.num_cached_tokens for output in outputs)
    assert acceptance_histogram(outputs)[0] > 0 and acceptance_histogram(outputs)[1:].any()


def test_a_refusal_names_the_architecture_and_lists_those_that_run():
    with pytest.raises(ValueError, match="not 'Qwen2MoeForCausalLM'") as refusal:
        parse_config(config_of("qwen3_moe") | {"architectures": ["Qwen2MoeForCausalLM"]})
    assert all(name in str(refusal.value) for family in FAMILIES.values() for name in family.architectures.values())


@pytest.mark.parametrize("name", ["mixtral", "gemma3-text", "deepseek_v3", "qwen3_5_moe"])
def test_a_null_text_config_counts_as_left_out(name):
    flat = config_of(name).get("text_config", config_of(name))
    assert parse_config(flat | {"text_config": None}) == parse_config(flat)


def test_every_family_is_in_the_suite():
    assert {type(model) for model in MODELS.values()} == {family.model_class for family in FAMILIES.values()}


@every_family("qwen2-sliding", among=SLIDING)
@pytest.mark.parametrize("change", [-1, 1])
def test_the_recorded_logits_feel_one_position_of_the_window(name, change):
    assert relative_error(name, sliding_window=MODELS[name].sliding_window + change) > 0.01


@every_family("qwen2-sliding")
def test_a_native_checkpoint_round_trips(name, tmp_path):
    published = open_checkpoint(FIXTURES / name)
    weights = load_weights(published, jnp.float32)
    save_native(tmp_path / "native", published.config, weights)
    native = open_checkpoint(tmp_path / "native")
    assert native.config == published.config
    np.testing.assert_equal(*jax.device_get((load_weights(native, jnp.float32), weights)))
