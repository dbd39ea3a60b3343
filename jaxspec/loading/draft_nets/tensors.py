"""Matches the tensors of a published draft network with its weights, across the spellings that publishers use."""

import re

import numpy as np

from jaxspec.loading.files.readers import StoredTensor
from jaxspec.loading.tensors import Matched, Tensors, match_tensors
from jaxspec.models.draft_config import TOKEN_IDS, DraftNetConfig

# A reduced vocabulary: `d2t` holds each target id minus its draft id, and `t2d` is a mask of the target ids kept.
_VOCABULARY = ("d2t", "t2d")
_ONE_ROW_PER_DRAFT_TOKEN = {"lm_head.weight", "markov_head.markov_w2.weight"}


def with_standard_names(stored: Tensors) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for name, tensor in stored.items():
        standard = re.sub(r"^midlayer\.", "layers.0.", name.removeprefix("model."))
        standard = re.sub(r"^markov_w", "markov_head.markov_w", standard)
        if tensors.setdefault(standard, tensor) is not tensor:
            raise ValueError(f"the weights hold both {name!r} and {tensors[standard].name!r}")
    return tensors


def has_one_midlayer(stored: Tensors) -> bool:
    """Whether the only layer is `midlayer`. Its publishers' code then builds one layer whatever the config says."""
    modules = {name.removeprefix("model.").partition(".")[0] for name in stored}
    return "midlayer" in modules and "layers" not in modules


def match_draft_net_tensors(config: DraftNetConfig, tensors: Tensors) -> Matched:
    """Checks everything about the tensors except the values of the weights."""
    sources = dict(source for spec in config.weights() for source in spec.sources)
    if config.has_fc and "fc.weight" in tensors:
        found, expected = tensors["fc.weight"].shape, sources["fc.weight"]
        if found[1:] != expected[1:]:
            raise ValueError(
                f"its fc has shape {found}, but the target's states at {list(config.taps)} call for {expected}; "
                "check that it was trained for this target, or name its layers in eagle_aux_hidden_state_layer_ids"
            )
    weights = {name: tensor for name, tensor in tensors.items() if name not in _VOCABULARY}
    matched = match_tensors(config, weights)
    ids = _token_ids(config, tensors)
    if (np.diff(ids) < 0).any():
        # Sort by id, which changes no draft. Exports need that order, as does a full vocabulary, which has no id table.
        if not config.has_lm_head:
            raise ValueError("'d2t' reorders the vocabulary, but the weights lack 'lm_head.weight'")
        order = np.argsort(ids)
        ids = ids[order]
        for name in weights.keys() & _ONE_ROW_PER_DRAFT_TOKEN:
            weights[name] = _with_rows_in_order(weights[name], order)
        matched = match_tensors(config, weights)
    if config.draft_vocab_size is not None:
        matched[TOKEN_IDS] = [StoredTensor("d2t", "I32", ids.shape, lambda: ids)]
    return matched


def _with_rows_in_order(tensor: StoredTensor, order: np.ndarray) -> StoredTensor:
    return tensor._replace(read=lambda: tensor.read()[order])


def _token_ids(config: DraftNetConfig, tensors: Tensors) -> np.ndarray:
    """The target's id for each row of the network's LM head."""
    rows = ids = np.arange(config.draft_vocab_size or config.vocab_size)
    if offsets := tensors.get("d2t"):
        if offsets.dtype not in ("I32", "I64") or offsets.shape != ids.shape:
            raise ValueError(f"'d2t' must hold {len(ids)} integers, not {offsets.dtype} of shape {offsets.shape}")
        ids = rows + offsets.read()
    elif config.draft_vocab_size is not None:
        raise ValueError("the weights lack 'd2t', which draft_vocab_size calls for")
    if ids.min() < 0 or ids.max() >= config.vocab_size or len(np.unique(ids)) < len(ids):
        raise ValueError("'d2t' does not hold offsets to distinct ids in the target's vocabulary")
    if mask := tensors.get("t2d"):
        if mask.dtype != "BOOL" or mask.shape != (config.vocab_size,):
            raise ValueError(f"'t2d' is not a mask of the target's {config.vocab_size} tokens")
        kept = np.flatnonzero(mask.read())
        # Trainers start t2d as all false or all true, and d2t as zeros. Drafting needs only d2t to be filled in.
        if len(kept) in (0, config.vocab_size):
            if config.draft_vocab_size is not None and np.array_equal(ids, rows):
                raise ValueError("'d2t' and 't2d' were never filled in, so the draft vocabulary is unknown")
        elif not np.array_equal(kept, np.sort(ids)):
            raise ValueError("'t2d' is not a mask of the target's tokens that 'd2t' keeps")
    return ids.astype(np.int32)
