"""Times a decoding step through `LLM.generate`, with a grammar on every row and with none.

Weights are random and acceptance is synthetic. The tokenizer only gives the tokens their bytes, so any one with a
vocabulary near the shape's will do. The two cases alternate, and medians are reported. The time of a short call is
subtracted from that of a long one, which removes the prefill.
"""

import argparse
import statistics
import time

import numpy as np

from jaxspec import LLM, SamplingParams
from jaxspec.bench.models import EngineSetup

DEPTH, RATES = 3, (1.0, 1.0, 0.0)  # Every row accepts two drafts, so all rows end in the same step.
SHORT_STEPS = 4
END_TOKEN = 100_000  # A grammar needs a token to end with, and the shapes name none.
RECORD = {"properties": {"name": {"type": "string"}, "count": {"type": "integer"}}, "required": ["name", "count"]}
CASES: dict[str, dict] = {
    "without grammars": {"ignore_eos": True},
    "with grammars": {
        "structured_outputs": {"json": {"type": "array", "items": RECORD, "minItems": 200}},
        "stop_token_ids": [END_TOKEN],
    },
}


def time_call(llm: LLM, prompts: list[list[int]], steps: int, options: dict) -> float:
    params = SamplingParams(temperature=0, max_tokens=1 + 3 * steps, detokenize=False, **options)
    start = time.perf_counter()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    seconds = time.perf_counter() - start
    if {output.metrics.speculative_decoding.num_spec_steps for output in outputs} != {steps}:
        raise RuntimeError(f"a request did not take {steps} steps")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", required=True)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--drafter", default="eagle3-llama-3.1-8b")
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    steps, length = arguments.steps, arguments.context + 3 * (arguments.steps + SHORT_STEPS) + 8
    sizes = {"max_num_seqs": max(arguments.batch), "max_model_len": length}
    setup = EngineSetup(arguments.shape, arguments.drafter, DEPTH, RATES, sizes)
    with setup.load(tokenizer=arguments.tokenizer, skip_tokenizer_init=False) as llm:
        for batch in arguments.batch:
            prompts = np.random.default_rng(0).integers(1000, size=(batch, arguments.context)).tolist()
            times: dict[str, list[float]] = {name: [] for name in CASES}
            for _ in range(1 + arguments.repeats):
                for name, options in CASES.items():
                    long, short = (time_call(llm, prompts, n, options) for n in (steps + SHORT_STEPS, SHORT_STEPS))
                    times[name].append((long - short) / steps)
            plain, guided = (1e3 * statistics.median(each[1:]) for each in times.values())  # The first calls compile.
            print(f"batch {batch}: {plain:.3f} ms without grammars, {guided:.3f} ms with ({guided / plain - 1:+.1%})")


if __name__ == "__main__":
    main()
