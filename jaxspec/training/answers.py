"""Generates the target's greedy answers. Each is stored as it arrives, so a resumed run does not repeat it."""

import json
import reprlib
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from jaxspec import checks
from jaxspec.batch.progress import Speed, print_status, progress_bar
from jaxspec.config import EngineConfig
from jaxspec.frontend import Frontend
from jaxspec.generation import Generation
from jaxspec.protocol.request import Request
from jaxspec.sampling_params import SamplingParams
from jaxspec.training.examples import Answer


def collect_answers(path: Path, engine: EngineConfig, prompts: Sequence[Request], max_tokens: int) -> list[Answer]:
    """Returns the answers in the prompts' order. An answer of one token is left out, since it is never drafted."""
    answers = _read_answers(path)
    if missing := {index: prompt for index, prompt in enumerate(prompts) if index not in answers}:
        print_status(f"Answering {len(missing):,} of {len(prompts):,} prompts.")
        with Frontend(engine) as frontend, path.open("a") as file:
            speed = Speed(frontend.counters)
            with (
                progress_bar(speed, len(answers), len(prompts)) as show_progress,
                closing(_generate(frontend, missing, max_tokens)) as generated,
            ):
                for index, answer in generated:
                    print(json.dumps({"index": index, **answer._asdict()}), file=file, flush=True)
                    answers[index] = answer
                    show_progress(len(answers))
            print_status(f"Answered at {speed}.")
    return [answer for _, answer in sorted(answers.items()) if len(answer.token_ids) > 1]


def _generate(
    frontend: Frontend, prompts: dict[int, Request], max_tokens: int
) -> Generator[tuple[int, Answer], None, None]:
    params = SamplingParams(temperature=0, max_tokens=max_tokens, detokenize=False)
    indices: dict[Generation, int] = {}
    for index, prompt in prompts.items():  # Every prompt is checked before any is answered.
        try:
            if prompt.messages is None:
                indices[frontend.prepare(prompt.prompt, params)] = index
            else:
                indices[frontend.prepare_chat(prompt.messages, params, prompt.template_options)] = index
        except ValueError as error:
            raise ValueError(f"cannot answer {reprlib.repr(prompt.messages or prompt.prompt)}: {error}") from None

    with closing(frontend.run(list(indices))) as finished:
        for generation in finished:
            output = generation.output()
            if output.outputs[0].finish_reason == "error":
                raise ValueError(f"the target failed on a prompt: {output.outputs[0].stop_reason}")
            limit = min(max_tokens, frontend.engine.loop.limits.max_model_len - len(output.prompt_token_ids))
            yield indices.pop(generation), Answer(output.prompt_token_ids, output.outputs[0].token_ids, limit)


def _read_answers(path: Path) -> dict[int, Answer]:
    answers = {}
    with path.open("a+b") as file:
        file.seek(0)
        for number, line in enumerate(file, start=1):
            if not line.endswith(b"\n"):  # The run was killed while it wrote this line.
                file.truncate(file.tell() - len(line))
                break
            try:
                record = json.loads(line)
                prompt, tokens = (checks.token_ids(name, record[name]) for name in ("prompt_token_ids", "token_ids"))
                limit = checks.integer("max_tokens", record["max_tokens"], len(tokens), 2**28)
                answers[checks.integer("index", record["index"], 0)] = Answer(prompt, tokens, limit)
            except (ValueError, KeyError, TypeError):
                raise ValueError(f"line {number} of {path} is damaged; delete the line to have it made again") from None
    return answers
