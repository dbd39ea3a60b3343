"""What a request's grammar allows, and that the parser reads everything which it allows."""

import json
import logging
from types import SimpleNamespace

import jsonschema
import numpy as np
import pytest

from jaxspec.grammar.expressions import Json
from jaxspec.replies import delimiters
from jaxspec.replies.parser import ReplyParser
from jaxspec.replies.plan import ReplyPlanner
from jaxspec.replies.tools import read_tool_use
from tests.grammar.walks import SPECIAL, TOKENS, allows, random_tokens
from tests.replies.formats import STRICT_TOOLS, TEMPLATES, TOOLS, WEATHER, template_with

CHATML = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
PROMPTS = {
    "tagged": CHATML,
    "bare": f"{CHATML}<|start_header_id|>assistant<|end_header_id|>\n\n",
    "list": "[INST] Hi[/INST]",
    "named": "assistant:",
    "xml": "assistant:",
    "parameters": CHATML,
}
ANSWER = Json(json.dumps(WEATHER))
XML_CALLS = TEMPLATES["xml"]["fields"]["tool_calls"]
NAMED = {"type": "function", "function": {"name": "weather"}}


def planner(template=None, special="[TOOL_CALLS]", added=("<think>",), chat_template=""):
    tokenizer = SimpleNamespace(
        response_template=template,
        chat_template_sources=(chat_template,),
        special_tokens={SPECIAL: special},
        added_tokens=dict(enumerate(added)),
        token_bytes=TOKENS.__getitem__,
    )
    return ReplyPlanner(tokenizer, len(TOKENS))


def plan_for(name, *use, answer=None):
    template = TEMPLATES[name] if name in ("named", "xml") else None
    replies = planner(template, added=(), chat_template="<parameter=" * (name == "parameters"))
    return replies.plan(PROMPTS[name], answer, read_tool_use(*use), is_chat=True)


def random_replies(plan, count=40):
    rng = np.random.default_rng(0)
    for tokens in filter(None, (random_tokens(plan.grammar, rng, most=600) for _ in range(count))):
        text = b"".join(TOKENS[token] or b"[TOOL_CALLS]" for token in tokens).decode()
        reply = ReplyParser(plan.format, "").feed(text, is_last=True)
        for call in reply.tool_calls:
            jsonschema.validate(json.loads(call.arguments), WEATHER if call.name == "weather" else {"const": {}})
        yield reply


@pytest.mark.parametrize("name", PROMPTS)
def test_a_required_call_is_all_that_a_reply_holds(name):
    replies = list(random_replies(plan_for(name, TOOLS, "required")))
    assert all(reply.tool_calls and not reply.content for reply in replies)
    assert {call.name for reply in replies for call in reply.tool_calls} == {"weather", "time"}
    assert any(len(reply.tool_calls) > 1 for reply in replies) == (name != "bare")


@pytest.mark.parametrize("name", PROMPTS)
def test_a_named_tool_is_called_once(name):
    replies = random_replies(plan_for(name, TOOLS, NAMED))
    assert {tuple(call.name for call in reply.tool_calls) for reply in replies} == {("weather",)}


@pytest.mark.parametrize("name", PROMPTS)
def test_parallel_calls_can_be_turned_off(name):
    assert {len(reply.tool_calls) for reply in random_replies(plan_for(name, TOOLS, "required", False))} == {1}


@pytest.mark.parametrize("name", PROMPTS)
def test_a_structured_answer_and_calls_are_alternatives(name):
    replies = list(random_replies(plan_for(name, STRICT_TOOLS, "auto", answer=ANSWER), count=80))
    assert {(bool(reply.content), bool(reply.tool_calls)) for reply in replies} == {(True, False), (False, True)}
    for reply in replies:
        jsonschema.validate(json.loads(reply.content or '{"city": ""}'), WEATHER)


def test_under_auto_only_strict_tools_are_enforced_and_text_stays_free():
    assert plan_for("tagged", TOOLS, "auto").grammar is None
    grammar = planner().plan(CHATML, None, read_tool_use([STRICT_TOOLS[0], TOOLS[1]]), is_chat=True).grammar

    def call(name, arguments):
        return f'Let me see.\n<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'

    assert allows(grammar, "Any <tool> text {") and allows(grammar, call("weather", '{"city": "Oslo"}'))
    assert allows(grammar, call("time", '{"any": [1]}'))
    assert allows(grammar, f"<think>{call('other', '?')}</think>{call('time', '{}')}")
    assert not allows(grammar, f"<think>{call('time', '{}')}")
    assert not allows(grammar, call("weather", '{"city": 1}')) and not allows(grammar, call("other", "{}"))


@pytest.mark.parametrize(
    "tool",
    [
        {"name": "weather", "inputSchema": WEATHER, "strict": True},
        {"name": "weather", "input_schema": WEATHER, "strict": True},
        {"type": "function", "function": {"name": "weather", "parameters": WEATHER}, "strict": True},
    ],
)
def test_a_tool_may_be_written_as_other_interfaces_write_it(tool):
    assert read_tool_use([tool]) == read_tool_use(STRICT_TOOLS[:1])


def test_a_strict_tool_cannot_be_called_unchecked_where_calls_have_no_tag():
    grammar = plan_for("bare", STRICT_TOOLS).grammar
    assert allows(grammar, "Text {") and allows(grammar, '{"name": "time", "parameters": {}}')
    assert not allows(grammar, '{"name": "time", "parameters": {"a": 1}}')
    assert not allows(grammar, '<|python_tag|>{"name": "time", "parameters": {"a": 1}}')


@pytest.mark.parametrize(
    ("prompt", "is_chat", "allowed"),
    [
        (CHATML, True, {"whole", "answer"}),
        (CHATML, False, {"whole", "answer"}),
        (f"{CHATML}<think>\n", True, {"whole", "rest"}),
        (f"{CHATML}<think>\nLet me", True, {"whole", "rest"}),
        (f"{CHATML}<think>\n\n</think>\n\n", True, {"answer"}),
        (f"{CHATML}<think>a<|im_end|>{CHATML}", True, {"whole", "answer"}),
        (f"{CHATML}The answer is ", True, {"answer"}),
        ("An unknown chat format:", True, {"whole", "answer"}),
        ("An unknown chat format: <think>\n", True, {"whole", "rest"}),
        ("A plain prompt", False, {"answer"}),
    ],
)
def test_the_grammar_starts_after_the_reasoning(prompt, is_chat, allowed):
    answer = '{"city": "Oslo"}'
    texts = {"whole": f"<think>{{ a</think>\n\n{answer}", "rest": f"a</think>{answer}", "answer": answer}
    texts |= {"invalid": "<think>a</think>{}", "unfinished": "<think>a"}
    grammar = planner().plan(prompt, ANSWER, None, is_chat=is_chat).grammar
    assert {name for name, text in texts.items() if allows(grammar, text)} == allowed


def test_a_model_without_a_token_for_reasoning_does_not_reason():
    plan = planner(added=()).plan(CHATML, ANSWER, None, is_chat=True)
    assert plan.format.reasoning is None and not allows(plan.grammar, '<think></think>{"city": ""}')


def test_a_special_token_that_ends_the_reasoning_cannot_be_spelled():
    grammar = planner(special="</think>").plan(f"{CHATML}<think>", ANSWER, None, is_chat=True).grammar
    assert allows(grammar, [*b"a", SPECIAL, *b'{"city": ""}']) and not allows(grammar, 'a</think>{"city": ""}')


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (template_with({"open": "[", "content": "python-call-list"}), "python-call-list"),
        (template_with({"open": "[", "content": "json", "content_args": {"unquoted_keys": True}}), "unquoted_keys"),
        (template_with({"open_pattern": "(", "content": "json"}), "missing \\)"),
        (template_with({"content": "json"}), "tool_calls.open"),
        (TEMPLATES["named"] | {"version": 2}, "version"),
        ({"start_anchor": "a", "fields": {"citations": {"open": "<c>"}}}, "citations"),
        ("text", "Expected `object`"),
    ],
)
def test_a_template_that_cannot_be_read_stops_only_requests_that_rely_on_it(template, reason, caplog):
    replies = planner(template)
    with caplog.at_level(logging.WARNING, "jaxspec"):
        assert [replies.plan("", None, read_tool_use(TOOLS), is_chat=True).format.calls for _ in "ab"] == [None, None]
    assert len(caplog.records) == 1
    with pytest.raises(ValueError, match=reason):
        replies.plan("", None, read_tool_use(TOOLS, "auto"), is_chat=True)


@pytest.mark.parametrize(
    ("template", "reason"),
    [
        (template_with(XML_CALLS | {"content_args": {"tag_pattern": "(?P<key>a)=(?P<value>b+)"}}), "b\\+"),
        (template_with({"open_pattern": "<a+>", "content": "json"}), "<a\\+>"),
    ],
)
def test_calls_that_can_be_read_but_not_enforced_are_refused_when_required(template, reason):
    assert planner(template).plan("", None, read_tool_use(TOOLS, "auto"), is_chat=True).format.calls
    with pytest.raises(ValueError, match=reason):
        planner(template).plan("", None, read_tool_use(TOOLS, "required"), is_chat=True)


def test_a_pattern_cannot_run_without_end(monkeypatch):
    monkeypatch.setattr(delimiters, "MATCH_SECONDS", 0.01)
    with pytest.raises(ValueError, match="response_template took over"):
        planner({"start_anchor_pattern": r"(a|aa)+\1$", "fields": {}}).plan("a" * 9999 + "b", None, None, is_chat=True)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        ((TOOLS, "any"), "tool_choice must be"),
        ((TOOLS, {"type": "allowed_tools"}), "tool_choice must be"),
        ((TOOLS[1:], NAMED), "'weather', which is not among the tools"),
        ((None, "required"), "there are no tools"),
        ((TOOLS * 2, "auto"), r"tools\[2\] must be a function with a name of its own"),
        (([{"type": "web_search"}], "auto"), r"tools\[0\]"),
        (([{"name": "f", "strict": "true"}],), r"tools\[0\].strict must be"),
        ((TOOLS, None, "no"), "parallel_tool_calls must be"),
        (([{"name": "f", "parameters": {"type": "string"}}], "required"), "tool 'f' must have the type 'object'"),
        (([*TOOLS, {"name": "f", "parameters": {"if": {}, "then": False}}], "required"), "tool 'f'.*'if'"),
    ],
)
def test_a_bad_use_of_tools_is_refused_by_name(use, message):
    with pytest.raises(ValueError, match=message):
        plan_for("tagged", *use)
