"""`quantize_activations` and `kv_cache_dtype`, on trained models."""

import json

import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import folder_of, loop_of
from jaxspec.config import EngineConfig
from jaxspec.specs.caches import arrays_of, bytes_per
from tests.loading.test_published_fp8 import to_native
from tests.test_tiny_family import HELD_OUT
from tests.tiny import FAMILY

SIZES = {"dtype": "float32", "kernels": "xla", "max_model_len": 96, "max_num_seqs": 1, "quantization": "fp8"}
PROMPT = {"prompt_token_ids": HELD_OUT["answers"][0]["prompt_token_ids"]}
GREEDY = SamplingParams(temperature=0, max_tokens=24, prompt_logprobs=0, ignore_eos=True)
BOTH = {"quantize_activations": True, "kv_cache_dtype": "fp8"}


def answer(model, **options):
    with LLM(FAMILY / model, **SIZES | options) as llm:
        return llm.generate(PROMPT, GREEDY)[0]


def prompt_logprobs(output):
    return np.array([score.logprob for scores in output.prompt_logprobs[1:] for score in scores.values()])


@pytest.mark.parametrize("model", ["target", pytest.param("hybrid", marks=pytest.mark.slow)])
def test_each_option_moves_logprobs_a_little(model):
    unrounded = prompt_logprobs(answer(model))
    for name, value in BOTH.items():
        assert 1e-3 < np.abs(prompt_logprobs(answer(model, **{name: value})) - unrounded).mean() < 0.2, name


@pytest.mark.slow
@pytest.mark.parametrize(("model", "drafter"), [("target", FAMILY / "eagle3"), ("hybrid", "mtp")])
def test_a_head_still_drafts_and_keeps_the_text(model, drafter):
    drafted = answer(model, speculative_config={"model": drafter, "num_speculative_tokens": 3}, **BOTH)
    assert drafted.outputs[0].token_ids == answer(model, **BOTH).outputs[0].token_ids
    assert drafted.metrics.speculative_decoding.mean_acceptance_length > 1.3


def test_a_page_takes_a_byte_for_each_number_and_is_budgeted_so():
    with LLM(FAMILY / "target", kv_cache_dtype="fp8_e4m3", **SIZES) as llm:
        runner = loop_of(llm).runner
        budgeted = bytes_per("page", arrays_of(runner.config.target.caches(), runner.limits.page_size), runner.dtype)
        assert sum(pages[0].size for pages in runner.state.caches) == budgeted
        assert {pages.dtype.itemsize for pages in runner.state.caches} == {1}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (FAMILY / "target", {"quantize_activations": True}, "needs FP8 weights"),
        (FAMILY / "target", {"quantize_activations": "yes", "quantization": "fp8"}, "quantize_activations"),
        (FAMILY / "target", {"quantize_activations": True, "batch_invariant": True}, "only large batches"),
        (FAMILY / "target", {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype.*fp8_e5m2"),
        (folder_of("qwen3.5-27b-fp8"), {"quantize_activations": True, "load_format": "dummy"}, "scales by block"),
    ],
)
def test_what_cannot_work_is_refused(model, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        LLM(model, skip_tokenizer_init=True, **options)


def test_a_resumed_job_must_have_the_same_options_and_older_jobs_had_none():
    plain, rounded = (EngineConfig(model="any", **options).result_settings() for options in ({}, BOTH))
    assert rounded == plain | BOTH
    assert not plain.keys() & BOTH


def test_a_native_checkpoint_does_not_store_them(tiny_model, tmp_path):
    to_native(tiny_model, tmp_path / "native")
    assert "fp8" not in json.loads((tmp_path / "native" / "jaxspec.json").read_text())["config"]
