"""Holds a conversation, and streams its second answer. Usage: python examples/chat_and_stream.py [MODEL]

The model must have a chat template.
"""

import sys

from jaxspec import LLM, SamplingParams

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
params = SamplingParams(temperature=0, max_tokens=24)
conversation = [{"role": "user", "content": "Name a river."}]

with LLM(model) as llm:
    answer = llm.chat(conversation, params)[0].outputs[0].text
    print("First answer:", answer)

    conversation += [{"role": "assistant", "content": answer}, {"role": "user", "content": "Where is it?"}]
    print("Second answer: ", end="")
    for output in llm.stream(conversation, params):
        print(output.outputs[0].text, end="", flush=True)  # Each output holds only the new text.
    print()
