"""Checks prompts, turns them into requests for the engine, and waits for their results."""

import functools
import hashlib
import itertools
import math
import random
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence, Sized
from concurrent import futures
from queue import SimpleQueue
from typing import Any, Self

import numpy as np
from rich.console import Console
from rich.progress import Progress

from jaxspec import checks, vllm_options
from jaxspec.config import EngineConfig
from jaxspec.engine.build import build_engine
from jaxspec.engine.control import Control
from jaxspec.engine.device.plans import MAX_STOP_IDS
from jaxspec.engine.request import Request, Update
from jaxspec.engine.results import Counters
from jaxspec.engine.thread import CLOSED, Engine
from jaxspec.generation import Generation, Stream
from jaxspec.images.placed import PlacedImage
from jaxspec.images.reader import ImageReader, Sources, sources_in
from jaxspec.loading.checkpoint import Checkpoint, open_checkpoint
from jaxspec.loading.drafter import open_drafter_of
from jaxspec.loading.files.hub import fetch_tokenizer_folder
from jaxspec.loading.sampling_defaults import read_sampling_defaults
from jaxspec.replies.plan import ReplyPlan, ReplyPlanner
from jaxspec.replies.tools import ToolUse
from jaxspec.sampling_params import MAX_BAD_WORD_TOKENS, SamplingParams
from jaxspec.structured_outputs import expression_of
from jaxspec.text.messages import images_in, read_messages
from jaxspec.text.opening import count_system_tokens
from jaxspec.text.tokenizer import Tokenizer
from jaxspec.usage_warnings import UsageWarnings

Prompt = str | Mapping[str, Any] | list[int]
PROMPT_KEYS = "prompt", "prompt_token_ids", "multi_modal_data"
CHARACTERS_PER_TOKEN = 16  # Ordinary text has far fewer, so this much of a prediction fills the context.


class Frontend:
    """A tokenizer and an engine, shared by `LLM`, batch jobs and the command. Its methods run on callers' threads."""

    def __init__(self, config: EngineConfig) -> None:
        self.config, speculative = config, config.speculative_config
        target = open_checkpoint(config.model, config.revision, text_only=not config.max_images)
        tower = target.config.vision
        self._images = None if tower is None else ImageReader(config, tower, target.folder)
        draft = open_drafter_of(target, speculative)
        self._tokenizer = None
        if not config.skip_tokenizer_init:
            self._tokenizer = Tokenizer.from_folder(
                fetch_tokenizer_folder(config.tokenizer, config.revision) if config.tokenizer else target.folder
            )
        if draft is not None and draft.folder != target.folder:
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
        max_image_tokens = 0 if self._images is None else self._images.max_tokens
        self._model_folder = target.folder
        self._control: Control | None = build_engine(config, target, draft, max_image_tokens)
        self._engine: Engine | None = self._control.engine

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise ValueError(CLOSED)
        return self._engine

    @property
    def control(self) -> Control:
        if self._control is None:
            raise ValueError(CLOSED)
        return self._control

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError("text needs a tokenizer, and skip_tokenizer_init is set; pass prompt_token_ids instead")
        return self._tokenizer

    @property
    def counters(self) -> Counters:
        return self.engine.loop.counters

    def sampling_defaults(self) -> dict[str, Any]:
        """The model's recommended options, by their names in `SamplingParams`."""
        folder = self._model_folder if self.config.generation_config == "auto" else None
        return read_sampling_defaults(folder, self.config.override_generation_config)

    def warm_up(self, *, structured_outputs: bool, images: bool) -> None:
        engine, cancelled = self.engine, threading.Event()
        if engine.loop.why_paused is not None:
            raise ValueError(engine.loop.why_paused)
        try:
            job = engine.call(functools.partial(engine.loop.warm_up, cancelled.is_set, structured_outputs, images))
            shapes, compiled = engine.loop.shapes(structured_outputs), engine.loop.runner.programs.compiled
            with progress_bar() as progress:
                task = progress.add_task(f"Compiling {len(shapes)} programs", total=len(shapes))
                while futures.wait([job], timeout=0.5).not_done:
                    progress.update(task, completed=sum(shape in compiled for shape in shapes))
            job.result()
        finally:
            cancelled.set()  # After a Ctrl-C, the engine's thread must not go on compiling for minutes.

    def prepare(self, prompt: Prompt, params: SamplingParams, *, streams: bool = False) -> Generation:
        """Checks a prompt and its options, and builds its requests without submitting them."""
        return self._prepare(*self._read_prompt(prompt), params, streams)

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
        tokenizer, messages = self.tokenizer, checks.items("messages", messages, "messages")
        conversation = read_messages(messages)
        sources = self._check_takes(images_in(conversation))
        text = tokenizer.render_chat(messages, template or {})
        tokens = tokenizer.encode(self._unless_huge(text), add_special_tokens=False)
        checks.token_ids("the encoded prompt", tokens, vocab_size=self.vocab_size)
        generation = self._prepare(text, tokens, sources, params, streams, is_chat=True, tool_use=tool_use)
        if self.engine.loop.limits.num_snapshots:
            system_length = count_system_tokens(tokenizer, conversation, template or {}, tokens)
            for request in generation.requests:
                request.system_length = system_length
        return generation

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
        engine, self._engine, self._control = self._engine, None, None
        if engine is not None:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _prepare(
        self,
        text: str | None,
        tokens: list[int],
        sources: Sources,
        params: SamplingParams,
        streams: bool,
        is_chat: bool = False,
        tool_use: ToolUse | None = None,
    ) -> Generation:
        if not isinstance(params, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", params)
        params, limit = params.clone(), self.engine.loop.limits.max_model_len
        if not tokens:
            raise ValueError("the prompt is empty")
        if len(tokens) >= limit:
            raise ValueError(f"the prompt has {len(tokens)} tokens, which leaves no room within max_model_len={limit}")

        bad_words = self._encode_bad_words(params.bad_words or ())
        early_banned_ids = self._check_token_options(params, bad_words)
        stop_ids = frozenset(params.stop_token_ids or ()) if params.ignore_eos else early_banned_ids
        prediction = self._encode_prediction(params.prediction)[:limit]
        tokenizer = self.tokenizer if params.stop else self._tokenizer if params.detokenize else None
        reply = self._plan_reply(text if is_chat else None, tokens, params, tool_use)
        images: tuple[PlacedImage, ...] = ()
        if self._images is not None and sources:
            tokens, images = self._images.place(tokens, sources, limit)
        self._warnings.check_seed(tokens, params)
        seed = self._seeds.getrandbits(128) if params.seed is None else params.seed
        requests, speculative, number = [], self.config.speculative_config, next(self._request_ids)
        # With a store, requests may draft from each other anyway, so equal prompts count as samples of one.
        group = hash(tuple(tokens)) if speculative and speculative.store_tokens else number
        for index in range(params.n):
            max_length = min(limit, len(tokens) + (params.max_tokens or limit))
            request = Request(list(tokens), params, max_length, _noise_key(seed, index), stop_ids, prediction)
            request.early_banned_ids, request.grammar, request.streams = early_banned_ids, reply.grammar, streams
            request.images, request.sample_group = images, 1 + group % (2**31 - 1)
            request.synthetic_rates = speculative.synthetic_rates if speculative else ()
            request.wants_prompt_logprobs = index == 0 and params.prompt_logprobs is not None
            request.bad_words = bad_words
            requests.append(request)
        return Generation(str(number), text, requests, tokenizer, reply.format)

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

    def _read_prompt(self, prompt: Prompt) -> tuple[str | None, list[int], Sources]:
        fields: Any = {"prompt": prompt} if isinstance(prompt, str) else prompt
        if isinstance(prompt, list | tuple | np.ndarray):
            fields = {"prompt_token_ids": prompt}
        if not isinstance(fields, Mapping) or not fields:
            checks.refuse("a prompt", "a string, a list of ids, or a dict with 'prompt' or 'prompt_token_ids'", prompt)
        fields = checks.supported_options("a prompt", fields, PROMPT_KEYS, vllm_options.PROMPT)
        sources = self._check_takes(sources_in(fields.get("multi_modal_data")))
        if "prompt_token_ids" not in fields:
            text = checks.text("prompt", fields.get("prompt"))
            tokens = self.tokenizer.encode_prompt(self._unless_huge(text))
            return text, checks.token_ids("the encoded prompt", tokens, vocab_size=self.vocab_size), sources
        tokens = checks.token_ids("prompt_token_ids", fields["prompt_token_ids"], vocab_size=self.vocab_size)
        return None if fields.get("prompt") is None else checks.text("prompt", fields["prompt"]), tokens, sources

    def _unless_huge(self, prompt: str) -> str:
        if self.tokenizer.is_far_longer(prompt, limit := self.engine.loop.limits.max_model_len):
            raise ValueError(
                f"the prompt has {len(prompt)} characters, which leaves no room within max_model_len={limit}"
            )
        return prompt

    def _check_takes(self, sources: Sources) -> Sources:
        if sources and self._images is None:
            is_off = "language_model_only is set" if self.config.language_model_only else "limit_mm_per_prompt is 0"
            reason = "this model has no vision tower" if self.config.max_images else is_off
            raise ValueError(f"{next(iter(sources))} is an image, and {reason}")
        return sources

    def _check_token_options(self, params: SamplingParams, bad_words: list[list[int]]) -> frozenset[int]:
        """Checks the options that name tokens, and returns the stop ids together with the end tokens."""
        for name in ("allowed_token_ids", "stop_token_ids", "logit_bias"):
            checks.token_ids(name, list(getattr(params, name) or ()), vocab_size=self.vocab_size)
        stop_ids = frozenset(params.stop_token_ids or ()) | self._end_ids
        checks.items("stop_token_ids, with the model's end tokens,", stop_ids, "ids", MAX_STOP_IDS)
        banned = {token for token, bias in (params.logit_bias or {}).items() if bias == -math.inf}
        banned |= stop_ids if params.min_tokens else set()
        banned |= {word[-1] for word in bad_words}
        if banned.issuperset(params.allowed_token_ids or range(min(self.vocab_size, len(banned) + 1))):
            raise ValueError(
                "allowed_token_ids, logit_bias, bad_words and min_tokens together leave no token to choose"
            )
        return stop_ids

    def _encode_bad_words(self, words: Sequence[str]) -> list[list[int]]:
        """Most tokenizers spell a word differently after a space, so both spellings are banned."""
        if any(self.tokenizer.is_far_longer(word, MAX_BAD_WORD_TOKENS) for word in words):
            raise ValueError(f"an entry of bad_words is far longer than the limit of {MAX_BAD_WORD_TOKENS} tokens")
        spellings = (space + word.lstrip() for word in words for space in ("", " "))
        encoded = (self.tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings)
        field = "each entry of bad_words, as tokens,"
        return [
            checks.token_ids(field, ids, vocab_size=self.vocab_size, most=MAX_BAD_WORD_TOKENS) for ids in encoded if ids
        ]

    def _encode_prediction(self, prediction: str | None) -> list[int]:
        if prediction and not self.engine.loop.policy.drafter.reads_predictions:
            self._warnings.warn_of_unused_prediction()
        elif prediction:
            enough = CHARACTERS_PER_TOKEN * self.engine.loop.limits.max_model_len
            tokens = self.tokenizer.encode(prediction[:enough], add_special_tokens=False)
            return [token for token in tokens if token < self.vocab_size]
        return []


def progress_bar() -> Progress:
    """It is shown only on a terminal, and disappears at the end."""
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not console.is_terminal)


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
