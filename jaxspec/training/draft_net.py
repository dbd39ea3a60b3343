"""Builds a new draft network for a target: its shape, its vocabulary and its initial weights."""

from typing import Any

import jax
import numpy as np

from jaxspec import checks
from jaxspec.layers.vocabulary import EMBEDDING, LM_HEAD
from jaxspec.loading.placement import unquantized_lm_head
from jaxspec.models.base import Model
from jaxspec.models.draft_config import TOKEN_IDS, DraftNetConfig
from jaxspec.specs.weights import Weights
from jaxspec.training.optimizer import TrainState, initial_weights
from jaxspec.training.settings import Settings

INITIAL_LOGIT_SPREAD = 1.5


def net_config(target: Model, settings: Settings) -> DraftNetConfig:
    """Returns the config of a draft network whose layers have the target's shape and RoPE."""
    layers, is_reduced = target.num_layers, settings.draft_vocab_size < target.vocab_size
    taps = settings.taps or ((2, layers // 2, layers - 3) if layers >= 8 else (layers // 4, layers // 2, layers - 1))
    fields: dict[str, Any] = vars(target.decoder_config()) | dict.fromkeys(
        ("tie_embeddings", "qkv_bias", "out_bias", "mlp_bias"), False
    )
    if settings.method == "eagle3":
        # `fc_norm` is needed because the tapped states differ in scale by orders of magnitude. Without `norm_output`,
        # the state that is fed back would grow with each draft.
        fields |= {"num_layers": settings.layers or 1, "qk_norm": False, "fc_norm": True, "norm_output": True}
    else:
        fields |= {"num_layers": settings.layers or 3, "qk_norm": True, "block_size": settings.num_drafts + 1}
        fields["mask_token_id"] = target.vocab_size - 1  # Any id works, since only a block's first token is real.
    return DraftNetConfig(
        **fields,
        method="eagle3" if settings.method == "eagle3" else "dflash",
        taps=tuple(checks.integer("each --tap", tap, 0, layers) for tap in taps),
        target_hidden_size=target.hidden_size,
        draft_vocab_size=settings.draft_vocab_size if is_reduced else None,
        has_lm_head=is_reduced or settings.method == "eagle3",
    )


def frozen_weights(config: DraftNetConfig, target: Weights, answer_tokens: np.ndarray) -> Weights:
    """Returns the target's embedding, and its LM head's rows for the answers' most frequent tokens."""
    embed, lm_head = target[EMBEDDING], unquantized_lm_head(target)
    if config.draft_vocab_size is None:
        return {EMBEDDING: embed, LM_HEAD: lm_head}
    # Ties go to low ids, which tokenizers give to common tokens.
    by_frequency = np.argsort(-np.bincount(answer_tokens, minlength=config.vocab_size), kind="stable")
    ids = np.sort(by_frequency[: config.draft_vocab_size]).astype(np.int32)
    return {EMBEDDING: embed} | jax.device_put({LM_HEAD: np.asarray(lm_head)[ids], TOKEN_IDS: ids})


def initial_state(config: DraftNetConfig, frozen: Weights, seed: int) -> TrainState:
    """Copies the target's LM head, and scales the final norm so that logits spread by `INITIAL_LOGIT_SPREAD`."""
    weights, rows = initial_weights(config, seed), np.asarray(frozen[LM_HEAD]).astype(np.float32)
    weights["norm.weight"] *= INITIAL_LOGIT_SPREAD / np.sqrt(rows.var(axis=0).sum())
    return TrainState.start(weights | ({LM_HEAD: rows} if config.has_lm_head else {}))


def finished_weights(state: TrainState, frozen: Weights) -> Weights:
    """Returns the trained and the frozen weights together, in the dtype that training computed in."""
    dtype = frozen[EMBEDDING].dtype
    return frozen | jax.device_put({name: np.asarray(weight).astype(dtype) for name, weight in state.weights.items()})
