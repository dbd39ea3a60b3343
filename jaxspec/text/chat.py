"""Chooses a chat template, and uses it to turn a conversation into a prompt."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxspec import checks
from jaxspec.text import harmony
from jaxspec.text.messages import Message, developer_as_system, images_in, read_messages
from jaxspec.text.sandbox import MAX_TEMPLATE_LENGTH, Template, compile_template
from jaxspec.warn_once import new_warn_once

_warn_once = new_warn_once()

_END_MARK = "JAXSPEC_END_OF_FINAL_MESSAGE"


def render_chat(model_templates: Mapping[str, str], messages: Any, options: Mapping[str, Any]) -> str:
    """Returns the prompt. `Tokenizer.render_chat` describes the options."""
    for name in ("messages", "self"):  # Jinja reserves `self`.
        if name in options:
            raise ValueError(f"chat_template_kwargs cannot set {name!r}")
    variables: dict[str, Any] = {"tools": None, "documents": None, **options}
    continues = bool(variables.pop("continue_final_message", False))
    if variables.setdefault("add_generation_prompt", not continues) and continues:
        raise ValueError("add_generation_prompt and continue_final_message exclude each other")
    if has_tools := variables["tools"] is not None:
        variables["tools"] = checks.items("tools", variables["tools"], "JSON schemas")
    template = compile_template(choose_template(model_templates, variables.pop("chat_template", None), has_tools))

    conversation = read_messages(messages)
    if (images := images_in(conversation)) and not {"image", "image_url"} & template.keys_and_literals:
        raise ValueError(f"{next(iter(images))} is an image, and the chat template has no place for one")
    if harmony.is_harmony(template):
        conversation = harmony.fit_conversation(conversation)
        variables["tools"] = variables["tools"] and list(map(harmony.with_description, variables["tools"]))
    elif "developer" not in template.keys_and_literals:
        conversation = developer_as_system(conversation)
    _warn_of_ignored_inputs(template, conversation, variables)
    if continues:
        return _render_with_open_end(template, conversation, variables)
    return template.render(variables | {"messages": conversation})


def _render_with_open_end(template: Template, conversation: list[Message], variables: dict[str, Any]) -> str:
    """Cuts the prompt where the final message's content ends, so that the model continues that message."""
    *earlier, final = conversation
    # The space after the mark shows whether the template trims messages.
    content, end = final["content"], f"{_END_MARK} "
    is_list = isinstance(content, list)
    marked = final | {"content": [*content, {"type": "text", "text": end}] if is_list else f"{content}{end}"}
    prompt, mark, rest = template.render(variables | {"messages": [*earlier, marked]}).rpartition(_END_MARK)
    if not mark:
        raise ValueError("continue_final_message is set, but the chat template leaves the final message out")
    return prompt if rest.startswith(" ") else prompt.rstrip()


def choose_template(model_templates: Mapping[str, str], given: Any, has_tools: bool) -> str:
    if isinstance(given, os.PathLike):
        return _read_template(Path(given))
    if given is not None:
        if checks.text("chat_template", given) in model_templates:
            return model_templates[given]
        return given if _is_jinja(given) else _read_template(Path(given))
    name = "tool_use" if has_tools and "tool_use" in model_templates else "default"
    if name in model_templates:
        return model_templates[name]
    if model_templates:
        names = list(model_templates)
        raise ValueError(f"this model has no default chat template; pass as chat_template one of {names}")
    raise ValueError("this model has no chat template; pass chat_template, or use a plain prompt")


def read_template_option(given: str) -> str:
    """Returns the source of a template that is given as such or as a file, and checks its syntax."""
    source = given if _is_jinja(given) else _read_template(Path(given))
    compile_template(source)
    return source


def _read_template(path: Path) -> str:
    try:
        with path.expanduser().open(encoding="utf-8") as file:
            source = file.read(MAX_TEMPLATE_LENGTH + 1)  # A longer template is refused, so the rest is not needed.
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(
            "chat_template is neither a Jinja template nor the name of one of the model's, "
            f"and cannot be read as a file: {str(error)[:300]}"
        ) from error
    if not _is_jinja(source):
        raise ValueError(f"chat_template names the file {path}, which holds no Jinja template")
    return source


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _warn_of_ignored_inputs(template: Template, conversation: list[Message], variables: Mapping[str, Any]) -> None:
    ignored = [name for name in ("tools", "documents") if variables[name] and name not in template.variables]
    if "tool_calls" not in template.keys_and_literals and any("tool_calls" in message for message in conversation):
        ignored.append("tool_calls")
    for name in ignored:
        message = f"the chat template ignores {name}, so the model will not see them; pass another chat_template"
        _warn_once(message, template)
