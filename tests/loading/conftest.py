import json
import shutil
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import pytest

from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.placement import Placement

FIXTURES = Path(__file__).parent.parent / "models" / "fixtures"


@pytest.fixture
def copy_model(tmp_path):
    """Makes a copy of a tiny checkpoint that the test may damage."""

    def copy(name, **config_changes):
        folder = shutil.copytree(FIXTURES / name, tmp_path / name, dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | config_changes))
        return folder

    return copy


def peak_host_bytes(folder):
    """The most memory that loading takes on the host, apart from the weights that it has placed."""
    checkpoint = open_checkpoint(folder)

    class Discarding(Placement):
        def place(self, spec, weight, scales=None):
            return {}

    tracemalloc.start()
    load_weights(checkpoint, jnp.float32, Discarding())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak
