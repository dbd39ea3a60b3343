"""Measures how much acceptance a drafter loses when it drafts from an FP8 copy of its LM head.

At each position of a text, the target and the drafter pick the next token: greedily, and at temperature 1 with shared
noise, as coupled verification does. A model as its own drafter is otherwise always right, so it shows rounding alone.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer

from jaxspec.layers.vocabulary import LM_HEAD, lm_head_arrays
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.training.programs import tapped_states
from jaxspec_kernels.linear.reference import dequantize, quantize

WINDOW, DRAWS = 256, 4  # tokens in a window of the text, and draws of noise at each position


def states_and_head(name: str, windows: np.ndarray) -> tuple[list[jax.Array], jax.Array]:
    model = open_checkpoint(name)
    weights = load_weights(model, jnp.float32)
    states = [tapped_states(model.config, (), weights, window[None])[0] for window in windows]
    return states, lm_head_arrays(weights)[LM_HEAD]


@jax.jit
def share_accepted(target: jax.Array, drafts: jax.Array, key: jax.Array) -> jax.Array:
    """For each head's logits in `drafts`, the share of positions with the target's token: greedy, then sampled."""

    def agreement(noise: jax.Array | float) -> jax.Array:
        return ((drafts + noise).argmax(-1) == (target + noise).argmax(-1)).mean(-1)

    sampled = jax.lax.map(lambda key: agreement(jax.random.gumbel(key, target.shape)), jax.random.split(key, DRAWS))
    return jnp.stack([agreement(0.0), sampled.mean(0)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("target")
    parser.add_argument("drafters", nargs="*", help="models with the target's vocabulary; the target is always one")
    arguments = parser.parse_args()
    tokenizer = Tokenizer.from_file(str(open_checkpoint(arguments.target).folder / "tokenizer.json"))
    ids = tokenizer.encode(arguments.text.read_text(encoding="utf-8")).ids
    windows = np.reshape(ids[: len(ids) - len(ids) % WINDOW], (-1, WINDOW))

    models = {name: states_and_head(name, windows) for name in (arguments.target, *arguments.drafters)}
    target_states, target_head = models[arguments.target]
    for name, (states, head) in models.items():
        heads = jnp.stack([head, dequantize(*quantize(head))])
        shares = [
            share_accepted(target @ target_head.T, own @ heads.mT, jax.random.key(seed))
            for seed, (target, own) in enumerate(zip(target_states, states, strict=True))
        ]
        for way, (stored, rounded) in zip(("greedy", "sampled"), np.mean(shares, axis=0), strict=True):
            print(f"{name}, {way}: {stored:.2%} as stored, {rounded:.2%} in FP8, over {windows.size:,} tokens")


if __name__ == "__main__":
    main()
