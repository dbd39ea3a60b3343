"""Response templates and tools for the tests."""

from jaxspec.models.response_templates import BUILT_IN, built_in_for
from jaxspec.replies.parser import ReplyFormat
from jaxspec.replies.template import read_template
from jaxspec.replies.tools import read_tool_use

WEATHER = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 4}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]
STRICT_TOOLS = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]


def template_with(calls):
    return {"start_anchor": "assistant:", "fields": {"tool_calls": calls, "content": {"close": "</s>"}}}


NAME_FIRST = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
TEMPLATES = dict(zip(["tagged", "bare", "list"], BUILT_IN, strict=False)) | {
    "parameters": built_in_for(["<parameter="])[0],
    "named": template_with(
        {
            "open_pattern": r"\s*<call=(?P<name>\w+)>",
            "close_pattern": r"\s*</call>",
            "repeats": True,
            "content": "json",
            "transform": NAME_FIRST,
        }
    ),
    "xml": template_with(
        {
            "open_pattern": r"<call>\s*<f=(?P<name>\w+)>",
            "close": "</call>",
            "repeats": True,
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<p=(?P<key>\w+)>\s*(?P<value>.*?)\s*</p>"},
            "transform": NAME_FIRST,
        }
    ),
}


def reply_format(name, **options):
    template = read_template(TEMPLATES[name])
    fields = {"tools": read_tool_use(TOOLS).tools, "calls_follow_content": not template.calls.open.can_be_empty}
    return ReplyFormat(template.reasoning, calls=template.calls, **fields | options)
