"""The options of an engine as an object, which is how vLLM's scripts often pass them."""

import argparse
import dataclasses
import json
import typing
from typing import Any, Self

from jaxspec import checks, vllm_options
from jaxspec.config import EngineConfig

_OPTIONS = typing.get_type_hints(EngineConfig)
_FLAGS_WITHOUT_EFFECT = dict.fromkeys(("trust_remote_code", "enforce_eager", "disable_log_stats"), bool)
_Fields: Any = checks.named_options(lambda options: vllm_options.ENGINE)(
    dataclasses.make_dataclass("EngineArgs", [(name, Any, None) for name in _OPTIONS], kw_only=True)
)


class EngineArgs(_Fields):
    """Has a field for each option of `LLM`, where None means the default. The engine checks the values."""

    def __init__(self, model: Any = None, **options: Any) -> None:
        super().__init__(model=model, **options)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Adds a flag for each option. An option that is a dict takes JSON."""
        for name, annotation in (_OPTIONS | _FLAGS_WITHOUT_EFFECT).items():
            kind = annotation if typing.get_origin(annotation) is None else _without_none(annotation)
            flag = f"--{name.replace('_', '-')}"
            if kind is bool:
                parser.add_argument(flag, action=argparse.BooleanOptionalAction)
            else:
                parser.add_argument(flag, type=kind if kind in (str, int, float) else json.loads)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Leaves out the script's own flags."""
        return cls(**{name: value for name, value in vars(args).items() if name in _OPTIONS})


class AsyncEngineArgs(EngineArgs):
    """The same options, under the name that vLLM gives them for `AsyncLLM`."""


def _without_none(annotation: Any) -> Any:
    kinds = typing.get_args(annotation)
    return kinds[0] if type(None) in kinds else annotation
