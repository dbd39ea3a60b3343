"""Measures a server's streams against `LLM.chat` on the same engine, and the time of `update_weights`.

The weights are random and the tokenizer is made up. Clients run in another process, on 127.0.0.1, and need aiohttp.
"""

import asyncio
import dataclasses
import functools
import itertools
import json
import multiprocessing
import os
import random
import statistics
import string
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from jaxspec.cli.options import with_engine_options
from jaxspec.config import EngineConfig
from jaxspec.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxspec.llm import LLM

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
WORDS = ("river", "stone", "light", "paper", "green", "music", "table", "winter", "engine", "garden")
STARTED_AT = time.perf_counter()

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
@with_engine_options(default_model="qwen3-8b")
def main(
    *,
    clients: int = 256,
    prompt_len: int = 128,
    output_len: int = 256,
    repeats: int = 3,
    engine: EngineConfig,
) -> None:
    """--model names a shape of `jaxspec bench`, or a folder with a config.json."""
    import jax

    from jaxspec.bench.models import folder_of
    from jaxspec.llm import LLM
    from jaxspec.loading.checkpoint import open_checkpoint

    with tempfile.TemporaryDirectory() as folder:
        write_tokenizer(Path(folder), open_checkpoint(folder_of(engine.model), None).config.vocab_size)
        engine = dataclasses.replace(
            engine,
            model=folder_of(engine.model),
            tokenizer=folder,
            load_format="dummy",
            max_num_seqs=clients,
            max_model_len=prompt_len + output_len + 64,
            enable_prefix_caching=False,  # Each run would otherwise skip the prefill that the previous one did.
        )
        llm = LLM(**dataclasses.asdict(engine))
    with llm:
        report(f"{Path(engine.model).name} with random weights on {jax.devices()[0].device_kind}")
        compile_programs(llm)
        time_updates(llm)
        compare_rates(llm, [random_chat(llm, prompt_len, seed) for seed in range(clients)], output_len, repeats)


def write_tokenizer(folder: Path, size: int) -> None:
    """Writes a byte-level BPE in which every id of the model has some text, so that each token costs what it would."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet, letters = sorted(pre_tokenizers.ByteLevel.alphabet()), string.ascii_lowercase + "Ġ"  # That is a space.
    spellings = ("".join(word) for length in itertools.count(2) for word in itertools.product(letters, repeat=length))
    words = list(itertools.islice(spellings, size - len(alphabet)))
    vocabulary = {token: i for i, token in enumerate(alphabet + words)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(word[:-1], word[-1]) for word in words]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def random_chat(llm: "LLM", length: int, seed: int) -> list[dict[str, str]]:
    tokenizer = llm.get_tokenizer()
    empty = tokenizer.apply_chat_template([{"role": "user", "content": ""}])
    words = tokenizer.encode(" ".join(random.Random(seed).choices(WORDS, k=length)))
    return [{"role": "user", "content": tokenizer.decode(words[: max(1, length - len(empty))])}]


def report(line: str) -> None:
    print(f"[{time.perf_counter() - STARTED_AT:5.1f} s] {line}", flush=True)


def compile_programs(llm: "LLM") -> None:
    """Requests that arrive one by one use every size of batch. Nothing here scores prompts."""
    engine = llm._frontend.engine
    shapes = [shape for shape in engine.loop.shapes() if shape.kind != "score_prompts"]
    engine.call(lambda: engine.loop.runner.warm_up(shapes)).result()
    report(f"compiled {len(shapes)} programs")


def time_updates(llm: "LLM") -> None:
    import jax
    import jax.numpy as jnp

    runner = llm._frontend.engine.loop.runner

    @functools.cache
    def random_tensor(shape: tuple[int, ...]) -> jax.Array:
        if len(shape) == 1:
            return jnp.ones(shape, runner.dtype)
        return jax.jit(lambda key: jax.random.normal(key, shape, runner.dtype) * shape[-1] ** -0.5)(jax.random.key(0))

    sources = [source for spec in runner.config.target.weights() for source in spec.sources]
    # Each name gets an array of its own, as a trainer has.
    tensors = jax.block_until_ready(
        {name: jax.device_put(random_tensor(shape), may_alias=False) for name, shape in sources}
    )
    random_tensor.cache_clear()
    num_programs, seconds = len(runner.programs.compiled), []
    for _ in range(4):
        start = time.perf_counter()
        llm.update_weights(tensors)
        jax.block_until_ready(runner.weights)
        seconds.append(time.perf_counter() - start)
    size = sum(tensor.nbytes for tensor in tensors.values()) / 1e9
    report(f"update_weights, {len(tensors)} device arrays of {size:.2f} GB: {', '.join(f'{s:.3f} s' for s in seconds)}")
    start = time.perf_counter()
    llm.generate([1, 2, 3], SamplingParams(max_tokens=2), use_tqdm=False)
    compiled = len(runner.programs.compiled) - num_programs
    report(f"the next request took {time.perf_counter() - start:.3f} s, and compiled {compiled} programs")


def compare_rates(llm: "LLM", chats: list[Any], output_len: int, repeats: int) -> None:
    from jaxspec.server.process import Server, bind, tune_interpreter
    from jaxspec.server.settings import Settings

    options: list[dict[str, Any]] = [
        {"seed": seed, "max_tokens": output_len, "ignore_eos": True} for seed in range(len(chats))
    ]
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    bodies = [{"messages": chat, **each, **streamed} for chat, each in zip(chats, options, strict=True)]
    server = Server(llm._frontend, Settings(model_names=["model"], log_level="warning"))
    with bind("127.0.0.1", 0) as listener, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        listener.listen(server.config.backlog)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/chat/completions"
        thread = threading.Thread(target=server.run_on, args=[listener], daemon=True)
        thread.start()
        tune_interpreter()  # `jaxspec serve` does this too. Here it applies to both sides.
        ratios = []
        for repeat in range(repeats + 1):
            start, cpu_start = time.perf_counter(), time.process_time()
            outputs = llm.chat(chats, [SamplingParams(**each) for each in options], use_tqdm=False)
            seconds, cpu_middle = time.perf_counter() - start, time.process_time()
            offline = sum(len(output.outputs[0].token_ids) for output in outputs) / seconds
            served, details = pool.submit(run_clients, url, bodies).result()
            cpu = f"CPU time {cpu_middle - cpu_start:.1f} s and {time.process_time() - cpu_middle:.1f} s"
            name = f"run {repeat}" if repeat else "warm-up"
            report(
                f"{name}: chat {offline:,.0f} tokens/s, server {served:,.0f} ({served / offline:.1%}); {cpu}; {details}"
            )
            ratios += [served / offline] if repeat else []
        server.should_exit = True
        thread.join()
    spread = f"({min(ratios):.1%} to {max(ratios):.1%}); load average {os.getloadavg()[0]:.1f}"
    report(f"server / chat, {len(chats)} clients: {statistics.median(ratios):.1%} {spread}")


def run_clients(url: str, bodies: list[dict[str, Any]]) -> tuple[float, str]:
    """Returns the tokens per second, from the first connection to the last byte, and how the chunks arrived."""
    import aiohttp

    async def client(session: aiohttp.ClientSession, body: dict[str, Any]) -> tuple[int, list[float]]:
        tokens, times = 0, []
        async with session.post(url, json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    chunk = json.loads(line[6:])
                    if chunk["choices"]:
                        times.append(time.perf_counter())
                    else:
                        tokens = chunk["usage"]["completion_tokens"]
        assert tokens == body["max_tokens"]
        return tokens, times

    async def all_clients() -> list[tuple[int, list[float]]]:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            return await asyncio.gather(*(client(session, body) for body in bodies))

    start = time.perf_counter()
    results = asyncio.run(all_clients())
    seconds, tokens = time.perf_counter() - start, sum(tokens for tokens, _ in results)
    firsts, chunks = [times[0] - start for _, times in results], sum(len(times) - 1 for _, times in results)
    details = f"first chunks after {min(firsts):.2f} to {max(firsts):.2f} s, {tokens / chunks:.1f} tokens a chunk"
    return tokens / seconds, details


if __name__ == "__main__":
    app()
