"""Checks prompts, turns them into requests for the engine, and waits for their results."""

import functools
import hashlib
import itertools
import math
import random
from collections.abc import Generator, Iterable, Mapping, Sized
from queue import SimpleQueue
from typing import Any, Self

import numpy as np

from jaxspec import checks, vllm_options
from jaxspec.config import EngineConfig
from jaxspec.engine.build import build_engine
from jaxspec.engine.device.plans import MAX_STOP_IDS
from jaxspec.engine.request import Request, Update
from jaxspec.engine.results import Counters
from jaxspec.engine.thread import CLOSED, Engine
from jaxspec.generation import Generation, Stream
from jaxspec.loading.checkpoint import Checkpoint, open_checkpoint
from jaxspec.loading.drafter import open_drafter
from jaxspec.loading.files.hub import fetch_tokenizer_folder
from jaxspec.replies.plan import ReplyPlan, ReplyPlanner
from jaxspec.replies.tools import ToolUse
from jaxspec.sampling_params import SamplingParams
from jaxspec.structured_outputs import expression_of
from jaxspec.text.tokenizer import Tokenizer
from jaxspec.usage_warnings import UsageWarnings

Prompt = str | Mapping[str, Any] | list[int]


class Frontend:
    """A tokenizer and an engine, shared by `LLM`, batch jobs and the command. Its methods run on callers' threads."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, speculative = config, config.speculative_config
        target = open_checkpoint(config.model, config.revision)
        draft = open_drafter(speculative, target.config) if speculative and speculative.model else None
        self._tokenizer = None
        if not config.skip_tokenizer_init:
            self._tokenizer = Tokenizer.from_folder(
                fetch_tokenizer_folder(config.tokenizer, config.revision) if config.tokenizer else target.folder
            )
        if draft is not None:
            _check_same_vocabulary(target, draft, self._tokenizer)

        self.vocab_size = target.config.vocab_size
        end_ids = target.end_token_ids | {self._tokenizer.eos_token_id if self._tokenizer else None}
        self._end_ids = frozenset(token for token in end_ids if token is not None)
        self._replies = ReplyPlanner(self._tokenizer, self.vocab_size) if self._tokenizer else None
        # Requests without a seed of their own draw one from here.
        self._seeds = random.Random(None if config.seed is None else hex(config.seed))
        self._request_ids = itertools.count()
        is_synthetic = speculative is not None and speculative.rejection_sample_method == "synthetic"
        is_real_run = not is_synthetic and config.load_format != "dummy"
        self._warnings = UsageWarnings(draft.name if draft and is_real_run else None)
        self._engine: Engine | None = build_engine(config, target, draft)

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ValueError(CLOSED)
        return self._engine

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("text needs a tokenizer, and skip_tokenizer_init is set; pass prompt_token_ids instead")
        return self._tokenizer

    @property
    def counters(self) -> Counters:
        return self.engine.loop.counters

    def prepare(self, prompt: Prompt, params: SamplingParams, *, streams: bool = False) -> Generation:
        """Checks a prompt and its options, and builds its requests without submitting them."""
        return self._prepare(prompt, params, streams)

    def prepare_chat(
        self,
        messages: Any,
        params: SamplingParams,
        template: Mapping[str, Any] | None = None,
        tool_use: ToolUse | None = None,
        *,
        streams: bool = False,
    ) -> Generation:
        """`template` holds the template's options and variables, as `Tokenizer.render_chat` takes them."""
        text = self.tokenizer.render_chat(messages, template or {})
        prompt = {"prompt": text, "prompt_token_ids": self.tokenizer.encode(text, add_special_tokens=False)}
        return self._prepare(prompt, params, streams, is_chat=True, tool_use=tool_use)

    def run(self, generations: Iterable[Generation]) -> Generator[Generation, None, None]:
        """Yields each generation as it finishes. Closing the generator, or an exception in it, aborts the rest.

        A list is submitted in one message, so that its batches do not depend on the timing of threads. An iterator
        is read only far enough ahead to keep the slots full.
        """
        engine, upcoming = self.engine, iter(generations)
        max_unfinished = math.inf if isinstance(generations, Sized) else 2 * engine.loop.limits.num_slots
        unfinished: dict[Request, Generation] = {}
        updates: SimpleQueue[Update | BaseException] = SimpleQueue()
        try:
            while True:
                new: list[Request] = []
                while len(unfinished) < max_unfinished and (generation := next(upcoming, None)):
                    unfinished |= dict.fromkeys(generation.requests, generation)
                    new += generation.requests
                if new:
                    engine.submit(new, updates.put)
                if not unfinished:
                    return
                if isinstance(update := updates.get(), BaseException):
                    raise update
                generation = unfinished.pop(update.request)
                generation.apply(update)
                if generation.all_finished:
                    self._warnings.check_acceptance(engine.loop.counters)
                    yield generation
        finally:
            engine.abort(unfinished)

    def stream(self, generation: Generation) -> Stream:
        return Stream(self.engine, generation, functools.partial(self._warnings.check_acceptance, self.counters))

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine is not None:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        streams: bool,
        is_chat: bool = False,
        tool_use: ToolUse | None = None,
    ) -> Generation:
        text, tokens = self._read_prompt(prompt)
        if not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)
        params, limit = params.clone(), self.engine.loop.limits.max_model_len
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) >= limit:
            raise ValueError(f"the prompt has {len(tokens)} tokens, which leaves no room within max_model_len={limit}")

        early_banned_ids = self._check_token_options(params)
        stop_ids = frozenset(params.stop_token_ids or ()) if params.ignore_eos else early_banned_ids
        prediction = self._encode_prediction(params.prediction)[:limit]
        tokenizer = self.tokenizer if params.stop else self._tokenizer if params.detokenize else None
        reply = self._plan_reply(text if is_chat else None, tokens, params, tool_use)
        self._warnings.check_seed(tokens, params)
        seed = self._seeds.getrandbits(128) if params.seed is None else params.seed
        requests, speculative = [], self.config.speculative_config
        for index in range(params.n):
            max_length = min(limit, len(tokens) + (params.max_tokens or limit))
            request = Request(list(tokens), params, max_length, _noise_key(seed, index), stop_ids, prediction)
            request.early_banned_ids, request.grammar, request.streams = early_banned_ids, reply.grammar, streams
            request.synthetic_rates = speculative.synthetic_rates if speculative else ()
            request.wants_prompt_logprobs = index == 0 and params.prompt_logprobs is not None
            requests.append(request)
        return Generation(str(next(self._request_ids)), text, requests, tokenizer, reply.format)

    def _plan_reply(
        self, chat_prompt: str | None, tokens: list[int], params: SamplingParams, tool_use: ToolUse | None
    ) -> ReplyPlan:
        answer = expression_of(params.structured_outputs) if params.structured_outputs else None
        if chat_prompt is None and answer is None:
            return ReplyPlan()
        if self._replies is None:
            raise ValueError("structured_outputs needs a tokenizer, and skip_tokenizer_init is set")
        prompt = self.tokenizer.decode(tokens) if chat_prompt is None else chat_prompt
        reply = self._replies.plan(prompt, answer, tool_use, is_chat=chat_prompt is not None)
        if reply.grammar is not None:
            # With these options, an output could reach a point where the grammar allows none of the remaining tokens.
            if name := next((name for name in ("ignore_eos", "allowed_token_ids") if getattr(params, name)), None):
                raise ValueError(f"{name} cannot be combined with structured_outputs or with enforced tool calls")
            if not (self._end_ids or params.stop_token_ids):
                raise ValueError(
                    "a structured output must be able to end, and the model has no end token; set stop_token_ids"
                )
        return reply

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, list[int]]:
        fields: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if isinstance(prompt, list | tuple | np.ndarray):
            fields = {"prompt_token_ids": prompt}
        if not isinstance(fields, Mapping) or not fields:
            checks.refuse("a prompt", "a string, a list of ids, or a dict with 'prompt' or 'prompt_token_ids'", prompt)
        fields = checks.supported_options("a prompt", fields, ("prompt", "prompt_token_ids"), vllm_options.PROMPT)
        if "prompt_token_ids" not in fields:
            text = checks.text("prompt", fields.get("prompt"))
            tokens = self.tokenizer.encode_prompt(text)
            return text, checks.token_ids("the encoded prompt", tokens, vocab_size=self.vocab_size)
        tokens = checks.token_ids("prompt_token_ids", fields["prompt_token_ids"], vocab_size=self.vocab_size)
        return None if fields.get("prompt") is None else checks.text("prompt", fields["prompt"]), tokens

    def _check_token_options(self, params: SamplingParams) -> frozenset[int]:
        """Checks the options that name tokens, and returns the stop ids together with the end tokens."""
        for name in ("allowed_token_ids", "stop_token_ids", "logit_bias"):
            checks.token_ids(name, list(getattr(params, name) or ()), vocab_size=self.vocab_size)
        stop_ids = frozenset(params.stop_token_ids or ()) | self._end_ids
        checks.items("stop_token_ids, with the model's end tokens,", stop_ids, "ids", MAX_STOP_IDS)
        banned = {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
        banned |= stop_ids if params.min_tokens else set()
        if banned.issuperset(params.allowed_token_ids or range(min(self.vocab_size, len(banned) + 1))):
            raise ValueError("allowed_token_ids, logit_bias and min_tokens together leave no token to choose")
        return stop_ids

    def _encode_prediction(self, prediction: str | None) -> list[int]:
        speculative = self.config.speculative_config
        if prediction and (speculative is None or speculative.method != "ngram"):
            self._warnings.warn_of_unused_prediction()
        elif prediction:
            tokens = self.tokenizer.encode(prediction, add_special_tokens=False)
            return [token for token in tokens if token < self.vocab_size]
        return []


def _check_same_vocabulary(target: Checkpoint, draft: Checkpoint, tokenizer: Tokenizer | None) -> None:
    if tokenizer is not None and (draft.folder / "tokenizer.json").exists():
        reason = tokenizer.mismatch(Tokenizer.from_folder(draft.folder))
    else:  # Without both tokenizers only the sizes can be compared. Padding never adds a tenth to a vocabulary.
        sizes = target.config.vocab_size, draft.config.vocab_size
        reason = f"their vocabularies have {sizes[0]} and {sizes[1]} tokens" if min(sizes) < 0.9 * max(sizes) else None
    if reason is not None:
        raise ValueError(f"{draft.name!r} cannot draft for {target.name!r}, whose tokenizer differs: {reason}")


def _noise_key(seed: int, sample: int) -> int:
    """Hashes the seed, so that it may have any size or sign and every bit of it affects the noise."""
    return int.from_bytes(hashlib.sha256(f"{seed:x} {sample}".encode()).digest()[:8])
