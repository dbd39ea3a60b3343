import pytest

from jaxspec import LLM
from tests.replies.model import write_replying_model
from tests.server.harness import SIZES, serving


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_replying_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def llm(model):
    """It drafts for itself, so every step gives five tokens, and markers fall inside a step's text."""
    with LLM(model, speculative_config={"model": model, "num_speculative_tokens": 4}, **SIZES) as llm:
        yield llm


@pytest.fixture(scope="module")
def served(llm):
    with serving(llm) as served:
        yield served
