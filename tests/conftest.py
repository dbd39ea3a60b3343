import functools
import gc
import importlib.util
import os
from pathlib import Path

import jaxtyping
import pytest

# Shape annotations are checked whenever a test traces device code.
if importlib.util.find_spec("beartype"):
    device_code = [f"jaxspec.{name}" for name in ("specs", "layers", "models", "sampling", "drafters", "step")]
    jaxtyping.install_import_hook([*device_code, "jaxspec_kernels"], "beartype.beartype")

# Tests and their subprocesses share compiled programs, away from the user's own cache.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".pytest_cache" / "programs"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow; run with --slow")
    import jax

    # On tiny models, compiling is all that a test costs.
    runs_in_earnest = item.get_closest_marker("hub") or item.get_closest_marker("gpu")
    jax.config.update("jax_disable_most_optimizations", not runs_in_earnest)
    if item.get_closest_marker("gpu"):
        from jaxspec_kernels.support import why_unsupported

        if reason := why_unsupported(jax.devices()[0], "bfloat16"):
            pytest.skip(f"the GPU kernels cannot run: {reason}")


def share_traced_programs():
    """Each engine normally traces its programs anew, so that closing it frees them. Tests build hundreds of engines."""
    from jaxspec.engine.device import programs

    programs.jit_steps = functools.cache(programs.jit_steps)


def pytest_sessionstart():
    share_traced_programs()


@pytest.fixture(autouse=True)
def limit_shared_programs():
    """A compiled program takes hundreds of memory mappings, and XLA crashes once Linux's 65,530 are used up."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > 35_000:
        import jax

        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny-model"))


@pytest.fixture(scope="session")
def tiny_draft(tmp_path_factory):
    """The tiny model with noise on its weights, so that it guesses right about half the time."""
    from tests.tiny import write_model

    return write_model(tmp_path_factory.mktemp("tiny-draft"), noise=0.15)


@pytest.fixture(scope="session")
def tiny_hybrid(tmp_path_factory):
    from tests.tiny import write_hybrid

    return write_hybrid(tmp_path_factory.mktemp("tiny-hybrid"))


@pytest.fixture(scope="session")
def tiny_vision_hybrid(tmp_path_factory):
    from tests.tiny import write_vision_hybrid

    return write_vision_hybrid(tmp_path_factory.mktemp("tiny-vision-hybrid"))


@pytest.fixture(scope="session")
def tiny_heads(tiny_model, tmp_path_factory):
    """A folder for each kind of head. The two kinds that `train-drafter` cannot make have random weights."""
    from jaxspec.loading.checkpoint import open_checkpoint
    from jaxspec.loading.native.checkpoint import save_native
    from jaxspec.models.draft_config import DraftNetConfig
    from jaxspec.specs.weights import shapes_of
    from tests.drafters.layouts import random_tensors
    from tests.tiny import HEADS

    target, folder = open_checkpoint(str(tiny_model)).config, tmp_path_factory.mktemp("tiny-heads")
    untrained = {
        "eagle": {"taps": (2,), "fc_bias": True},
        "dspark": {"taps": (0, 1), "block_size": 7, "sample_from_anchor": True, "markov_rank": 4},
    }
    for method, options in untrained.items():
        config = DraftNetConfig(**vars(target), method=method, target_hidden_size=target.hidden_size, **options)
        save_native(folder / method, config, random_tensors(shapes_of(config.weights())))
    return {name: folder / name for name in untrained} | {name: HEADS / name for name in ("eagle3", "dflash")}
