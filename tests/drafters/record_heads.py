"""Records reference logits for heads with the `speculators` package, and checks that it reads jaxspec's exports.

Run it from the repository's root, in an environment with speculators (0.9.0 when last run), and name the interpreter
of one with jaxspec:

    python tests/drafters/record_heads.py .venv/bin/python
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from safetensors.torch import save_file
from speculators import SpeculatorModel  # type: ignore[import-not-found]
from transformers import AutoConfig, AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
HEADS, PICKLE = ROOT / "tests/drafters/fixtures", ROOT / "tests/loading/fixtures"

VOCAB, HIDDEN, LENGTH, DEPTH = 48, 16, 24, 4
ANCHORS = [1, 9, 18]  # Drafting starts after the tokens at these positions.
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
WINDOW = {"sliding_window": 6, "use_sliding_window": True}
SLIDING_THEN_FULL = WINDOW | {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
SMALL_VOCABULARY, BLOCK = {"draft_vocab_size": 20}, {"mask_token_id": 7, "target_layer_ids": [1, 4]}
# Each case is the method, the layers' model type, the layers' config, and the trainer's options.
CASES: dict[str, tuple[str, str, dict[str, Any], dict[str, Any]]] = {
    "eagle3": ("eagle3", "llama", {}, SMALL_VOCABULARY),
    "eagle3-norms": (
        "eagle3",
        "llama",
        {"rope_parameters": LLAMA3, "attention_bias": True},
        SMALL_VOCABULARY | {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
    ),
    "eagle3-fc-norm": ("eagle3", "qwen3", {"num_hidden_layers": 2}, {"fc_norm": True, "target_layer_ids": [0, 5]}),
    "eagle3-sliding": ("eagle3", "llama", WINDOW | {"layer_types": ["sliding_attention"]}, {}),
    "dflash": ("dflash", "qwen3", {"num_hidden_layers": 2}, BLOCK | SMALL_VOCABULARY | {"block_size": DEPTH + 1}),
    "dflash-sliding": ("dflash", "llama", SLIDING_THEN_FULL, BLOCK | {"block_size": DEPTH + 1}),
    "dspark": (
        "dspark",
        "qwen3",
        SLIDING_THEN_FULL,
        BLOCK | SMALL_VOCABULARY | {"block_size": DEPTH, "markov_rank": 4, "sliding_window_non_causal": True},
    ),
}
EXPORT_SCRIPT = """
import sys
from pathlib import Path
from jaxspec.config import SpeculativeConfig
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.drafter import open_drafter
from jaxspec.loading.draft_nets.export import export_speculators
from jaxspec.models.draft_nets import with_borrowed

target = open_checkpoint(sys.argv[1])
for source, folder in zip(sys.argv[2::2], sys.argv[3::2]):
    head = open_drafter(SpeculativeConfig(model=source), target.config)
    weights = with_borrowed(load_weights(head, "float32"), load_weights(target, "float32"))
    export_speculators(Path(folder), head.config, weights, target_name="target", target_architecture="LlamaForCausalLM")
"""


def randomize(model: Any) -> None:
    for parameter in model.parameters():
        noise = torch.randn_like(parameter)
        parameter.data = noise * parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 1 + 0.3 * noise


def write_head(folder: Path, method: str, family: str, layer: dict[str, Any], options: dict[str, Any]) -> None:
    options = {"draft_vocab_size": VOCAB, "norm_before_residual": False, "ttt_steps": DEPTH} | options
    ids = torch.randperm(VOCAB)[: options["draft_vocab_size"]].sort().values
    tables = {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(VOCAB), ids)}
    config = AutoConfig.for_model(family, **SHAPE | {"num_hidden_layers": 1} | layer)
    head = SpeculatorModel.registry[method].from_training_args(
        config, **tables, **options, verifier_name_or_path="target", draft_attn_impl="eager"
    )
    randomize(head)
    head.save_pretrained(folder)
    for path in folder.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()


@torch.no_grad()
def draft_logits(folder: Path, tokens: torch.Tensor, features: torch.Tensor) -> np.ndarray:
    """Returns the draft logits after each anchor, with the true tokens fed back in place of the drafts."""
    config = SpeculatorModel.config_class.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"
    head = SpeculatorModel.from_pretrained(folder, config=config).eval()
    features, anchors = features[..., : head.fc.in_features], torch.tensor(ANCHORS)
    if config.speculators_model_type == "eagle3":
        steps: list[torch.Tensor] = []
        head.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[0, anchors - 1]))
        # The trainer does not advance a sliding window between drafts and an engine does, so only the first agrees.
        depth = 1 if head.uses_sliding_window_attn else DEPTH
        head(features[:, :-1], tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=depth)
        return torch.stack(steps, dim=1).numpy()

    # A block head does not return its logits, so they are taken from the arguments of its loss function.
    with mock.patch(f"{type(head).__module__}.compute_metrics", return_value=(0, {})) as loss:
        is_anchor = torch.isin(torch.arange(LENGTH), anchors)[None]
        head(features, tokens, is_anchor, features[..., :HIDDEN], torch.zeros_like(tokens), max_anchors=len(anchors))
    return loss.call_args.args[0].reshape(len(anchors), config.block_size, -1)[:, -DEPTH:].numpy()


def record_pickle() -> None:
    """Saves a file with torch that has every allowed dtype, and several views of one storage."""
    tensors, shared = torch.nn.Linear(3, 2).state_dict(), torch.randn(6, 8).half()
    tensors.update(rows=shared[2:5], transposed=shared.T, strided=shared[1::2, 3::2], scalar=shared[5, 7])
    tensors.update(brain=shared.bfloat16(), d2t=torch.arange(5) << 40, t2d=shared[0] > 0, empty=shared[:0])
    PICKLE.mkdir(exist_ok=True)
    torch.save(tensors, PICKLE / "pytorch_model.bin")
    save_file({name: x.contiguous().clone() for name, x in tensors.items()}, PICKLE / "expected.safetensors")


def main(jaxspec_python: Path) -> None:
    torch.manual_seed(0)
    shutil.rmtree(HEADS, ignore_errors=True)
    target = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", **SHAPE, num_hidden_layers=8))
    randomize(target)
    target.save_pretrained("target")
    tokens, features = torch.randint(VOCAB, (1, LENGTH)), torch.randn(1, LENGTH, 3 * HIDDEN)

    expected = {}
    for name, case in CASES.items():
        write_head(HEADS / name, *case)
        expected[name] = draft_logits(HEADS / name, tokens, features)
    borrowed = {"embed.weight": target.model.embed_tokens.weight.data, "head.weight": target.lm_head.weight.data}
    np.savez(HEADS / "expected.npz", tokens=tokens[0], features=features[0], anchors=ANCHORS, **borrowed, **expected)
    record_pickle()

    exportable = [name for name in CASES if name != "dspark"]
    folders = [path for name in exportable for path in (HEADS / name, Path(name).absolute())]
    subprocess.run([jaxspec_python, "-c", EXPORT_SCRIPT, Path("target").absolute(), *folders], cwd=ROOT, check=True)
    for name in exportable:
        np.testing.assert_array_equal(draft_logits(Path(name), tokens, features), expected[name])
        print(f"speculators reads our export of {name}, and gives the same logits")


if __name__ == "__main__":
    python = Path(sys.argv[1]).absolute()
    # The target is saved under a relative path, so that the heads' configs contain no absolute one.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        main(python)
