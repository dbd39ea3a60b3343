import json

import pytest

from jaxspec.training.prompts import prompts_hash, read_prompts
from jaxspec.training.run_folder import FORMAT_VERSION

USER = {"role": "user", "content": "a"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def with_second_row(**fields):
    return json_lines({"prompt": "first"}, fields)


def openai_row(url, **body):
    return {"custom_id": url, "url": f"/v1/{url}", "body": body}


def read(path, text, version=FORMAT_VERSION, column=None, chat=False):
    path.write_text(text)
    return read_prompts(path, column, chat, version)


@pytest.mark.parametrize(
    ("name", "text", "options", "stored_hash"),
    [
        (
            "a.jsonl",
            with_second_row(prompt="a", num_beams=4, max_new_tokens=9, suffix="!", seed=1),
            {},
            "6e5fbcf0650e4b46",
        ),
        ("a.jsonl", with_second_row(prompt="a", tools=TOOLS, chat_template_kwargs={"x": 1}), {}, "6e5fbcf0650e4b46"),
        (
            "a.jsonl",
            with_second_row(prompt="a", tools=TOOLS, chat_template_kwargs={"x": 1}),
            {"chat": True},
            "bc1b508f3a6738ac",
        ),
        (
            "a.jsonl",
            with_second_row(prompt_token_ids=[1], chat_template_kwargs={"x": 1}),
            {"chat": True},
            "12632dff75e7bbd6",
        ),
        (
            "a.jsonl",
            with_second_row(messages=[USER], chat_template_kwargs={"tools": TOOLS}, tools=[1]),
            {},
            "f970623ed11afc57",
        ),
        (
            "a.jsonl",
            with_second_row(messages=[{"role": "developer", "content": "b"}, USER], add_generation_prompt=False),
            {},
            "9102719ac2c2d375",
        ),
        (
            "a.jsonl",
            with_second_row(prompt="first", tools=TOOLS) + json_lines({"prompt": "a"}),
            {"chat": True},
            "02ce9560118c8771",
        ),
        (
            "a.jsonl",
            json_lines({"body": "a", "messages": [USER], "chat_template_kwargs": {"x": 1}}, {"body": "b"}),
            {"column": "body"},
            "4155a28718bdc0c6",
        ),
        (
            "a.jsonl",
            json_lines(
                openai_row("chat/completions", messages=[USER], top_logprobs=3, chat_template_kwargs={"x": 1}),
                openai_row("completions", prompt=[1, 2], chat_template_kwargs={"x": 1}),
            ),
            {},
            "a4392bed7f06df1a",
        ),
        ("a.json", json.dumps(["a", {"messages": [USER], "tools": TOOLS, "best_of": 3}]), {}, "ded0636f19e71531"),
        ("a.csv", "Prompt,Tools,Max New Tokens\na,hammer,9\nb,[1],\n", {"chat": True}, "ab3af42e1dc26d63"),
        ("a.txt", 'Hello\n[{"a": 1}] is what?\n', {}, "f4d4111e6e09a5bc"),
    ],
)
def test_a_version_1_folder_gets_the_prompts_that_it_was_started_with(tmp_path, name, text, options, stored_hash):
    """The hashes were computed by the release that wrote version 1."""
    assert prompts_hash(read(tmp_path / name, text, version=1, **options)) == stored_hash


def test_sampling_options_are_not_read(tmp_path):
    options = {"temperature": -1, "num_beams": 4, "response_format": {"type": "json_object"}}
    plain = json_lines({"prompt": "a", **options}, {"messages": [USER], **options})
    openai = json_lines(
        openai_row("completions", prompt="a", **options), openai_row("chat/completions", messages=[USER], **options)
    )
    for text in (plain, openai):
        prompts = read(tmp_path / "a.jsonl", text)
        assert [(each.prompt, each.messages) for each in prompts] == [("a", None), (None, [USER])]


def test_tools_are_part_of_the_prompt_in_a_new_folder(tmp_path):
    prompts = read(tmp_path / "a.jsonl", with_second_row(prompt="first", tools=TOOLS), chat=True)
    assert [each.template_options for each in prompts] == [{}, {"tools": TOOLS}]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": "a", "truncate_prompt_tokens": 5}, "does not support 'truncate_prompt_tokens'"),
        ({"prompt": "a", "tools": TOOLS}, "only a chat template can use tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}]}, "has an image"),
        ({"question": "a"}, "no 'prompt' field, only .'question'."),
    ],
)
def test_a_row_whose_prompt_cannot_be_built_is_refused(tmp_path, fields, message):
    with pytest.raises(ValueError, match=f"line 2 of .*{message}"):
        read(tmp_path / "a.jsonl", with_second_row(**fields))
