"""Builds two small tokenizers: a byte-level one, and a SentencePiece one with byte fallback."""

import json

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from jaxspec.text.tokenizer import Tokenizer

CORPUS = ["the cat sat on the mat, a b ab abc", "안녕하세요 안경 세계 😀😁 café"] * 3
SPECIAL = ["<s>", "</s>"]


def byte_level():
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=SPECIAL, initial_alphabet=alphabet)
    backend.train_from_iterator(CORPUS, trainer)
    return backend


def byte_fallback():
    merges = [("▁", "a"), ("▁a", "b"), ("▁", "▁"), ("▁", "안"), ("t", "h")]
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcthé안\ufffd", *map("".join, merges)]
    backend = tokenizers.Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    backend.add_special_tokens(SPECIAL)
    return backend


@pytest.fixture(scope="session")
def make_folder(tmp_path_factory):
    def make(kind="byte_level", *, edit=lambda backend: None, **config):
        folder = tmp_path_factory.mktemp("tokenizer")
        backend = {"byte_level": byte_level, "byte_fallback": byte_fallback}[kind]()
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        edit(backend)
        backend.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | config))
        return folder

    return make


@pytest.fixture(scope="session")
def byte_level_tokenizer(make_folder):
    return Tokenizer.from_folder(make_folder("byte_level"))


@pytest.fixture(scope="session")
def byte_fallback_tokenizer(make_folder):
    return Tokenizer.from_folder(make_folder("byte_fallback"))


@pytest.fixture(scope="session", params=["byte_level", "byte_fallback"])
def any_tokenizer(request):
    return request.getfixturevalue(f"{request.param}_tokenizer")
