"""Reads the `quantization_config` of a published checkpoint, and refuses every scheme but FP8.

The config's lists of unquantized modules are not read. They are sometimes wrong, and each tensor shows what it is.
"""

from typing import Any, NamedTuple

from jaxspec import checks
from jaxspec.models.published import MAX_SIZE, Json

Block = tuple[int, int]  # the rows and columns of a matrix that share one scale

ONE_ROW: Block = (1, MAX_SIZE)


class Fp8Config(NamedTuple):
    blocks: tuple[Block, ...] = ()  # empty if every scale covers a whole row or tensor


def parse_fp8_config(raw: Json) -> Fp8Config | None:
    """None for an unquantized model. How the config rounds activations and the cache does not matter: we do neither."""
    text_config = raw["text_config"] if isinstance(raw.get("text_config"), dict) else {}
    keys = "quantization_config", "compression_config", "quantization"
    given = next((config[key] for config in (raw, text_config) for key in keys if config.get(key)), None)
    if given is None:
        return None
    try:
        given = _object("it", given)
        if checks.choice("quant_method", given.get("quant_method"), ("fp8", "compressed-tensors")) == "fp8":
            return Fp8Config(_fp8_blocks(given))
        return Fp8Config(_compressed_tensors_blocks(given))
    except ValueError as error:
        raise ValueError(f"its quantization_config is not supported: {error}; use an FP8 or unquantized copy") from None


def _fp8_blocks(config: Json) -> tuple[Block, ...]:
    checks.choice("fmt", config.get("fmt") or "e4m3", ["e4m3"])
    block = config.get("weight_block_size")
    return () if block is None else (_block("weight_block_size", block),)


def _compressed_tensors_blocks(config: Json) -> tuple[Block, ...]:
    checks.choice("format", config.get("format"), ("float-quantized", "naive-quantized"))
    if config.get("transform_config"):  # such weights expect their inputs to be rotated first
        raise ValueError("transform_config must be empty")
    blocks = []
    for group in _object("config_groups", config.get("config_groups")).values():
        if _object("each of config_groups", group).get("weights") is None:
            continue
        weights = _object("weights", group["weights"])
        checks.choice("the weights' type", weights.get("type"), ["float"])
        if weights.get("num_bits") != 8:
            checks.refuse("the weights' num_bits", "8", weights.get("num_bits"))
        if weights.get("symmetric") is False:
            checks.refuse("symmetric", "true", False)
        strategy = checks.choice("strategy", weights.get("strategy") or "tensor", ("tensor", "channel", "block"))
        if strategy == "block":
            blocks.append(_block("block_structure", weights.get("block_structure")))
    return tuple(blocks)


def _block(field: str, value: Any) -> Block:
    sizes = [checks.integer(f"each of {field}", size, 1, MAX_SIZE) for size in checks.items(field, value, "two sizes")]
    if len(sizes) != 2:
        checks.refuse(field, "a list of two sizes", value)
    return sizes[0], sizes[1]


def _object(field: str, value: Any) -> Json:
    if not isinstance(value, dict):
        checks.refuse(field, "an object", value)
    return value
