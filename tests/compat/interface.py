"""Describes the public classes and commands as JSON values, so that two releases can be compared."""

import dataclasses
import inspect
from unittest import mock

import typer.core

import jaxspec
from jaxspec import SamplingParams
from tests.compat.cases import PROMPT, run_command


def public_classes(llm):
    """Returns the exported classes, and those that users reach only through a result."""
    (output,) = llm.generate(PROMPT, SamplingParams(max_tokens=1))
    return {name: getattr(jaxspec, name) for name in jaxspec.__all__} | {
        "RequestOutput.metrics": type(output.metrics),
        "RequestOutput.metrics.speculative_decoding": type(output.metrics.speculative_decoding),
        "LLM.get_tokenizer()": type(llm.get_tokenizer()),
    }


def describe_class(cls):
    """Maps each public method to its parameters, and each public field or property to None."""
    if issubclass(cls, dict):
        return dict.fromkeys(cls.__annotations__)
    members = dict.fromkeys(field.name for field in dataclasses.fields(cls)) if dataclasses.is_dataclass(cls) else {}
    for name, member in inspect.getmembers(cls):
        if not name.startswith("_") or name in ("__init__", "__call__", "__enter__", "__len__"):
            if inspect.isfunction(member):
                members[name] = _describe_parameters(member)
            elif isinstance(member, property):
                members[name] = None
    return members


def _describe_parameters(function):
    """A parameter without a `position` is keyword-only, and one without a `default` is required."""
    described = {}
    for position, parameter in enumerate(list(inspect.signature(function).parameters.values())[1:]):
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            described[parameter.name] = {} if parameter.kind == parameter.KEYWORD_ONLY else {"position": position}
            if parameter.default is not parameter.empty:
                described[parameter.name]["default"] = repr(parameter.default)
    return described


def describe_commands():
    """Maps each command to its flags and positional arguments."""
    with mock.patch.object(typer.core.TyperGroup, "main", autospec=True) as main:
        run_command()
    return dict(_describe_group("jaxspec", main.call_args.args[0]))


def _describe_group(path, group):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from _describe_group(f"{path} {name}", command)
        else:
            yield f"{path} {name}", _describe_flags(command)


def _describe_flags(command):
    described = {}
    for parameter in command.params:
        flag = {} if parameter.required else {"default": repr(parameter.default)}
        if parameter.param_type_name == "argument":
            described[f"argument {sum(name.startswith('argument') for name in described)}"] = flag
        else:
            flag |= {"takes_value": not parameter.is_flag, "repeatable": parameter.multiple}
            described |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], flag)
    return described
