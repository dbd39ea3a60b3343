"""Which tensors of a Hugging Face checkpoint make up each of our weights."""

from collections.abc import Collection, Mapping

import numpy as np

from jaxspec.loading.files import StoredTensor
from jaxspec.models.config import ModelConfig

_EMBED, _HEAD = "model.embed_tokens.weight", "lm_head.weight"

_MODULES = {
    "embed": ["model.embed_tokens"],
    "norm": ["model.norm"],
    "head": ["lm_head"],
    "attention_norm": ["input_layernorm"],
    "attention.qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.q_norm": ["self_attn.q_norm"],
    "attention.k_norm": ["self_attn.k_norm"],
    "attention.out": ["self_attn.o_proj"],
    "mlp_norm": ["post_attention_layernorm"],
    "mlp.gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.down": ["mlp.down_proj"],
}


def match_tensors(config: ModelConfig, stored: Mapping[str, StoredTensor]) -> dict[str, list[StoredTensor]]:
    """For each weight, the tensors to join. Every stored tensor must have a use, or the model is not what it seems."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}
    for tensor in tensors.values():
        if tensor.dtype not in ("F16", "BF16", "F32"):
            raise ValueError(
                f"tensor {tensor.name!r} is {tensor.dtype}, not F16, BF16 or F32; quantized weights are not supported"
            )
    tied_head = tensors.pop(_HEAD, None) if config.tie_embeddings else None
    if tied_head:
        tensors.setdefault(_EMBED, tied_head)

    parts = {name: _parts(config, name, shape) for name, shape in config.weight_shapes().items()}
    expected = {name: shape for shapes in parts.values() for name, shape in shapes.items()}
    if missing := expected.keys() - tensors.keys():
        raise ValueError(f"the weights lack {_some(missing)}, which config.json calls for")
    if left_over := tensors.keys() - expected.keys():
        raise ValueError(f"the weights hold {_some(left_over)}, for which config.json has no use")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise ValueError(f"tensor {name!r} has shape {tensors[name].shape}, but config.json calls for {shape}")
    if tied_head and not _same_values(tied_head, tensors[_EMBED]):
        raise ValueError(f"{_HEAD!r} differs from the embedding; set tie_word_embeddings to false in config.json")
    return {name: [tensors[part] for part in shapes] for name, shapes in parts.items()}


def _parts(config: ModelConfig, name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    module, kind = name.rsplit(".", 1)
    prefix = ""
    if module.startswith("layers."):
        _, index, module = module.split(".", 2)
        prefix = f"model.layers.{index}."
    sources = _MODULES[module]
    shares = [config.num_heads, config.num_kv_heads, config.num_kv_heads] if "qkv" in module else [1] * len(sources)
    return {
        f"{prefix}{source}.{kind}": (shape[0] * share // sum(shares), *shape[1:])
        for source, share in zip(sources, shares, strict=True)
    }


def _same_values(a: StoredTensor, b: StoredTensor) -> bool:
    return a is b or (a.shape == b.shape and np.array_equal(a.read(), b.read()))


def _some(names: Collection[str]) -> str:
    return repr(min(names)) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
