"""Times `LLM.generate` beside transformers' `generate` on a CPU, with real weights, in float32, greedy at batch 1.

Each engine runs in its own process, with and without prompt lookup. The script fails if their tokens differ.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RECORDED_PROMPTS = Path(__file__).resolve().parents[1] / "tests/data/smollm2-135m-greedy.jsonl"
PROMPT_NAMES = ("qa", "code", "edit", "summary", "math", "json", "french", "multiturn")
NGRAM_MIN, NGRAM_MAX = 1, 4  # transformers has no option for the shortest n-gram, and always uses 1.

# Takes a prompt and the most tokens to add, and returns the added tokens.
Generate = Callable[[list[int], int], list[int]]
Row = dict[str, Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="must use SmolLM2's tokens")
    parser.add_argument(
        "--prompts", nargs="+", choices=PROMPT_NAMES, default=PROMPT_NAMES, help="the prompts to answer"
    )
    parser.add_argument("--max-tokens", type=int, default=48, help="the most tokens for each prompt")
    parser.add_argument("--depth", type=int, default=3, help="tokens that a lookup proposes")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with torch and transformers")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    parser.add_argument("--engine", choices=ENGINES, help="run only this engine, and print its rows as JSON")
    arguments = parser.parse_args()
    if min(arguments.max_tokens, arguments.depth) < 1:
        parser.error("--max-tokens and --depth must be at least 1")
    if arguments.engine:
        print(json.dumps([measure(arguments, depth) for depth in (0, arguments.depth)]))
        return

    theirs, ours = (
        run_in_subprocess("transformers", arguments.torch_python),
        run_in_subprocess("jaxspec", sys.executable),
    )
    reference = theirs[0]["token_ids"]
    for our, their in zip(ours, theirs, strict=True):
        our["speedup"] = our["tokens_per_s"] / their["tokens_per_s"]
        print(
            f"drafter {our['drafter']}, depth {our['depth']}: jaxspec {our['tokens_per_s']:.2f} tokens/s, "
            f"transformers {their['tokens_per_s']:.2f}, {our['speedup']:.2f}x, over {our['tokens']} tokens"
        )
    for row in (rows := ours + theirs):
        row["same_tokens"] = row.pop("token_ids") == reference
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=2) + "\n")
    if differing := [f"{row['engine']} at depth {row['depth']}" for row in rows if not row["same_tokens"]]:
        sys.exit(f"the tokens of {' and '.join(differing)} differ from those of plain transformers")
    print("all four gave the same tokens")


def run_in_subprocess(engine: str, python: str) -> list[Row]:
    command = [python, __file__, *sys.argv[1:], "--engine", engine]
    result = subprocess.run(command, stdout=subprocess.PIPE, env=os.environ | {"JAX_PLATFORMS": "cpu"})
    if result.returncode:
        sys.exit(f"the {engine} process failed")
    return json.loads(result.stdout.splitlines()[-1])


def measure(arguments: argparse.Namespace, depth: int) -> Row:
    by_id = {record["id"]: record for record in map(json.loads, RECORDED_PROMPTS.read_bytes().splitlines())}
    prompts = [by_id[f"open-{name}"]["prompt_token_ids"] for name in arguments.prompts]
    warm_up_tokens = depth + 3  # This is enough for one step at the full depth.
    longest = max(map(len, prompts)) + max(arguments.max_tokens, warm_up_tokens)
    with ENGINES[arguments.engine](arguments.model, depth, longest) as generate:
        for prompt in prompts:  # Each prompt length may need its own compiled program.
            generate(prompt, warm_up_tokens)
        start = time.perf_counter()
        answers = [generate(prompt, arguments.max_tokens) for prompt in prompts]
        seconds = time.perf_counter() - start
    tokens = sum(map(len, answers))
    row = {"device": "cpu", "model": arguments.model, "dtype": "float32", "engine": arguments.engine, "batch": 1}
    row |= {"drafter": "ngram" if depth else "none", "depth": depth, "tokens": tokens, "seconds": seconds}
    return row | {"tokens_per_s": tokens / seconds, "token_ids": answers}


@contextlib.contextmanager
def load_jaxspec(model: str, depth: int, longest: int) -> Iterator[Generate]:
    from jaxspec import LLM, SamplingParams

    lookup = {"method": "ngram", "prompt_lookup_min": NGRAM_MIN, "prompt_lookup_max": NGRAM_MAX}
    with LLM(
        model,
        speculative_config=lookup | {"num_speculative_tokens": depth} if depth else None,
        dtype="float32",
        max_model_len=longest,
        max_num_seqs=1,
        enable_prefix_caching=False,  # Otherwise the timed run would reuse the warm-up's prefill.
    ) as llm:

        def generate(prompt: list[int], max_tokens: int) -> list[int]:
            params = SamplingParams(temperature=0, max_tokens=max_tokens)
            return list(llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)[0].outputs[0].token_ids)

        yield generate


@contextlib.contextmanager
def load_transformers(model: str, depth: int, longest: int) -> Iterator[Generate]:
    import torch
    from transformers import AutoModelForCausalLM

    llm = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
    )
    lookup = {"prompt_lookup_num_tokens": depth, "max_matching_ngram_size": NGRAM_MAX} if depth else {}

    def generate(prompt: list[int], max_tokens: int) -> list[int]:
        ids = torch.tensor([prompt])
        text = llm.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens, **lookup
        )
        return text[0, len(prompt) :][:max_tokens].tolist()  # The last lookup may add too many tokens.

    with torch.inference_mode():
        yield generate


ENGINES = {"jaxspec": load_jaxspec, "transformers": load_transformers}

if __name__ == "__main__":
    main()
