"""The routes with which a client uses the model's tokenizer, in vLLM's form."""

from collections.abc import Mapping
from typing import Any

from jaxspec import checks
from jaxspec.protocol.body import Style, read_requests
from jaxspec.text.messages import images_in, read_messages
from jaxspec.text.tokenizer import Tokenizer

MAX_TOKENS = 1 << 19  # A text may be longer than the context, since a client may cut it afterwards.
_CHAT_FIELDS = ("messages", "tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")


def tokenize(tokenizer: Tokenizer, body: Mapping[str, Any], template_options: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in body.items() if value is not None and name != "model"}
    is_chat = "messages" in fields
    adds_special = checks.boolean("add_special_tokens", fields.pop("add_special_tokens", not is_chat))
    returns_strings = checks.boolean("return_token_strs", fields.pop("return_token_strs", False))
    checks.known_names("/tokenize", fields, _CHAT_FIELDS if is_chat else ("prompt", "messages"))
    if is_chat:
        (request,) = read_requests(fields, Style(is_chat=True), {})
        if images_in(read_messages(request.messages)):
            raise ValueError("/tokenize does not count the tokens of images; the usage of a chat completion does")
        text = tokenizer.render_chat(request.messages, {**template_options, **request.template_options})
    else:
        text = checks.text("prompt", fields.get("prompt"))
    if tokenizer.is_far_longer(text, MAX_TOKENS // 2):
        raise ValueError(f"the text is longer than the limit of {MAX_TOKENS} tokens")
    tokens = tokenizer.encode_prompt(text) if adds_special else tokenizer.encode(text, add_special_tokens=False)
    checks.items("the encoded text", tokens, "tokens", MAX_TOKENS)
    strings = tokenizer.convert_ids_to_tokens(tokens) if returns_strings else None
    return {"count": len(tokens), "tokens": tokens, "token_strs": strings}


def detokenize(tokenizer: Tokenizer, body: Mapping[str, Any]) -> dict[str, Any]:
    checks.known_names("/detokenize", body, ("model", "tokens"))
    return {"prompt": tokenizer.decode(checks.token_ids("tokens", body.get("tokens"), most=MAX_TOKENS))}


def describe(tokenizer: Tokenizer) -> dict[str, Any]:
    names = ("bos_token", "eos_token", "pad_token", "unk_token", "chat_template")
    return {name: getattr(tokenizer, name) for name in names}
