"""Images in prompts, conversations and batch rows, and the options that limit them."""

import json
import shutil

import pyarrow.parquet
import pytest
from PIL import ImageFile

from jaxspec import SamplingParams
from jaxspec.config import EngineConfig
from tests.batch.conftest import workspace  # noqa: F401
from tests.batch.test_job import openai_row
from tests.hybrid.harness import SIZES, assert_same, make_llm
from tests.images.pictures import asking_about, data_url, encoded, picture
from tests.server.harness import NAME, serving
from tests.tiny import IMAGE, TEMPLATE

FIRST, SECOND = picture(2, 3), picture(4, 2, seed=1)
GREEDY = SamplingParams(temperature=0, max_tokens=6, logprobs=0)
QUESTION = asking_about(data_url(FIRST), data_url(SECOND))


@pytest.fixture(scope="module")
def llm(tiny_vision_hybrid):
    return make_llm(tiny_vision_hybrid, enable_prefix_caching=False)


def saying(*parts, role="user"):
    return [{"role": role, "content": list(parts)}]


def with_images(*images):
    return {"prompt": "<image>" * len(images), "multi_modal_data": {"image": images}}


def test_every_way_to_pass_images_gives_the_same_answer(llm):
    (expected,) = llm.chat(QUESTION, GREEDY)
    assert expected.prompt == "<s>user: <image><image>What is it?\nassistant:"
    assert expected.prompt_token_ids.count(IMAGE) == 6 + 8
    others = saying(
        {"type": "image_pil", "image_pil": FIRST}, {"type": "image", "image": encoded(SECOND)}, "What is it?"
    )
    blank = saying({"type": "image"}, {"type": "image"}, "What is it?")
    ids = llm.get_tokenizer().apply_chat_template(blank, add_generation_prompt=True)
    images = {"multi_modal_data": {"image": [FIRST, SECOND]}}
    outputs = llm.chat(others, GREEDY)
    outputs += llm.generate([{"prompt": expected.prompt} | images, {"prompt_token_ids": ids} | images], GREEDY)
    assert_same(outputs, [expected] * 3)
    streamed = [token for output in llm.stream(QUESTION, GREEDY) for token in output.outputs[0].token_ids]
    assert streamed == expected.outputs[0].token_ids


def test_the_server_takes_images(llm):
    with serving(llm) as served:
        reply = served.sdk.chat.completions.create(model=NAME, messages=QUESTION, temperature=0, max_tokens=6)
        counted = served.http.post("/tokenize", json={"messages": QUESTION})
    (expected,) = llm.chat(QUESTION, GREEDY)
    assert reply.choices[0].message.content == expected.outputs[0].text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
    assert counted.status_code == 400 and "does not count the tokens of images" in counted.text


def test_a_message_with_an_image_can_be_continued(llm):
    (output,) = llm.chat(QUESTION, GREEDY, continue_final_message=True)
    assert output.prompt.endswith("<image>What is it?")


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (saying({"type": "video_url", "video_url": {"url": "a.mp4"}}), "video is not supported"),
        (saying({"type": "input_audio"}), "not 'input_audio'"),
        (saying({"type": "image"}), r"content\[0\].image must be a PIL image"),
        (saying({"type": "image_url", "image_url": {"url": data_url(FIRST), "detail": "low"}}), "detail must be"),
        (saying({"type": "image", "image": FIRST}, role="developer"), "a developer message cannot have"),
        (saying({"type": "image", "image": FIRST}, "<image>"), "each of its 1 images, and has 2"),
        (asking_about(data_url(FIRST), "https://example.invalid/a"), r"content\[1\].image_url.url is a web address"),
    ],
)
def test_a_bad_conversation_is_refused(llm, messages, cause):
    with pytest.raises(ValueError, match=cause):
        llm.chat(messages)


def test_a_template_that_would_print_the_parts_is_refused(llm):
    with pytest.raises(ValueError, match="the chat template has no place for one"):
        llm.chat(QUESTION, chat_template=TEMPLATE)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"prompt": "a", "multi_modal_data": {"video": [FIRST]}}, "does not support 'video'"),
        ({"prompt": "a", "multi_modal_data": {"image": FIRST}}, "needs one image token"),
        (with_images(*[encoded(picture(8, 8))] * 2), "128 tokens with its images"),
        (with_images(*[encoded(picture(1, 1))] * 65), "limit_mm_per_prompt allows 64"),
    ],
)
def test_a_bad_prompt_is_refused_before_any_image_is_decoded(llm, prompt, cause, monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(ValueError, match=cause):
        llm.generate(prompt)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"language_model_only": True}, "language_model_only is set"),
        ({"limit_mm_per_prompt": {"image": 0, "video": 0}}, "limit_mm_per_prompt is 0"),
        ({"limit_mm_per_prompt": {"image": 1}}, "limit_mm_per_prompt allows 1"),
    ],
)
def test_options_turn_images_off_or_limit_them(tiny_vision_hybrid, options, cause):
    with pytest.raises(ValueError, match=cause):
        make_llm(tiny_vision_hybrid, **options).chat(QUESTION)


def test_a_model_without_a_tower_says_so(tiny_model):
    with pytest.raises(ValueError, match="is an image, and this model has no vision tower"):
        make_llm(tiny_model).chat(QUESTION)


@pytest.mark.parametrize(("bounds", "tokens"), [({}, 24), ({"max_pixels": 96}, 6), ({"min_pixels": 1536}, 96)])
def test_the_pixel_bounds_can_be_set(tiny_vision_hybrid, bounds, tokens):
    frontend = make_llm(tiny_vision_hybrid, mm_processor_kwargs=bounds)._frontend
    assert len(frontend.prepare(with_images(picture(4, 6)), GREEDY).requests[0].tokens) == tokens


def test_a_processor_with_other_arithmetic_is_refused_unless_images_are_off(tiny_vision_hybrid, tmp_path):
    shutil.copytree(tiny_vision_hybrid, tmp_path, dirs_exist_ok=True)
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_processor": {"image_mean": [0.4] * 3}}))
    with pytest.raises(ValueError, match="image_mean"):
        make_llm(tmp_path)
    make_llm(tmp_path, language_model_only=True).close()


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("limit_mm_per_prompt", {"image": 2, "video": 1}, "does not support 'video'"),
        ("limit_mm_per_prompt", {"image": -1}, "image in limit_mm_per_prompt"),
        ("limit_mm_per_prompt", 2, "must be a dict"),
        ("mm_processor_kwargs", {"fps": 2}, "does not support 'fps'"),
        ("mm_processor_kwargs", {"max_pixels": 2**40}, "max_pixels in mm_processor_kwargs"),
        ("allowed_local_media_path", __file__, "must be a folder"),
        ("language_model_only", "yes", "True or False"),
    ],
)
def test_a_bad_option_is_refused(name, value, cause):
    with pytest.raises(ValueError, match=cause):
        EngineConfig.from_options(model="some/model", **{name: value})


@pytest.mark.parametrize("kind", ["plain", *(pytest.param(k, marks=pytest.mark.slow) for k in ("openai", "parquet"))])
def test_batch_rows_take_images_and_a_bad_one_fails_alone(workspace, tiny_vision_hybrid, llm, kind):  # noqa: F811
    folder, workspace.model = workspace.input.parent, tiny_vision_hybrid
    SECOND.save(folder / "second.png")
    chats = [QUESTION, asking_about("https://example.invalid/a"), asking_about(data_url(FIRST), f"{folder}/second.png")]
    rows = [{"messages": chat, "temperature": 0, "max_tokens": 6} for chat in chats]
    if kind == "parquet":
        workspace.input = folder / "in.parquet"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), workspace.input)
    else:
        workspace.write(openai_row(str(i), **row) if kind == "openai" else row for i, row in enumerate(rows))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
    workspace.run(*flags, f"--allowed-local-media-path={folder}", '--limit-mm-per-prompt={"image": 2}')
    first, failed, last = map(json.dumps, workspace.records())
    answer = json.dumps(llm.chat(QUESTION, GREEDY)[0].outputs[0].text)
    assert len(answer) > 5 and answer in first and answer in last
    assert "never fetches" in failed
