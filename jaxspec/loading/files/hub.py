"""Finds a model's files: in a local folder, in the Hugging Face cache, or on the hub."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download, snapshot_download
from huggingface_hub.utils.tqdm import tqdm

from jaxspec import checks
from jaxspec.loading.files.readers import one_line

SMALL_FILES = [
    "config.json",
    "adapter_config.json",
    "mask_embedding.pt",
    "jaxspec.json",
    "generation_config.json",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
]
# Other programs often leave these out of the cache, and a model loads without them.
_OPTIONAL_FILES = ("adapter_config.json", "special_tokens_map.json", "added_tokens.json", "processor_config.json")

logger = logging.getLogger("jaxspec")


def fetch_folder(model: str | os.PathLike, revision: str | None = None) -> Path:
    """The folder with the model's configs and tokenizer. No weights are downloaded."""
    if not isinstance(model, str | os.PathLike) or not os.fspath(model):
        checks.refuse("model", "a Hugging Face id or a folder", model)
    if revision is not None:
        checks.text("revision", revision)
    name = checks.text("model", os.fspath(model))
    folder = _as_folder(name)
    if os.path.isdir(folder):  # noqa: PTH112  # Path.is_dir raises on an overlong name
        return folder
    if os.path.isfile(folder):  # noqa: PTH113
        raise ValueError(f"{name!r} is a file; pass a folder with config.json and safetensors weights (not GGUF)")
    if not isinstance(model, str) or name.startswith(("/", ".", "~")):
        raise ValueError(f"there is no folder {name!r}; check the path")
    with _explaining_failure(name, revision):
        return Path(_download_small_files(name, revision))


def fetch_tokenizer_folder(tokenizer: str | os.PathLike, model_revision: str | None) -> Path:
    """A separate tokenizer takes the model's revision, as in vLLM. Its repository need not have that revision,
    which is often a commit of the model's own, and then its default branch is used."""
    if model_revision is None:
        return fetch_folder(tokenizer)
    try:
        return fetch_folder(tokenizer, model_revision)
    except ValueError as error:
        folder = fetch_folder(tokenizer)
        logger.warning("using the tokenizer's default branch, not revision %r: %s", model_revision, error)
        return folder


def fetch_files(model: str, folder: Path, filenames: Iterable[str]) -> None:
    """Adds to the result of `fetch_folder` those of the files that the model has."""
    if folder == _as_folder(model):
        return
    commit = folder.name  # not the branch, which may have moved since
    for filename in filenames:
        with _explaining_failure(model, commit), suppress(errors.RemoteEntryNotFoundError):
            hf_hub_download(model, filename, revision=commit)


def fetch_subfolder(model: str, folder: Path, subfolder: str) -> None:
    if folder != _as_folder(model):
        with _explaining_failure(model, folder.name):
            snapshot_download(model, revision=folder.name, allow_patterns=[f"{subfolder}/*"])


def _as_folder(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111  # Path.expanduser raises on an unknown user


def _download_small_files(model: str, revision: str | None) -> str:
    try:
        return snapshot_download(model, revision=revision, allow_patterns=SMALL_FILES, tqdm_class=_NoProgressBar)
    except Exception:
        # The hub's client falls back on the cache for some failures only, and not for a pinned commit.
        with suppress(errors.LocalEntryNotFoundError):
            needed = [name for name in SMALL_FILES if name not in _OPTIONAL_FILES]
            cached = snapshot_download(model, revision=revision, allow_patterns=needed, local_files_only=True)
            if any(Path(cached, name).exists() for name in ("config.json", "jaxspec.json", "tokenizer.json")):
                return cached
        raise


@contextmanager
def _explaining_failure(model: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError as error:
        raise ValueError(f"{model!r} is neither a folder nor a Hugging Face id like 'owner/name'") from error
    except errors.GatedRepoError as error:
        raise ValueError(f"{model!r} is gated; ask for access on its hub page, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        raise ValueError(
            f"{model!r} is neither a folder nor a model on the Hugging Face hub; "
            "check the spelling, or run `hf auth login` if it is private"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ValueError(f"{model!r} has no revision {revision!r}; name a branch, a tag or a commit") from error
    except Exception as error:  # the client lets through the errors of its transports, which share no base class
        raise ValueError(
            f"{model!r} is neither a folder nor in the cache, and downloading it failed "
            f"({one_line(error.__cause__ or error)}); check the name, the network and HF_HUB_OFFLINE"
        ) from error


class _NoProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"disable": True})
