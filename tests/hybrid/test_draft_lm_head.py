"""With the kernels, an MTP head drafts from an FP8 copy of the target's LM head."""

import weakref

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxspec.bench.models import loop_of
from jaxspec.engine import build
from jaxspec.layers.vocabulary import LM_HEAD, LM_HEAD_SCALE, lm_head_arrays
from jaxspec_kernels.linear import FP8
from jaxspec_kernels.linear.reference import dequantize
from tests.engine.harness import text
from tests.hybrid.harness import MTP, Job, drafts_by_length, make_llm
from tests.tiny import write_hybrid

WHOLE_BLOCKS = {"vocab_size": 320, "hidden_size": 128}  # The FP8 kernel can take an LM head of this shape.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_hybrid(tmp_path_factory.mktemp("whole-blocks"), **WHOLE_BLOCKS)


@pytest.fixture
def with_kernels(monkeypatch):
    """Builds engines whose drafter runs the kernels in the interpreter. The target stays on XLA, which is quicker."""

    def make(model, depth=1, build_drafter=build.build_drafter, **options):
        with monkeypatch.context() as patch:
            patch.setattr(build, "build_drafter", lambda *given: build_drafter(*given[:-1], "interpret"))
            return make_llm(model, MTP, depth, dtype="bfloat16", **options)

    return make


def weights_of(llm):
    return loop_of(llm).runner.weights


def assert_same_weights(llm, fresh):
    jax.tree.map(np.testing.assert_array_equal, weights_of(llm), weights_of(fresh))


def assert_drafts_from_a_rounded_copy(llm):
    target, drafter = weights_of(llm)
    (original,) = lm_head_arrays(target).values()
    assert (original.dtype, drafter[LM_HEAD].dtype) == ("bfloat16", FP8)
    widened = dequantize(drafter[LM_HEAD], drafter[LM_HEAD_SCALE])
    np.testing.assert_allclose(widened, np.asarray(original, np.float32), rtol=1 / 16, atol=1e-4)


@pytest.mark.slow
def test_the_copy_changes_no_token_and_few_drafts(model, with_kernels):
    job, llm = Job(text(9), 10), with_kernels(model)
    assert_drafts_from_a_rounded_copy(llm)
    ours, drafts = drafts_by_length(llm, job)
    theirs, unrounded = drafts_by_length(make_llm(model, MTP, 1, dtype="bfloat16"), job)
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert ours.metrics.speculative_decoding.num_accepted_draft_tokens > 0
    assert len(drafts) >= 5 and sum(drafts[length] != unrounded.get(length) for length in drafts) <= 1


def test_no_copy_is_made_where_it_would_not_be_faster(model, tiny_hybrid, with_kernels):
    on_xla, already_fp8 = make_llm(model, MTP), with_kernels(model, quantization="fp8")
    for llm in (on_xla, already_fp8, with_kernels(tiny_hybrid)):
        assert weights_of(llm).drafter[LM_HEAD] is weights_of(llm).target[LM_HEAD]


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_update_refreshes_the_copy(tmp_path, with_kernels, is_tied):
    folder = write_hybrid(tmp_path, tie_word_embeddings=is_tied, **WHOLE_BLOCKS)
    llm, tensors = with_kernels(folder), load_file(folder / "model.safetensors")
    name = "model.embed_tokens.weight" if is_tied else "lm_head.weight"
    tensors[name] = tensors[name][::-1].copy()
    llm.update_weights({name: tensors[name]})
    assert_drafts_from_a_rounded_copy(llm)
    save_file(tensors, folder / "model.safetensors")
    assert_same_weights(llm, with_kernels(folder))


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_frees_the_copy_and_waking_makes_it_again(model, with_kernels, level):
    llm = with_kernels(model)
    before, copy = jax.tree.map(np.array, weights_of(llm)), weakref.ref(weights_of(llm).drafter[LM_HEAD])
    llm.sleep(level)
    assert copy() is None and all(array.is_deleted() for array in jax.tree.leaves(weights_of(llm)))
    llm.wake_up()
    if level == 2:
        llm.update_weights(load_file(model / "model.safetensors"))
    jax.tree.map(np.testing.assert_array_equal, weights_of(llm), before)


def test_an_update_of_the_mtp_head_equals_a_fresh_load(tmp_path, with_kernels):
    folder = write_hybrid(tmp_path, **WHOLE_BLOCKS)
    llm, tensors = with_kernels(folder), {name: -x for name, x in load_file(folder / "model.safetensors").items()}
    llm.update_weights(tensors)
    llm.update_weights(tensors, drafter=True)
    save_file(tensors, folder / "model.safetensors")
    assert_same_weights(llm, with_kernels(folder))
