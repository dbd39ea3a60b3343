"""A seed gives the float32 text that it gave in release 0.1.0, with every drafter."""

import pytest

from tests.compat.cases import RECORDED, TINY, generate_logprobs, generate_samples, open_engine, recorded

pytestmark = pytest.mark.installed

RELEASED = recorded("outputs")


def counter(llm, name):
    return next(metric.value for metric in llm.get_metrics() if metric.name == name)


@pytest.mark.parametrize(
    ("name", "model"), [("tiny", TINY / "target"), ("stored", RECORDED / "model")], ids=["tiny", "stored"]
)
def test_plain_decoding(name, model):
    with open_engine(model) as llm:
        assert generate_samples(llm) == RELEASED[name]
        assert generate_logprobs(llm) == pytest.approx(RELEASED[f"{name}_logprobs"], abs=1e-3)


@pytest.mark.parametrize("drafter", ["ngram", "draft", "eagle3", "dflash"])
def test_trained_drafters(drafter):
    with open_engine(TINY / "target", drafter if drafter == "ngram" else TINY / drafter) as llm:
        assert generate_samples(llm) == RELEASED["tiny"]
        assert counter(llm, "vllm:spec_decode_num_accepted_tokens") > 0


@pytest.mark.parametrize("head", ["eagle", "eagle3", "dspark"])
def test_heads_stored_in_version_1(head):
    with open_engine(RECORDED / "model", RECORDED / head) as llm:
        assert generate_samples(llm) == RELEASED["stored"]
        assert counter(llm, "vllm:spec_decode_num_draft_tokens") > 0


def test_standard_rejection_sampling():
    with open_engine(TINY / "target", TINY / "draft", rejection_sample_method="standard") as llm:
        assert generate_samples(llm) == RELEASED["tiny_standard"]
