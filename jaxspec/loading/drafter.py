"""Opens a drafter's checkpoint, of whatever kind it is, and checks that it fits the target."""

from dataclasses import replace
from pathlib import Path

from jaxspec import checks
from jaxspec.config import SpeculativeConfig
from jaxspec.loading.checkpoint import Checkpoint, open_model, read_config, refusing
from jaxspec.loading.head_config import parse_head_config
from jaxspec.loading.head_kind import HEAD_METHODS, detect_method, may_be_head
from jaxspec.loading.head_layout import has_one_midlayer, match_head_tensors, with_standard_names
from jaxspec.loading.hub import fetch_folder
from jaxspec.loading.native import is_native
from jaxspec.loading.weight_files import head_tensors
from jaxspec.models.config import ModelConfig
from jaxspec.models.head_config import HeadConfig

_TAPS = "eagle_aux_hidden_state_layer_ids"


def open_drafter(speculative: SpeculativeConfig, target: ModelConfig) -> Checkpoint:
    """The result's config is a `HeadConfig` for a head. A draft model's weights are not downloaded yet."""
    name = speculative.model
    assert name is not None
    folder = fetch_folder(name, speculative.revision)
    if not is_native(folder) and (head := _published_head(name, folder, speculative, target)):
        return Checkpoint(name, folder, head, frozenset())  # a head's end tokens are often another model's
    checkpoint = open_model(name, folder)
    with refusing(name):
        if isinstance(checkpoint.config, HeadConfig):
            return replace(checkpoint, config=_fitted(checkpoint.config, speculative, target))
        _check_method(speculative, "draft_model")
        if speculative.rope_theta is not None or _given_taps(speculative) is not None:
            raise ValueError(f"it is a draft model, and rope_theta and {_TAPS} apply only to heads")
    return checkpoint


def _published_head(name: str, folder: Path, speculative: SpeculativeConfig, target: ModelConfig) -> HeadConfig | None:
    raw = read_config(name, folder)
    asked = speculative.method if speculative.method in HEAD_METHODS else None
    if not may_be_head(raw) and asked != "eagle":  # the only kind whose config need not show it
        return None
    stored = head_tensors(name, folder)
    with refusing(name):
        tensors = with_standard_names(stored)
        method = detect_method(raw, tensors) or (None if tensors else asked)
        if method is None:
            return None
        if (folder / "mask_embedding.pt").exists():
            raise ValueError("heads that keep the mask token's embedding in mask_embedding.pt are not supported")
        if has_one_midlayer(stored):  # such a config is often a copy of the target's, with the target's depth
            raw = raw | {"num_hidden_layers": 1}
        head = _fitted(parse_head_config(raw, method, tensors, target, _given_taps(speculative)), speculative, target)
        if tensors:  # random weights need only the config
            match_head_tensors(head, tensors)
        return head


def _fitted(head: HeadConfig, speculative: SpeculativeConfig, target: ModelConfig) -> HeadConfig:
    """The head with the user's overrides."""
    # DeepSpec publishes its DFlash heads as DSpark heads without the Markov part.
    _check_method(speculative, head.method, *["dflash"] * (head.method == "dspark" and not head.markov_rank))
    if head.target_hidden_size != target.hidden_size:
        raise ValueError(f"it is for a target of hidden size {head.target_hidden_size}, not {target.hidden_size}")
    if head.vocab_size != target.vocab_size:
        raise ValueError(f"it is for a target with a vocabulary of {head.vocab_size}, not {target.vocab_size}")

    taps = _given_taps(speculative)
    if head.method == "eagle" or not head.has_fc:
        if taps is not None:
            raise ValueError(f"it reads only the target's final state, so {_TAPS} does not apply")
        if head.taps != (target.num_layers,) or head.hidden_size != target.hidden_size:
            raise ValueError("it reads the final state of a target of another depth or width")
    if taps is not None and len(taps) != len(head.taps):
        checks.refuse(_TAPS, f"{len(head.taps)} layers for this head", list(taps))
    head = replace(head, taps=taps or head.taps, rope_theta=float(speculative.rope_theta or head.rope_theta))
    if not all(0 <= tap <= target.num_layers for tap in head.taps):
        raise ValueError(f"it reads the layers {list(head.taps)}, but the target has {target.num_layers}; see {_TAPS}")
    return head


def _check_method(speculative: SpeculativeConfig, *methods: str) -> None:
    if speculative.method not in (None, *methods):
        raise ValueError(f"its method is {methods[0]!r}, not {speculative.method!r}; leave method out")


def _given_taps(speculative: SpeculativeConfig) -> tuple[int, ...] | None:
    taps = speculative.eagle_aux_hidden_state_layer_ids
    return None if taps is None else tuple(map(int, taps))
