"""Rewrites a checkpoint in the native format, or a draft network in the speculators layout."""

import logging
from pathlib import Path

import jax

from jaxspec import checks
from jaxspec.config import SpeculativeConfig
from jaxspec.layers.vocabulary import EMBEDDING, LM_HEAD
from jaxspec.loading.checkpoint import Checkpoint, load_weights, open_checkpoint
from jaxspec.loading.draft_nets.export import export_speculators
from jaxspec.loading.drafter import open_drafter, open_usable_mtp_head
from jaxspec.loading.files.readers import read_json
from jaxspec.loading.native import store
from jaxspec.loading.native.checkpoint import save_native
from jaxspec.loading.placement import unquantized_lm_head
from jaxspec.models.base import Model
from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.specs.weights import Weights

logger = logging.getLogger("jaxspec")


def convert(
    model: str,
    output: Path,
    *,
    target: str | None,
    revision: str | None,
    dtype: str,
    layout: str,
    text_only: bool = False,
) -> None:
    checks.choice("--dtype", dtype, ("auto", "float32", "bfloat16"))
    checks.choice("--layout", layout, ("native", "speculators"))
    store.check_vacant(output)
    source: Checkpoint
    served = None if target is None else open_checkpoint(target, text_only=True)
    if served is None:
        source = open_checkpoint(model, revision, text_only=text_only)
    else:
        source = open_drafter(SpeculativeConfig(model=model, revision=revision), served.config)
    if dtype == "auto":  # choose a type that holds the stored values exactly
        dtype = "bfloat16" if _declares_bfloat16(_published_config(source)) else "float32"

    with jax.default_device(jax.devices("cpu")[0]):
        if layout == "native":
            _save_whole(output, source, dtype)
        elif served is not None and isinstance(source.config, DraftNetConfig):
            check_exportable(source.config, served.config)
            target_weights = load_weights(served, dtype)
            borrowed = {EMBEDDING: target_weights[EMBEDDING], LM_HEAD: unquantized_lm_head(target_weights)}
            weights = borrowed | load_weights(source, dtype)
            save_speculators(output, source.config, weights, served)
        else:
            raise ValueError("--layout speculators is for a head, and needs its --target")


def check_exportable(net: DraftNetConfig, target: Model) -> None:
    if target.num_layers in net.taps:
        raise ValueError(f"the speculators layout cannot name tap {target.num_layers}, the target's final state")
    if list(net.taps) != sorted(set(net.taps)):
        # This is not refused, because the speculators package and jaxspec read such an export correctly.
        logger.warning("vLLM will misread this export: it needs distinct, ascending taps, not %s", list(net.taps))


def save_speculators(folder: Path, net: DraftNetConfig, weights: Weights, target: Checkpoint) -> None:
    architecture = (_published_config(target).get("architectures") or [target.config.architecture])[0]
    with store.new_folder(folder) as staging:
        export_speculators(staging, net, weights, target_name=target.name, target_architecture=architecture)


def _save_whole(output: Path, source: Checkpoint, dtype: str) -> None:
    weights = load_weights(source, dtype)  # This comes first, since only downloaded files show whether there is a head.
    head = None if isinstance(source.config, DraftNetConfig) else open_usable_mtp_head(source)
    save_native(
        output,
        source.config,
        weights,
        end_token_ids=source.end_token_ids,
        tokenizer_folder=source.folder,
        mtp_head=None if head is None else (head.config, load_weights(head, dtype)),
    )


def _declares_bfloat16(raw: dict) -> bool:
    configs = [config for config in (raw, raw.get("text_config")) if isinstance(config, dict)]
    return "bfloat16" in [config.get(key) for config in configs for key in ("dtype", "torch_dtype")]


def _published_config(checkpoint: Checkpoint) -> dict:
    return read_json(path) if (path := checkpoint.folder / "config.json").exists() else {}
