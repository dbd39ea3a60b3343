import json
import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from jaxspec.text import sandbox
from jaxspec.text.tokenizer import Tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
HELLO = [{"role": "user", "content": "hi"}]


@pytest.fixture
def render(byte_level_tokenizer):
    def render(messages=HELLO, template=TEMPLATE, **options):
        return byte_level_tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template, **options)

    return render


def test_a_chat_prompt_has_one_bos(any_tokenizer):
    ids = any_tokenizer.apply_chat_template(HELLO, chat_template=TEMPLATE)
    assert ids[0] == any_tokenizer.bos_token_id
    assert ids.count(any_tokenizer.bos_token_id) == 1


def test_a_tool_call_needs_no_content(render):
    messages = [{"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}]
    assert render(messages, "{{ messages[0].tool_calls[0].name }}") == "add"


def test_text_parts_are_joined(render):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert render(messages, add_generation_prompt=True) == "<s>[user]a\nb</s>[assistant]"


@pytest.mark.parametrize(("content", "ending"), [("m.content", "It is "), ("m.content | trim", "It is")])
def test_the_final_message_can_be_left_open(render, content, ending):
    messages = [*HELLO, {"role": "assistant", "content": "It is "}]
    prompt = render(messages, TEMPLATE.replace("m.content", content), continue_final_message=True)
    assert prompt == f"<s>[user]hi</s>[assistant]{ending}"
    assert messages[-1]["content"] == "It is "


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        ("{% for i in range(5) %}{% if i == 2 %}{% break %}{% endif %}{{ i }}{% endfor %}", "01"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{% generation %}{{ messages[0].content }}{% endgeneration %}", "hi"),
        ("{{ tools is none }} {{ enable_thinking }}", "True False"),
    ],
)
def test_templates_render_as_in_transformers(render, template, expected):
    assert render(template=template, enable_thinking=False) == expected


def test_templates_can_ask_for_the_date(render):
    assert re.fullmatch(r"2\d\d\d", render(template="{{ strftime_now('%Y') }}"))


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "template failed"),
        ("{{ 1 + 'a' }}", "template failed"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_failing_template_gives_a_value_error(render, template, message):
    with pytest.raises(ValueError, match=message):
        render(template=template)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"messages": "hi"}, "list of messages"),
        ({"messages": []}, "at least one"),
        ({"messages": ["hi"]}, r"messages\[0\] must"),
        ({"messages": [{"content": "hi"}]}, r"messages\[0\]\.role"),
        ({"messages": [*HELLO, {"role": "user"}]}, r"messages\[1\]\.content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "image_url"),
        ({"add_generation_prompt": True, "continue_final_message": True}, "exclude each other"),
        ({"template": "{{ bos_token }}", "continue_final_message": True}, "leaves the final message out"),
        ({"messages": [{"role": "user", "content": {"a": 1}}]}, r"messages\[0\]\.content"),
        ({"messages": [{"role": "assistant", "tool_calls": "add"}]}, r"messages\[0\]\.tool_calls"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"function": "add"}]}]}, r"tool_calls\[0\]\.function"),
        ({"template": "templates/missing.jinja"}, "chat_template.*missing.jinja"),
        ({"template": ""}, "chat_template is neither"),
        ({"return_tensors": "pt"}, "return_tensors"),
        ({"template": None}, "no chat template"),
    ],
)
def test_bad_arguments_are_refused_by_name(render, options, named):
    with pytest.raises(ValueError, match=named):
        render(**options)


def test_a_named_template_is_chosen_by_name_or_by_tools(make_folder):
    templates = [{"name": name, "template": name.upper()} for name in ("default", "tool_use", "rag")]
    apply = Tokenizer.from_folder(make_folder(chat_template=templates)).apply_chat_template
    assert apply(HELLO, tokenize=False) == "DEFAULT"
    assert apply(HELLO, tokenize=False, tools=[{"name": "add"}]) == "TOOL_USE"
    assert apply(HELLO, tokenize=False, chat_template="rag") == "RAG"


@pytest.mark.parametrize(
    ("config", "filename", "content"),
    [
        ({"chat_template": "outdated"}, "chat_template.jinja", "from the file"),
        ({}, "chat_template.json", json.dumps({"chat_template": "from the file"})),
    ],
)
def test_the_template_may_have_its_own_file(make_folder, config, filename, content):
    folder = make_folder(**config)
    (folder / filename).write_text(content)
    assert Tokenizer.from_folder(folder).apply_chat_template(HELLO, tokenize=False) == "from the file"


@pytest.mark.parametrize("name", ["params", "streams", "conversation", "options", "tokenize", "max_length"])
def test_a_variable_may_have_the_name_of_a_python_argument(byte_level_tokenizer, name):
    assert byte_level_tokenizer.render_chat(HELLO, {"chat_template": f"{{{{ {name} }}}}", name: "7B"}) == "7B"


@pytest.mark.parametrize("name", ["messages", "self"])
def test_a_variable_that_the_template_could_not_read_is_refused(byte_level_tokenizer, name):
    with pytest.raises(ValueError, match=f"cannot set '{name}'"):
        byte_level_tokenizer.render_chat(HELLO, {"chat_template": TEMPLATE, name: []})


def calling(arguments):
    call = {"id": "c1", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize(
    ("arguments", "expression", "expected"),
    [
        ('{"port":"Brest"}', "arguments | tojson", '{"port": "Brest"}'),
        ('{"port":"Brest"}', "arguments | items | list", "[('port', 'Brest')]"),
        ('{"port":"Brest"}', "arguments", '{"port":"Brest"}'),
        ('{"port":"Brest"}', "'(' + arguments + ')'", '({"port":"Brest"})'),
        ('{"port":"Brest"}', "arguments + ';'", '{"port":"Brest"};'),
        ({"port": "Brest"}, "arguments | tojson", '{"port": "Brest"}'),
        ("", "arguments | tojson", "{}"),
        ('{"port": "Br', "arguments", '{"port": "Br'),
    ],
)
def test_tool_arguments_suit_templates_that_expect_an_object_or_text(render, arguments, expression, expected):
    messages = calling(arguments)
    template = "{% set arguments = messages[0].tool_calls[0].function.arguments %}{{ " + expression + " }}"
    assert render(messages, template) == expected
    assert messages == calling(arguments)


@pytest.mark.parametrize("tool_calls", [None, []])
def test_the_unused_fields_of_an_sdk_reply_are_dropped(render, tool_calls):
    fields = {"role": "assistant", "content": "hi", "refusal": None, "function_call": None, "tool_calls": tool_calls}
    for reply in (fields, SimpleNamespace(model_dump=lambda: fields)):
        assert render([reply], "{{ messages | tojson }}") == '[{"role": "assistant", "content": "hi"}]'


@pytest.mark.parametrize("fields", [{"refusal": "no"}, {"content": [{"type": "refusal", "refusal": "no"}]}])
def test_a_refusal_is_the_content_of_its_message(render, fields):
    assert render([{"role": "assistant", "content": None} | fields]) == "<s>[assistant]no</s>"


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_is_offered_under_both_names(render, name):
    template = "{{ messages[0].reasoning }} {{ messages[0].reasoning_content }}"
    assert render([{"role": "assistant", "content": None, name: "hm"}], template) == "hm hm"


@pytest.mark.parametrize(("content", "expected"), [(None, "hm"), ("Wait.", "")])
def test_the_reasoning_before_a_call_without_content_is_offered_as_thinking(render, content, expected):
    message = {"role": "assistant", "content": content, "reasoning": "hm", "tool_calls": [{"name": "time"}]}
    assert render([message], "{{ messages[0].thinking }}") == expected


HARMONY = (
    "{{ '<|channel|>' }}{% for m in messages %}[{{ m.role }} {{ m.content }}"
    "{{ m.tool_calls[0].name if m.tool_calls }}]{% endfor %}"
)


def test_harmony_gets_all_instructions_in_its_first_message(render):
    roles = "system", "developer", "user", "system"
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    assert render(messages, HARMONY) == "<|channel|>[system 0\n\n1\n\n3][user 2]"


@pytest.mark.parametrize("results", [[("b", "B"), ("a", "A")], [(None, "A"), (None, "B")]])
def test_harmony_gets_each_call_alone_and_then_its_result(render, results):
    calls = {"role": "assistant", "content": "Wait:", "tool_calls": [{"id": x, "name": x} for x in "ab"]}
    messages = [calls, *({"role": "tool", "tool_call_id": call, "content": text} for call, text in results), *HELLO]
    assert render(messages, HARMONY) == "<|channel|>[assistant Wait:a][tool A][assistant b][tool B][user hi]"


def test_only_harmony_gets_a_description_for_every_tool(render):
    tools = [{"function": {"name": "a"}}, {"function": {"name": "b", "description": "B"}}]
    template = "{% for tool in tools %}{{ tool.function.description is string }} {% endfor %}"
    assert render(template=template, tools=tools) == "False True "
    assert render(template=template + HARMONY, tools=tools).startswith("True True ")


@pytest.mark.parametrize("expression", ["messages[0].content | tojson", "messages[0].content | trim"])
def test_a_tool_result_may_be_an_object(render, expression):
    assert render([{"role": "tool", "content": {"sûr": True}}], "{{ " + expression + " }}") == '{"sûr": true}'


@pytest.mark.parametrize(
    ("roles", "expected"),
    [
        (["developer", "user"], "<s>[system]0</s>[user]1</s>"),
        (["system", "developer", "user", "developer"], "<s>[system]0\n\n1</s>[user]2</s>[system]3</s>"),
        (["system", "system"], "<s>[system]0</s>[system]1</s>"),
    ],
)
def test_a_developer_message_becomes_a_system_message(render, roles, expected):
    assert render([{"role": role, "content": str(i)} for i, role in enumerate(roles)]) == expected


def test_a_template_that_knows_the_developer_role_gets_it(render):
    assert render([{"role": "developer", "content": "a"}], "{{ messages[0].role == 'developer' }}") == "True"


@pytest.mark.parametrize("as_given", [str, lambda path: path], ids=["str", "Path"])
def test_a_template_may_be_given_as_a_path(render, tmp_path, as_given):
    path = tmp_path / "turns.jinja"
    path.write_text(TEMPLATE)
    assert render(template=as_given(path)) == "<s>[user]hi</s>"
    path.write_text("notes")
    with pytest.raises(ValueError, match="holds no Jinja template"):
        render(template=as_given(path))


@pytest.mark.parametrize(
    ("template", "options", "ignored"),
    [
        ("no tools {{ messages[0]['tools'] }}", {"tools": [{"name": "add"}]}, ["tools"]),
        ("{{ 'no documents' }}", {"documents": [{"text": "a"}]}, ["documents"]),
        ("{{ 'no calls' }}", {"messages": calling("{}")}, ["tool_calls"]),
        ("{{ tools }}{{ messages[0].tool_calls }}", {"tools": [{"name": "add"}], "messages": calling("{}")}, []),
        ("{{ 'nothing given' }}", {"tools": []}, []),
    ],
)
def test_what_a_template_ignores_is_reported_once(render, caplog, template, options, ignored):
    for _ in range(2):
        render(template=template, **options)
    assert re.findall(r"template ignores (\w+)", caplog.text) == ignored


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ ([range(99999)] * 99999) | map('sum') | sum }}",
    ],
    ids=["loops", "recursion", "filters"],
)
def test_a_slow_template_is_stopped_on_any_thread(render, monkeypatch, template):
    monkeypatch.setattr(sandbox, "MAX_CPU_SECONDS", 0.05)
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match=r"limit of 0\.05 seconds"):
        pool.submit(render, template=template).result()


def repeating(start, expression):
    """Returns a template that applies the expression to `n.x` 28 times, and outputs nothing."""
    loop = "{% for _ in range(28) %}{% set n.x = " + expression + " %}{% endfor %}"
    return "{% set n = namespace(x=" + start + ") %}" + loop


@pytest.mark.parametrize(
    "template",
    [
        "{% set wide = messages[0].content * 10**15 %}",
        "{% set wide = 10**15 * [0] %}",
        "{{ 'a' | center(10**15) }}",
        "{{ 'a'.ljust(10**15) }}",
        "{{ 9 ** (9 ** 9) }}",
        "{% for _ in range(20) %}{{ 'a' * 10**6 }}{% endfor %}",
        "{% set block %}{% for _ in range(20) %}{{ 'a' * 10**6 }}{% endfor %}{% endset %}",
        repeating("'a'", "n.x + n.x"),
        repeating("'a'", "n.x ~ n.x"),
        repeating("'a'", "[n.x, n.x] | join"),
        repeating("'a'", "'{0}{0}'.format(n.x)"),
        repeating("3", "n.x * n.x"),
        pytest.param("{{ 1 }}" + "a" * sandbox.MAX_TEMPLATE_LENGTH, id="long source"),
    ],
)
def test_a_template_that_builds_too_much_is_refused(render, template):
    with pytest.raises(ValueError, match="longer than the limit"):
        render(template=template)


def test_a_long_conversation_is_within_the_limits(render):
    assert len(render([{"role": "user", "content": "a" * 990}] * 5000)) == len("<s>") + 5_000_000
