"""A tiny random Llama with a byte-level tokenizer, written as a Hugging Face folder."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

BOS, EOS, VOCAB = 256, 257, 260
HEADS = Path(__file__).parent / "data" / "heads"  # trained for this model
FAMILY = Path(__file__).parents[1] / "checkpoints" / "tiny"  # larger, and trained
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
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


def write_tokenizer(folder, *, reverse=False):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet(), reverse=reverse)
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
