"""What `auto` costs and gains beside a single head, through the whole engine. Weights are random, acceptance synthetic.

`combining` compares equal depths at batch 1. In `uneven`, half of the rows accept each draft with a chance of 0.9, and
half never. In `useless`, no draft is accepted.
"""

import argparse
import time
from typing import Any

import jax
import numpy as np

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import folder_of
from jaxspec.config import MAX_DEPTH

GOOD, NEVER = tuple(0.9**i for i in range(1, MAX_DEPTH + 1)), ()


def head(depth: int | None, **options: Any) -> dict[str, Any]:
    return {"num_speculative_tokens": depth, **options}


def auto(depth: int | None, learned: int) -> dict[str, Any]:
    return head(depth, method="auto", num_learned_tokens=learned)


# Each has its batch sizes, the acceptance rates that the rows take in turn, and the drafters.
COMPARISONS: dict[str, tuple[list[int], list[tuple[float, ...]], list[dict[str, Any] | None]]] = {
    "combining": ([1], [GOOD[:3]], [head(3), auto(3, 3), auto(15, 3)]),
    "uneven": ([128], [GOOD, NEVER], [head(1), head(2), head(3), head(5), auto(3, 3), auto(7, 7), auto(None, 3)]),
    "useless": ([1, 32, 256], [NEVER], [None, auto(None, 3)]),
}


def tokens_per_second(llm: LLM, batch: int, rates: list[tuple[float, ...]], context: int, tokens: int) -> float:
    """Times `tokens` for each row on average, once all rows decode. None finishes, so the batch stays the same."""
    frontend, random = llm._frontend, np.random.default_rng(0)
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    prompts = random.integers(frontend.vocab_size, size=(batch, context)).tolist()
    requests = [frontend.prepare(prompt, params).requests[0] for prompt in prompts]
    for i, request in enumerate(requests):
        request.synthetic_rates = rates[i % len(rates)]
    endings: list[object] = []
    frontend.engine.submit(requests, endings.append)
    first, readings = frontend.counters.generated_tokens, []
    for goal in (tokens // 4, tokens // 4 + tokens):
        while (count := frontend.counters.generated_tokens - first) < goal * batch:
            if endings:
                raise SystemExit(f"a request ended before the measurement did: {endings[0]}")
            time.sleep(0.002)
        readings.append(np.array([count, time.perf_counter()]))
    frontend.engine.abort(requests)
    return float(np.divide(*(readings[1] - readings[0])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("comparison", choices=COMPARISONS)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--drafter", default="eagle3-llama-3.1-8b")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=384)
    args = parser.parse_args()
    batches, rates, drafters = COMPARISONS[args.comparison]
    common = {
        "model": folder_of(args.drafter),
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 1,
    }
    sizes = {"max_num_seqs": max(batches), "max_model_len": args.context + 4 * args.tokens}
    print(f"{jax.devices()[0].device_kind}, {args.shape}, random weights, synthetic acceptance")
    for drafter in drafters:
        options = {"speculative_config": drafter and drafter | common, "load_format": "dummy", **sizes}
        with LLM(folder_of(args.shape), skip_tokenizer_init=True, **options) as llm:
            for batch in batches:  # The first run of each compiles.
                speeds = [tokens_per_second(llm, batch, rates, args.context, args.tokens) for _ in range(3)]
                print(f"batch {batch}, {drafter or 'plain'}: {speeds[1]:.0f} and {speeds[2]:.0f} tokens/s", flush=True)


if __name__ == "__main__":
    main()
