"""A model's tokenizer, with the part of transformers' interface that vLLM scripts use."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache, cached_property
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

from jaxspec import checks
from jaxspec.text import files
from jaxspec.text.chat import choose_template, render_chat

# A byte-level vocabulary writes each byte as one character. A byte that is visible in Latin-1 stands for itself, and
# the other bytes are given the characters from U+0100 on, in order.
_VISIBLE_BYTES = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE_BYTES} | {
    chr(256 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE_BYTES)))
}

_LONG_TEXT = 20_000  # Encoding this many characters takes some milliseconds.
_TENSOR_OPTIONS = ("padding", "truncation", "max_length", "return_tensors", "return_dict")
_DECODE_OPTIONS = {"clean_up_tokenization_spaces": (False,)}


class Encoding(dict[str, Any]):
    """The result of calling a tokenizer. As in transformers, its entries can also be read as attributes."""

    input_ids = property(lambda self: self["input_ids"])
    attention_mask = property(lambda self: self["attention_mask"])


class Tokenizer:
    """Wraps a tokenizer of the `tokenizers` library, called the backend, with a model's settings and templates."""

    def __init__(
        self,
        backend: Any,
        named_tokens: Mapping[str, str],
        chat_templates: Mapping[str, str],
        response_template: Any = None,
    ) -> None:
        self._backend, self._named_tokens, self._chat_templates = backend, named_tokens, chat_templates
        self.has_chat_template, self.response_template = bool(chat_templates), response_template
        self.chat_template_sources = tuple(chat_templates.values())
        self._added_tokens = (
            backend.added_tokens if hasattr(backend, "added_tokens") else backend.get_added_tokens_decoder()
        )
        self.added_tokens: dict[int, str] = {token: added.content for token, added in self._added_tokens.items()}
        self.special_tokens: dict[int, str] = {
            token: added.content
            for token, added in self._added_tokens.items()
            if added.special or added.content in named_tokens.values()
        }
        base_vocab = backend.get_vocab(with_added_tokens=False)
        self.vocab_size = len(base_vocab)  # As in transformers, only `len` counts the added tokens.
        self._id_limit = max([*base_vocab.values(), *self._added_tokens], default=-1) + 1
        # Before tokenizers 1.0, a byte-level decoder reads the accented letters of an added token as single bytes.
        self._literal_tokens = {
            token: added.content
            for token, added in self._added_tokens.items()
            if added.content not in base_vocab
            and _BYTE_OF_CHARACTER.keys() >= set(added.content)
            and added.content not in backend.decode([token], skip_special_tokens=False)
        }
        self._cached_token_bytes = cache(self._compute_token_bytes)

        self.bos_token, self.bos_token_id = self._token_and_id("bos_token")
        self.eos_token, self.eos_token_id = self._token_and_id("eos_token")
        self.pad_token, self.pad_token_id = self._token_and_id("pad_token")
        self.unk_token, self.unk_token_id = self._token_and_id("unk_token")
        self.special_tokens_map, self.chat_template = dict(named_tokens), chat_templates.get("default")
        self.all_special_ids, self.all_special_tokens = list(self.special_tokens), list(self.special_tokens.values())

    @classmethod
    def from_folder(cls, folder: Path) -> "Tokenizer":
        settings = files.read_settings(folder)
        backend = files.read_backend(folder, settings)
        named_tokens, chat_templates = files.named_tokens(folder, settings), files.read_chat_templates(folder)
        return cls(backend, named_tokens, chat_templates, settings.get("response_template"))

    def __call__(self, text: str | Iterable[str], add_special_tokens: bool = True, **options: Any) -> Encoding:
        """Encodes one text or a list of texts."""
        given = [name for name, value in options.items() if value or name not in _TENSOR_OPTIONS]
        checks.known_names("calling the tokenizer", given, ["text", "add_special_tokens"])
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return Encoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(row, add_special_tokens) for row in checks.items("text", text, "strings")]
        return Encoding(input_ids=rows, attention_mask=[[1] * len(ids) for ids in rows])

    def __len__(self) -> int:
        return self._backend.get_vocab_size()

    def get_vocab(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def get_added_vocab(self) -> dict[str, int]:
        return {text: token for token, text in self.added_tokens.items()}

    def get_chat_template(self, chat_template: str | None = None, tools: Any = None) -> str:
        return choose_template(self._chat_templates, chat_template, tools is not None)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        if len(checks.text("text", text)) < _LONG_TEXT:
            return list(self._backend.encode(text, add_special_tokens=add_special_tokens).ids)
        # Only a batch releases the GIL, which the engine's thread needs meanwhile.
        return list(self._backend.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids)

    def is_far_longer(self, text: str, num_tokens: int) -> bool:
        """Whether the text has over twice as many tokens. Encoding megabytes at once takes minutes and gigabytes."""
        if len(text) <= max(_LONG_TEXT, 8 * num_tokens):
            return False
        pieces = (text[start : start + _LONG_TEXT] for start in range(0, len(text), _LONG_TEXT))
        counts = accumulate(len(self.encode(piece, add_special_tokens=False)) for piece in pieces)
        return any(count > 2 * num_tokens for count in counts)

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return self.convert_ids_to_tokens(self.encode(text, add_special_tokens))

    def encode_prompt(self, text: str) -> list[int]:
        """Encodes a text to be continued, without the end token that some tokenizers append for training.

        After an end token, a model would start an unrelated text.
        """
        ids = self.encode(text)
        return ids[: len(ids) - self._num_appended_tokens]

    def decode(self, ids: int | Iterable[int], skip_special_tokens: bool = False, **others: Any) -> str:
        if others:
            checks.supported_options("decode", others, ["ids", "skip_special_tokens"], _DECODE_OPTIONS)
        tokens = checks.token_ids("ids", ids if isinstance(ids, Iterable) else [ids])
        shown = [token for token in tokens if self.appears_in_text(token, skip_special_tokens)]
        return "".join(
            "".join(map(self.token_text, run))
            if literal
            else self._backend.decode(list(run), skip_special_tokens=False)
            for literal, run in groupby(shown, key=self._literal_tokens.__contains__)
        )

    def batch_decode(
        self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False, **others: Any
    ) -> list[str]:
        return [self.decode(ids, skip_special_tokens, **others) for ids in sequences]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(checks.items("tokens", tokens, "tokens")))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """Returns the id of each token, or None for a token that the vocabulary lacks."""
        find = self._backend.token_to_id
        return find(tokens) if isinstance(tokens, str) else list(map(find, tokens))

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        """Returns tokens as the vocabulary spells them, with None for an id that has no token."""
        if isinstance(ids, Iterable):
            return list(map(self.convert_ids_to_tokens, ids))
        token = checks.integer("each id in ids", ids, 0)
        return self._backend.id_to_token(token) if token < self._id_limit else None

    def apply_chat_template(
        self,
        conversation: Any,
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | os.PathLike | None = None,
        tools: Any = None,
        **kwargs: Any,
    ) -> Any:
        """Returns the prompt as token ids or as text. Other keywords, such as `enable_thinking`, go to the template."""
        for option in _TENSOR_OPTIONS:
            if kwargs.get(option):
                raise ValueError(f"apply_chat_template does not support {option!r}; it returns a list or a string")
        options = kwargs | {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "chat_template": chat_template,
            "tools": tools,
        }

        def apply(messages: Any) -> str | list[int]:
            prompt = self.render_chat(messages, options)
            return self.encode(prompt, add_special_tokens=False) if tokenize else prompt

        is_batch = isinstance(conversation, list) and conversation and all(isinstance(c, list) for c in conversation)
        return list(map(apply, conversation)) if is_batch else apply(conversation)

    def render_chat(self, messages: Any, options: Mapping[str, Any]) -> str:
        """Returns the prompt for a conversation. Encode it without special tokens, since the template writes them.

        `options` may hold `chat_template`, `tools`, `continue_final_message` and `add_generation_prompt`, which is on
        unless the final message is continued. Every other entry is a template variable.
        """
        return render_chat(self._chat_templates, messages, {**self._named_tokens, **options})

    def mismatch(self, other: "Tokenizer") -> str | None:
        """Returns the reason why a model with the `other` tokenizer cannot draft for this one, or None if it can.

        Either may have more tokens. Added tokens may differ, because related models often rename their reserved tokens.
        """
        both_added = self._added_tokens.keys() & other._added_tokens.keys()
        for token in range(min(self._id_limit, other._id_limit)):
            ours, theirs = self._backend.id_to_token(token), other._backend.id_to_token(token)
            if ours != theirs and None not in (ours, theirs) and token not in both_added:
                return f"token {token} is {ours!r} for the target but {theirs!r} for the draft model"
        return None

    def appears_in_text(self, token: int, skip_special_tokens: bool) -> bool:
        """Tells whether the id adds to the text. A skipped special token and an id that pads the embedding do not."""
        if token >= self._id_limit or (skip_special_tokens and token in self.special_tokens):
            return False
        return self._backend.id_to_token(token) is not None

    def token_bytes(self, token: int, *, starts_text: bool = False) -> bytes:
        """Returns the UTF-8 bytes that the token adds to a text, which may be only part of a character.

        A SentencePiece token keeps its leading space unless it starts the text. An id without a token has no bytes.
        """
        return self._cached_token_bytes(token, starts_text)

    def token_text(self, token: int) -> str:
        r"""Returns `token_bytes` as text. Bytes of a partial character are escaped (`\xf0`) to stay distinct."""
        return self.token_bytes(token).decode(errors="backslashreplace")

    def _compute_token_bytes(self, token: int, starts_text: bool) -> bytes:
        if not self.appears_in_text(token, skip_special_tokens=False):
            return b""
        if token in self._literal_tokens:
            return self._literal_tokens[token].encode()
        alone = self._backend.decode([token], skip_special_tokens=False)
        if "\N{REPLACEMENT CHARACTER}" in alone and (spelling := self._backend.id_to_token(token)):
            if re.fullmatch("<0x[0-9A-Fa-f]{2}>", spelling):
                return bytes.fromhex(spelling[3:5])
            if all(character in _BYTE_OF_CHARACTER for character in spelling):
                return bytes(_BYTE_OF_CHARACTER[character] for character in spelling)
        if starts_text:
            return alone.encode()
        # SentencePiece drops a space at the start of a text, so the token is decoded twice and the second copy is kept.
        return self._backend.decode([token, token], skip_special_tokens=False)[len(alone) :].encode()

    def _token_and_id(self, role: str) -> tuple[str | None, int | None]:
        token = self._named_tokens.get(role)
        return token, self._backend.token_to_id(token) if token else None

    @cached_property
    def _num_appended_tokens(self) -> int:
        """How many tokens `encode` adds after a text. The sample is from the vocabulary, so it can be encoded."""
        texts = (self.decode(token, skip_special_tokens=True) for token in range(len(self)))
        sample = next((text for text in texts if text.isalnum()), "")
        plain = self.encode(sample, add_special_tokens=False)
        return self.encode(sample)[::-1].index(plain[-1]) if plain else 0
