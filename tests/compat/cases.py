"""The calls that `record.py` made to release 0.1.0, and that the tests repeat on the present code."""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

from jaxspec import LLM, SamplingParams

RECORDED = Path(__file__).with_name("release_0_1_0")
TINY = Path(__file__).parents[2] / "checkpoints" / "tiny"

# One running request and short contexts keep the number of compiled programs small.
ENGINE = {"dtype": "float32", "seed": 5, "max_model_len": 64, "max_num_seqs": 1, "max_num_batched_tokens": 16}
PROMPT = "def add(a, b):\n    return a + b\ndef add("
REQUESTS = {
    "greedy": {"temperature": 0},
    "temperature": {"seed": 1, "temperature": 0.8},
    "top_k": {"seed": 2, "top_k": 5},
    "top_p": {"seed": 3, "top_p": 0.8},
    "min_p": {"seed": -2, "min_p": 0.1},
    "penalties": {"seed": 2**40, "presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    "three_samples": {"seed": 4, "n": 3},
    "engine_seed": {},
    "engine_seed_two_samples": {"n": 2},
}

# These commands run in a folder that holds the stored samples, so every path in them is relative.
_ENGINE_FLAGS = "--model model --dtype float32 --seed 5 --max-num-seqs 1 --max-num-batched-tokens 16"
BATCH_COMMAND = f"batch -i in.jsonl -o out.jsonl {_ENGINE_FLAGS}".split()
TRAIN_COMMAND = (
    f"train-drafter --prompts prompts.jsonl -o eagle3 {_ENGINE_FLAGS} --max-model-len 64 --max-tokens 20 "
    "--draft-vocab-size 48 --batch-tokens 64 --epochs 40"
).split()


def recorded(name):
    return json.loads((RECORDED / f"{name}.json").read_text())


def open_engine(model, drafter=None, **speculative_options):
    speculative_config = drafter and {"model": str(drafter), "num_speculative_tokens": 2, **speculative_options}
    return LLM(model, speculative_config=speculative_config, **ENGINE)


def generate_samples(llm):
    """Returns the samples of each of `REQUESTS`. This must be the first call on `llm`, or the engine's seed differs."""
    outputs = llm.generate([PROMPT] * len(REQUESTS), [SamplingParams(**options) for options in REQUESTS.values()])
    return {
        name: [{"token_ids": list(sample.token_ids), "text": sample.text} for sample in output.outputs]
        for name, output in zip(REQUESTS, outputs, strict=True)
    }


def generate_logprobs(llm):
    """Returns the logprob of each prompt token after the first, and then of each generated token."""
    (output,) = llm.generate(PROMPT, SamplingParams(seed=1, max_tokens=4, logprobs=0, prompt_logprobs=0))
    tokens = [*output.prompt_token_ids[1:], *output.outputs[0].token_ids]
    positions = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    return [position[token].logprob for token, position in zip(tokens, positions, strict=True)]


def run_command(*arguments):
    """Runs `python -m jaxspec` in this process, and returns its exit status."""
    with mock.patch.object(sys, "argv", ["jaxspec", *map(str, arguments)]):
        try:
            runpy.run_module("jaxspec", run_name="__main__")
        except SystemExit as ended:
            return ended.code or 0
    return 0
