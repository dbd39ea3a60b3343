"""Shares one engine between threads, whose requests it batches together. Usage: python examples/threads.py [MODEL]"""

import sys
from concurrent.futures import ThreadPoolExecutor

from jaxspec import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time"]


def complete(llm: LLM, prompt: str) -> str:
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=24), use_tqdm=False)
    return output.outputs[0].text


with LLM(model) as llm, ThreadPoolExecutor() as pool:
    futures = {prompt: pool.submit(complete, llm, prompt) for prompt in prompts}
    for prompt, future in futures.items():
        print(f"{prompt!r} -> {future.result()!r}")
