"""`Rollout`, with which Google's Tunix samples from jaxspec. `docs/rl.md` is the manual."""

import functools
import importlib
import itertools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxspec import checks
from jaxspec.llm import LLM
from jaxspec.outputs import Logprob
from jaxspec.protocol.fields import check_options_are_off
from jaxspec.sampling_params import SamplingParams

__all__ = ["Rollout"]

_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "beam_size": (),
    "data_parallel_size": (-1, 1),
    "expert_parallel_size": (1,),
    "num_logprobs": (1,),
    "return_logits": (False,),
    "return_routed_experts": (False,),
}


class Rollout(BaseRollout):
    """Give Tunix `functools.partial(Rollout, model=..., **options)`, where the options are those of `LLM`."""

    def __init__(
        self,
        *,
        model: str | os.PathLike[str],
        pad_token_id: int | None = None,
        rollout_actor: Any,
        tokenizer: Any,
        mesh: jax.sharding.Mesh,
        rollout_config: RolloutConfig,
        **options: Any,
    ) -> None:
        """Tunix passes the four arguments after `pad_token_id`. Its tokenizer is unused, since the model has one."""
        if jax.tree.leaves(nnx.state(rollout_actor, nnx.LoRAParam)):
            raise ValueError("the actor has LoRA adapters, which jaxspec does not support")
        defaults = {"max_model_len": rollout_config.kv_cache_size, "logprobs_mode": "processed_logprobs"}
        defaults["tensor_parallel_size"] = max(1, rollout_config.tensor_parallel_size)
        if rollout_config.data_type is not None:
            defaults["dtype"] = jnp.dtype(rollout_config.data_type).name
        options = defaults | options
        if not set(jax.devices()[: options["tensor_parallel_size"]]) <= set(mesh.devices.flat):
            raise ValueError("the rollout's mesh must include the first of jax.devices(), on which the engine runs")

        self.llm = LLM(model, **options)
        self._pad_id, self._rows = self._choose_pad_id(pad_token_id), itertools.count()
        # Each of Tunix's model families says how its weights map to Hugging Face's.
        family = importlib.import_module("..params", type(rollout_actor).__module__)
        self._export = jax.jit(functools.partial(family.to_hf_impl, family.build_to_hf_manifest(rollout_actor.config)))
        self.update_params(nnx.state(rollout_actor, nnx.Param))

    def generate(
        self, prompts: list[str] | None, rollout_config: RolloutConfig, *, prompt_token_ids: Any = None
    ) -> RolloutOutput:
        config, tokenizer = rollout_config, self.llm.get_tokenizer()
        check_options_are_off(vars(config), _UNSUPPORTED)
        rows = [tokenizer.encode_prompt(prompt) for prompt in prompts] if prompts else prompt_token_ids
        room = self.llm._frontend.engine.loop.limits.max_model_len - config.max_prompt_length
        checks.integer("max_tokens_to_generate, after max_prompt_length,", config.max_tokens_to_generate, 1, room)
        padded = np.array([self._left_padded(row, config.max_prompt_length) for row in rows], np.int32)
        params = [self._sampling_params(config, seed) for seed in self._seeds(config.seed, len(rows))]
        outputs = self.llm.generate(rows, params, use_tqdm=False)
        samples = [output.outputs[0] for output in outputs]
        if failed := [sample for sample in samples if sample.finish_reason not in ("stop", "length")]:
            raise RuntimeError(f"a rollout failed: {failed[0].stop_reason or failed[0].finish_reason}")
        return RolloutOutput(
            text=[sample.text for sample in samples],
            logits=None,
            tokens=[np.array(sample.token_ids, np.int32) for sample in samples],
            left_padded_prompt_tokens=padded,
            logprobs=[_chosen(s.logprobs, s.token_ids) for s in samples] if config.return_logprobs else None,
            prompt_lengths=np.array(list(map(len, rows)), np.int32),
        )

    def get_per_token_logps(self, prompt_tokens: jax.Array, completion_tokens: jax.Array) -> jax.Array:
        """As in Tunix's own rollout, these are at temperature 1. Padding gets 0."""
        rows = np.concatenate([prompt_tokens, completion_tokens], axis=1)
        is_token, scores = rows != self._pad_id, np.zeros(rows.shape, np.float32)
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs = self.llm.generate([row[row != self._pad_id] for row in rows], params, use_tqdm=False)
        for row, output in enumerate(outputs):
            scores[row, is_token[row]] = _chosen(output.prompt_logprobs, output.prompt_token_ids)
        return jnp.asarray(scores[:, prompt_tokens.shape[1] :])

    def update_params(self, params: nnx.State, filter_types: Any = None) -> None:
        weights = {".".join(map(str, path)): weight[...] for path, weight in nnx.to_flat_state(params)}
        self.llm.update_weights(self._export(weights))

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        """Tunix calls this if the trainer shares the devices. It passes the weights again if it had them freed."""
        self.llm.sleep(level=2 if free_weights else 1, mode="wait")

    def restore_after_training(self) -> None:
        self.llm.wake_up()

    def pad_id(self) -> int:
        return self._pad_id

    def eos_id(self) -> int | None:
        return self.llm.get_tokenizer().eos_token_id

    def model(self) -> None:
        """Tunix then knows that the engine shares no weights with the actor, and sends them after each step."""

    def close(self) -> None:
        self.llm.close()

    def _choose_pad_id(self, given: int | None) -> int:
        tokenizer = self.llm.get_tokenizer()
        if (pad_id := tokenizer.pad_token_id if given is None else given) in (None, tokenizer.eos_token_id):
            raise ValueError(
                "pad_token_id must be set to a token that no text uses: Tunix masks it wherever it stands, so the "
                "model's end token will not do"
            )
        return checks.integer("pad_token_id", pad_id, 0, self.llm._frontend.vocab_size - 1)

    def _left_padded(self, prompt: Sequence[int], length: int) -> list[int]:
        if len(prompt) > length:
            raise ValueError(f"a prompt has {len(prompt)} tokens, and max_prompt_length is {length}")
        if self._pad_id in prompt:
            raise ValueError(f"a prompt holds pad_token_id, {self._pad_id}, which Tunix would mask; choose another")
        return [self._pad_id] * (length - len(prompt)) + list(prompt)

    def _seeds(self, seed: int | jax.Array | None, count: int) -> list[int | None]:
        """GRPO repeats a prompt and its config. With one seed, a group's samples would all be the same."""
        if seed is None:
            return [None] * count
        is_number = np.ndim(seed) == 0 and jnp.issubdtype(jnp.result_type(seed), jnp.integer)
        number = int(seed if is_number else jax.random.bits(seed))
        return [number << 64 | next(self._rows) for _ in range(count)]

    def _sampling_params(self, config: RolloutConfig, seed: int | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_p=config.top_p or 1.0,
            top_k=config.top_k or 0,
            seed=seed,
            stop_token_ids=config.eos_tokens,
            ignore_eos=bool(config.eos_tokens),
            logit_bias={self._pad_id: -math.inf},
            logprobs=0 if config.return_logprobs else None,
        )


def _chosen(positions: Sequence[dict[int, Logprob] | None] | None, tokens: list[int]) -> np.ndarray:
    """A prompt's first token has no logprob, and gets 0."""
    pairs = zip(positions or (), tokens, strict=True)
    return np.array([0 if at is None else at[token].logprob for at, token in pairs], np.float32)
