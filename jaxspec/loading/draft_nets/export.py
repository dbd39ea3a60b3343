"""Writes a draft network in the layout of the `speculators` package, which vLLM reads."""

import json
import logging
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from jaxspec.layers.vocabulary import LM_HEAD
from jaxspec.loading.files.weight_files import SINGLE_FILE
from jaxspec.models.draft_config import TOKEN_IDS, DraftNetConfig
from jaxspec.models.families import layer_type_of
from jaxspec.models.published import Json, rope_parameters_of
from jaxspec.specs.weights import Weights

_ARCHITECTURES = {"eagle3": "Eagle3DraftModel", "dflash": "DFlashDraftModel"}
_EAGLE_DEPTH = 3  # what vLLM drafts unless told otherwise

logger = logging.getLogger("jaxspec")


def export_speculators(
    folder: Path, config: DraftNetConfig, weights: Weights, *, target_name: str, target_architecture: str
) -> None:
    """`weights` include the borrowed ones. No tap may be the target's final state, which the layout cannot name."""
    _check_expressible(config)
    if _has_causal_blocks(config) and not all(map(config.slides, range(config.num_layers))):
        logger.warning(
            "only this head's sliding layers are causal within a block, but vLLM makes its other layers causal too, "
            "so it may accept fewer drafts there"
        )
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_tensors(config, weights), folder / SINGLE_FILE, metadata={"format": "pt"})
    proposal = {"proposal_type": "greedy", "speculative_tokens": config.max_depth or _EAGLE_DEPTH}
    raw = {
        "architectures": [_ARCHITECTURES[config.method]],
        "speculators_model_type": config.method,
        "speculators_config": {
            "algorithm": config.method,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": target_name, "architectures": [target_architecture]},
        },
        "dtype": weights[LM_HEAD].dtype.name,
        "draft_vocab_size": config.draft_vocab_size or config.vocab_size,
        "transformer_layer_config": _layer_config(config),
    }
    (folder / "config.json").write_text(json.dumps(raw | _method_options(config), indent=2) + "\n")


def _check_expressible(config: DraftNetConfig) -> None:
    obstacles = {
        f"the method {config.method!r}": config.method not in _ARCHITECTURES,
        "a hidden size other than the target's": config.hidden_size != config.target_hidden_size,
        "an fc that is missing or has a bias": config.fc_bias or not config.has_fc,
        "biases on only some attention projections": config.qkv_bias != config.out_bias,
        "MLP biases beside query and key norms": config.mlp_bias and config.qk_norm,
        "DFlash without query and key norms": config.drafts_blocks and not config.qk_norm,
        "DFlash with its own embedding": config.drafts_blocks and config.has_embedding,
        "DFlash with its own LM head over the whole vocabulary": (
            config.drafts_blocks and config.has_lm_head and config.draft_vocab_size is None
        ),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(f"cannot export this head: the speculators layout has no place for {obstacle}")


def _has_causal_blocks(config: DraftNetConfig) -> bool:
    return config.drafts_blocks and bool(config.sliding_layers) and not config.sliding_non_causal


def _tensors(config: DraftNetConfig, weights: Weights) -> dict[str, np.ndarray]:
    specs = [spec for spec in config.weights() if spec.sources]
    if not config.drafts_blocks:  # vLLM expects EAGLE-3 to include its LM head, even if that is the target's
        specs.append(config.lm_head_weight())
    tensors: dict[str, np.ndarray] = {}
    for spec in specs:
        ends = np.cumsum([source.shape[0] for source in spec.sources])
        parts = np.split(np.ascontiguousarray(weights[spec.name]), ends[:-1])
        tensors |= {source.name: part for source, part in zip(spec.sources, parts, strict=True)}
    if config.draft_vocab_size is not None:
        ids = np.asarray(weights[TOKEN_IDS], np.int64)
        if (np.diff(ids) <= 0).any():
            raise ValueError("cannot export this head: its token_ids do not ascend")
        tensors |= {"d2t": ids - np.arange(len(ids)), "t2d": np.isin(np.arange(config.vocab_size), ids)}
    return tensors


def _method_options(config: DraftNetConfig) -> Json:
    if config.drafts_blocks:
        return {
            "aux_hidden_state_layer_ids": config.taps,
            "block_size": config.block_size,
            "mask_token_id": config.mask_token_id,
            "sample_from_anchor": config.sample_from_anchor,
            # If this is false, vLLM makes every layer causal, even in a network that has no sliding layer.
            "sliding_window_non_causal": not _has_causal_blocks(config),
        }
    norms = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    return {"eagle_aux_hidden_state_layer_ids": config.taps} | {name: getattr(config, name) for name in norms}


def _layer_config(config: DraftNetConfig) -> Json:
    return {
        "model_type": layer_type_of(config),
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.num_layers,
        "num_attention_heads": config.num_heads,
        "num_key_value_heads": config.num_kv_heads,
        "head_dim": config.head_dim,
        "num_aux_hidden_states": len(config.taps),  # without this, vLLM sizes an EAGLE-3 fc for three taps
        "hidden_act": "silu",
        "max_position_embeddings": config.max_positions,
        "rms_norm_eps": config.rms_norm_eps,
        "rope_parameters": rope_parameters_of(config.rope_theta, config.rope_scaling),
        "attention_bias": config.qkv_bias,
        "mlp_bias": config.mlp_bias,
        "tie_word_embeddings": False,
        "use_sliding_window": bool(config.sliding_layers),
        "sliding_window": config.sliding_window,
        "layer_types": [
            "sliding_attention" if config.slides(i) else "full_attention" for i in range(config.num_layers)
        ],
    }
