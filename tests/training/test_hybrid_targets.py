"""Heads are trained for a target with recurrent layers as for any other."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import LLM, SamplingParams
from jaxspec.config import SpeculativeConfig
from jaxspec.layers.vocabulary import LM_HEAD
from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from jaxspec.loading.drafter import open_drafter
from jaxspec.training.programs import tapped_states
from tests.models.test_logits import FIXTURES
from tests.tiny import write_hybrid_without_its_tower
from tests.training.test_train_drafter import held_out, weights_of


def test_the_targets_states_carry_over_from_segment_to_segment():
    """The text is longer than one segment. The row before it must leave no trace."""
    target = open_checkpoint(FIXTURES / "qwen3_5-text")
    weights = load_weights(target, jnp.float32)
    with np.load(target.folder / "expected.npz") as expected:
        tokens, logits = expected["tokens"], expected["logits"]
    assert len(tokens) > 64
    states = tapped_states(target.config, (), weights, jnp.stack([tokens[::-1], tokens]))[1]
    np.testing.assert_allclose(states @ weights.get(LM_HEAD, weights["embed.weight"]).T, logits, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["eagle3", "dflash"])
def test_the_engine_measures_what_was_predicted(run, method):
    run.target = write_hybrid_without_its_tower(run.folder / "hybrid", vocab_size=32, eos_token_id=None)
    assert run("--method", method, "--depth", 2, "--layers", 1, "--export-speculators", run.folder / "exported") == 0
    prediction, answers = held_out(run)["predictions"]["head"], held_out(run)["answers"]
    options = {"skip_tokenizer_init": True, "max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 64}
    speculative = {"model": run.output, "num_speculative_tokens": 2}
    with LLM(run.target, speculative_config=speculative, language_model_only=True, **options) as llm:
        prompts = [{"prompt_token_ids": answer["prompt_token_ids"]} for answer in answers]
        outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=20))
    assert [output.outputs[0].token_ids for output in outputs] == [answer["token_ids"] for answer in answers]
    measured = np.sum([output.metrics.speculative_decoding.acceptance_histogram for output in outputs], axis=0)
    assert measured.tolist() == prediction["acceptance_histogram"] and measured.all()

    exported = open_drafter(SpeculativeConfig(model=str(run.folder / "exported")), open_checkpoint(run.target).config)
    for name, weight in load_weights(exported, jnp.float32).items():
        np.testing.assert_array_equal(weight, weights_of(run.output)[name])
