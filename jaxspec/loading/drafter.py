"""Opens a drafter's checkpoint, of whatever kind it is, and checks that it fits the target."""

import logging
from dataclasses import replace
from pathlib import Path

from jaxspec import checks
from jaxspec.config import SpeculativeConfig
from jaxspec.loading.checkpoint import Checkpoint, naming_in_errors, open_checkpoint, open_folder, read_config
from jaxspec.loading.draft_nets.config import parse_draft_net_config
from jaxspec.loading.draft_nets.kind import DRAFT_NET_METHODS, detect_method, may_be_draft_net, method_in_config
from jaxspec.loading.draft_nets.tensors import has_one_midlayer, match_draft_net_tensors, with_standard_names
from jaxspec.loading.files.hub import fetch_files, fetch_folder, fetch_subfolder
from jaxspec.loading.files.weight_files import SINGLE_FILE, draft_net_tensors, listed_tensor_names
from jaxspec.loading.native.checkpoint import MTP_FOLDER, is_native
from jaxspec.models.assistant import AssistantConfig, parse_assistant
from jaxspec.models.base import Model
from jaxspec.models.draft_config import DraftNetConfig
from jaxspec.specs.caches import has_slot_state

logger = logging.getLogger("jaxspec")

_TAPS = "eagle_aux_hidden_state_layer_ids"


def open_drafter_of(target: Checkpoint[Model], speculative: SpeculativeConfig | None) -> Checkpoint | None:
    """The checkpoint that drafts for an engine, if one does."""
    if speculative is None or speculative.method == "ngram":
        return None
    if speculative.method == "auto":
        return _open_learned_drafter(target, speculative)
    if speculative.method != "mtp" or _names_assistant(speculative):
        return open_drafter(speculative, target.config)
    holder = target if speculative.model is None else open_checkpoint(speculative.model, speculative.revision)
    with naming_in_errors(holder.name):
        if (head := open_mtp_head(holder)) is None:
            raise ValueError("method 'mtp' needs an MTP head, and this checkpoint has none; use another drafter")
    return _fitted(holder.name, head, speculative, target.config)


def _names_assistant(speculative: SpeculativeConfig) -> bool:
    """As in vLLM, an assistant's method is "mtp", although it has a checkpoint of its own."""
    if (name := speculative.model) is None:
        return False
    folder = fetch_folder(name, speculative.revision)
    if is_native(folder):
        return isinstance(open_folder(name, folder).config, AssistantConfig)
    return method_in_config(read_config(name, folder)) == "assistant"


def _open_learned_drafter(target: Checkpoint[Model], speculative: SpeculativeConfig) -> Checkpoint | None:
    """What `auto` combines with lookups. A model that cannot draft itself may still lend its MTP head."""
    options = speculative.of_learned
    if speculative.model is not None:
        named = open_drafter(options, target.config)
        head = open_usable_mtp_head(named) if has_slot_state(named.config.caches()) else None
        return named if head is None else _fitted(named.name, head, options, target.config)
    if (head := open_usable_mtp_head(target)) is not None:
        return _fitted(target.name, head, options, target.config)
    for name in ("num_learned_tokens", "rope_theta", _TAPS):
        if getattr(speculative, name) is not None:
            raise ValueError(f"{name} needs a head or a draft model, and {target.name!r} has no usable MTP head")
    return None


def open_usable_mtp_head(model: Checkpoint[Model]) -> Checkpoint[DraftNetConfig] | None:
    """For a caller that can do without the head, so an unsupported one causes only a warning."""
    try:
        if model.config.mtp_head() is None:
            return None
    except ValueError as error:
        logger.warning("the MTP head of %r is not used: %s", model.name, error)
        return None
    if not is_native(model.folder) and listed_tensor_names(model.folder) is None:
        fetch_files(model.name, model.folder, [SINGLE_FILE])  # Only the file itself can tell whether it has the head.
    return open_mtp_head(model)


def open_mtp_head(model: Checkpoint[Model]) -> Checkpoint[DraftNetConfig] | None:
    """Many fine-tuned models have lost their head's tensors, although their config still counts its layers."""
    if (head := model.config.mtp_head()) is None:
        return None
    if is_native(model.folder):
        fetch_subfolder(model.name, model.folder, MTP_FOLDER)
        folder = model.folder / MTP_FOLDER
        return open_folder(str(folder), folder) if is_native(folder) else None
    names = listed_tensor_names(model.folder)
    if names is not None and all(head.ignores_tensor(head.standard_name(name)) for name in names):
        return None
    return Checkpoint(model.name, model.folder, head, frozenset(), model.quantization)


def open_drafter(speculative: SpeculativeConfig, target: Model) -> Checkpoint:
    """Opens a draft network or a draft model. A draft model's weights are not downloaded yet."""
    name = speculative.model
    assert name is not None
    folder = fetch_folder(name, speculative.revision)
    if not is_native(folder) and (net := _published_draft_net(name, folder, speculative, target)):
        return Checkpoint(name, folder, net, frozenset())  # its config often lists another model's end tokens
    checkpoint = open_folder(name, folder)
    if isinstance(checkpoint.config, DraftNetConfig):
        return _fitted(name, checkpoint, speculative, target)
    with naming_in_errors(name):
        _check_method(speculative, "draft_model")
        if speculative.rope_theta is not None or _given_taps(speculative) is not None:
            raise ValueError(f"it is a draft model, and rope_theta and {_TAPS} apply only to heads")
    return checkpoint


def _published_draft_net(
    name: str, folder: Path, speculative: SpeculativeConfig, target: Model
) -> DraftNetConfig | None:
    raw = read_config(name, folder)
    if method_in_config(raw) == "assistant":
        with naming_in_errors(name):
            return _fit_to_target(parse_assistant(raw, target), speculative, target)
    asked = speculative.method if speculative.method in DRAFT_NET_METHODS else None
    if not may_be_draft_net(raw) and asked != "eagle":  # only EAGLE's config can look like a model's
        return None
    stored = draft_net_tensors(name, folder)
    with naming_in_errors(name):
        tensors = with_standard_names(stored)
        method = detect_method(raw, tensors) or (None if tensors else asked)
        if method is None:
            return None
        if (folder / "mask_embedding.pt").exists():
            raise ValueError("heads that keep the mask token's embedding in mask_embedding.pt are not supported")
        if has_one_midlayer(stored):  # such a config often copies the target's number of layers
            raw = raw | {"num_hidden_layers": 1}
        net = _fit_to_target(
            parse_draft_net_config(raw, method, tensors, target, _given_taps(speculative)), speculative, target
        )
        if tensors:  # random weights need only the config
            match_draft_net_tensors(net, tensors)
        return net


def _fitted(name: str, head: Checkpoint[DraftNetConfig], speculative: SpeculativeConfig, target: Model) -> Checkpoint:
    with naming_in_errors(name):
        return replace(head, config=_fit_to_target(head.config, speculative, target))


def _fit_to_target(net: DraftNetConfig, speculative: SpeculativeConfig, target: Model) -> DraftNetConfig:
    """Applies the user's overrides, and refuses a network that was made for another target."""
    # DeepSpec publishes its DFlash networks as DSpark networks without the Markov part.
    method = "mtp" if isinstance(net, AssistantConfig) else net.method
    _check_method(speculative, method, *["dflash"] * (net.method == "dspark" and not net.markov_rank))
    if net.target_hidden_size != target.hidden_size:
        raise ValueError(f"it is for a target of hidden size {net.target_hidden_size}, not {target.hidden_size}")
    if net.vocab_size != target.vocab_size:
        raise ValueError(f"it is for a target with a vocabulary of {net.vocab_size}, not {target.vocab_size}")

    taps = _given_taps(speculative)
    if isinstance(net, AssistantConfig):
        if taps is not None or speculative.rope_theta is not None:
            raise ValueError(f"it reads the target's caches and final state, so rope_theta and {_TAPS} do not apply")
        net.borrowed_caches(target)
        return replace(net, taps=(target.num_layers,))
    if net.method in ("eagle", "mtp") or not net.has_fc:
        if taps is not None:
            raise ValueError(f"it reads only the target's final state, so {_TAPS} does not apply")
        if net.taps != (target.num_layers,) or net.hidden_size != target.hidden_size:
            raise ValueError("it reads the final state of a target with another layer count or hidden size")
    if taps is not None and len(taps) != len(net.taps):
        checks.refuse(_TAPS, f"{len(net.taps)} layers for this head", list(taps))
    net = replace(net, taps=taps or net.taps, rope_theta=float(speculative.rope_theta or net.rope_theta))
    if not all(0 <= tap <= target.num_layers for tap in net.taps):
        raise ValueError(f"it reads the layers {list(net.taps)}, but the target has {target.num_layers}; see {_TAPS}")
    return net


def _check_method(speculative: SpeculativeConfig, *methods: str) -> None:
    if speculative.method not in (None, *methods):
        raise ValueError(f"its method is {methods[0]!r}, not {speculative.method!r}; leave method out")


def _given_taps(speculative: SpeculativeConfig) -> tuple[int, ...] | None:
    taps = speculative.eagle_aux_hidden_state_layer_ids
    return None if taps is None else tuple(map(int, taps))
