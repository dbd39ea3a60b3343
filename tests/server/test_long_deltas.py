"""Under speculation, one delta holds several tokens. Other servers have then lost calls, arguments and markers."""

import json

import pytest

from jaxspec import LLM
from tests.replies.formats import TOOLS
from tests.sampling.engines import token, write_reciter
from tests.server.harness import HELLO, NAME, SIZES, serving
from tests.tiny import EOS, write_tokenizer

OSLO = '{"city":   "Oslo" ,"days":2}'  # Written out again as JSON, it would have other spacing.
# Each is one token. The first step gives one and each later step five, so a step can hold two whole calls.
PIECES = [
    *("<think>", "Hm", "</think>", "See", '<tool_call>{"name": "weather", "arguments": {"city"', ':   "Os'),
    *('lo" ,"days"', ":2}}</tool_call><tool_", 'call>{"name": "time", "arguments": {}}</tool_call>', "Bye"),
]


@pytest.fixture(scope="module")
def reciting(tmp_path_factory):
    """The pieces take the ids of the first bytes, which the prompt does not use."""
    folder = write_reciter(tmp_path_factory.mktemp("caller"), [[token(":"), *range(len(PIECES)), EOS]])
    write_tokenizer(folder, template="{{ tools | length }}assistant:")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    kept = {text: index for text, index in tokenizer["model"]["vocab"].items() if index >= len(PIECES)}
    tokenizer["model"]["vocab"] = kept | {piece.replace(" ", "Ġ"): index for index, piece in enumerate(PIECES)}
    tokenizer["added_tokens"].insert(0, tokenizer["added_tokens"][0] | {"id": 0, "content": "<think>"})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    speculative = {"model": folder, "num_speculative_tokens": 4}
    with LLM(folder, speculative_config=speculative, **SIZES) as llm, serving(llm) as served:
        yield served


def test_reasoning_text_and_calls_survive_deltas_of_several_tokens(reciting):
    options = {"model": NAME, "messages": HELLO, "tools": TOOLS, "temperature": 0}
    with reciting.sdk.chat.completions.stream(**options) as stream:
        num_chunks = sum(event.type == "chunk" for event in stream)
        joined = stream.get_final_completion()
    assert num_chunks <= 4  # One has the role, and there are three steps.
    for (choice,) in (joined.choices, reciting.sdk.chat.completions.create(**options).choices):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]
        assert calls == [("weather", OSLO), ("time", "{}")] and choice.finish_reason == "tool_calls"
        assert (choice.message.reasoning, choice.message.content) == ("Hm", "See\nBye")
