"""Measures drafters' greedy tokens per step on a training run's held-out prompts, and prints its predictions too."""

import argparse
import json
from pathlib import Path

from jaxspec import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("held_out", type=Path, help="the held_out.json that training wrote")
    parser.add_argument("model")
    parser.add_argument("drafters", nargs="+", help="folders, or ngram")
    parser.add_argument("--depth", type=int, default=3, help="the depth for drafters without a prediction")
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()
    held_out = json.loads(arguments.held_out.read_text())
    answers = held_out["answers"]
    prompts = [{"prompt_token_ids": answer["prompt_token_ids"]} for answer in answers]
    params = [SamplingParams(temperature=0, max_tokens=answer["max_tokens"]) for answer in answers]
    longest = max(len(answer["prompt_token_ids"]) + answer["max_tokens"] for answer in answers)

    for drafter in arguments.drafters:
        prediction = held_out["predictions"].get(Path(drafter).name, {})
        depth = prediction.get("num_speculative_tokens", arguments.depth)
        speculative = {"model": drafter, "num_speculative_tokens": depth}
        options = {"dtype": arguments.dtype, "max_model_len": longest, "max_num_seqs": 4, "max_num_batched_tokens": 32}
        with LLM(arguments.model, speculative_config=speculative, **options) as llm:
            outputs = llm.generate(prompts, params)
        metrics = [output.metrics.speculative_decoding for output in outputs]
        measured = 1 + sum(m.num_accepted_draft_tokens for m in metrics) / sum(m.num_spec_steps for m in metrics)
        matching = sum(
            out.outputs[0].token_ids == answer["token_ids"] for out, answer in zip(outputs, answers, strict=True)
        )
        predicted = f", predicted {prediction['mean_acceptance_length']:.3f}" if prediction else ""
        print(
            f"{drafter}, depth {depth}: {measured:.3f} tokens/step{predicted}; {matching} of {len(answers)} texts match"
        )


if __name__ == "__main__":
    main()
