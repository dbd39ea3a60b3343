"""Tiny random heads, named and configured as each publisher does. Nothing here comes from the loader."""

import json
import pickle
import zipfile
from typing import NamedTuple

import numpy as np
from safetensors.numpy import save_file

from jaxspec.models.llama import Llama

VOCAB, HIDDEN, INNER, HEADS, KV_HEADS, DIM, LAYERS = 48, 16, 24, 2, 1, 8, 12
TARGET = Llama(VOCAB, HIDDEN, INNER, LAYERS, HEADS, KV_HEADS, DIM, max_positions=4096, rope_theta=500000.0)
KEPT_IDS = np.arange(1, VOCAB, 3)

_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 8,
    "eos_token_id": 5,
}
_QWEN = _LLAMA | {"model_type": "qwen3", "head_dim": DIM, "rope_theta": 100, "num_target_layers": LAYERS}
_REDUCED = _LLAMA | {"draft_vocab_size": len(KEPT_IDS)}
_DEEPSPEC_BLOCK = _QWEN | {
    "architectures": ["Qwen3DSparkModel"],
    "num_hidden_layers": 2,
    "block_size": 4,
    "mask_token_id": 7,
    "target_layer_ids": [-1, 6],
}


class Published(NamedTuple):
    method: str
    taps: tuple[int, ...]
    config: dict
    shapes: dict  # beyond the layers
    prefix: str = "layers.{}."
    is_pickle: bool = False


_EMBED, _FULL_HEAD = {"embed_tokens.weight": (VOCAB, HIDDEN)}, {"lm_head.weight": (VOCAB, HIDDEN)}
_SMALL_HEAD = {"lm_head.weight": (len(KEPT_IDS), HIDDEN)}
_MARKOV = {
    "markov_head.markov_w1.weight": (VOCAB, 4),
    "markov_head.markov_w2.weight": (VOCAB, 4),
    "confidence_head.proj.weight": (1, HIDDEN + 4),
    "confidence_head.proj.bias": (1,),
}
LAYOUTS = {
    "yuhuili-eagle": Published("eagle", (12,), _LLAMA | {"rope_theta": 100, "bias": False}, _EMBED, is_pickle=True),
    "older-eagle": Published("eagle", (12,), _LLAMA, {"fc.bias": (HIDDEN,)}),
    "yuhuili-eagle3": Published("eagle3", (2, 6, 9), _REDUCED, _SMALL_HEAD, "midlayer.", is_pickle=True),
    "specforge-eagle3": Published(
        "eagle3",
        (1, 4, 11),
        _REDUCED
        | {
            "architectures": ["LlamaForCausalLMEagle3"],
            "tie_word_embeddings": True,
            "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 3, 10], "use_aux_hidden_state": True},
        },
        _SMALL_HEAD,
        "midlayer.",
    ),
    "specforge-final-state": Published(
        "eagle3", (12,), _REDUCED | {"eagle_config": {"use_aux_hidden_state": False}}, _SMALL_HEAD, "model.midlayer."
    ),
    "angelslim-eagle3": Published(
        "eagle3",
        (2, 6, 9),
        _REDUCED | {"architectures": ["Eagle3LlamaForCausalLM"], "rope_theta": 100},
        _SMALL_HEAD,
        "midlayer.",
        is_pickle=True,
    ),
    "deepspec-eagle3": Published(
        "eagle3",
        (2, 8),
        _QWEN | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [1, 7]},
        _EMBED | _FULL_HEAD,
    ),
    "z-lab-dflash": Published(
        "dflash",
        (2, 10),
        _QWEN
        | {
            "architectures": ["DFlashDraftModel"],
            "num_hidden_layers": 2,
            "layer_types": ["full_attention"] * 2,
            "block_size": 5,
            "dflash_config": {"mask_token_id": 7, "target_layer_ids": [1, 9]},
        },
        {},
    ),
    "z-lab-default-taps": Published(
        "dflash",
        (2, 6, 10),
        _QWEN | {"num_hidden_layers": 3, "dflash_config": {"mask_token_id": 7, "block_size": 5}},
        {},
    ),
    "deepspec-dflash": Published("dspark", (0, 7), _DEEPSPEC_BLOCK | {"markov_rank": 0}, _EMBED | _FULL_HEAD),
    "deepspec-dspark": Published("dspark", (0, 7), _DEEPSPEC_BLOCK | {"markov_rank": 4}, _EMBED | _FULL_HEAD | _MARKOV),
    "specforge-dspark": Published(
        "dspark",
        (4,),
        _QWEN
        | {
            "architectures": ["DSparkDraftModel"],
            "block_size": 4,
            "dflash_config": {"mask_token_id": 7, "target_layer_ids": [3], "markov_rank": 4},
        },
        _MARKOV,
    ),
}


def random_tensors(shapes, seed=0):
    rng = np.random.default_rng(seed)
    noise = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    return {name: x * x.shape[1] ** -0.5 if x.ndim == 2 else 1 + 0.3 * x for name, x in noise.items()}


def tensors_of(layout):
    method, config, shapes = layout.method, layout.config, dict(layout.shapes)
    if config.get("eagle_config", {}).get("use_aux_hidden_state", True):
        shapes["fc.weight"] = (HIDDEN, (len(layout.taps) + (method == "eagle")) * HIDDEN)
    inputs = 2 * HIDDEN if method == "eagle3" else HIDDEN
    layer = {
        "self_attn.q_proj": (HEADS * DIM, inputs),
        "self_attn.k_proj": (KV_HEADS * DIM, inputs),
        "self_attn.v_proj": (KV_HEADS * DIM, inputs),
        "self_attn.o_proj": (HIDDEN, HEADS * DIM),
        "post_attention_layernorm": (HIDDEN,),
        "mlp.gate_proj": (INNER, HIDDEN),
        "mlp.up_proj": (INNER, HIDDEN),
        "mlp.down_proj": (HIDDEN, INNER),
    }
    if config["model_type"] == "qwen3":
        layer["self_attn.q_norm"] = layer["self_attn.k_norm"] = (DIM,)
    if method != "eagle":
        layer["input_layernorm"] = shapes["norm.weight"] = (HIDDEN,)
        shapes[(layout.prefix.format(0) if method == "eagle3" else "") + "hidden_norm.weight"] = (HIDDEN,)
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"{layout.prefix.format(index)}{name}.weight": shape for name, shape in layer.items()}

    tensors = {name: x.astype(np.float16) for name, x in random_tensors(shapes).items()}
    if "draft_vocab_size" in config:
        tensors |= {"d2t": KEPT_IDS - np.arange(len(KEPT_IDS)), "t2d": np.isin(np.arange(VOCAB), KEPT_IDS)}
    return tensors


def write_head(folder, name, config=None, tensors=None):
    """`config` and `tensors` are changes to make. None removes a tensor."""
    layout = LAYOUTS[name]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(layout.config | (config or {})))
    tensors = {name: x for name, x in (tensors_of(layout) | (tensors or {})).items() if x is not None}
    if not layout.is_pickle:
        save_file(tensors, folder / "model.safetensors")
        return folder
    kinds = {"float16": "Half", "int64": "Long", "bool": "Bool"}
    views = {
        name: View(kinds[x.dtype.name], name, x.size, 0, x.shape, tuple(stride // x.itemsize for stride in x.strides))
        for name, x in tensors.items()
    }
    write_torch_zip(folder / "pytorch_model.bin", pickle_of(views), {name: x.tobytes() for name, x in tensors.items()})
    return folder


class View(NamedTuple):
    kind: str
    key: str
    size: int
    offset: int
    shape: tuple
    strides: tuple


def pickle_of(views):
    """What `torch.save` writes for a dictionary of tensors."""

    def plain(*values):
        return b"".join(pickle.dumps(value, protocol=2)[2:-1] for value in values)

    def tensor(view):
        storage = plain("storage") + f"ctorch\n{view.kind}Storage\n".encode() + plain(view.key, "cpu", view.size)
        return b"ctorch._utils\n_rebuild_tensor_v2\n((" + storage + b"tQ" + plain(*view[3:], False, {}) + b"tR"

    return b"\x80\x02}(" + b"".join(plain(name) + tensor(view) for name, view in views.items()) + b"u."


def write_torch_zip(path, pickled, storages, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("archive/data.pkl", pickled)
        for key, data in storages.items():
            archive.writestr(f"archive/data/{key}", data)
    return path
