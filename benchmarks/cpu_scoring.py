"""Times the scoring of texts beside transformers on a CPU, with real weights, in float32.

Each engine runs in its own process, and they take turns. The script fails if their log-likelihoods differ.
"""

import argparse
import json
import math
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

DATA = Path(__file__).resolve().parents[1] / "tests/data"

# Returns the log-likelihood of each text.
Score = Callable[[list[list[int]]], list[float]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="must use SmolLM2's tokens")
    parser.add_argument(
        "--texts", choices=["chats", "choices"], default="chats", help="choices are lm-eval's test task"
    )
    parser.add_argument("--max-length", type=int, help="cut each text to this many tokens")
    parser.add_argument("--repeats", type=int, default=5, help="timed turns for each engine, of which the best counts")
    parser.add_argument("--torch-python", default=sys.executable, help="an interpreter with torch and transformers")
    parser.add_argument("--engine", choices=ENGINES, help="run only this engine, once for each line of the input")
    arguments = parser.parse_args()
    texts = [text[: arguments.max_length] for text in read_texts(arguments.texts, arguments.model)]
    if arguments.engine:
        score = ENGINES[arguments.engine](arguments.model)
        for _ in sys.stdin:
            start, cpu_start, scores = time.perf_counter(), time.process_time(), score(texts)
            turn = {"wall": time.perf_counter() - start, "CPU": time.process_time() - cpu_start, "scores": scores}
            print(json.dumps(turn), flush=True)
        return

    with start_engine("jaxspec", sys.executable) as one, start_engine("transformers", arguments.torch_python) as other:
        turns = [(take_turn(one), take_turn(other)) for _ in range(1 + arguments.repeats)][1:]  # The first compiles.
    lengths = sorted(map(len, texts))
    print(f"{len(texts)} texts of {lengths[0]} to {lengths[-1]} tokens, {sum(lengths)} in all")
    for clock in ("wall", "CPU"):
        ours, theirs = (min(turn[engine][clock] for turn in turns) for engine in range(2))
        print(f"{clock} time: jaxspec {ours:.2f} s, transformers {theirs:.2f} s, a ratio of {ours / theirs:.2f}")
    pairs = zip(*(turn["scores"] for turn in turns[-1]), strict=True)
    if not all(math.isclose(*pair, rel_tol=1e-4) for pair in pairs):
        sys.exit("the log-likelihoods differ")


def read_texts(kind: str, model: str) -> list[list[int]]:
    name = "smollm2-135m-greedy.jsonl" if kind == "chats" else "smollm2-135m-choices.jsonl"
    records = map(json.loads, (DATA / name).read_bytes().splitlines())
    if kind == "chats":
        return [record["prompt_token_ids"] + record["token_ids"] for record in records]
    texts = [f"{record['question']} {choice}" for record in records for choice in record["choices"]]
    return [encoding.ids for encoding in Tokenizer.from_pretrained(model).encode_batch(texts)]


def start_engine(engine: str, python: str) -> subprocess.Popen[str]:
    command, environment = [python, __file__, *sys.argv[1:], "--engine", engine], os.environ | {"JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment)


def take_turn(process: subprocess.Popen[str]) -> dict[str, Any]:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    return json.loads(process.stdout.readline() or sys.exit("an engine's process failed"))


def load_jaxspec(model: str) -> Score:
    from jaxspec import LLM, SamplingParams

    llm, params = LLM(model, dtype="float32"), SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1)

    def score(texts: list[list[int]]) -> list[float]:
        outputs = llm.generate(texts, params, use_tqdm=False)
        pairs = (zip(each.prompt_logprobs or (), each.prompt_token_ids, strict=True) for each in outputs)
        return [sum(at[token].logprob for at, token in text if at) for text in pairs]

    return score


def load_transformers(model: str) -> Score:
    import torch
    from transformers import AutoModelForCausalLM

    llm = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, use_safetensors=True)

    def score_one(text: list[int]) -> float:
        """One text at a time is lm-eval's default, and wastes nothing on padding."""
        with torch.inference_mode():
            logits = llm(torch.tensor([text[:-1]]), use_cache=False).logits[0]
            return logits.log_softmax(-1).gather(1, torch.tensor(text[1:])[:, None]).sum().item()

    return lambda texts: list(map(score_one, texts))


ENGINES = {"jaxspec": load_jaxspec, "transformers": load_transformers}

if __name__ == "__main__":
    main()
