"""Makes sampling repeatable, for one request and for a whole run. Usage: python examples/seeds.py [MODEL]"""

import sys

from jaxspec import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompt = "Once upon a time"

for run in (1, 2):
    # In bfloat16, rounding can change a text from one batch shape to another.
    with LLM(model, dtype="float32", seed=0) as llm:
        # The engine's seed gives each request different random numbers, and the same ones in every run.
        for output in llm.generate([prompt, prompt], SamplingParams(max_tokens=12)):
            print(f"run {run}, engine's seed: {output.outputs[0].text!r}")

        # Requests with the same seed of their own get the same random numbers, whatever else the engine runs.
        for output in llm.generate([prompt, prompt], SamplingParams(max_tokens=12, seed=7)):
            print(f"run {run}, request's seed: {output.outputs[0].text!r}")
