"""Starts servers on 127.0.0.1, and observes their engines."""

import contextlib
import json
import socket
import threading
import time
from dataclasses import dataclass

import httpx
import openai

from jaxspec import LLM
from jaxspec.server.process import Server, bind
from jaxspec.server.settings import Settings
from tests.engine.harness import SLOTS

NAME = "tiny"
HELLO = [{"role": "user", "content": "Hi"}]
SIZES = {"max_model_len": 256, "max_num_seqs": SLOTS, "block_size": 8, "max_num_batched_tokens": 32, "dtype": "float32"}
LONG = {"prompt": "abc", "max_tokens": 250, "ignore_eos": True}


@dataclass
class Served:
    llm: LLM
    port: int
    http: httpx.Client
    sdk: openai.OpenAI

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def send(self, body, path="/v1/completions"):
        """Returns the open socket of a request that has been sent."""
        data, connection = json.dumps(body).encode(), socket.create_connection(("127.0.0.1", self.port))
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer key\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall(head.encode() + data)
        return connection


@contextlib.contextmanager
def serving(llm, **settings):
    server = Server(llm._frontend, Settings(**{"model_names": [NAME], "log_level": "warning"} | settings))
    with bind("127.0.0.1", 0) as listener:
        listener.listen(server.config.backlog)
        port, thread = listener.getsockname()[1], threading.Thread(target=server.run_on, args=[listener])
        url = f"http://127.0.0.1:{port}"
        thread.start()
        try:
            with (
                httpx.Client(base_url=url, timeout=300, trust_env=False) as http,
                sdk_for(url) as sdk,
            ):
                yield Served(llm, port, http, sdk)
        finally:
            server.should_exit = True
            thread.join()


def sdk_for(url, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=direct)


def events_of(response):
    """Splits on blank lines only, as vLLM's benchmark does."""
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "") and response.headers["content-type"].startswith("text/event-stream")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
