"""Measures a model's perplexity on a text file, as it is stored and with each use of FP8."""

import argparse
import math
from pathlib import Path

from jaxspec import LLM, SamplingParams

WEIGHTS, ACTIVATIONS, CACHE = {"quantization": "fp8"}, {"quantize_activations": True}, {"kv_cache_dtype": "fp8"}
CASES: list[dict] = [{}, WEIGHTS, WEIGHTS | ACTIVATIONS, CACHE, WEIGHTS | ACTIVATIONS | CACHE]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--window", type=int, default=256, help="the text is cut into prompts of this many tokens")
    arguments = parser.parse_args()
    text, window = arguments.text.read_text(encoding="utf-8"), arguments.window

    for options in CASES:
        with LLM(arguments.model, max_model_len=window + 1, max_num_seqs=2, **options) as llm:
            ids = llm.get_tokenizer().encode(text)
            prompts = [{"prompt_token_ids": ids[start : start + window]} for start in range(0, len(ids), window)]
            outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        pairs = [pair for out in outputs for pair in zip(out.prompt_token_ids, out.prompt_logprobs or (), strict=True)]
        logprobs = [scores[token].logprob for token, scores in pairs if scores is not None]
        perplexity = math.exp(-sum(logprobs) / len(logprobs))
        print(f"{options}: perplexity {perplexity:.3f} over {len(logprobs):,} tokens")


if __name__ == "__main__":
    main()
