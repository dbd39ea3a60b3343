"""Times decoding through `LLM.generate` at a small and a large `max_model_len`, which should cost the same.

Weights are random, and the lookup's acceptance is synthetic. Both engines have the same slots and pages. They take
turns, so that a drift in the machine's speed affects both.
"""

import argparse
import statistics
import time
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import EngineSetup, engine_of
from jaxspec.config import rates_for_length
from jaxspec.engine.device.transfer import PackedArrays

LENGTHS = (2048, 131072)
SIZES = {"max_num_seqs": 256, "num_gpu_blocks_override": 2048, "enable_prefix_caching": False}
PROMPT_TOKENS, OUTPUT_TOKENS = 64, 160
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5}
CASES: dict[str, dict[str, dict[str, Any]]] = {"none": {"plain": {}, "penalties": PENALTIES}, "ngram": {"lookup": {}}}


def time_decoding(llm: LLM, batch: int, options: dict[str, Any]) -> tuple[float, float]:
    """The mean seconds of a step while the whole batch decodes, and the part of them that the host is not waiting."""
    loop, marks, waited = engine_of(llm), [], [0.0]
    step, to_host = loop.step, PackedArrays.to_host
    all_prefilled = loop.counters.prompt_tokens + batch * PROMPT_TOKENS

    def timed_to_host(packed: PackedArrays) -> Any:
        start = time.perf_counter()
        arrays = to_host(packed)
        waited[0] += time.perf_counter() - start
        return arrays

    def step_and_mark() -> None:
        step()
        if loop.counters.prompt_tokens == all_prefilled and len(loop.scheduler.running) == batch:
            marks.append((time.perf_counter(), waited[0]))

    prompts = np.random.default_rng(0).integers(1000, size=(batch, PROMPT_TOKENS)).tolist()
    params = SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True, **options)
    with mock.patch.object(loop, "step", step_and_mark), mock.patch.object(PackedArrays, "to_host", timed_to_host):
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    total, waiting = np.subtract(marks[-1], marks[0]) / (len(marks) - 1)
    return total, total - waiting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--runs", type=int, default=7)
    arguments = parser.parse_args()
    for drafter, cases in CASES.items():
        setup = EngineSetup(arguments.shape, drafter, 3, rates_for_length(2), SIZES)
        with ExitStack() as stack:
            engines = [stack.enter_context(setup.load(max_model_len=length)) for length in LENGTHS]
            for name, options in cases.items():
                for batch in (1, 256):
                    # The first turn compiles, and is left out.
                    turns = [[time_decoding(llm, batch, options) for llm in engines] for _ in range(1 + arguments.runs)]
                    for part, index in [("step", 0), ("host", 1)]:
                        small, large = (statistics.median(turn[i][index] for turn in turns[1:]) for i in range(2))
                        times = f"{small * 1e3:.3f} ms at {LENGTHS[0]}, {large * 1e3:.3f} ms at {LENGTHS[1]}"
                        print(f"{name}, batch {batch}, {part}: {times} ({large / small - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
