"""Times a decoding step at a small and a large `max_model_len`, which should cost the same.

Weights are random, and the lookup's acceptance is synthetic. Both engines have the same slots and pages. A step covers
the engine's whole loop: scheduling, launching, waiting and delivering the results. The speed of a host and of a GPU
drifts by several percent within seconds, so the engines alternate after every step, and medians are reported.
"""

import argparse
import time
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np

from jaxspec import SamplingParams
from jaxspec.bench.models import EngineSetup, loop_of
from jaxspec.config import rates_for_length
from jaxspec.engine.device.programs import Shape
from jaxspec.engine.device.transfer import PackedArrays
from jaxspec.engine.loop import Loop
from jaxspec.engine.request import Request

LENGTHS, BATCHES = (2048, 131072), (1, 256)
OPTIONS = {"max_num_seqs": 256, "num_gpu_blocks_override": 2048, "async_scheduling": False}
PROMPT_TOKENS, MAX_LENGTH, DEPTH, RATES = 16, 448, 3, rates_for_length(2)
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.5}
CASES: dict[str, dict[str, dict[str, Any]]] = {"none": {"plain": {}, "penalties": PENALTIES}, "ngram": {"lookup": {}}}


def warm_up(loop: Loop) -> None:
    """Compiles only the programs that the batches need, in parallel."""
    decodes = [loop.runner.decode_shape(batch, loop.policy.max_depth, PROMPT_TOKENS) for batch in BATCHES]
    sizes = loop.limits.segment_buckets[0], loop.limits.segment_buckets[-1]
    loop.runner.warm_up(decodes + [Shape("prefill", size, decodes[0].table_width) for size in sizes])


def prefill(loop: Loop, batch: int, params: SamplingParams) -> list[Request]:
    prompts = np.random.default_rng(0).integers(1000, size=(batch, PROMPT_TOKENS)).tolist()
    requests = [Request(prompt, params, MAX_LENGTH, synthetic_rates=RATES) for prompt in prompts]
    loop.add(requests, sink=lambda update: None)
    while len(requests[-1].tokens) == PROMPT_TOKENS:
        loop.step()
    return requests


def time_step(loop: Loop) -> tuple[float, float]:
    """The seconds of one step, and the part of them in which the host works instead of waiting for the device."""
    to_host, waits = PackedArrays.to_host, []

    def timed_to_host(packed: PackedArrays) -> Any:
        start = time.perf_counter()
        arrays = to_host(packed)
        waits.append(time.perf_counter() - start)
        return arrays

    with mock.patch.object(PackedArrays, "to_host", timed_to_host):
        start = time.perf_counter()
        loop.step()
        seconds = time.perf_counter() - start
    return seconds, seconds - sum(waits)


def compare(loops: list[Loop], name: str, batch: int, params: SamplingParams, steps: int) -> None:
    requests = [prefill(loop, batch, params) for loop in loops]
    medians = np.median([[time_step(loop) for loop in loops] for _ in range(steps)], axis=0)
    for loop, running in zip(loops, requests, strict=True):
        if any(request.finished for request in running):
            raise RuntimeError("a request ended during the measurement; lower --steps")
        loop.abort(running)
    for part, (small, large) in zip(("step", "host"), medians.T, strict=True):
        times = f"{small * 1e3:.3f} ms at {LENGTHS[0]}, {large * 1e3:.3f} ms at {LENGTHS[1]}"
        print(f"{name}, batch {batch}, {part}: {times} ({large / small - 1:+.1%})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--steps", type=int, default=200)
    arguments = parser.parse_args()
    for drafter, cases in CASES.items():
        setup = EngineSetup(arguments.shape, drafter, DEPTH, RATES, OPTIONS | {"enable_prefix_caching": False})
        with ExitStack() as stack:
            # The engines' own threads stay idle, so this thread may step their loops.
            loops = [loop_of(stack.enter_context(setup.load(max_model_len=length))) for length in LENGTHS]
            for loop in loops:
                warm_up(loop)
            for name, options in cases.items():
                for batch in BATCHES:
                    compare(loops, name, batch, SamplingParams(temperature=0, **options), arguments.steps)


if __name__ == "__main__":
    main()
