"""Which tensors of a Hugging Face checkpoint make up each of our weights."""

from collections.abc import Collection, Mapping

import numpy as np

from jaxspec.loading.files import StoredTensor
from jaxspec.models.config import ModelConfig

Tensors = Mapping[str, StoredTensor]
Shapes = dict[str, tuple[int, ...]]
Layout = dict[str, Shapes]  # for each of our weights, the tensors that it joins, in order

_EMBED, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

_MODULES = {"embed": "model.embed_tokens", "norm": "model.norm", "head": "lm_head", "layers": "model.layers"}
_LAYER_MODULES = {
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}


def match_tensors(config: ModelConfig, stored: Tensors) -> dict[str, list[StoredTensor]]:
    tensors = dict(stored)
    tied_head = tensors.pop(_HEAD, None) if config.tie_embeddings else None
    if tied_head:
        tensors.setdefault(_EMBED, tied_head)
    matched = match_layout(layout_of(config, _MODULES), tensors)
    if tied_head and not _same_values(tied_head, tensors[_EMBED]):
        raise ValueError(f"{_HEAD!r} differs from the embedding; set tie_word_embeddings to false in config.json")
    return matched


def layout_of(config: ModelConfig, modules: Mapping[str, str]) -> Layout:
    """`modules` gives the checkpoint's names for those of our top-level modules that it calls otherwise."""
    layout = {}
    for name, shape in config.weight_shapes().items():
        module, dot, rest = name.partition(".")
        parts = _layer_parts(config, rest, shape) if module == "layers" else {rest: shape}
        layout[name] = {modules.get(module, module) + dot + part: shape for part, shape in parts.items()}
    return layout


def match_layout(layout: Layout, stored: Tensors) -> dict[str, list[StoredTensor]]:
    """For each weight, the tensors to join. Every stored tensor must have a use, or the model is not what it seems."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    for tensor in tensors.values():
        if tensor.dtype not in ("F16", "BF16", "F32"):
            raise ValueError(
                f"tensor {tensor.name!r} is {tensor.dtype}, not F16, BF16 or F32; quantized weights are not supported"
            )
    expected = {name: shape for shapes in layout.values() for name, shape in shapes.items()}
    if missing := expected.keys() - tensors.keys():
        raise ValueError(f"the weights lack {_some(missing)}, which config.json calls for")
    if left_over := [tensor.name for name, tensor in tensors.items() if name not in expected]:
        raise ValueError(f"the weights hold {_some(left_over)}, for which config.json has no use")
    for name, shape in expected.items():
        if (tensor := tensors[name]).shape != shape:
            raise ValueError(f"tensor {tensor.name!r} has shape {tensor.shape}, but config.json calls for {shape}")
    return {name: [tensors[part] for part in shapes] for name, shapes in layout.items()}


def _layer_parts(config: ModelConfig, name: str, shape: tuple[int, ...]) -> Shapes:
    index, *path, kind = name.split(".")
    sources = _LAYER_MODULES[".".join(path)]
    shares = [config.num_heads, config.num_kv_heads, config.num_kv_heads] if "qkv" in path else [1] * len(sources)
    return {
        f"{index}.{source}.{kind}": (shape[0] * share // sum(shares), *shape[1:])
        for source, share in zip(sources, shares, strict=True)
    }


def _same_values(a: StoredTensor, b: StoredTensor) -> bool:
    return a is b or (a.shape == b.shape and np.array_equal(a.read(), b.read()))


def _some(names: Collection[str]) -> str:
    return repr(min(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
