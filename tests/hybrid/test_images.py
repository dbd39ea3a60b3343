"""Images under everything that the engine does: chunks, batches, hits, preemption and drafts."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxspec import SamplingParams
from jaxspec.bench.models import loop_of
from tests.engine.harness import generate, metrics_of, text
from tests.hybrid.harness import (
    MTP,
    Job,
    acceptance_histogram,
    assert_same,
    drafts_by_length,
    logprobs_of,
    make_llm,
    plain_decoder,
    with_pages,
)
from tests.images.pictures import encoded, picture
from tests.tiny import IMAGE


def job_of(*parts, max_tokens=24, seed=0):
    """Each part is a tuple of tokens, or an image."""
    tokens = [token for part in parts for token in (part if isinstance(part, tuple) else [IMAGE])]
    return Job(
        tuple(tokens), max_tokens, seed, images=tuple(encoded(part) for part in parts if not isinstance(part, tuple))
    )


JOBS = [
    job_of(text(5), picture(5, 7), text(3), picture(3, 2), text(9), max_tokens=40),
    job_of(text(20), max_tokens=50),
    job_of(picture(2, 3), max_tokens=50, seed=1),
    job_of(picture(1, 1), picture(9, 8), text(2)),
    job_of(text(31), picture(4, 4), text(10)),
    job_of(text(7), seed=2),
]


@pytest.fixture(scope="module")
def plain(tiny_vision_hybrid):
    return plain_decoder(tiny_vision_hybrid)


@pytest.mark.parametrize("event", ["nothing", "preemption", pytest.param("small chunks", marks=pytest.mark.slow)])
def test_a_batch_gives_the_text_of_plain_decoding(tiny_vision_hybrid, plain, drafter, event):
    llm = make_llm(tiny_vision_hybrid, drafter, max_num_batched_tokens=5 if event == "small chunks" else 32)
    if event == "preemption":
        with_pages(llm, 28)
    for _ in range(2):
        assert_same(outputs := generate(llm, JOBS), plain(JOBS))
    assert acceptance_histogram(outputs)[:3].all()
    assert (metrics_of(llm)["num_preemptions"] > 0) == (event == "preemption")


def test_a_hit_needs_the_same_pixels_in_the_same_shape(tiny_vision_hybrid, plain):
    image = picture(6, 8)
    touched, flat = image.copy(), image.point(lambda _: 9)
    touched.putpixel((31, 23), (0, 0, 0))
    images = [image, image, touched, flat, flat.rotate(90, expand=True)]
    jobs = [job_of(text(3), each, text(30, seed), max_tokens=4) for seed, each in enumerate(images)]
    llm = make_llm(tiny_vision_hybrid, MTP)
    outputs = [generate(llm, [job])[0] for job in jobs]
    assert_same(outputs, plain(jobs))
    assert [output.num_cached_tokens for output in outputs] == [0, 48, 0, 0, 0]  # The hit ends inside the image.


def test_drafts_after_an_image_do_not_depend_on_how_the_text_before_them_came_about(tiny_vision_hybrid, drafter):
    """A drafter that confused RoPE's positions with the cache's would draft otherwise after a prefill of the text."""
    llm, job = make_llm(tiny_vision_hybrid, drafter, enable_prefix_caching=False), JOBS[0]
    output, drafts = drafts_by_length(llm, job)
    assert len(drafts) > 8
    for length in list(drafts)[1:-3]:
        generated = output.outputs[0].token_ids[: length - 1 - len(output.prompt_token_ids)]
        resumed = job._replace(tokens=(*job.tokens, *generated), max_tokens=5)
        assert drafts_by_length(llm, resumed)[1][length] == drafts[length]


def test_an_image_token_that_the_model_generates_is_text_also_after_preemption(tiny_vision_hybrid):
    prompts = [JOBS[0].prompt, JOBS[2].prompt, JOBS[2].prompt]
    params = SamplingParams(max_tokens=40, allowed_token_ids=[IMAGE], logprobs=0)
    llm = with_pages(make_llm(tiny_vision_hybrid, MTP), 28)
    assert_same(llm.generate(prompts, params), make_llm(tiny_vision_hybrid).generate(prompts, params))
    assert metrics_of(llm)["num_preemptions"] > 0


def test_the_tower_runs_once_for_the_samples_and_chunks_of_an_image(tiny_vision_hybrid, monkeypatch):
    llm, embedded = make_llm(tiny_vision_hybrid, enable_prefix_caching=False), []
    encoder = loop_of(llm).runner.images
    monkeypatch.setattr(encoder, "_embed", lambda *given, embed=encoder._embed: embedded.append(given) or embed(*given))
    llm.generate(JOBS[0].prompt, SamplingParams(n=3))
    assert len(embedded) == 2


def test_an_update_of_the_tower_reaches_an_image_that_was_seen_before(tiny_vision_hybrid, plain):
    llm, name = make_llm(tiny_vision_hybrid), "model.visual.merger.linear_fc2.bias"
    llm.update_weights({name: np.ones(32, np.float32)})
    (changed,) = generate(llm, JOBS[:1])
    assert changed.outputs[0].token_ids != plain(JOBS[:1])[0].outputs[0].token_ids
    llm.update_weights({name: load_file(tiny_vision_hybrid / "model.safetensors")[name]})
    assert_same(generate(llm, JOBS[:1]), plain(JOBS[:1]))
    llm.sleep()
    llm.wake_up()
    assert_same(generate(llm, JOBS[:1]), plain(JOBS[:1]))


@pytest.mark.slow
def test_the_tower_changes_nothing_for_text(tiny_vision_hybrid, plain):
    llm = make_llm(tiny_vision_hybrid, language_model_only=True)
    ours, theirs = generate(llm, JOBS[1:2]) + plain(JOBS[1:2])
    np.testing.assert_allclose(logprobs_of(ours.outputs[0]), logprobs_of(theirs.outputs[0]), atol=1e-4)
    runner = loop_of(llm).runner
    assert (runner.images, runner.state.staged_images) == (None, None)
    assert not [name for name in runner.weights.target if "vision" in name]


@pytest.mark.slow
def test_nothing_compiles_after_a_warmup_with_images(tiny_vision_hybrid, caplog):
    jax.clear_caches()
    llm = make_llm(tiny_vision_hybrid, MTP)
    llm.warmup(images=True)
    jax.config.update("jax_log_compiles", True)  # The context manager would not reach the engine's thread.
    try:
        generate(llm, JOBS)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1)
        assert "Compiling" in caplog.text
    finally:
        jax.config.update("jax_log_compiles", False)
