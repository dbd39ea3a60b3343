"""Finds the part of a chat's prompt that other chats with the same system prompt and tools repeat."""

import itertools
from collections.abc import Mapping
from typing import Any

from jaxspec.text.messages import Message
from jaxspec.text.tokenizer import Tokenizer

_MARK = "JAXSPEC_FIRST_USER_MESSAGE"


def count_system_tokens(
    tokenizer: Tokenizer, conversation: list[Message], options: Mapping[str, Any], tokens: list[int]
) -> int:
    """How many of `tokens`, the conversation's prompt, come before the content of its first user message."""
    opening = itertools.takewhile(lambda message: message["role"] != "user", conversation)
    try:
        text = tokenizer.render_chat([*opening, {"role": "user", "content": _MARK}], options)
    except ValueError:  # A template may accept the whole conversation and still refuse this one.
        return 0
    shared = zip(tokenizer.encode(text.partition(_MARK)[0], add_special_tokens=False), tokens, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], shared))
