"""Records the fixtures in tests/models/fixtures: tiny random checkpoints, with the logits that transformers gives.

It needs torch and transformers 5, which the tests do not. Usage: python tests/models/record_logits.py
"""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

FIXTURES = Path(__file__).parent / "fixtures"
NUM_TOKENS = 48

SHAPE = {
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 256,
}
GROUPED = {"num_key_value_heads": 2}
# Each RoPE scaling treats low, middle and high frequencies differently. Short original contexts and a low base
# make all three occur in a tiny model.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 48,
}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
YARN_OPTIONS = {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_fast": 6.0, "beta_slow": 2.0, "truncate": False}

# These configs are stored as written here: with the older keys, and without the keys that have defaults.
OLD_KEYS: dict[str, dict[str, Any]] = {
    "llama2": {"model_type": "llama", "rope_scaling": None},
    "llama2-linear": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 4.0}},
    "llama3-old-keys": {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": LLAMA3, **GROUPED},
    "smollm2": {"model_type": "llama", "tie_word_embeddings": True, "rope_theta": 1e5, "rms_norm_eps": 0.01, **GROUPED},
    "qwen2": {"model_type": "qwen2", "use_sliding_window": False, "sliding_window": 8, **GROUPED},
    "qwen2-yarn": {"model_type": "qwen2", "rope_theta": 500.0, "rope_scaling": YARN, **GROUPED},
}
# These are stored as transformers writes them.
NEW_KEYS: dict[str, dict[str, Any]] = {
    "llama3-sharded": {"model_type": "llama", "rope_theta": 500.0, "rope_scaling": LLAMA3, **GROUPED},
    "llama-biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True, **GROUPED},
    "llama-yarn-options": {"model_type": "llama", "rope_theta": 100.0, "rope_scaling": YARN | YARN_OPTIONS},
    "mistral": {"model_type": "mistral", "sliding_window": None, "num_key_value_heads": 1, "head_dim": 12},
    "qwen3": {"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": True, **GROUPED},
    "qwen3-yarn": {"model_type": "qwen3", "head_dim": 16, "rope_scaling": YARN | {"attention_factor": 1.5}, **GROUPED},
}
STORED_DTYPES = {"llama2": torch.float16, "qwen2": torch.float32}  # The others are stored in bfloat16.


def save_random_model(folder: Path, settings: dict[str, Any]) -> None:
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(settings))))
    for name, weight in model.named_parameters():
        # transformers starts norms at 1 and biases at 0, which would hide a loader that swaps or skips them.
        deviation = weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.3
        torch.nn.init.normal_(weight, mean=float(name.endswith("norm.weight")), std=deviation)
    model.to(STORED_DTYPES.get(folder.name, torch.bfloat16))
    model.save_pretrained(folder, max_shard_size="12KB" if "sharded" in folder.name else "1GB")
    (folder / "generation_config.json").unlink()
    if folder.name in OLD_KEYS:
        config = {"architectures": [type(model).__name__], **settings}
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def record_logits(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    tokens = torch.randint(SHAPE["vocab_size"], (1, NUM_TOKENS))
    with torch.no_grad():
        np.savez(folder / "expected.npz", tokens=tokens[0].numpy(), logits=model(tokens).logits[0].numpy())


def main() -> None:
    for name, settings in (OLD_KEYS | NEW_KEYS).items():
        torch.manual_seed(0)
        shutil.rmtree(FIXTURES / name, ignore_errors=True)
        save_random_model(FIXTURES / name, SHAPE | settings)
        record_logits(FIXTURES / name)


if __name__ == "__main__":
    main()
