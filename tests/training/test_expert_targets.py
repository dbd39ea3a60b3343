"""A target with experts gets a head without any."""

import pytest

from jaxspec.config import SpeculativeConfig
from jaxspec.loading.checkpoint import open_checkpoint
from jaxspec.loading.drafter import open_drafter
from tests.models.test_logits import FIXTURES


@pytest.mark.slow
def test_a_head_is_trained_and_exported(run):
    run.target = FIXTURES / "granitemoe"
    assert run("--depth", 2, "--export-speculators", run.folder / "exported") == 0
    target = open_checkpoint(run.target).config
    for folder in (run.output, run.folder / "exported"):
        head = open_drafter(SpeculativeConfig(model=str(folder)), target).config
        assert head.experts is None and head.intermediate_size == target.experts.active_width
