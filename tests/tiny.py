"""Tiny random models with a byte-level tokenizer, written as Hugging Face folders."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxspec.models.families import parse_config

BOS, EOS, IMAGE, VOCAB = 256, 257, 258, 260
HEADS = Path(__file__).parent / "data" / "heads"  # trained for this model
FAMILY = Path(__file__).parents[1] / "checkpoints" / "tiny"  # larger, and trained
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
IMAGE_TEMPLATE = TEMPLATE.replace(
    "{{ m.content }}",
    "{% for part in ([{'text': m.content}] if m.content is string else m.content) %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{{ '' }}",
)


def write_model(folder, *, noise=0.0, vocab=VOCAB, max_positions=256, edit=None):
    hidden, inner, dim, layers = 32, 64, 64, 2
    shapes = {"model.embed_tokens": (VOCAB, hidden), "lm_head": (VOCAB, hidden)}
    layer = {
        "self_attn.q_proj": (2 * dim, hidden),
        "self_attn.k_proj": (dim, hidden),
        "self_attn.v_proj": (dim, hidden),
        "self_attn.o_proj": (hidden, 2 * dim),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    signal, other = np.random.default_rng(0), np.random.default_rng(1)
    tensors = {
        name: (signal.standard_normal(shape) + noise * other.standard_normal(shape)) * shape[1] ** -0.5
        for name, shape in shapes.items()
    }
    for name, gain in {"model.embed_tokens": 6, "lm_head": 3}.items():
        tensors[name] = np.pad(gain * tensors[name], [(0, vocab - VOCAB), (0, 0)])
    norms = [f"model.layers.{i}.{name}_layernorm" for i in range(layers) for name in ("input", "post_attention")]
    tensors |= {name: np.ones(hidden) for name in [*norms, "model.norm"]}
    if edit is not None:
        edit(tensors)

    folder.mkdir(exist_ok=True)
    save_file({f"{name}.weight": x.astype(np.float32) for name, x in tensors.items()}, folder / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": dim,
        "max_position_embeddings": max_positions,
        "eos_token_id": EOS,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_hybrid(folder, *, has_head=True, **changes):
    """A text-only Qwen3.5 with an MTP head. It has the tiny Llama's hidden size and vocabulary, so its heads fit."""
    config = {
        "architectures": ["Qwen3_5ForCausalLM"],
        "model_type": "qwen3_5_text",
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 12,
        "mtp_num_hidden_layers": 1,
        "max_position_embeddings": 4096,
        "eos_token_id": EOS,
    } | changes
    model, random = parse_config(config), np.random.default_rng(0)

    def draw(name, shape):
        if name.endswith("A_log"):  # Some heads forget within a few tokens, and some only after hundreds.
            return np.linspace(-6, 0, shape[0])
        if len(shape) == 1:
            return name.endswith("linear_attn.norm.weight") + 0.2 * random.standard_normal(shape)
        gain = {"model.embed_tokens.weight": 6, "lm_head.weight": 3}.get(name, 1)
        return gain * random.standard_normal(shape) * shape[-1] ** -0.5

    specs = model.weights() + (model.mtp_head().weights() if has_head else ())
    tensors = {name: draw(name, shape).astype(np.float32) for spec in specs for name, shape in spec.sources}
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder)
    return folder


def write_vision_hybrid(folder):
    """The tiny hybrid with a vision tower. A token is 4 x 4 pixels, and images of up to 100 tokens keep their size."""
    tower = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "patch_size": 2}
    write_hybrid(
        folder,
        architectures=["Qwen3_5ForConditionalGeneration"],
        model_type="qwen3_5",
        vision_config=tower | {"out_hidden_size": 32, "num_position_embeddings": 9},
        image_token_id=IMAGE,
    )
    write_tokenizer(folder, added=["<image>"], template=IMAGE_TEMPLATE)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"shortest_edge": 16, "longest_edge": 1600}}))
    return folder


def write_unsure_hybrid(folder):
    """Its logits are small beside the sampling noise, so that even a random head has drafts accepted."""
    tensors = load_file(write_hybrid(folder) / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["lm_head.weight"] / 4}, folder / "model.safetensors")
    return folder


def write_hybrid_without_its_tower(folder, **changes):
    """Some fine-tuned models keep the tower in their config, but not its tensors."""
    text = json.loads((write_hybrid(folder, **changes) / "config.json").read_text())
    config = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"out_hidden_size": 32}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_tokenizer(folder, *, reverse=False, added=(), template=TEMPLATE):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", *added])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
