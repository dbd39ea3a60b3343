"""LangChain and lm-eval against the server. `.ci/full` installs them."""

import json
from pathlib import Path

import pytest

from jaxspec import LLM
from tests.replies.model import CALL
from tests.server.harness import NAME, serving
from tests.server.test_openai_sdk import Weather, without_whitespace

pytestmark = pytest.mark.clients

QUESTIONS = Path(__file__).parents[1] / "data" / "smollm2-135m-choices.jsonl"


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output_whole_and_streamed(served, method):
    bias = {CALL: 9} | without_whitespace(served)
    chat = pytest.importorskip("langchain_openai").ChatOpenAI(
        model=NAME, base_url=f"{served.url}/v1", api_key="none", max_retries=0, seed=0, logit_bias=bias, max_tokens=200
    )
    extractor = chat.with_structured_output(Weather, method=method)
    weather = extractor.invoke("Hi")
    assert isinstance(weather, Weather) and list(extractor.stream("Hi"))[-1] == weather


@pytest.mark.hub
def test_lm_eval_gives_the_log_likelihoods_of_transformers():
    lm_eval = pytest.importorskip("lm_eval")
    records = [json.loads(line) for line in QUESTIONS.read_bytes().splitlines()]

    def load_questions(**others):
        return {"test": pytest.importorskip("datasets").Dataset.from_list(records)}

    task = {"task": "questions", "custom_dataset": load_questions, "test_split": "test"}
    task |= {
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
    }
    sizes = {"max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 32}
    with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", **sizes) as llm, serving(llm) as served:
        options = {"model": NAME, "base_url": f"{served.url}/v1/completions"}
        results = lm_eval.simple_evaluate("local-completions", options, tasks=[task], batch_size=4)
    for record, sample in zip(records, results["samples"]["questions"], strict=True):
        scores, is_greedy = map(list, zip(*sample["filtered_resps"], strict=True))
        assert scores == pytest.approx(record["loglikelihoods"], abs=2e-3) and is_greedy == record["is_greedy"]
