"""Times decoding through `LLM.generate` at a small and a large `max_model_len`, which should cost the same.

Weights are random, and the lookup's acceptance is synthetic. Both engines have the same slots and pages. A host's speed
varies between cores and over time, so the engines take turns on one core, and each reports its fastest run. Linux only.
"""

import argparse
import os
import time
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import EngineSetup, loop_of
from jaxspec.config import rates_for_length
from jaxspec.engine.device.programs import Shape
from jaxspec.engine.device.transfer import PackedArrays

LENGTHS, BATCHES = (2048, 131072), (1, 256)
SIZES = {"max_num_seqs": 256, "num_gpu_blocks_override": 2048, "enable_prefix_caching": False}
PROMPT_TOKENS, OUTPUT_TOKENS = 16, 96
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5}
CASES: dict[str, dict[str, dict[str, Any]]] = {"none": {"plain": {}, "penalties": PENALTIES}, "ngram": {"lookup": {}}}


def time_decoding(llm: LLM, batch: int, options: dict[str, Any]) -> tuple[float, float]:
    """The mean seconds of a step while the whole batch decodes, and the part of them that the host is not waiting."""
    loop, marks, waited = loop_of(llm), [], [0.0]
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


def warm_up(llm: LLM) -> None:
    """Compiles only the programs that the batches need, in parallel."""
    loop = loop_of(llm)
    decodes = [loop.runner.decode_shape(batch, loop.policy.max_depth, OUTPUT_TOKENS) for batch in BATCHES]
    sizes = loop.limits.segment_buckets[0], loop.limits.segment_buckets[-1]
    loop.runner.warm_up(decodes + [Shape("prefill", size, decodes[0].table_width) for size in sizes])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--runs", type=int, default=9)
    arguments = parser.parse_args()
    for drafter, cases in CASES.items():
        setup = EngineSetup(arguments.shape, drafter, 3, rates_for_length(2), SIZES)
        with ExitStack() as stack:
            engines = [stack.enter_context(setup.load(max_model_len=length)) for length in LENGTHS]
            for llm in engines:  # Compile first, since threads that start later would inherit the single core.
                warm_up(llm)
                llm._frontend.engine.call(lambda: os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})).result()
            for name, options in cases.items():
                for batch in BATCHES:
                    turns = [[time_decoding(llm, batch, options) for llm in engines] for _ in range(arguments.runs)]
                    for part, index in [("step", 0), ("host", 1)]:
                        small, large = (min(turn[i][index] for turn in turns) for i in range(2))
                        times = f"{small * 1e3:.3f} ms at {LENGTHS[0]}, {large * 1e3:.3f} ms at {LENGTHS[1]}"
                        print(f"{name}, batch {batch}, {part}: {times} ({large / small - 1:+.1%})", flush=True)


if __name__ == "__main__":
    main()
