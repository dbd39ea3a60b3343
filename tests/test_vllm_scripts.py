"""Idioms from vLLM's offline scripts."""

import jax
import numpy as np
import pytest

from jaxspec import LLM, Counter, Gauge, Histogram, SamplingParams, TokensPrompt, Vector
from jaxspec.config import EngineConfig
from tests.engine.harness import SIZES
from tests.tiny import EOS, TEMPLATE

pytestmark = pytest.mark.installed

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, enable_chunked_prefill=True, trust_remote_code=True, **SIZES)


def test_every_way_to_give_a_prompt_agrees(llm):
    tokenizer = llm.get_tokenizer()
    texts = tokenizer.apply_chat_template(conversation=[HELLO, HELLO], tokenize=False, add_generation_prompt=True)
    ids = tokenizer.encode(texts[0])
    outputs = llm.generate([*texts, ids, TokensPrompt(prompt_token_ids=ids)], GREEDY, lora_request=None)
    outputs += llm.chat(HELLO, GREEDY, chat_template_content_format="auto")
    assert [output.prompt_token_ids for output in outputs] == [ids] * 5
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 1
    assert tokenizer.batch_decode([ids]) == texts[:1]
    assert tokenizer.convert_tokens_to_ids("</s>") == EOS
    assert {type(metric) for metric in llm.get_metrics()} == {Counter, Vector, Gauge, Histogram}


def test_an_option_is_refused_unless_it_asks_for_the_default(llm, tiny_model):
    with pytest.raises(ValueError, match="enable_chunked_prefill"):
        LLM(tiny_model, enable_chunked_prefill=False)
    with pytest.raises(ValueError, match="prompt_token_ids"):
        llm.generate(prompt_token_ids=[[1]])


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_a_flat_list_of_ids_is_one_prompt(llm, container):
    ids = container([5, 6, 7])
    outputs = [*llm.generate(ids, GREEDY), *llm.generate([ids, ids], GREEDY), next(llm.stream(ids, GREEDY))]
    assert [output.prompt_token_ids for output in outputs] == [[5, 6, 7]] * 4


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
def test_a_boolean_turns_logprobs_on_or_off(field):
    assert [repr(getattr(SamplingParams(**{field: value}), field)) for value in (True, False)] == ["1", "None"]


def engine_config(**options):
    return EngineConfig.from_options(model="target", **options)


def drafter_config(**options):
    return engine_config(speculative_config={"model": "draft", **options})


def three_samples(**options):
    return SamplingParams(n=3, **options)


@pytest.mark.parametrize(
    ("make", "name", "off", "on"),
    [
        (engine_config, "tokenizer_mode", "auto", "slow"),
        (engine_config, "kv_cache_dtype", "auto", "fp8_e5m2"),
        (engine_config, "enable_lora", False, True),
        (engine_config, "pipeline_parallel_size", np.int64(1), 2),
        (engine_config, "cpu_offload_gb", 0.0, 0.5),
        (engine_config, "hf_overrides", {}, {"rope_theta": 5}),
        (engine_config, "mamba_cache_mode", "align", "all"),
        (engine_config, "mamba_ssm_cache_dtype", "float32", "bfloat16"),
        (engine_config, "max_model_len", -1, -2),
        (drafter_config, "parallel_drafting", False, True),
        (drafter_config, "quantization", None, "fp8"),
        (three_samples, "thinking_token_budget", None, 5),
        (three_samples, "logprob_token_ids", [], [1]),
        (three_samples, "best_of", 3, 4),
    ],
)
def test_an_unsupported_option_is_accepted_only_when_it_is_off(make, name, off, on):
    assert make(**{name: off}) == make(**{name: None}) == make()
    with pytest.raises(ValueError, match=name):
        make(**{name: on})


def test_options_that_cannot_change_a_result_are_accepted():
    assert drafter_config(max_model_len=128, enforce_eager=True) == drafter_config()
    assert engine_config(enforce_eager=True, disable_custom_all_reduce=True, mm_processor_cache_gb=0) == engine_config()


def test_the_options_of_a_call_or_a_prompt_are_accepted_only_when_they_are_off(llm):
    calls = {
        "priority": lambda value: llm.generate("a", GREEDY, priority=value),
        "tokenization_kwargs": lambda value: llm.chat(HELLO, GREEDY, tokenization_kwargs=value),
        "multi_modal_data": lambda value: llm.generate({"prompt": "a", "multi_modal_data": value}, GREEDY),
    }
    for name, call in calls.items():
        assert call(None)[0].finished
        with pytest.raises(ValueError, match=name):
            call([1])


def test_a_template_variable_may_share_its_name_with_an_argument(llm):
    variables = {"params": "a", "streams": "b", "tokenize": "c"}
    template = "{{ params }}{{ streams }}{{ tokenize }}{{ messages[0].content }}"
    assert llm.chat(HELLO, GREEDY, chat_template=template, chat_template_kwargs=variables)[0].prompt == "abcHello"


def test_the_logprobs_of_partial_characters_have_distinct_texts(llm):
    (output,) = llm.generate("é", SamplingParams(max_tokens=1, prompt_logprobs=0))
    token = output.prompt_token_ids[-1]
    assert output.prompt_logprobs[-1][token].decoded_token == r"\xa9"


@pytest.mark.filterwarnings("error::FutureWarning")
def test_jax_in_64_bit_mode_gives_the_same_tokens(llm, tiny_model, tiny_draft):
    params = SamplingParams(seed=1, top_p=0.9, repetition_penalty=1.2, logprobs=1)
    jax.config.update("jax_enable_x64", True)  # The context manager would not reach the engine's thread.
    try:
        speculative = {"model": tiny_draft, "num_speculative_tokens": 3}
        (wide,) = LLM(tiny_model, speculative_config=speculative, **SIZES).generate("abc", params)
    finally:
        jax.config.update("jax_enable_x64", False)
    assert wide.outputs[0].token_ids == llm.generate("abc", params)[0].outputs[0].token_ids


@pytest.mark.parametrize("dtype", ["half", "float16", np.float16])
def test_half_precision_runs_in_bfloat16_with_a_notice(dtype, caplog):
    assert engine_config(dtype=dtype) == engine_config(dtype="bfloat16")
    assert len(caplog.messages) == 1 and "runs in bfloat16" in caplog.text


def test_the_tokenizer_has_the_methods_that_scripts_use(llm):
    tokenizer = llm.get_tokenizer()
    assert tokenizer.tokenize("a é</s>") == ["a", "Ġ", "Ã", "©", "</s>"]
    assert tokenizer.convert_tokens_to_string(tokenizer.tokenize("a é</s>")) == "a é</s>"
    assert tokenizer.get_added_vocab() == dict(
        zip(tokenizer.all_special_tokens, tokenizer.all_special_ids, strict=True)
    )
    assert tokenizer.get_added_vocab()[tokenizer.special_tokens_map["eos_token"]] == EOS
    assert tokenizer.get_chat_template() == tokenizer.chat_template == TEMPLATE
    assert tokenizer.batch_decode([[EOS]], clean_up_tokenization_spaces=False) == ["</s>"]
    with pytest.raises(ValueError, match="clean_up_tokenization_spaces"):
        tokenizer.decode([EOS], clean_up_tokenization_spaces=True)
