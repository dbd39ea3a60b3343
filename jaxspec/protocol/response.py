"""Writes the outputs for one body as a response, or as the chunks of a stream."""

from collections.abc import Iterator, Sequence

from jaxspec.outputs import CompletionOutput, RequestOutput
from jaxspec.protocol.body import Style
from jaxspec.protocol.choices import ChoiceWriter, GetTokenizer, Json


class ResponseWriter:
    def __init__(self, style: Style, get_tokenizer: GetTokenizer, *, name: str, model: str, created: int) -> None:
        self._style, self._get_tokenizer = style, get_tokenizer
        chat_object = "chat.completion.chunk" if style.streams else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if style.is_chat else 'cmpl'}-{name}",
            "object": chat_object if style.is_chat else "text_completion",
            "created": created,
            "model": model,
        }
        self._choices: dict[int, ChoiceWriter] = {}
        self._latest: dict[int, RequestOutput] = {}  # For each prompt, by the index of its first choice.
        self._completion_tokens = 0

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """Takes the finished output of each prompt."""
        choices = [
            self._choice(prompt * len(output.outputs), output, sample)
            for prompt, output in enumerate(outputs)
            for sample in output.outputs
        ]
        return {**self._head, "choices": choices, "usage": self._usage(), **self._chat_prompt(outputs[0])}

    def chunks(self, first_choice: int, output: RequestOutput) -> Iterator[Json]:
        """Takes what is new for one prompt, whose samples are the choices from `first_choice` on."""
        for sample in output.outputs:
            prompt = {} if self._latest else self._chat_prompt(output)
            pieces = [sample]
            if self._style.is_chat and first_choice + sample.index not in self._choices:
                # OpenAI's SDK counts the logprobs of a choice's first chunk twice, so that chunk holds only the role.
                pieces.insert(0, CompletionOutput(sample.index, "", [], None, None, None, None))
            for piece in pieces:
                chunk = {**self._head, "choices": [self._choice(first_choice, output, piece)], **prompt}
                yield chunk | {"usage": self._usage()} if self._style.repeats_usage else chunk
                prompt = {}

    def last_chunks(self) -> list[Json]:
        return [{**self._head, "choices": [], "usage": self._usage()}] if self._style.ends_with_usage else []

    def _choice(self, first_choice: int, output: RequestOutput, sample: CompletionOutput) -> Json:
        self._latest[first_choice] = output
        self._completion_tokens += 0 if self._style.only_echoes else len(sample.token_ids)
        if (index := first_choice + sample.index) not in self._choices:
            self._choices[index] = ChoiceWriter(index, self._style, self._get_tokenizer)
        return self._choices[index].write(output, sample)

    def _chat_prompt(self, output: RequestOutput) -> Json:
        """vLLM puts a chat's prompt ids beside the choices, and a text completion's inside them."""
        is_wanted = self._style.is_chat and self._style.returns_token_ids
        return {"prompt_token_ids": output.prompt_token_ids} if is_wanted else {}

    def _usage(self) -> Json:
        """A prompt counts once, however many samples it has."""
        outputs = self._latest.values()
        counts = usage(sum(len(output.prompt_token_ids) for output in outputs), self._completion_tokens)
        if self._style.reports_cache:
            counts["prompt_tokens_details"] = {"cached_tokens": sum(output.num_cached_tokens for output in outputs)}
        return counts


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    total = prompt_tokens + completion_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total}


def sample_error(output: RequestOutput) -> str | None:
    """Returns why a sample failed, if one did. OpenAI's format has no finish reason for that."""
    return next((str(sample.stop_reason) for sample in output.outputs if sample.finish_reason == "error"), None)
