"""SmolLM2 in float32, against results recorded with transformers (see `data/README.md`)."""

import ast
import json
import runpy
import sys
from pathlib import Path

import jsonschema
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.cli import main
from jaxspec.engine.scheduling.limits import Limits

pytestmark = pytest.mark.hub

SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
RECORDS = [json.loads(line) for line in (Path(__file__).parent / "data/smollm2-135m-greedy.jsonl").open("rb")]
CHAT_NAMES = ("qa", "code", "edit", "summary", "math", "json", "french", "multiturn")
CHATS = [record["messages"] for record in RECORDS if record["id"].removeprefix("open-") in CHAT_NAMES]


@pytest.fixture(autouse=True)
def few_programs(monkeypatch):
    """A program of 30 layers takes seconds to compile."""
    monkeypatch.setattr(Limits, "row_buckets", property(lambda limits: [1, limits.num_slots]))
    monkeypatch.setattr(Limits, "segment_buckets", [8])
    monkeypatch.setattr(Limits, "page_buckets", property(lambda limits: [4, limits.pages_for(limits.max_model_len)]))


@pytest.mark.parametrize(
    "drafter",
    [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("ngram", SMALL))],
    ids=["plain", "ngram", "twin"],
)
def test_greedy_output_equals_the_reference_alone_and_in_a_batch(drafter):
    speculative = drafter and {"model": drafter, "num_speculative_tokens": 3}
    prompts = [{"prompt_token_ids": record["prompt_token_ids"]} for record in RECORDS]
    lengths = [48 if record["finish_reason"] == "stop" else len(record["token_ids"]) for record in RECORDS]
    params = [SamplingParams(temperature=0, max_tokens=length, logprobs=0) for length in lengths]
    sizes = {"max_model_len": 1536, "max_num_seqs": len(RECORDS), "num_gpu_blocks_override": 80}
    with LLM(SMALL, speculative_config=speculative, dtype="float32", **sizes) as llm:
        together = llm.generate(prompts, params)
        alone = [llm.generate(prompt, each)[0] for prompt, each in zip(prompts, params, strict=True)]

    for record, output in zip(RECORDS * 2, together + alone, strict=True):
        completion, metrics = output.outputs[0], output.metrics.speculative_decoding
        assert completion.token_ids == record["token_ids"], record["id"]
        assert (completion.text, completion.finish_reason) == (record["text"], record["finish_reason"])
        logprobs = [at[token].logprob for at, token in zip(completion.logprobs, completion.token_ids, strict=True)]
        assert logprobs == pytest.approx(record["logprobs"], abs=2e-3)
        if drafter == SMALL:
            assert metrics.num_accepted_draft_tokens == metrics.num_draft_tokens > 0
    assert any(output.metrics.speculative_decoding.num_accepted_draft_tokens for output in alone) == bool(drafter)


def large_model(drafter, depth):
    speculative = {"model": drafter, "num_speculative_tokens": depth}
    return LLM(LARGE, speculative_config=speculative, dtype="float32", max_model_len=256, max_num_seqs=len(CHATS))


@pytest.mark.parametrize(
    ("drafter", "depth", "steps"),
    [
        (SMALL, 3, 154),
        (SMALL, 5, 119),
        ("ngram", 3, 343),
        ("ngram", 5, 329),
    ],
)
@pytest.mark.slow
def test_step_counts_equal_the_reference(drafter, depth, steps):
    with large_model(drafter, depth) as llm:
        outputs = llm.chat(CHATS, SamplingParams(temperature=0, max_tokens=64))
    taken = sum(output.metrics.speculative_decoding.num_spec_steps for output in outputs)
    print(f"{drafter}, depth {depth}: {taken} steps")
    assert sum(len(output.outputs[0].token_ids) - 1 for output in outputs) == 473
    assert taken == pytest.approx(steps, rel=0.02)


@pytest.mark.slow
def test_shared_noise_gets_a_first_draft_accepted_as_often_as_the_reference():
    with large_model(SMALL, 3) as llm:
        outputs = llm.chat(CHATS, [SamplingParams(n=2, seed=seed, max_tokens=64) for seed in range(len(CHATS))])
    metrics = [output.metrics.speculative_decoding for output in outputs]
    rounds = sum(each.num_spec_steps for each in metrics)
    rate = 1 - sum(each.acceptance_histogram[0] for each in metrics) / rounds
    print(f"{rate:.3f} of {rounds} first drafts were accepted")
    assert rate == pytest.approx(0.756, abs=0.05)


def test_the_command_answers_with_no_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["generate", RECORDS[6]["messages"][0]["content"]])
    printed = capsys.readouterr()
    assert printed.out == RECORDS[6]["text"] + "\n"
    assert "tokens per second" in printed.err and "tokens per step" in printed.err


@pytest.mark.slow
def test_the_extraction_example_gives_whole_records_in_few_steps(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["extract.py", SMALL])
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "extract.py"))
    *records, speed = capsys.readouterr().out.splitlines()
    assert len(records) == 6 and float(speed.split()[0]) >= 1.5
    for record in records:
        jsonschema.validate(ast.literal_eval(record), example["SCHEMA"])
