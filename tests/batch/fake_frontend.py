"""A frontend without a model, which echoes each prompt and finishes requests in a shuffled order.

As a script, this file runs the `jaxspec` command with that frontend, slowly enough for a test to kill it midway.
"""

import itertools
import random
import time
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

from jaxspec import checks
from jaxspec.outputs import CompletionOutput, Logprob, RequestMetrics, RequestOutput, SpeculativeMetrics

SLOTS = 4
MAX_MODEL_LEN = 200
NOT_FINITE = "<nan>"  # This prompt fails as if its logits were not finite.


@dataclass(eq=False)
class FakeGeneration:
    prompt: bytes
    params: object

    def output(self):
        samples = [self._sample(index) for index in range(self.params.n)]
        return RequestOutput("0", None, list(self.prompt), None, samples, True, RequestMetrics(SpeculativeMetrics()), 0)

    def _sample(self, index):
        """Echoes the prompt and the seed, so that a test can see what the model was given."""
        if self.prompt == NOT_FINITE.encode():
            return CompletionOutput(index, "", [], None, None, "error", "the logits were not finite")
        ids = [7] * min(self.params.max_tokens or 3, 3)
        logprobs = [{7: Logprob(-2.0, 2, "b"), 5: Logprob(-1.0, 1, "a")} for _ in ids] if self.params.logprobs else None
        text = f"{self.prompt.decode()}|{self.params.seed}"
        return CompletionOutput(index, text, ids, None, logprobs, "length", None)


class FakeFrontend:
    def __init__(self):
        self.counters = SimpleNamespace(generated_tokens=0, rounds=0, accepted_drafts=0)
        self.tokenizer = SimpleNamespace(token_bytes={5: b"a", 7: b"b"}.get)
        self.loads = 0
        self.prepared = []
        self.on_finish = lambda: None

    def load(self, config):
        self.loads += 1
        return nullcontext(self)

    def prepare(self, prompt, params, streams=False):
        if isinstance(prompt, dict):
            prompt = "".join(map(chr, checks.token_ids("the prompt", prompt["prompt_token_ids"], vocab_size=128)))
        if len(prompt) > MAX_MODEL_LEN:
            raise ValueError("the prompt is too long")
        self.prepared.append(FakeGeneration(prompt.encode(), params))
        return self.prepared[-1]

    def prepare_chat(self, messages, params, options, tool_use, streams):
        return self.prepare("".join(f"<{turn.get('role')}>{turn.get('content')}" for turn in messages), params)

    def run(self, generations):
        running, order = [], random.Random(0)
        while running := [*running, *itertools.islice(generations, SLOTS - len(running))]:
            self.on_finish()
            self.counters.generated_tokens += 3
            self.counters.rounds += 1
            self.counters.accepted_drafts += 1
            yield running.pop(order.randrange(len(running)))


if __name__ == "__main__":
    from jaxspec.batch import job
    from jaxspec.cli import main

    frontend = FakeFrontend()
    frontend.on_finish = lambda: time.sleep(0.001)
    job.load_frontend = frontend.load
    main()
