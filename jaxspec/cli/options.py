"""The engine's options as flags, shared by the commands."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from jaxspec import checks
from jaxspec.config import EngineConfig
from jaxspec.structured_outputs import StructuredOutputsParams, expression_of, schema_text

MAX_SCHEMA_BYTES = 1 << 24
_NO_EFFECT = "Accepted as in vLLM, but has no effect."
_MODEL_HELP = "A hub id or a folder."
_SHORT_FLAGS = {"tensor_parallel_size": ("--tensor-parallel-size", "-tp"), "quantization": ("--quantization", "-q")}
ENGINE_FLAGS: dict[str, tuple[type, str]] = {
    "drafter": (str, "'auto', 'ngram', 'mtp', 'none', or a drafter's hub id or folder."),
    "num_speculative_tokens": (int, "A fixed draft depth. Without it the engine chooses as it runs."),
    "speculative_config": (str, "The whole speculative_config, as JSON."),
    "dtype": (str, "auto, float32 or bfloat16."),
    "seed": (int, "Makes sampling repeatable."),
    "revision": (str, "A branch, tag or commit on the hub."),
    "tokenizer": (str, "A hub id or folder, if not the model's."),
    "skip_tokenizer_init": (bool, "Work with token ids alone."),
    "load_format": (str, "'dummy' uses random weights."),
    "kernels": (str, "auto, pallas or xla."),
    "max_model_len": (int, "The most tokens of prompt and output together."),
    "max_num_seqs": (int, "The most requests that run at once."),
    "max_num_batched_tokens": (int, "The most prompt tokens in one pass."),
    "block_size": (int, "Tokens in a page of the cache."),
    "num_gpu_blocks_override": (int, "Pages in the cache."),
    "gpu_memory_utilization": (float, "The share of the GPU's memory to use."),
    "enable_prefix_caching": (bool, "Reuse the cache for shared prefixes; on by default."),
    "async_scheduling": (bool, "Run ahead of the device; on by default."),
    "trust_remote_code": (bool, _NO_EFFECT),
    "enforce_eager": (bool, _NO_EFFECT),
    "disable_log_stats": (bool, _NO_EFFECT),
    "enable_chunked_prefill": (bool, "Accepted as in vLLM; it is always on."),
    "logprobs_mode": (str, "raw_logprobs, or processed_logprobs for those after temperature and filters."),
    "tensor_parallel_size": (int, "Split the model over this many devices. Training itself uses one device."),
    "quantization": (str, "'fp8' stores the projections' weights in 8 bits."),
    "quantize_activations": (bool, "Round the inputs of FP8 weights to 8 bits too, which speeds up large batches."),
    "kv_cache_dtype": (str, "'fp8' stores the target's keys and values in 8 bits."),
    "batch_invariant": (bool, "Give bitwise equal results in any batch, on a Hopper GPU."),
    "language_model_only": (bool, "Do not load the vision tower, and refuse images."),
    "allowed_local_media_path": (str, "The folder under which images may be read by their paths."),
    "limit_mm_per_prompt": (str, 'The most images in a prompt, as JSON such as {"image": 4}.'),
    "mm_processor_kwargs": (str, "The min_pixels and max_pixels that images are resized to, as JSON."),
}
JSON_FLAGS = "speculative_config", "limit_mm_per_prompt", "mm_processor_kwargs"


JsonSchemaFile = Annotated[
    Path | None, typer.Option("--json-schema", metavar="FILE", help="Answer in JSON that is valid under this schema.")
]


def read_schema_file(path: Path | None) -> StructuredOutputsParams | None:
    if path is None:
        return None
    from jaxspec.grammar.compiler import compile_grammar  # NumPy is slow to import, and `--help` does not need it.
    from jaxspec.grammar.vocabulary import Vocabulary

    with path.open("rb") as file:
        source = file.read(MAX_SCHEMA_BYTES + 1)
    if len(source) > MAX_SCHEMA_BYTES:
        raise ValueError(f"--json-schema names a file of more than {MAX_SCHEMA_BYTES:,} bytes")
    try:
        schema = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"--json-schema names {path}, which is not valid JSON: {error}") from None
    params = StructuredOutputsParams(json=schema_text("the file of --json-schema", schema))
    # A schema that cannot be enforced would fail every row, and only after the model has loaded.
    compile_grammar(expression_of(params), Vocabulary([bytes([byte]) for byte in range(256)], {}))
    return params


def with_engine_options(
    *, default_model: str | None, default_drafter: str = "none", model_is_argument: bool = False
) -> Callable[[Callable], Callable]:
    """Replaces a command's `engine: EngineConfig` parameter by a flag for each option."""

    def decorate(command: Callable) -> Callable:
        @functools.wraps(command)
        def with_flags(*, model: str, **arguments: Any) -> Any:
            options = {name: arguments.pop(name) for name in ENGINE_FLAGS}
            options |= {name: json_object(name, options[name]) for name in JSON_FLAGS}
            speculative = _speculative_config(
                options.pop("drafter"),
                options.pop("num_speculative_tokens"),
                options.pop("speculative_config"),
                default_drafter,
            )
            return command(
                **arguments, engine=EngineConfig.from_options(model=model, speculative_config=speculative, **options)
            )

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "engine"]
        flags = [_flag("model", str, _MODEL_HELP, default_model or inspect.Parameter.empty)]
        if model_is_argument:
            flags = [flags[0].replace(annotation=Annotated[str, typer.Argument(help=_MODEL_HELP)])]
        flags += [_flag(name, kind | None, text, None) for name, (kind, text) in ENGINE_FLAGS.items()]
        with_flags.__signature__ = inspect.Signature(own + flags)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {parameter.name: parameter.annotation for parameter in own + flags}
        return with_flags

    return decorate


def _flag(name: str, kind: Any, text: str, default: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*_SHORT_FLAGS.get(name, ()), help=text, rich_help_panel="Engine")]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def json_object(name: str, text: str | None) -> dict:
    flag = f"--{name.replace('_', '-')}"
    try:
        value = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{flag} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        checks.refuse(flag, "a JSON object", value)
    return value


def _speculative_config(drafter: str | None, depth: int | None, config: dict, default: str) -> dict | None:
    if depth is not None:
        config["num_speculative_tokens"] = depth

    if drafter is not None and "model" in config:
        raise ValueError("name the drafter with --drafter or in --speculative-config, not both")
    if drafter is None and config.keys() & {"model", "method"}:
        return config
    # These options are for n-gram lookup alone, and 'auto' would refuse them.
    if default == "auto" and (
        config.keys() & {"prompt_lookup_min", "prompt_lookup_max"}
        or config.get("rejection_sample_method") == "standard"
    ):
        default = "ngram"
    if (drafter or default) != "none":
        return config | {"model": drafter or default}
    if config:
        raise ValueError(f"{', '.join(config)} cannot be used without a drafter; add --drafter")
    return None
