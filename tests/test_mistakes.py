"""Common mistakes each give one clear line. The real command runs, so that the output of libraries is checked too."""

import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.batch.conftest import ROOT
from tests.tiny import write_model, write_tokenizer

pytestmark = pytest.mark.slow


class RefusingHub(BaseHTTPRequestHandler):
    def do_GET(self):
        is_gated = "/gated" in self.path
        self.send_response(403 if is_gated else 404)
        self.send_header("X-Error-Code", "GatedRepo" if is_gated else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(params=["generate", "batch"])
def error_line(request, tmp_path, hub):
    """Runs a command that must fail, and returns the one line that it prints."""
    (tmp_path / "in.txt").write_text("Hi\n")
    command = {"generate": ["generate", "Hi"], "batch": ["batch", "-i", "in.txt", "-o", "out.jsonl"]}[request.param]

    def run(*flags, endpoint=hub):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
            "HF_ENDPOINT": endpoint,
            "HF_HOME": str(tmp_path / "hub"),
            "NO_PROXY": "127.0.0.1",
            "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'kernels'}",
        }
        arguments = [sys.executable, "-m", "jaxspec", *command, *map(str, flags)]
        ended = subprocess.run(arguments, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
        assert (ended.returncode, ended.stdout, ended.stderr.count("\n")) == (2, "", 1), ended.stderr
        return ended.stderr

    return run


def test_a_wrong_model_id(error_line):
    assert "check the spelling" in error_line("--model", "owner/typo")


def test_a_gated_model(error_line):
    assert "is gated" in error_line("--model", "owner/gated")


def test_no_network(error_line):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{not_listening.getsockname()[1]}"
        assert "the network" in error_line("--model", "owner/model", endpoint=endpoint)


def test_a_truncated_weight_file(error_line, tmp_path):
    weights = write_model(tmp_path / "model") / "model.safetensors"
    os.truncate(weights, weights.stat().st_size // 2)
    assert str(weights) in error_line("--model", weights.parent)


def test_a_draft_model_with_another_tokenizer(error_line, tiny_model, tmp_path):
    write_tokenizer(write_model(tmp_path / "draft"), reverse=True)
    assert "cannot draft for" in error_line("--model", tiny_model, "--drafter", tmp_path / "draft")


def test_a_head_for_another_model(error_line, tiny_model):
    assert "target" in error_line("--model", tiny_model, "--drafter", ROOT / "tests/drafters/fixtures/eagle3")


def test_no_room_for_a_checkpoint(tiny_model, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000,) * 2)"
    program = [sys.executable, "-B", "-c", f"{limit}; from jaxspec.cli import main; main()"]
    command = [*program, "convert", tiny_model, tmp_path / "out"]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1), ended.stderr
    assert "File too large" in ended.stderr


def test_a_cache_that_cannot_fit(error_line, tiny_model):
    assert "not enough memory" in error_line("--model", tiny_model, "--num-gpu-blocks-override", 2**28)
