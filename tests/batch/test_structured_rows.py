"""Rows that ask for structured output or for tool calls."""

import json

import jsonschema
import pyarrow.parquet
import pytest

from jaxspec import StructuredOutputsParams as Structured
from tests.batch.test_job import HELLO, openai_row
from tests.replies.formats import TOOLS, WEATHER
from tests.replies.test_chat import CALL, END_OF_THOUGHT, model  # noqa: F401

NAMED_SCHEMA = {"type": "json_schema", "json_schema": {"name": "w", "strict": True, "schema": WEATHER}}


def write(batch, is_openai, rows):
    batch.write(
        openai_row(str(i), messages=HELLO, **row) if is_openai else {"messages": HELLO, **row}
        for i, row in enumerate(rows)
    )


def asked_of(frontend):
    return [generation.params.structured_outputs for generation in frontend.prepared]


@pytest.mark.parametrize("is_openai", [False, True])
def test_every_spelling_reaches_the_model(batch, frontend, is_openai):
    cases = [
        ({"response_format": NAMED_SCHEMA}, Structured(json=WEATHER)),
        ({"response_format": {"type": "json_object"}}, Structured(json_object=True)),
        ({"response_format": {"type": "text"}, "guided_regex": "a+"}, Structured(regex="a+")),
        ({"structured_outputs": {"choice": ["a"], "json": None}}, Structured(choice=["a"])),
        ({"guided_json": json.dumps(WEATHER)}, Structured(json=WEATHER)),
        ({"guided_json": {}}, Structured(json={})),
        ({"guided_choice": ["a", "b"]}, Structured(choice=["a", "b"])),
        ({"guided_json": "", "guided_choice": [], "structured_outputs": {}, "response_format": None}, None),
    ]
    write(batch, is_openai, [row for row, _ in cases])
    assert batch.run() == 0
    assert asked_of(frontend) == [expected for _, expected in cases]


@pytest.mark.parametrize("is_openai", [False, True])
@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"response_format": "json"}, "response_format must be"),
        ({"response_format": {"type": "xml"}}, "response_format.type must be"),
        ({"response_format": {"type": "json_object", "schema": WEATHER}}, "'schema'"),
        ({"response_format": {"type": "json_schema", "json_schema": WEATHER}}, "json_schema.schema must be"),
        ({"response_format": NAMED_SCHEMA, "guided_regex": "a"}, "exclude each other"),
        ({"guided_json": json.dumps({"properties": {"\ud83d": {"not": {}}}})}, "surrogates not allowed"),
        ({"guided_json": NAMED_SCHEMA["json_schema"]}, "pass only the value of its 'schema'"),
        ({"guided_json": "{"}, "guided_json: json is not valid JSON"),
        ({"structured_outputs": {"grammar": "root ::= a"}}, "grammar"),
        ({"guided_whitespace_pattern": " "}, "does not support 'guided_whitespace_pattern'"),
        ({"tool_choice": "required"}, "there are no tools"),
    ],
)
def test_a_bad_request_fails_alone(batch, is_openai, row, cause):
    write(batch, is_openai, [row, {"tool_choice": "none", "parallel_tool_calls": ""}])
    assert batch.run() == 1
    bad, good = batch.records()
    assert cause in str(bad["error"]) and not good.get("error")


def test_a_schema_in_parquet_must_be_text(batch, frontend):
    rows = [{"response_format": NAMED_SCHEMA}, {"tools": TOOLS[:1], "tool_choice": "required"}, {"guided_json": "{}"}]
    columns = {name: [row.get(name) for row in rows] for each in rows for name in each}
    pyarrow.parquet.write_table(pyarrow.table(columns | {"messages": [HELLO] * 3}), batch.input)
    assert batch.run() == 1
    assert all("a column of objects changes a schema" in record["error"] for record in batch.records()[:2])
    assert asked_of(frontend) == [Structured(json={})]


def test_a_pattern_in_a_table_stays_text(batch, frontend):
    batch.input.write_text('prompt,Guided Regex,guided_choice\na,[1],\nb,1.5,\nc,,"[""x""]"\n')
    assert batch.run("--format", "csv") == 0
    assert asked_of(frontend) == [Structured(regex="[1]"), Structured(regex="1.5"), Structured(choice=["x"])]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_schema_file_applies_to_rows_without_their_own_and_belongs_to_the_job(batch, frontend, tmp_path, encoding):
    (schema := tmp_path / "schema.json").write_text(json.dumps(WEATHER, indent=2), encoding)
    write(batch, False, [{}, {"guided_regex": "a"}, {"response_format": {"type": "text"}}])
    assert batch.run("--json-schema", str(schema)) == 0
    assert asked_of(frontend) == [Structured(json=WEATHER), Structured(regex="a"), None]
    schema.write_text("{}")
    assert batch.run("--json-schema", str(schema)) == 2 and "structured_outputs was" in batch.message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("type: object", "not valid JSON"),
        ("[]", "a JSON schema"),
        ('{"not": {"minimum": 1}}', "'not'"),
    ],
)
def test_a_bad_schema_file_stops_the_job_before_the_model_loads(batch, frontend, tmp_path, text, cause):
    if text is not None:
        (tmp_path / "schema.json").write_text(text)
    batch.write_prompts(1)
    assert batch.run("--json-schema", str(tmp_path / "schema.json")) == 2
    assert cause in batch.message and frontend.loads == 0


def test_replies_are_parsed_in_both_formats(workspace, model):  # noqa: F811
    bias = {END_OF_THOUGHT: 9, CALL: 9} | dict.fromkeys([197, 198, 220], -9)  # The last three are whitespace.
    common = {"seed": 1, "logit_bias": bias, "chat_template_kwargs": {"think": True}, "max_tokens": 150}
    rows = [
        {"tools": TOOLS[:1], "tool_choice": "required"},
        {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "weather"}}},
        {"tools": TOOLS[:1], "tool_choice": "required", "max_tokens": 9},
        {"response_format": NAMED_SCHEMA},
    ]
    workspace.model, flags = (
        model,
        ["--overwrite", "--max-num-seqs", "1", "--drafter", "ngram", "--num-speculative-tokens", "4"],
    )
    write(workspace, True, [common | row for row in rows])
    assert workspace.run(*flags) == 0
    choices = [record["response"]["body"]["choices"][0] for record in workspace.records()]
    assert [choice["finish_reason"] for choice in choices] == ["tool_calls", "stop", "length", "stop"]
    required, named, _, structured = (choice["message"] for choice in choices)
    for text in [
        structured["content"],
        *(each["tool_calls"][0]["function"]["arguments"] for each in (required, named)),
    ]:
        jsonschema.validate(json.loads(text), WEATHER)
    assert required["content"] is None and structured["reasoning"] == structured["reasoning_content"] != ""

    write(workspace, False, [common | row | {"content": "mine"} for row in rows[::3]])
    assert workspace.run(*flags) == 0
    assert [(each["parsed_reply"], each["content"]) for each in workspace.records()] == [
        (required, "mine"),
        (structured, "mine"),
    ]
