"""Shows how many tokens each drafter yields in a step. Usage: python examples/compare_drafters.py [MODEL [DRAFTER ...]]

A drafter is "ngram", or the hub id or folder of a draft model or a trained head. This needs no download:

    python examples/compare_drafters.py checkpoints/tiny/target ngram checkpoints/tiny/eagle3
"""

import sys

from jaxspec import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
drafters = sys.argv[2:] or ["ngram"]
# The n-gram drafter copies from earlier text, so it does best when the answer repeats the prompt.
prompt = "def add(a, b):\n    return a + b\n\ndef subtract("

for drafter in drafters:
    # Without num_speculative_tokens, the engine adapts the number of drafts as it runs.
    with LLM(model, speculative_config={"model": drafter, "num_speculative_tokens": 2}) as llm:
        (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=32))
    speculation = output.metrics.speculative_decoding
    print(
        f"{drafter}: {speculation.mean_acceptance_length:.2f} tokens per step, "
        f"{speculation.draft_acceptance_rate:.0%} of drafts accepted, text {output.outputs[0].text!r}"
    )
