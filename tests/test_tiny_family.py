"""Trained heads accept what their trainer predicted. A wrongly wired head would still give the right text."""

import json

import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import loop_of
from tests.tiny import FAMILY

HELD_OUT = json.loads((FAMILY / "held_out.json").read_text())


def tokens_per_step(head, kernels, **options):
    depth = HELD_OUT["predictions"][head]["num_speculative_tokens"]
    prompts = [{"prompt_token_ids": answer["prompt_token_ids"]} for answer in HELD_OUT["answers"]]
    speculative = {"model": FAMILY / head, "num_speculative_tokens": depth}
    with LLM(FAMILY / "target", speculative_config=speculative, max_model_len=96, max_num_seqs=1, **options) as llm:
        assert loop_of(llm).runner.config.kernels == kernels
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=32))
    rounds = [output.metrics.speculative_decoding for output in outputs]
    measured = 1 + sum(r.num_accepted_draft_tokens for r in rounds) / sum(r.num_spec_steps for r in rounds)
    print(f"{head} on {kernels}, depth {depth}: {measured:.3f} tokens per step")
    return measured


@pytest.mark.parametrize(
    ("head", "kernels"),
    [
        ("eagle3", "xla"),
        pytest.param("dflash", "xla", marks=pytest.mark.slow),
        pytest.param("eagle3", "pallas", marks=pytest.mark.gpu),
        pytest.param("dflash", "pallas", marks=pytest.mark.gpu),
    ],
)
def test_held_out_acceptance(head, kernels):
    dtype = "float32" if kernels == "xla" else "bfloat16"
    measured = tokens_per_step(head, kernels, dtype=dtype, max_num_batched_tokens=32)
    assert measured == pytest.approx(HELD_OUT["predictions"][head]["mean_acceptance_length"], rel=0.05)
    assert head != "eagle3" or measured >= 2.0
