"""The Python interface. A typical vLLM offline script runs after changing its import."""

import functools
import numbers
import os
import threading
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, cast

from rich.console import Console
from rich.progress import Progress

from jaxspec import checks, vllm_options
from jaxspec.config import EngineConfig
from jaxspec.frontend import Frontend, Prompt
from jaxspec.generation import Generation
from jaxspec.outputs import Counter, RequestOutput, Vector
from jaxspec.replies.tools import ToolUse, read_tool_use
from jaxspec.sampling_params import SamplingParams
from jaxspec.text.tokenizer import Tokenizer

Conversation = Sequence[Mapping[str, Any]]
OneOrManyParams = SamplingParams | Sequence[SamplingParams] | None

CHAT_OPTIONS = (
    *("chat_template", "chat_template_kwargs", "add_generation_prompt", "continue_final_message"),
    *("tools", "tool_choice", "parallel_tool_calls"),
)


class LLM:
    """A model, an optional drafter and their cache. Threads may share it. `docs/api.md` lists the options."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._frontend = Frontend(EngineConfig.from_options(model=model, **options))

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt] | None = None,
        sampling_params: OneOrManyParams = None,
        *,
        use_tqdm: bool = True,
        **others: Any,
    ) -> list[RequestOutput]:
        """Completes each prompt, and returns the outputs in the same order. If any prompt is invalid, none starts."""
        checks.supported_options("generate", others, ("prompts", "sampling_params", "use_tqdm"), vllm_options.GENERATE)
        pairs = _pair_with_params(_list_prompts(prompts), sampling_params)
        return self._run([self._frontend.prepare(prompt, params) for prompt, params in pairs], use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: OneOrManyParams = None,
        use_tqdm: bool = True,
        *,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **template_options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation or many. It also takes the other `CHAT_OPTIONS`, such as `tools`."""
        options = {"chat_template": chat_template, "chat_template_kwargs": chat_template_kwargs, **template_options}
        template, tool_use = _read_chat_options("chat", options)
        listed = checks.items("messages", messages, "messages or of conversations")
        pairs = _pair_with_params([listed] if listed and isinstance(listed[0], Mapping) else listed, sampling_params)
        return self._run(
            [self._frontend.prepare_chat(chat, params, template, tool_use) for chat, params in pairs], use_tqdm
        )

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **chat_options: Any
    ) -> Generator[RequestOutput, None, None]:
        """Yields outputs whose `outputs[0]` holds only what is new. Closing or dropping the stream aborts it.

        With a conversation, it takes the options of `chat`.
        """
        params = SamplingParams() if sampling_params is None else sampling_params
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            template, tool_use = _read_chat_options("stream", chat_options)
            return self._frontend.stream(self._frontend.prepare_chat(prompt, params, template, tool_use, streams=True))
        if given := [name for name, value in chat_options.items() if value is not None]:
            raise ValueError(f"stream takes {given[0]!r} only with a conversation, and this is a plain prompt")
        return self._frontend.stream(self._frontend.prepare(cast(Prompt, prompt), params, streams=True))

    def warmup(self, *, structured_outputs: bool = False) -> None:
        """Compiles every program now, so that no later call has to. Those for grammars are compiled only if asked."""
        with_grammars = checks.boolean("structured_outputs", structured_outputs)
        engine, cancelled = self._frontend.engine, threading.Event()
        try:
            engine.call(functools.partial(engine.loop.warm_up, cancelled.is_set, with_grammars)).result()
        finally:
            cancelled.set()  # After a Ctrl-C, the engine's thread must not go on compiling for minutes.

    def get_metrics(self) -> list[Counter | Vector]:
        """Returns the totals since the engine started, under vLLM's names where vLLM has the same metric."""
        loop = self._frontend.engine.loop
        counters, speculation = loop.counters, loop.counters.speculation
        histogram = speculation.acceptance_histogram
        by_position = [sum(histogram[position + 1 :]) for position in range(loop.policy.max_depth)]
        return [
            Counter("vllm:spec_decode_num_drafts", speculation.num_spec_steps),
            Counter("vllm:spec_decode_num_draft_tokens", speculation.num_draft_tokens),
            Counter("vllm:spec_decode_num_accepted_tokens", speculation.num_accepted_draft_tokens),
            Vector("vllm:spec_decode_num_accepted_tokens_per_pos", by_position),
            Counter("vllm:prompt_tokens", counters.prompt_tokens),
            Counter("vllm:generation_tokens", counters.generated_tokens),
            Counter("vllm:prefix_cache_queries", counters.prompt_tokens if loop.policy.caches_prefixes else 0),
            Counter("vllm:prefix_cache_hits", counters.cached_tokens),
            Counter("vllm:num_preemptions", loop.scheduler.num_preemptions),
            Counter("jaxspec:compiled_programs", len(loop.runner.programs.compiled)),
        ]

    def get_tokenizer(self) -> Tokenizer:
        return self._frontend.tokenizer

    def close(self) -> None:
        """Stops the engine and frees the device's memory. Calls that are still running raise a ValueError."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self, generations: list[Generation], show_progress: bool) -> list[RequestOutput]:
        console, outputs = Console(stderr=True), {}
        progress = Progress(console=console, transient=True, disable=not (show_progress and console.is_terminal))
        with progress, closing(self._frontend.run(generations)) as finished:
            task = progress.add_task("Generating", total=len(generations))
            for generation in finished:
                outputs[generation] = generation.output()
                progress.advance(task)
        return [outputs[generation] for generation in generations]


def _read_chat_options(caller: str, given: Mapping[str, Any]) -> tuple[dict[str, Any], ToolUse | None]:
    """Returns the options and variables for the chat template, and what the reply may do with the tools."""
    options = checks.supported_options(caller, given, CHAT_OPTIONS, vllm_options.CHAT)
    variables = options.pop("chat_template_kwargs", None)
    if not isinstance(variables, Mapping | None):
        checks.refuse("chat_template_kwargs", "a dict", variables)
    choice, allows_many = options.pop("tool_choice", None), options.pop("parallel_tool_calls", None)
    template = {**options, **(variables or {})}
    if template.get("tools") is not None:  # It is read more than once, and may be an iterator.
        template["tools"] = checks.items("tools", template["tools"], "JSON schemas")
    return template, read_tool_use(template.get("tools"), choice, allows_many)


def _list_prompts(prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = checks.items("prompts", prompts, "prompts")
    return [listed] if listed and isinstance(listed[0], numbers.Integral) else listed


def _pair_with_params(prompts: list[Any], params: OneOrManyParams) -> list[tuple[Any, SamplingParams]]:
    if params is None or isinstance(params, SamplingParams):
        shared = params or SamplingParams()
        return [(prompt, shared) for prompt in prompts]
    listed = checks.items("sampling_params", params, "SamplingParams, or a single one")
    if len(listed) != len(prompts):
        raise ValueError(f"sampling_params has {len(listed)} entries for {len(prompts)} prompts")
    return list(zip(prompts, listed, strict=True))
