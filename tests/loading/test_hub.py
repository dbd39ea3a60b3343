import json
import shutil
from fnmatch import fnmatch
from pathlib import Path
from unittest.mock import MagicMock

import jax.numpy as jnp
import pytest
from huggingface_hub import constants, errors

from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.convert import convert
from jaxspec.loading.drafter import open_mtp_head
from jaxspec.loading.files import hub
from jaxspec.loading.native.checkpoint import save_native
from jaxspec.specs.weights import shapes_of
from tests.drafters.harness import open_head
from tests.drafters.layouts import write_head
from tests.tiny import write_hybrid

pytestmark = pytest.mark.installed

MODEL, COMMIT = "owner/tiny", "0123456789" * 4


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache, and no network. Gives the folder that the model would be cached in."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path / "cache" / "models--owner--tiny"


@pytest.fixture
def publish(cache, monkeypatch):
    """Serves a folder in the hub's place. Gives the folder that downloads land in."""
    snapshot = cache / "snapshots" / COMMIT

    def publish(remote):
        def snapshot_download(model, *, allow_patterns, **_):
            for name in (path.relative_to(remote) for path in remote.rglob("*") if path.is_file()):
                if any(fnmatch(name, pattern) for pattern in allow_patterns):
                    (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(remote / name, snapshot / name)
            return str(snapshot)

        def hf_hub_download(model, filename, *, revision):
            assert revision == COMMIT
            if not (remote / filename).exists():
                raise errors.RemoteEntryNotFoundError("404", response=MagicMock())
            shutil.copy(remote / filename, snapshot)

        monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
        monkeypatch.setattr(hub, "hf_hub_download", hf_hub_download)
        return snapshot

    return publish


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_only_the_needed_files_are_downloaded_and_weights_last(copy_model, publish):
    remote = copy_model("llama3-sharded")
    needed = names_in(remote) - {"expected.npz"}
    for extra in ("consolidated.safetensors", "pytorch_model.bin", "modeling_llama.py"):
        (remote / extra).touch()
    snapshot = publish(remote)
    checkpoint = open_checkpoint(MODEL)
    assert names_in(snapshot) == {"config.json", "model.safetensors.index.json"}
    load_weights(checkpoint, jnp.float32)
    assert names_in(snapshot) == needed


def test_a_draft_model_is_recognised_without_its_weights(copy_model, publish):
    snapshot = publish(copy_model("llama2"))
    open_head(MODEL)
    assert names_in(snapshot) == {"config.json"}


@pytest.mark.parametrize("has_safetensors", [False, True])
def test_a_heads_pickle_is_downloaded_only_if_there_is_nothing_else(tmp_path, publish, has_safetensors):
    remote = write_head(tmp_path / "remote", "yuhuili-eagle")
    snapshot = publish(write_head(remote, "older-eagle") if has_safetensors else remote)
    assert "fc.weight" in load_weights(open_head(MODEL), jnp.float32)
    assert names_in(snapshot) == {"config.json", "model.safetensors" if has_safetensors else "pytorch_model.bin"}


def test_a_native_model_is_downloaded_with_its_weights_last(copy_model, publish, tmp_path):
    model = open_checkpoint(copy_model("llama2"))
    save_native(tmp_path / "remote", model.config, load_weights(model, jnp.float32))
    snapshot = publish(tmp_path / "remote")
    checkpoint = open_checkpoint(MODEL)
    assert names_in(snapshot) == {"jaxspec.json"}
    assert load_weights(checkpoint, jnp.float32).keys() == shapes_of(model.config.weights()).keys()


@pytest.mark.parametrize("has_head", [False, True])
def test_an_mtp_head_is_found_on_the_hub_before_and_after_convert(publish, tmp_path, has_head):
    snapshot = publish(write_hybrid(tmp_path / "remote", has_head=has_head))
    convert(MODEL, tmp_path / "native", target=None, revision=None, dtype="auto", layout="native")
    shutil.rmtree(snapshot)
    publish(tmp_path / "native")
    head = open_mtp_head(open_checkpoint(MODEL))
    assert "fc.weight" in load_weights(head, jnp.float32) if has_head else head is None


def test_a_hub_model_without_safetensors_is_refused(copy_model, publish):
    remote = copy_model("llama2")
    (remote / "model.safetensors").rename(remote / "pytorch_model.bin")
    publish(remote)
    with pytest.raises(ValueError, match="pickle"):
        load_weights(open_checkpoint(MODEL), jnp.float32)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_cached_model_loads_offline(copy_model, cache, revision):
    shutil.copytree(copy_model("llama3-sharded"), cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text(COMMIT)
    checkpoint = open_checkpoint(MODEL, revision)
    assert load_weights(checkpoint, jnp.float32).keys() == shapes_of(checkpoint.config.weights()).keys()


def add_to_cache(cache, branch, commit, names, not_downloaded=()):
    """Caches empty files, with the listing of the repository that the hub's client keeps beside them."""
    listing = {name: {"size": 1, "blob_id": commit} for name in [*names, *not_downloaded]}
    files = {f"refs/{branch}": commit, f"trees/{commit}.json": json.dumps({"format_version": 1, "files": listing})}
    for name, content in (files | {f"snapshots/{commit}/{name}": "" for name in names}).items():
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text(content)


@pytest.mark.parametrize("cached", ["config.json", "tokenizer.json"])
def test_an_offline_cache_may_lack_the_special_tokens_map(cache, cached):
    add_to_cache(cache, "main", COMMIT, [cached], not_downloaded=["special_tokens_map.json"])
    assert hub.fetch_folder(MODEL).name == COMMIT


def test_a_separate_tokenizer_takes_the_models_revision_if_it_has_it(cache, caplog):
    add_to_cache(cache, "main", COMMIT, ["tokenizer.json"])
    add_to_cache(cache, "v2", "a" * 40, ["tokenizer.json"])
    assert hub.fetch_tokenizer_folder(MODEL, "v2").name == "a" * 40
    assert hub.fetch_tokenizer_folder(MODEL, None).name == COMMIT
    assert "default branch" not in caplog.text
    assert hub.fetch_tokenizer_folder(MODEL, "v3").name == COMMIT
    assert "default branch, not revision 'v3'" in caplog.text


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (MODEL, "nor in the cache.*network"),
        ("too/many/slashes", "neither a folder nor a Hugging Face id"),
        ("x" * 5000, "neither a folder nor a Hugging Face id"),
        ("./missing", "no folder"),
        (Path("missing"), "no folder"),
        (__file__, "is a file"),
        ("", "model must be"),
        (None, "model must be"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_model_that_is_not_there_is_explained(cache, model, message):
    with pytest.raises(ValueError, match=message):
        hub.fetch_folder(model)


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (errors.GatedRepoError, "gated.*hf auth login"),
        (errors.RepositoryNotFoundError, "check the spelling"),
        (errors.RevisionNotFoundError, "no revision 'v2'"),
        (errors.HfHubHTTPError, "downloading it failed"),
    ],
)
def test_the_hubs_refusals_are_explained_in_one_line(monkeypatch, failure, advice):
    failures = [failure("two\nlines", response=MagicMock()), errors.LocalEntryNotFoundError("not cached")]
    monkeypatch.setattr(hub, "snapshot_download", MagicMock(side_effect=failures))
    with pytest.raises(ValueError, match=advice) as caught:
        hub.fetch_folder(MODEL, "v2")
    assert "\n" not in str(caught.value)
