"""Tokens a step of `auto` and of each single drafter, with real weights, on the held-out half of benchmarks/prompts.

Every drafter must write the text of plain decoding. Depths are fixed, so the figures do not depend on the machine.
"""

import argparse
import json
import statistics
from pathlib import Path

from jaxspec import LLM, SamplingParams

SETS = "chat", "edits", "extraction", "samples"
LOOKUP_DEPTH, LEARNED_DEPTH, STORE_TOKENS = 15, 3, 32768


def answer(llm: LLM, name: str, is_second_pass: bool = False) -> tuple[float, list[list[int]]]:
    """The set's tokens a step, and its outputs. A second pass asks the similar requests, with other seeds."""
    lines = (Path(__file__).parent / "prompts" / f"{name}.jsonl").read_text().splitlines()
    conversations, params = [], []
    for row in map(json.loads, lines):
        is_held_out, messages, similar = row.pop("held_out"), row.pop("messages"), row.pop("similar")
        if is_held_out:
            conversations.append([{"role": "user", "content": similar}] if is_second_pass else messages)
            params.append(SamplingParams(**row | {"seed": row.get("seed", 0) + 100 * is_second_pass}))
    outputs = llm.chat(conversations, params)
    metrics = [output.metrics.speculative_decoding for output in outputs]
    per_step = 1 + sum(m.num_accepted_draft_tokens for m in metrics) / max(1, sum(m.num_spec_steps for m in metrics))
    return per_step, [sample.token_ids for output in outputs for sample in output.outputs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--drafter", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a head or a draft model")
    args = parser.parse_args()
    lookup = {"method": "auto", "num_speculative_tokens": LOOKUP_DEPTH}
    drafters = {  # each with its passes: False for the first, True for the second
        "none": (None, [False, True]),
        "auto": (lookup | {"model": args.drafter, "num_learned_tokens": LEARNED_DEPTH}, [False]),
        "learned alone": ({"model": args.drafter, "num_speculative_tokens": LEARNED_DEPTH}, [False]),
        "auto, lookup only, with the store": (lookup | {"store_tokens": STORE_TOKENS}, [False, True]),
        "auto, lookup only": (lookup, [True]),
        "ngram": (lookup | {"method": "ngram"}, [False]),
    }
    plain: dict[tuple[str, bool], list[list[int]]] = {}
    for label, (config, passes) in drafters.items():
        with LLM(args.target, speculative_config=config, dtype="float32", max_num_seqs=8, max_model_len=512) as llm:
            for is_second_pass in passes:
                figures = {}
                for name in SETS:
                    figures[name], texts = answer(llm, name, is_second_pass)
                    if plain.setdefault((name, is_second_pass), texts) != texts:
                        raise SystemExit(f"{label} changed the text of the set {name!r}")
                figures["mix"] = statistics.harmonic_mean(figures.values())  # equally many tokens from each set
                columns = "  ".join(f"{name} {value:.2f}" for name, value in figures.items())
                print(f"{label}, pass {1 + is_second_pass}: {columns}", flush=True)


if __name__ == "__main__":
    main()
