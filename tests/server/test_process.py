"""`jaxspec serve` as a process: its flags, SIGTERM, and the failure of its engine."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import httpx
import pytest

from jaxspec.cli import main
from jaxspec.server.process import bind
from tests.server.harness import HELLO, LONG, SIZES, events_of, wait_until

FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in SIZES.items()]
# Until the file `go` exists, the engine takes only its first step. The file `break` makes the device fail for good.
COMMAND = """
import os, time
from jaxspec.cli import main
from jaxspec.engine.device.runner import Runner
from jaxspec.engine.loop import Loop
step = Loop.step
def fail(*arguments):
    raise RuntimeError("the device is lost")
def controlled_step(loop):
    if os.path.exists("break"):
        Runner.launch = Runner.reset = fail
    step(loop) if os.path.exists("go") or not loop.counters.generated_tokens else time.sleep(0.01)
Loop.step = controlled_step
main()
"""


@contextlib.contextmanager
def server_process(model, folder, *flags):
    command = [sys.executable, "-c", COMMAND, "serve", model, "--port=0", *FLAGS, *flags]
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "PYTHONPATH": paths}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, cwd=folder, env=environment) as process:
        try:
            url = next(found[1] for line in process.stderr if (found := re.fullmatch(r"Serving .* at (.*)\n", line)))
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
                yield process, http
        finally:
            process.kill()


def is_refused(url):
    try:
        httpx.get(url.join("/health"), trust_env=False)
    except httpx.TransportError:
        return True
    return False


def test_the_flags_apply_and_sigterm_finishes_the_open_requests(model, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ word }}{{ messages[0].content }}")
    flags = ["--api-key=key", "--served-model-name=mine", "--enable-auto-tool-choice", "--tool-call-parser=hermes"]
    flags += ["--chat-template=chat.jinja", '--default-chat-template-kwargs={"word": "abc"}', "-tp", "1"]
    flags += ['--override-generation-config={"max_new_tokens": 40}']
    body = {"model": "mine", "messages": HELLO, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}
    with server_process(model, tmp_path, *flags) as (process, http):
        assert http.get("/v1/models").status_code == 401
        with http.stream("POST", "/v1/chat/completions", json=body, headers={"authorization": "Bearer key"}) as reply:
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: is_refused(http.base_url))
            (tmp_path / "go").touch()
            reply.read()
        usage = events_of(reply)[-1]["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len("abcHi"), 40)
        assert process.wait(120) == 0


def test_health_reports_a_dead_engine_and_the_process_exits(model, tmp_path):
    with server_process(model, tmp_path) as (process, http):
        assert http.get("/health").status_code == 200
        (tmp_path / "break").touch()
        assert http.post("/v1/completions", json=LONG).status_code == 500
        wait_until(lambda: http.get("/health").status_code == 503)
        assert "jaxspec: the engine has failed: the device is lost" in process.communicate(timeout=120)[1]
        assert process.returncode == 2


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--max-n=1", "cannot listen on 127.0.0.1"),
        ("--api-key=", "--api-key must not be empty"),
        ("--ssl-certfile=missing.pem", "--ssl-certfile"),
        ("--max-n=0", "--max-n"),
        ("--chat-template=missing.jinja", "chat_template"),
        ("--default-chat-template-kwargs=[]", "JSON object"),
        ("--no-enable-chunked-prefill", "enable_chunked_prefill"),
    ],
)
def test_a_mistake_is_reported_before_the_model_loads(flag, cause, capsys, tmp_path):
    with bind("127.0.0.1", 0) as taken, pytest.raises(SystemExit, match="2"):
        taken.listen()
        main(["serve", str(tmp_path), f"--port={taken.getsockname()[1]}", flag])
    assert cause in capsys.readouterr().err
