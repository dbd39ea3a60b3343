"""Teaches a model to write digits with Tunix's GRPO, while jaxspec samples. Usage: python examples/grpo.py [STEPS]

It needs the tunix extra, and runs on a CPU with the tiny checkpoints.
"""

import functools
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
import transformers
import tunix
from flax import nnx
from tunix.models.llama3 import model as llama
from tunix.models.llama3 import params as llama_params

from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.tunix import Rollout

TINY = Path(__file__).parents[1] / "checkpoints" / "tiny"
PROMPTS = ["def add(a, b):\n", "import os\n", "class Stack:\n", "for name in names:\n"]


def load_actor(folder: Path) -> nnx.Module:
    """The tiny model is in jaxspec's own format. For a published one, use Tunix's `create_model_from_safe_tensors`."""
    checkpoint = open_checkpoint(folder)
    sizes: Any = checkpoint.config
    weights = load_weights(checkpoint, "float32")
    tensors: dict[str, Any] = {}
    for spec in sizes.weights():
        parts = np.split(weights[spec.name], np.cumsum([source.shape[0] for source in spec.sources[:-1]], dtype=int))
        tensors |= {source.name: part for source, part in zip(spec.sources, parts, strict=True)}
    same = {
        name: getattr(sizes, name) for name in ("num_layers", "vocab_size", "num_heads", "num_kv_heads", "head_dim")
    }
    config = llama.ModelConfig(
        **same,
        embed_dim=sizes.hidden_size,
        hidden_dim=sizes.intermediate_size,
        rope_theta=sizes.rope_theta,
        norm_eps=sizes.rms_norm_eps,
    )
    # In Tunix 0.1.8 this model ignores its config's rope_theta, and would differ from the one that jaxspec runs.
    llama.apply_rope = functools.partial(llama.apply_rope, rope_theta=config.rope_theta)
    actor = llama.Llama3(config, rngs=nnx.Rngs(0))
    arrays = llama_params.from_hf_impl(llama_params.build_from_hf_manifest(config), tensors)
    for path, weight in nnx.to_flat_state(nnx.state(actor, nnx.Param)):
        weight[...] = arrays[".".join(map(str, path))]
    return actor


def share_of_digits(completions: list[str], **others: Any) -> list[float]:
    rewards = [sum(map(str.isdigit, text)) / max(1, len(text)) for text in completions]
    print(f"reward {np.mean(rewards):.3f}, as in {completions[0]!r}")
    return rewards


def main(steps: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY / "target")
    rollout = functools.partial(
        Rollout,
        model=TINY / "target",
        speculative_config={"model": TINY / "eagle3", "num_speculative_tokens": 3},
        pad_token_id=tokenizer.convert_tokens_to_ids("ÿ"),  # This stands for the byte 0xFF, which UTF-8 never has.
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
    cluster = tunix.ClusterConfig(
        role_to_mesh=dict.fromkeys(tunix.Role, mesh),
        rollout_engine=rollout,
        rollout_config=tunix.RolloutConfig(
            max_prompt_length=16, max_tokens_to_generate=16, kv_cache_size=64, temperature=1.0, seed=0
        ),
        training_config=tunix.RLTrainingConfig(
            actor_optimizer=optax.adam(1e-4), max_steps=steps, eval_every_n_steps=steps, pbar_description=None
        ),
    )
    engine = tunix.RLEngine(actor=load_actor(TINY / "target"), tokenizer=tokenizer, cluster_config=cluster)
    learner = tunix.GRPOLearner(engine, tunix.GRPOConfig(num_generations=8, beta=0.0), share_of_digits)
    learner.train([{"prompts": np.array(PROMPTS)} for _ in range(steps)])


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 20)
