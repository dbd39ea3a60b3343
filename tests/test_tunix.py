"""`Rollout` under real Tunix. The reference is Tunix's own forward pass. `test_examples.py` runs GRPO with it."""

import dataclasses
import importlib
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from jaxspec.loading.checkpoint import load_weights, open_checkpoint
from tests.engine.harness import SIZES, loop_of
from tests.tiny import BOS, EOS, write_model, write_tokenizer

tunix = pytest.importorskip("tunix")
pytestmark = pytest.mark.tunix

PAD, PROMPTS = 258, ["abc", "abc", "a longer one"]
SAME_NAMES = "num_layers", "vocab_size", "num_heads", "num_kv_heads", "head_dim", "rope_theta"
MESH = jax.sharding.Mesh(np.array(jax.devices()[:1]).reshape(1, 1), ("fsdp", "tp"))
CONFIG = tunix.RolloutConfig(max_prompt_length=16, max_tokens_to_generate=12, seed=0, return_logprobs=True)


def load_actor(folder, family="llama3", **options):
    model, params = (importlib.import_module(f"tunix.models.{family}.{name}") for name in ("model", "params"))
    sizes = open_checkpoint(folder).config
    options |= {name: getattr(sizes, name) for name in SAME_NAMES}
    config = model.ModelConfig(embed_dim=32, hidden_dim=sizes.intermediate_size, norm_eps=1e-6, **options)
    return params.create_model_from_safe_tensors(str(folder), config, MESH, np.float32)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Tunix's Llama has this rope_theta, whatever its config says."""
    config = write_model(tmp_path_factory.mktemp("policy")) / "config.json"
    config.write_text(config.read_text().replace("{", '{"rope_theta": 1e6, ', 1))
    return config.parent


@pytest.fixture(scope="module")
def actors(tmp_path_factory):
    """Neither has the weights of the rollout's own folder."""

    def never_pad(tensors):  # A trained model does not predict its pad token either.
        tensors["model.embed_tokens"][:, 0], tensors["lm_head"][PAD] = 8, -30 * np.eye(32)[0]

    return [load_actor(write_model(tmp_path_factory.mktemp("actor"), noise=x, edit=never_pad)) for x in (0.5, 1)]


@pytest.fixture
def make_rollout(model, actors):
    from jaxspec.tunix import Rollout

    given = {"rollout_actor": actors[0], "tokenizer": None, "mesh": MESH, "rollout_config": CONFIG}
    return lambda **options: Rollout(**{"model": model, "pad_token_id": PAD} | given | SIZES | options)


def padded(rows):
    return np.array([np.pad(row, (0, CONFIG.max_tokens_to_generate - len(row)), constant_values=PAD) for row in rows])


def trainers_logprobs(actor, output, temperature):
    from tunix.rl.common import compute_per_token_logps

    tokens = output.left_padded_prompt_tokens, padded(output.tokens)
    scores = compute_per_token_logps(*nnx.split(actor), *tokens, pad_id=PAD, eos_id=EOS, temperature=temperature)
    return np.where(tokens[1] == PAD, 0, scores)


def assert_samples_from(actor, rollout):
    output = rollout.generate(PROMPTS, CONFIG)
    expected = trainers_logprobs(actor, output, CONFIG.temperature)
    for scores, theirs in zip(output.logprobs, expected, strict=True):
        np.testing.assert_allclose(scores, theirs[: len(scores)], atol=2e-4)
    scores = rollout.get_per_token_logps(output.left_padded_prompt_tokens, padded(output.tokens))
    np.testing.assert_allclose(scores, trainers_logprobs(actor, output, 1.0), atol=2e-4)


def test_logprobs_are_the_trainers_at_first_and_after_an_update(make_rollout, actors, tiny_heads):
    rollout = make_rollout(speculative_config={"model": tiny_heads["eagle3"], "num_speculative_tokens": 3})
    assert_samples_from(actors[0], rollout)
    rollout.release_for_training()
    with jax.transfer_guard("disallow_explicit"):  # Tunix does this on a CPU.
        rollout.update_params(nnx.state(actors[1], nnx.Param), (nnx.Param,))
    rollout.restore_after_training()
    assert_samples_from(actors[1], rollout)


@pytest.mark.parametrize(("family", "is_tied"), [("qwen2", False), ("qwen3", True)])
def test_other_families_of_tunix_give_back_the_published_weights(make_rollout, tmp_path, family, is_tied):
    folder = shutil.copytree(Path(__file__).parent / "models" / "fixtures" / family, tmp_path / family)
    write_tokenizer(folder)
    actor = load_actor(folder, family, use_tied_embedding=is_tied)
    rollout = make_rollout(model=folder, load_format="dummy", rollout_actor=actor, pad_token_id=0)
    weights = loop_of(rollout.llm).runner.weights.target
    jax.tree.map(np.testing.assert_array_equal, weights, load_weights(open_checkpoint(folder), "float32"))


@pytest.mark.parametrize("seed", [0, jax.random.key(0), jax.random.PRNGKey(0)], ids=["int", "key", "raw key"])
def test_every_sample_differs_and_a_seed_repeats_the_run(make_rollout, seed):
    def run():
        rollout, config = make_rollout(), dataclasses.replace(CONFIG, seed=seed)
        return [tuple(tokens) for _ in range(2) for tokens in rollout.generate(PROMPTS, config).tokens]

    assert len(set(run())) == 6 and run() == run()


def test_token_ids_are_padded_on_the_left_and_the_given_end_token_is_kept(make_rollout):
    config = dataclasses.replace(CONFIG, eos_tokens=list(range(128)))
    output = make_rollout().generate(None, config, prompt_token_ids=[np.array([BOS, 5])])
    assert output.left_padded_prompt_tokens.tolist() == [[PAD] * 14 + [BOS, 5]]
    assert (output.tokens[0] < 128).tolist() == [False] * (len(output.tokens[0]) - 1) + [True]


def test_the_pad_token_is_never_sampled(make_rollout):
    greedy = dataclasses.replace(CONFIG, temperature=0)
    likeliest = int(make_rollout().generate(["abc"], greedy).tokens[0][0])
    assert likeliest not in make_rollout(pad_token_id=likeliest).generate(["abc"], greedy).tokens[0]


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ({"pad_token_id": None}, {}, "pad_token_id must be set"),
        ({"pad_token_id": EOS}, {}, "pad_token_id must be set"),
        ({"pad_token_id": ord("a") - 33}, {}, "a prompt holds pad_token_id"),
        ({}, {"max_prompt_length": 4}, "max_prompt_length is 4"),
        ({}, {"max_tokens_to_generate": 33}, "max_tokens_to_generate"),
        ({}, {"beam_size": 2}, "beam_size"),
    ],
)
def test_what_would_train_on_wrong_data_is_refused(make_rollout, options, changes, cause):
    with pytest.raises(ValueError, match=cause):
        make_rollout(**options).generate(PROMPTS, dataclasses.replace(CONFIG, **changes))
