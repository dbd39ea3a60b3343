import json
import re

import pytest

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


def test_text_parts_are_joined(render):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}]
    assert render(messages, add_generation_prompt=True) == "<s>[user]a\nb</s>[assistant]"


def test_a_tool_call_needs_no_content(render):
    messages = [{"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}]
    assert render(messages, "{{ messages[0].tool_calls[0].name }}") == "add"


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
        ({"template": "fixed", "continue_final_message": True}, "leaves the final message out"),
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
