"""The Python interface. A typical vLLM offline script runs after changing its import."""

import functools
import numbers
import os
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, Self, cast

from jaxspec import checks, vllm_options
from jaxspec.config import EngineConfig
from jaxspec.engine.metrics import read_metrics
from jaxspec.engine_args import EngineArgs
from jaxspec.frontend import Frontend, Prompt, progress_bar
from jaxspec.generation import Generation
from jaxspec.outputs import Metric, RequestOutput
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

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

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
        generations = [self._frontend.prepare_chat(chat, params, template, tool_use) for chat, params in pairs]
        return self._run([generations[0].interactive()] if len(generations) == 1 else generations, use_tqdm)

    def stream(
        self, prompt: Prompt | Conversation, sampling_params: SamplingParams | None = None, **chat_options: Any
    ) -> Generator[RequestOutput, None, None]:
        """Yields outputs whose `outputs[0]` holds only what is new. Closing or dropping the stream aborts it.

        With a conversation, it takes the options of `chat`.
        """
        params = SamplingParams() if sampling_params is None else sampling_params
        if isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            template, tool_use = _read_chat_options("stream", chat_options)
            generation = self._frontend.prepare_chat(prompt, params, template, tool_use, streams=True)
        elif given := [name for name, value in chat_options.items() if value is not None]:
            raise ValueError(f"stream takes {given[0]!r} only with a conversation, and this is a plain prompt")
        else:
            generation = self._frontend.prepare(cast(Prompt, prompt), params, streams=True)
        return self._frontend.stream(generation.interactive())

    def warmup(self, *, structured_outputs: bool = False, images: bool = False) -> None:
        """Compiles every program now, so that no later call has to; those for grammars and images only if asked."""
        self._frontend.warm_up(
            structured_outputs=checks.boolean("structured_outputs", structured_outputs),
            images=checks.boolean("images", images),
        )

    def update_weights(self, weights: Any, *, drafter: bool = False) -> None:
        """Replaces weights by copies of arrays of JAX or NumPy, given under Hugging Face's names. It empties the cache.

        If any name or array is wrong, nothing changes.
        """
        self._frontend.control.update_weights(weights, drafter)

    def reset_prefix_cache(self) -> bool:
        """Always returns True, as vLLM does when it succeeds. Running requests are computed again from their tokens."""
        self._frontend.control.reset_prefix_cache()
        return True

    def sleep(self, level: int = 1, mode: str = "abort") -> None:
        """Level 0 only pauses. Level 1 frees the cache and moves the weights to the host, and level 2 drops them."""
        self._frontend.control.sleep(level, mode)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        """Undoes `sleep`, for all of "weights", "kv_cache" and "scheduling" or for those in `tags`."""
        self._frontend.control.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._frontend.control.is_sleeping

    def get_metrics(self) -> list[Metric]:
        """Counters and histograms cover the time since the engine started. The names are vLLM's where it has one."""
        return read_metrics(self._frontend.engine.loop)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the options in the model's generation_config.json. `generate` and `chat` do not apply them."""
        return SamplingParams(**self._frontend.sampling_defaults())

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
        outputs = {}
        with _progress(len(generations), show_progress) as advance, closing(self._frontend.run(generations)) as done:
            for generation in done:
                outputs[generation] = generation.output()
                advance()
        return [outputs[generation] for generation in generations]


@contextmanager
def _progress(total: int, is_wanted: bool) -> Iterator[Callable[[], None]]:
    if not is_wanted:  # Even a hidden bar takes long enough to build that it delays the first token.
        yield lambda: None
        return
    with progress_bar() as progress:
        yield functools.partial(progress.advance, progress.add_task("Generating", total=total))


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
