import itertools
import random

import pytest

from jaxspec.replies.parser import ReplyParser
from tests.replies.formats import TEMPLATES, reply_format

OSLO = '{"city":  "Oslo"}'
CALL = f'<tool_call>\n{{"name": "weather", "arguments": {OSLO}}}\n</tool_call>'
TRICKY = r'{"city": "</tool_call> } \" \\", "more": [{"a": []}]}'


def tagged(body):
    return f"<tool_call>{body}</tool_call>"


def unchanged(name, text):
    return name, text, ("", text, [])


REPLIES = [
    unchanged("tagged", "  Hello,\n world <tool_ca <b> \n"),
    unchanged("tagged", "A <think> tag is text here.</think>"),
    unchanged("tagged", tagged('{"name": "unknown", "arguments": {}}')),
    unchanged("tagged", "Use " + tagged("like this") + " or <tool_call>"),
    unchanged("tagged", '<tool_call>{"name": "weath'),
    ("tagged", "\n<think>\nHmm, </thin k>.\n</think>\n\nYes. ", ("Hmm, </thin k>.", "Yes. ", [])),
    ("tagged", "<think>Cut off </th", ("Cut off </th", "", [])),
    ("tagged", f"<think>{CALL}</think>ok", (CALL, "ok", [])),
    ("tagged", f"<think>a</think>\nSee:\n{CALL}\n{CALL}\nBye", ("a", "See:\nBye", [("weather", OSLO)] * 2)),
    ("tagged", tagged(f'{{"name":"weather","arguments":{TRICKY}}}'), ("", "", [("weather", TRICKY)])),
    ("tagged", tagged(f'{{"arguments": {OSLO}, "name": "weather"}}'), ("", "", [("weather", OSLO)])),
    ("tagged", tagged(r'{"name": "weather", "arguments": "{\"a\": 1}"}'), ("", "", [("weather", '{"a": 1}')])),
    ("tagged", '<tool_call>{"name": "time"} then', ("", "then", [("time", "{}")])),
    ("tagged", '<tool_call>{"name": "weather", "arguments": {"ci', ("", "", [("weather", '{"ci')])),
    (
        "tagged",
        tagged('{"name": "weather", "arguments": {"a": 1 ') + CALL,
        ("", "", [("weather", '{"a": 1 '), ("weather", OSLO)]),
    ),
    unchanged("bare", '{"name": "time"}'),
    ("tagged", f"<tool_call>{CALL}", ("", "<tool_call>", [("weather", OSLO)])),
    ("bare", f'{{"name": "weather", "parameters": {OSLO}}}', ("", "", [("weather", OSLO)])),
    ("bare", '<|python_tag|>{"type": "function", "name": "time", "parameters": {}}', ("", "", [("time", "{}")])),
    unchanged("bare", ' {"name": "time", "age": 3} is an object'),
    unchanged("bare", 'Write {"name": "time", "parameters": {}}'),
    (
        "list",
        f'[TOOL_CALLS] [{{"name": "weather", "arguments": {OSLO}, "id": "x"}}, {{"name": "time", "arguments": {{}}}}]',
        ("", "", [("weather", OSLO), ("time", "{}")]),
    ),
    ("list", '[TOOL_CALLS][{"name": "time"}, {"name": "x"}]', ("", '{"name": "x"}]', [("time", "{}")])),
    (
        "named",
        f"So <call=weather>{OSLO} </call><call=x>{{}}</call>",
        ("", "So\n<call=x>{}</call>", [("weather", OSLO)]),
    ),
    (
        "xml",
        "<call>\n<f=weather><p=city>\n12\n</p><p=days>3</p></call>",
        ("", "", [("weather", '{"city": "12", "days": 3}')]),
    ),
    (
        "parameters",
        "<think>a</think>So\n\n<tool_call>\n<function=weather>\n<parameter=city>\n Oslo\n</parameter>\n</function>\n"
        "</tool_call>\n<tool_call>\n<function=time>\n</function>\n</tool_call>",
        ("a", "So", [("weather", '{"city": " Oslo"}'), ("time", "{}")]),
    ),
    unchanged("xml", "<call><f=weather><p=city>Os"),
]


def parse(form, pieces):
    """Joins the deltas as OpenAI's client does, and returns the parts and the calls' ids."""
    parser = ReplyParser(form, "seed")
    deltas = [parser.feed(piece, is_last=i == len(pieces)) for i, piece in enumerate(pieces, 1)]
    calls = {}
    for call in itertools.chain(*(delta.tool_calls for delta in deltas)):
        joined = calls.get(call.index, ("", "", ""))
        calls[call.index] = [a + (b or "") for a, b in zip(joined, (call.id, call.name, call.arguments), strict=True)]
    assert list(calls) == list(range(len(calls)))
    reasoning, content = ("".join(delta[part] for delta in deltas) for part in (0, 1))
    return (reasoning, content, [(name, text) for _, name, text in calls.values()]), [id for id, *_ in calls.values()]


def cut(text, places):
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)])]


@pytest.mark.parametrize(("name", "text", "expected"), REPLIES)
def test_a_reply_has_the_same_parts_wherever_it_is_cut(name, text, expected):
    form, places = reply_format(name), range(len(text) + 1)
    parts, ids = parse(form, [text])
    assert parts == expected
    assert len(set(ids)) == len(ids) and all(len(id) == 9 and id.isalnum() for id in ids)
    for chosen in [places, *itertools.combinations(places, 1), *itertools.combinations(places[::3], 2)]:
        assert parse(form, cut(text, chosen)) == (parts, ids)


def test_every_way_of_cutting_a_short_reply_gives_the_same_parts():
    form, text = reply_format("tagged", starts_in_reasoning=True), "a </think> b<"
    for chosen in itertools.product([False, True], repeat=len(text) - 1):
        assert parse(form, cut(text, itertools.compress(range(1, len(text)), chosen)))[0] == ("a", "b<", [])


@pytest.mark.parametrize("name", TEMPLATES)
def test_damaged_replies_have_the_same_parts_wherever_they_are_cut(name):
    rng, form, texts = random.Random(0), reply_format(name), [text for kind, text, _ in REPLIES if kind == name]
    for _ in range(300):
        text = rng.choice(texts) + rng.choice(["", *texts])
        for _ in range(rng.randrange(4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(["", *' \n"\\{}[],:<']) + text[at + rng.randrange(3) :]
        places = sorted(rng.choices(range(len(text) + 1), k=rng.choice([2, 10, 200])))
        assert parse(form, cut(text, places)) == parse(form, [text]), text


def test_text_and_arguments_are_passed_on_before_the_reply_ends():
    parser = ReplyParser(reply_format("tagged"), "")
    assert parser.feed("<think>So far <", is_last=False).reasoning == "So far"
    assert parser.feed("/think>I will ask", is_last=False).content == "I will ask"
    (call,) = parser.feed('<tool_call>{"name": "weather", "arguments": {"city": "Os', is_last=False).tool_calls
    assert (call.name, call.arguments) == ("weather", '{"city": "Os')
