"""The tiny checkpoints with experts that record_experts.py makes, and prompts for their small vocabulary."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from tests.engine.harness import text
from tests.hybrid.harness import Job
from tests.models.test_logits import FIXTURES

HYBRIDS = ["qwen3_5_moe", "qwen3_next"]  # These have an MTP head.
NAMES = ["qwen3_moe", "mixtral", "granitemoe", *HYBRIDS]
OPTIONS = {"skip_tokenizer_init": True, "language_model_only": True}
VOCAB = 43


def every_family(*by_default):
    """Parametrizes `name`. If some families are given, the others are marked slow."""
    slow = [name for name in NAMES if by_default and name not in by_default]
    return pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x in slow)) for x in NAMES])


def job(length, max_tokens, seed):
    """All jobs' prompts start alike."""
    return Job(tuple(token % VOCAB for token in text(length)), max_tokens, seed)


def config_of(name):
    return json.loads((FIXTURES / name / "config.json").read_text())


def tensors_of(name):
    return load_file(FIXTURES / name / "model.safetensors")


def write_copy(name, folder, tensors):
    shutil.copytree(FIXTURES / name, folder)
    save_file(tensors, folder / "model.safetensors")
    return folder


def unfused(tensors, prefix=""):
    """Gives each expert its own tensors, in the layers whose names start with `prefix`."""
    result = dict(tensors)
    for name in (name for name in tensors if name.startswith(prefix) and name.endswith("experts.gate_up_proj")):
        module = name.removesuffix(".gate_up_proj")
        for index, (gate_up, down) in enumerate(zip(result.pop(name), result.pop(f"{module}.down_proj"), strict=True)):
            parts = {"gate": gate_up[: len(gate_up) // 2], "up": gate_up[len(gate_up) // 2 :], "down": down}
            result |= {f"{module}.{index}.{part}_proj.weight": matrix for part, matrix in parts.items()}
    return result
