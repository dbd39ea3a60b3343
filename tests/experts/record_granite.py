"""Records tests/data/granite-1b-a400m-greedy.jsonl: what transformers generates with a published mixture of experts.

It needs torch and transformers 5.27, which the tests do not. Usage: python -m tests.experts.record_granite
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, DATA = "ibm-granite/granite-3.1-1b-a400m-instruct", Path(__file__).parents[1] / "data"
CHATS = "open-qa", "open-code", "open-edit", "open-french"


def main() -> None:
    tokenizer, model = (
        AutoTokenizer.from_pretrained(MODEL),
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
    )
    chats = [json.loads(line) for line in (DATA / "smollm2-135m-greedy.jsonl").open()]
    with (DATA / "granite-1b-a400m-greedy.jsonl").open("w") as file:
        for chat in (chat for chat in chats if chat["id"] in CHATS):
            prompt = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True, return_tensors="pt")
            options = {"max_new_tokens": 32, "output_logits": True, "return_dict_in_generate": True}
            output = model.generate(**prompt, do_sample=False, **options)
            tokens = output.sequences[0, prompt.input_ids.shape[1] :].tolist()
            record = {
                "id": chat["id"],
                "prompt_token_ids": prompt.input_ids[0].tolist(),
                "token_ids": tokens,
                "text": tokenizer.decode(tokens, skip_special_tokens=True),
                "logprobs": [round(x, 5) for x in torch.cat(output.logits).log_softmax(-1).amax(-1).tolist()],
            }
            file.write(json.dumps(record) + "\n")


if __name__ == "__main__":
    main()
