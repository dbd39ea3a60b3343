"""Completes several prompts in one call. Usage: python examples/generate.py [MODEL]"""

import sys

from jaxspec import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time"]

with LLM(model) as llm:
    for output in llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95, max_tokens=24)):
        completion = output.outputs[0]
        print(f"{output.prompt!r} -> {completion.text!r} ({completion.finish_reason})")
