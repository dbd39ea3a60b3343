"""Clients that leave, clients in crowds, and an engine that fails under them."""

import asyncio
import gc
import json
import threading
import tracemalloc

import openai
import pytest

from jaxspec import SamplingParams
from jaxspec.engine.request import Request
from tests.engine.harness import SLOTS, is_idle, loop_of, metrics_of, stalled_after
from tests.images.pictures import asking_about, data_url, picture
from tests.replies.formats import TOOLS
from tests.server.harness import HELLO, LONG, NAME, serving, wait_until


@pytest.mark.parametrize("keys", [[], ["key"]], ids=["open", "behind the key's middleware"])
@pytest.mark.parametrize("is_queued", [False, True], ids=["running", "queued"])
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_frees_its_place(llm, stream, is_queued, keys):
    def open_requests():
        return [metrics_of(llm)[f"num_requests_{state}"] for state in ("running", "waiting")]

    others, loop = SLOTS if is_queued else 1, loop_of(llm)
    with serving(llm, api_keys=keys) as served, stalled_after(llm, 1):
        blocking = llm.stream("abc", SamplingParams(n=others, max_tokens=250, ignore_eos=True))
        next(blocking)
        with served.send(LONG | {"stream": stream}):
            wait_until(lambda: sum(open_requests()) == others + 1)
            if not is_queued:
                llm._frontend.engine.call(lambda: type(loop).step(loop)).result()  # One step admits it.
            assert open_requests() == ([SLOTS, 1] if is_queued else [2, 0])
        wait_until(lambda: open_requests() == [others, 0])
        blocking.close()
        assert is_idle(llm)


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_regex": "a+"},
        {"tools": TOOLS},
        {"n": 2},
        {"messages": [{"role": "user", "content": "a" * 5000}]},
        {"messages": asking_about(data_url(picture(1, 1)))},
    ],
    ids=["grammar", "tools", "samples", "long text", "image"],
)
def test_a_request_that_may_be_slow_to_prepare_holds_up_no_other(served, monkeypatch, fields):
    has_begun, may_end = threading.Event(), threading.Event()

    def prepare_slowly(*arguments, **options):
        has_begun.set()
        may_end.wait()
        raise ValueError("never prepared")

    monkeypatch.setattr(served.llm._frontend, "prepare_chat", prepare_slowly)
    try:
        with served.send({"messages": HELLO} | fields, "/v1/chat/completions"):
            assert has_begun.wait(120)
            assert served.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200
    finally:
        may_end.set()


def body_of(number):
    prompt = f"Client {number % 7} has a prefix to share, and is number {number % 200}."
    return {"prompt": prompt, "seed": number % 200, "max_tokens": 24, "stream": number % 2 == 0}


async def client(port, number):
    """A third leave early and a tenth send a bad request. The others return their text."""
    body, leaves, is_bad = body_of(number), number % 3 == 0, number % 10 == 1
    data = json.dumps(body | (LONG if leaves else {"top_p": 7} if is_bad else {})).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        message = b"POST /v1/completions HTTP/1.0\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (
            len(data),
            data,
        )
        if leaves:  # While it sends, once it has sent, or once the response has begun.
            writer.write(message[:-5] if number % 9 == 0 else message)
            await (reader.read(1) if body["stream"] and number % 9 == 3 else asyncio.sleep(0.02))
            return None
        writer.write(message)
        head, _, content = (await reader.read()).decode().partition("\r\n\r\n")
    finally:
        writer.close()
    assert head.split()[1] == ("400" if is_bad else "200"), content
    if is_bad:
        return None
    lines = [line[6:] for line in content.split("\n") if line.startswith("data: {")] if body["stream"] else [content]
    return "".join(json.loads(line)["choices"][0]["text"] for line in lines)


def crowd(served):
    async def run():
        return await asyncio.gather(*(client(served.port, number) for number in range(200)))

    texts = {number: text for number, text in enumerate(asyncio.run(run())) if text is not None}
    wait_until(lambda: is_idle(served.llm))
    return texts


@pytest.fixture(scope="module")
def texts_alone(llm):
    def alone(body):
        return llm.generate(body["prompt"], SamplingParams(seed=body["seed"], max_tokens=24))[0].outputs[0].text

    return {number: alone(body_of(number)) for number in range(200) if number % 3 and number % 10 != 1}


def test_200_clients_at_once_get_the_text_that_they_get_alone(served, texts_alone, caplog):
    assert crowd(served) == texts_alone
    assert not caplog.records


@pytest.mark.slow
def test_after_ten_times_as_many_clients_memory_is_flat_and_every_page_is_free(served, texts_alone):
    def memory():
        served.llm.generate("a")  # The scheduler drops an aborted request only when it next admits one.
        gc.collect()
        # `isinstance` would make other libraries' lazy objects import their modules, which takes megabytes.
        assert sum(type(each) is Request for each in gc.get_objects()) < 20
        return tracemalloc.get_traced_memory()[0]

    served.llm.warmup()  # Timing decides which sizes of batch occur, and each new program takes megabytes.
    tracemalloc.start()
    try:
        crowd(served)
        before = memory()
        for _ in range(10):
            assert crowd(served) == texts_alone
        # Keeping as little as one prompt for each of the 2,000 requests would take more.
        assert memory() - before < 400_000
    finally:
        tracemalloc.stop()
    assert is_idle(served.llm) and metrics_of(served.llm)["kv_cache_usage_perc"] == 0


@pytest.mark.parametrize("stream", [False, True])
def test_an_error_in_a_step_fails_its_requests_and_the_server_goes_on(served, monkeypatch, stream):
    def fail(batch):
        raise ValueError("RESOURCE_EXHAUSTED")  # JAX raises this type when memory runs out.

    with monkeypatch.context() as patch:
        patch.setattr(loop_of(served.llm).runner, "launch", fail)
        with pytest.raises(openai.APIError, match="RESOURCE_EXHAUSTED") as failure:
            list(served.sdk.completions.create(model=NAME, prompt="a", stream=stream))
    assert failure.value.body["code"] == 500
    assert served.http.get("/health").status_code == served.http.post("/v1/completions", json=LONG).status_code == 200
