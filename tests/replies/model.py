"""The tiny random model, with special tokens that end its reasoning and open a call."""

import json

from tests.tiny import TEMPLATE, write_model

END_OF_THOUGHT, CALL = 258, 259
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant:",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>"},
        "tool_calls": {"open": "<call>", "content": "json"},
    },
}


def write_replying_model(folder):
    write_model(folder)
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = "{{ (tools or []) | length }}" + TEMPLATE + "{{ '<think>' if think }}"
    added = {END_OF_THOUGHT: "</think>", CALL: "<call>"}
    settings["added_tokens_decoder"] = {token: {"content": text, "special": True} for token, text in added.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"response_template": RESPONSE_TEMPLATE}))
    return folder
