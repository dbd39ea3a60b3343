"""Writes a checkpoint again as each publisher of FP8 would, beside a float32 twin with the same values."""

import json
import shutil
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from safetensors.numpy import load_file, save_file

WHOLE = 10**6
BLOCK = (12, 20)  # It divides few of the tiny models' sizes, so most matrices end in partial blocks.


def compressed_tensors(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "symmetric": True} | weights}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


class Scheme(NamedTuple):
    config: dict
    block: tuple
    suffix: str = "_scale"
    scale_shape: tuple | None = None  # for one scale in all


def by_blocks(block):
    return Scheme({"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": list(block)}, block, "_scale_inv")


SCHEMES = {
    "fp8 blocks": by_blocks(BLOCK),
    "fp8 tensor": Scheme({"quant_method": "fp8", "activation_scheme": "static"}, (WHOLE, WHOLE), scale_shape=()),
    "compressed tensor": Scheme(compressed_tensors(strategy="tensor"), (WHOLE, WHOLE), scale_shape=(1,)),
    "compressed channel": Scheme(compressed_tensors(strategy="channel"), (1, WHOLE)),
    "compressed blocks": Scheme(compressed_tensors(strategy="block", block_structure=list(BLOCK)), BLOCK),
}


def round_blocks(matrix, block):
    """The FP8 values, their bfloat16 scales, and the products of the two."""
    values, exact = np.empty(matrix.shape, jnp.float8_e4m3fn), np.empty(matrix.shape, np.float32)
    starts = [range(0, size, step) for size, step in zip(matrix.shape, block, strict=True)]
    scales = np.empty([len(each) for each in starts], jnp.bfloat16)
    for i, row in enumerate(starts[0]):
        for j, column in enumerate(starts[1]):
            tile = np.s_[row : row + block[0], column : column + block[1]]
            scales[i, j] = np.abs(matrix[tile]).max() / 400
            values[tile] = matrix[tile] / np.float32(scales[i, j])
            exact[tile] = values[tile].astype(np.float32) * np.float32(scales[i, j])
    return values, scales, exact


def write_twins(source, folder, scheme, is_fp8=lambda name: "proj" in name):
    """Returns the folders of the FP8 checkpoint and of its twin."""
    narrow, wide = {}, {}
    for name, tensor in load_file(source / "model.safetensors").items():
        narrow[name] = wide[name] = tensor
        if tensor.ndim == 2 and is_fp8(name):
            narrow[name], scales, wide[name] = round_blocks(tensor.astype(np.float32), scheme.block)
            narrow[name + scheme.suffix] = scales if scheme.scale_shape is None else scales.reshape(scheme.scale_shape)
            if scheme.scale_shape is not None:
                narrow[name.removesuffix("weight") + "input_scale"] = np.ones((), np.float32)
    config = json.loads((source / "config.json").read_text())
    for name, tensors, extra in ("fp8", narrow, {"quantization_config": scheme.config}), ("twin", wide, {}):
        shutil.copytree(source, folder / name)
        save_file(tensors, folder / name / "model.safetensors")
        (folder / name / "config.json").write_text(json.dumps(config | extra))
    return folder / "fp8", folder / "twin"
