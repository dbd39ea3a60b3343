"""Calls whose arguments are tags, as Qwen3.5 writes them."""

import json

import jsonschema
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.replies.parser import ReplyParser
from jaxspec.replies.tools import read_tool_use
from tests.grammar.walks import allows, random_tokens, spelled
from tests.replies.formats import TOOLS, WEATHER
from tests.replies.test_plan import CHATML, plan_for, planner
from tests.tiny import write_hybrid

TEXT, OPTIONAL_TEXT = {"type": "string"}, {"anyOf": [{"type": "string"}, {"type": "null"}]}
LISTED = {"type": "array", "items": TEXT}


def taking(value, **others):
    return {"type": "object", "properties": {"x": value}, "required": ["x"], **others}


def plan_of(schema, choice="required", template="parameters"):
    return plan_for(template, [{"name": "f", "parameters": schema}], choice)


def call(name="f", **texts):
    tags = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{tags}</function>\n</tool_call>"


def arguments_in(plan, text):
    return [json.loads(call.arguments) for call in ReplyParser(plan.format, "").feed(text, is_last=True).tool_calls]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (TEXT, "12", "12"),
        (TEXT, '    if a < b:\n        print("é\\n")\n', '    if a < b:\n        print("é\\n")\n'),
        (TEXT, '{"a": 1}', '{"a": 1}'),
        (TEXT, "", ""),
        (TEXT | {"maxLength": 64}, "<p>a</p>", "<p>a</p>"),
        (TEXT | {"maxLength": 500}, "a < b", "a < b"),
        ({"type": "integer"}, "12", 12),
        ({"type": "boolean"}, "true", True),
        (OPTIONAL_TEXT, "null", None),
        (OPTIONAL_TEXT, "12", "12"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/name"}, "12", "12"),
        (LISTED, '["<p>a</p>", "b"]', ["<p>a</p>", "b"]),
        ({}, '{"a": [1]}', {"a": [1]}),
        ({}, "plain", "plain"),
    ],
)
def test_a_value_is_allowed_as_the_model_writes_it_and_read_by_its_schema(schema, text, value):
    plan = plan_of(taking(schema, **{"$defs": {"name": TEXT}}))
    assert allows(plan.grammar, call(x=text))
    assert json.dumps(arguments_in(plan, call(x=text))) == json.dumps([{"x": value}])


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "integer"}, "twelve"),
        ({"enum": ["a", "b"]}, '"a"'),
        (TEXT | {"maxLength": 3}, "four"),
        (TEXT, "a</parameter>b"),
        (TEXT | {"maxLength": 65}, "a</parameter>b"),
        (TEXT, "a</function></tool_call>b"),
        (LISTED, '["a</parameter>"]'),
        ({"type": ["string", "integer"], "minimum": 20}, "12"),
        ({"type": ["string", "object"], "required": ["a"]}, "{}"),
    ],
)
def test_a_value_that_is_invalid_or_would_be_misread_is_not_allowed(schema, text):
    assert not allows(plan_of(taking(schema)).grammar, call(x=text))


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "boolean"}, "True", True),
        (OPTIONAL_TEXT, "None", None),
        (TEXT, "True", "True"),
        ({"type": "integer"}, "1.5", 1.5),
        ({"type": "integer"}, "many", "many"),
        ({"type": "integer", "not": {"const": 0}}, "3", 3),
        (TEXT | {"not": {"const": ""}}, "3", "3"),
        ([], "3", "3"),
    ],
)
def test_a_value_that_is_not_enforced_is_read_as_far_as_its_schema_helps(schema, text, value):
    plan = plan_of(taking(schema), "auto")
    assert json.dumps(arguments_in(plan, call(x=text, y="4"))) == json.dumps([{"x": value, "y": "4"}])


@pytest.mark.parametrize("template", ["parameters", "xml"])
@pytest.mark.parametrize(
    "schema",
    [
        taking(TEXT | {"minLength": 2, "maxLength": 3}),
        taking({"type": ["string", "integer"], "minimum": 50, "pattern": "^[0-9 ]{1,2}$"}),
        taking({"enum": ["null", "a b", None, 3, [1]]}),
        taking({"type": "array", "items": WEATHER, "maxItems": 1}),
        {"additionalProperties": {"type": "integer"}, "propertyNames": {"enum": ["a", "b"]}, "maxProperties": 2},
        {"anyOf": [taking({"enum": ["1", "a"]}), taking({"const": 2})]},
    ],
    ids=["lengths", "union", "enum", "nested", "open", "cases"],
)
def test_every_allowed_call_is_read_as_valid_arguments(schema, template):
    plan, rng = plan_of(schema, {"name": "f"}, template), np.random.default_rng(0)
    texts = [spelled(tokens).decode() for _ in range(25) if (tokens := random_tokens(plan.grammar, rng, most=500))]
    assert len(texts) > 15
    for text in texts:
        (arguments,) = arguments_in(plan, text)
        jsonschema.validate(arguments, schema)


def test_under_auto_only_strict_tools_are_enforced():
    tools = [TOOLS[0] | {"strict": True}, TOOLS[1]]
    replies = planner(chat_template="<parameter=")
    grammar = replies.plan(f"{CHATML}<think>\n", None, read_tool_use(tools), is_chat=True).grammar
    assert allows(grammar, f"Hm.\n</think>\n\nSo:\n\n{call('weather', city='Oslo')}\n{call('time', any='{ text')}")
    assert not allows(grammar, f"</think>{call('weather', days=3)}")


def test_a_users_text_does_not_choose_the_format():
    prompt = CHATML.replace("Hi", call(x="1"))
    assert planner().plan(prompt, None, read_tool_use(TOOLS), is_chat=True).format.calls.argument_tag is None


def test_a_hybrid_model_makes_a_required_call(tmp_path):
    (write_hybrid(tmp_path) / "chat_template.jinja").write_text(
        "{{ tools | length }} as <parameter=a>{{ messages[0].content }}<|im_start|>assistant\n"
    )
    with LLM(tmp_path, max_num_seqs=1, max_model_len=256, block_size=256, enable_prefix_caching=False) as llm:
        question, choice = [{"role": "user", "content": "Hi"}], {"function": {"name": "weather"}}
        (output,) = llm.chat(question, SamplingParams(seed=0, max_tokens=None), tools=TOOLS, tool_choice=choice)
    (reply,) = output.outputs
    assert "<parameter=city>\n" in reply.text and reply.finish_reason == "stop"
    jsonschema.validate(json.loads(reply.tool_calls[0].arguments), WEATHER)
