"""Records the MoE fixtures in tests/models/fixtures: tiny random checkpoints, with what transformers gives.

It needs torch and transformers 5.27, which the tests do not. Usage: python -m tests.experts.record_experts
"""

import copy
import re
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.models.record_hybrid import FIXTURES, TEXT, VISION, randomize, record, with_mtp_head

# No two sizes are equal, so that a wrong axis shows. Those that two devices must split are even.
COMMON = {
    "vocab_size": TEXT["vocab_size"],
    "hidden_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 12,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 256,
    "eos_token_id": None,
}
QWEN = COMMON | {"num_experts": 7, "moe_intermediate_size": 10}
HYBRID = QWEN | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 24,
    "shared_expert_intermediate_size": 14,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 9,
    "linear_value_head_dim": 5,
}
MODELS = {
    # Only layer 1 has experts, and their shares do not add up to 1.
    "qwen3_moe": QWEN
    | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "intermediate_size": 22},
    "mixtral": COMMON | {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 14},
    "granitemoe": {key: value for key, value in COMMON.items() if key != "head_dim"}
    | {
        "hidden_size": 24,
        "num_local_experts": 7,
        "intermediate_size": 10,
        "attention_bias": True,
        "rms_norm_eps": 0.01,  # so large that it matters how the stream is scaled
        "embedding_multiplier": 1.3,
        "residual_multiplier": 0.6,
        "attention_multiplier": 0.9,
        "logits_scaling": 0.7,
    },
    "qwen3_5_moe": {
        "text_config": HYBRID | {"rope_parameters": TEXT["rope_parameters"], "mtp_num_hidden_layers": 1},
        "vision_config": VISION | {"num_position_embeddings": 4, "out_hidden_size": 20},
    },
    "qwen3_next": HYBRID
    | {
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "mlp_only_layers": [1],
        "intermediate_size": 22,
    },
}


def fuse_experts(tensors: dict[str, torch.Tensor]) -> None:
    """As Qwen3.6 is published. `save_pretrained` writes a tensor for each expert."""
    for module in {match[1] for name in tensors if (match := re.match(r"(.*\.experts)\.0\.", name))}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{module}.{index}.{part}_proj.weight") for index in range(QWEN["num_experts"])])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{module}.gate_up_proj": torch.cat([gate, up], dim=1), f"{module}.down_proj": down}


def save_random_model(folder: Path, auto: type, model_type: str, has_head: bool) -> None:
    config = AutoConfig.for_model(model_type, **copy.deepcopy(MODELS[model_type]))
    auto.from_config(config).save_pretrained(folder)
    (folder / "generation_config.json").unlink()
    tensors = load_file(folder / "model.safetensors")
    tensors = with_mtp_head(tensors, config.get_text_config()) if has_head else tensors
    if model_type == "qwen3_5_moe":
        fuse_experts(tensors)

    def draw(name: str, x: torch.Tensor) -> torch.Tensor:
        is_plain_gain = name.endswith("norm.weight") and not has_head  # The hybrids' norms add 1 themselves.
        return (is_plain_gain + randomize(name, x)).to(torch.bfloat16)

    tensors = {name: draw(name, x) for name, x in sorted(tensors.items())}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def main() -> None:
    for model_type, settings in MODELS.items():
        torch.manual_seed(0)
        folder, has_head = FIXTURES / model_type, model_type in ("qwen3_5_moe", "qwen3_next")
        auto = AutoModelForImageTextToText if "vision_config" in settings else AutoModelForCausalLM
        shutil.rmtree(folder, ignore_errors=True)
        save_random_model(folder, auto, model_type, has_head)
        record(folder, auto, has_head)


if __name__ == "__main__":
    main()
