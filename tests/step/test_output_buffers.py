"""A step's output buffers hold nothing else. The host would have to update the graph for each kernel that used them."""

import re

import jax
import pytest
from jax._src.config import enable_compilation_cache

from jaxspec import LLM
from jaxspec.bench.models import loop_of
from jaxspec.engine.device import programs
from jaxspec.engine.device.transfer import reserve_outputs
from tests.tiny import FAMILY


def values_per_output_buffer(folder):
    """How many values XLA put in each of a decoding step's new outputs."""
    speculative = {"model": FAMILY / "eagle3", "num_speculative_tokens": 3}
    jax.clear_caches()
    with LLM(FAMILY / "target", speculative_config=speculative, max_num_seqs=2, max_model_len=256) as llm:
        runner = loop_of(llm).runner
        shape = runner.decode_shape(2, 3, 100)
        runner.programs.trace(shape).lower().compile(runner.programs.options(shape) | {"xla_dump_to": str(folder)})
    (report,) = folder.glob("*decode*buffer-assignment.txt")
    allocations = re.findall(r"^allocation \d+: (.*)\n((?: value: .*\n)+)", report.read_text(), re.MULTILINE)
    outputs = [values for kind, values in allocations if "live-out" in kind and not re.search("parameter|shape", kind)]
    return [values.count("\n") for values in outputs]


@pytest.fixture(autouse=True)
def without_the_compile_cache():
    with enable_compilation_cache(False):
        yield
    jax.clear_caches()


@pytest.mark.gpu
def test_each_holds_only_its_zeros_and_its_result(tmp_path):
    assert values_per_output_buffer(tmp_path) == [2, 2]


@pytest.mark.gpu
def test_xla_uses_them_as_scratch_unless_they_are_reserved(tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "reserve_outputs", lambda plan, size: (plan, reserve_outputs((), size)[1]))
    assert max(values_per_output_buffer(tmp_path)) > 2
