"""Writes one sample as a choice of a response, or a piece of a sample as a choice of a chunk."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from jaxspec.outputs import CompletionOutput, Logprob, RequestOutput
from jaxspec.protocol.body import Style

if TYPE_CHECKING:
    from jaxspec.text.tokenizer import Tokenizer

Json = dict[str, Any]
GetTokenizer = Callable[[], "Tokenizer"]  # It is called only when text is needed, since an engine may have none.
Candidates = dict[int, Logprob]

LOWEST_LOGPROB = -9999.0  # JSON has no infinity, so OpenAI's API sends this.


@dataclass
class ChoiceWriter:
    """Writes the pieces of one choice in order. A whole sample is a single piece."""

    index: int
    style: Style
    get_tokenizer: GetTokenizer
    _has_started: bool = False
    _has_calls: bool = False
    _text_offset: int = 0

    def write(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        style, is_first = self.style, not self._has_started
        self._has_started, self._has_calls = True, self._has_calls or bool(sample.tool_calls)
        if style.only_echoes:
            logprobs: list[Candidates] | None = None if sample.logprobs is None else []
            sample = replace(sample, text="", token_ids=[], logprobs=logprobs, finish_reason="length", stop_reason=None)

        choice: Json = {"index": self.index}
        if not style.is_chat:
            choice |= self._text(output if style.echoes and is_first else None, sample)
        elif style.streams:
            choice |= {"delta": _delta(sample, is_first), "logprobs": self._chat_logprobs(sample)}
        else:
            choice |= {"message": sample.as_message(), "logprobs": self._chat_logprobs(sample)}
        # As in OpenAI's API, a reply ends with "stop" if the request named the tool to call.
        has_chosen_calls = self._has_calls and sample.finish_reason == "stop" and not style.names_tool
        choice["finish_reason"] = "tool_calls" if has_chosen_calls else sample.finish_reason
        choice["stop_reason"] = sample.stop_reason
        if style.returns_token_ids:
            choice["token_ids"] = sample.token_ids
            if is_first and not style.is_chat:
                choice["prompt_token_ids"] = output.prompt_token_ids
        return choice

    def _chat_logprobs(self, sample: CompletionOutput) -> Json | None:
        def entry(token_id: int, token: Logprob) -> Json:
            spelling = list(self.get_tokenizer().token_bytes(token_id))
            return {"token": self._name(token_id, token.decoded_token), "logprob": _finite(token), "bytes": spelling}

        if sample.logprobs is None:
            return None
        tokens = []
        for token_id, candidates in zip(sample.token_ids, sample.logprobs, strict=True):
            likeliest = [entry(*candidate) for candidate in _by_rank(candidates)[: self.style.num_alternatives]]
            tokens.append({**entry(token_id, candidates[token_id]), "top_logprobs": likeliest})
        return {"content": tokens}

    def _text(self, echoed: RequestOutput | None, sample: CompletionOutput) -> Json:
        text, token_ids = sample.text, sample.token_ids
        positions: Sequence[Candidates | None] = sample.logprobs or []
        if echoed is not None:
            prompt_ids = echoed.prompt_token_ids
            text = (self.get_tokenizer().decode(prompt_ids) if echoed.prompt is None else echoed.prompt) + text
            token_ids, positions = prompt_ids + token_ids, [*(echoed.prompt_logprobs or ()), *positions]
        return {
            "text": text,
            "logprobs": None if sample.logprobs is None else self._text_logprobs(token_ids, positions),
        }

    def _text_logprobs(self, token_ids: list[int], positions: Sequence[Candidates | None]) -> Json:
        """The prompt's first token has no logprobs. An offset is the length of all the tokens' names before it."""
        pairs = list(zip(token_ids, positions, strict=True))
        names = [
            self._name(token, self.get_tokenizer().token_text(token) if at is None else at[token].decoded_token)
            for token, at in pairs
        ]
        *offsets, self._text_offset = itertools.accumulate(map(len, names), initial=self._text_offset)
        return {
            "tokens": names,
            "token_logprobs": [at and _finite(at[token]) for token, at in pairs],
            "top_logprobs": [at and self._logprobs_by_name(at) for at in positions],
            "text_offset": offsets,
        }

    def _logprobs_by_name(self, candidates: Candidates) -> dict[str, float]:
        """Two tokens can have the same text. The less likely one is then named by its id, so that both are kept."""
        logprobs: dict[str, float] = {}
        for token_id, token in _by_rank(candidates):
            text = None if token.decoded_token in logprobs else token.decoded_token
            logprobs[self._name(token_id, text)] = _finite(token)
        return logprobs

    def _name(self, token_id: int, text: str | None) -> str:
        return f"token_id:{token_id}" if text is None or self.style.names_tokens_by_id else text


def _delta(sample: CompletionOutput, is_first: bool) -> Json:
    """Clients join the strings of all deltas, so the role and a call's id and name are sent only once."""
    delta: Json = {"role": "assistant", "content": ""} if is_first else {}
    if content := sample.text if sample.content is None else sample.content:
        delta["content"] = content
    if sample.reasoning:  # Clients use either name.
        delta |= {"reasoning": sample.reasoning, "reasoning_content": sample.reasoning}
    for call in sample.tool_calls:
        piece: Json = {"index": call.index, "function": {"arguments": call.arguments}}
        if call.id is not None:
            piece |= {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        delta.setdefault("tool_calls", []).append(piece)
    return delta


def _finite(token: Logprob) -> float:
    return max(LOWEST_LOGPROB, token.logprob)


def _by_rank(candidates: Candidates) -> list[tuple[int, Logprob]]:
    return sorted(candidates.items(), key=lambda candidate: candidate[1].rank)
