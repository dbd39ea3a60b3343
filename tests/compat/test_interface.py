"""Everything public in release 0.1.0 is still there, in the same place and with the same default. More may be added."""

import pytest

import jaxspec
from jaxspec import LLM, SamplingParams
from tests.compat import interface
from tests.compat.cases import ENGINE, RECORDED, recorded

pytestmark = pytest.mark.installed

RELEASED = recorded("interface")

# `LLM` takes these as `**options`, so its signature does not show them.
ENGINE_OPTIONS = {
    "tokenizer": None,
    "skip_tokenizer_init": False,
    "revision": None,
    "load_format": "auto",
    "kernels": "auto",
    "block_size": 64,
    "num_gpu_blocks_override": None,
    "gpu_memory_utilization": 0.9,
    "enable_prefix_caching": True,
    "enable_chunked_prefill": True,
    "async_scheduling": True,
    "tensor_parallel_size": 1,
    "quantization": None,
    "batch_invariant": False,
    "swap_space": 0,
    "trust_remote_code": True,
    "enforce_eager": True,
    "disable_log_stats": True,
}
SPECULATIVE_OPTIONS = {
    "method": "ngram",
    "model": None,
    "revision": None,
    "num_speculative_tokens": 0,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 4,
    "rejection_sample_method": "coupled",
    "draft_sample_method": None,
    "synthetic_acceptance_length": None,
    "synthetic_acceptance_rates": None,
    "disable_padded_drafter_batch": False,
    "draft_tensor_parallel_size": 1,
    "rope_theta": None,
    "eagle_aux_hidden_state_layer_ids": None,
}


@pytest.fixture(scope="module")
def llm():
    with LLM(RECORDED / "model", speculative_config=SPECULATIVE_OPTIONS, **ENGINE, **ENGINE_OPTIONS) as llm:
        yield llm


def assert_old_calls_work(owner, released, present):
    """Each argument maps a parameter's name to its description."""
    for name, before in released.items():
        assert name in present, f"{owner} lost {name}"
        assert before.items() <= present[name].items(), f"{name} of {owner} changed"
    for name in present.keys() - released.keys():
        assert "default" in present[name], f"{owner} now requires {name}"


def assert_class_is_kept(name, released, cls):
    present = interface.describe_class(cls)
    for member, parameters in released.items():
        assert member in present, f"{name} lost {member}"
        assert (parameters is None) == (present[member] is None), f"{name}.{member} changed between method and value"
        if parameters is not None:
            assert_old_calls_work(f"{name}.{member}", parameters, present[member])


def test_exported_names_are_kept():
    assert set(RELEASED["names"]) <= set(jaxspec.__all__)


def test_classes_keep_their_members_and_signatures(llm):
    classes = interface.public_classes(llm)
    for name, released in RELEASED["classes"].items():
        assert_class_is_kept(name, released, classes[name])


@pytest.mark.ray
def test_the_ray_predictor_keeps_its_signature():
    predictor = pytest.importorskip("jaxspec.batch.ray").Predictor
    assert_class_is_kept("Predictor", RELEASED["Predictor"], predictor)


def test_metrics_keep_their_names(llm):
    assert set(RELEASED["metrics"]) <= {metric.name for metric in llm.get_metrics()}


def test_the_tokenizer_keeps_its_attributes(llm):
    tokenizer = llm.get_tokenizer()
    assert (tokenizer.bos_token, tokenizer.bos_token_id) == (None, None)
    assert (tokenizer.eos_token, tokenizer.eos_token_id) == ("</s>", 256)


def test_chat_keeps_the_keywords_that_its_signature_does_not_show(llm):
    options = {"add_generation_prompt": True, "continue_final_message": False, "tools": None, "lora_request": None}
    (output,) = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1), **options)
    assert output.prompt == "user: Hi\nassistant:"


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands_keep_their_flags(command):
    released, present = RELEASED["commands"][command], interface.describe_commands()[command]
    if command == "jaxspec batch":
        # This default may depend on the kind of row. The stored batch job checks that a plain row still gets 256.
        released = released | {"--max-tokens": {"takes_value": True}}
        assert "default" in present["--max-tokens"]
    assert_old_calls_work(command, released, present)
