"""The source of the running interpreter's standard library, and a tokenizer for it."""

import json
import sysconfig
import zlib
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END_TOKEN, END_ID = "<|endoftext|>", 0
EXCLUDED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}
BUILD_FILE_PREFIXES = ("_sysconfig", "config-", "sitecustom")
HOLD_OUT_ONE_IN = 16


def read_sources() -> tuple[list[str], list[str]]:
    """Returns the training texts and the held-out texts. Tests, data tables and build settings are left out."""
    root = Path(sysconfig.get_path("stdlib"))
    training: list[str] = []
    held_out: list[str] = []
    for path in sorted(root.rglob("*.py")):
        name = path.relative_to(root)
        if EXCLUDED_FOLDERS.isdisjoint(name.parts) and not name.parts[0].startswith(BUILD_FILE_PREFIXES):
            is_held_out = zlib.crc32(name.as_posix().encode()) % HOLD_OUT_ONE_IN == 0
            (held_out if is_held_out else training).append(path.read_text(encoding="utf-8", errors="replace"))
    return training, held_out


def train_tokenizer(texts: list[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {
        "vocab_size": vocab_size,
        "special_tokens": [END_TOKEN],
        "initial_alphabet": alphabet,
        "show_progress": False,
    }
    tokenizer.train_from_iterator(texts, trainers.BpeTrainer(**options))
    return tokenizer


def write_tokenizer(folder: Path, tokenizer: Tokenizer) -> None:
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": END_TOKEN}) + "\n")


def encode(tokenizer: Tokenizer, texts: list[str]) -> np.ndarray:
    return np.concatenate([[*text.ids, END_ID] for text in tokenizer.encode_batch_fast(texts)], dtype=np.int32)


def random_windows(tokens: np.ndarray, rows: int, width: int, rng: np.random.Generator) -> np.ndarray:
    return tokens[rng.integers(len(tokens) - width, size=(rows, 1)) + np.arange(width)]


def repeated_share(prompt: list[int], answer: list[int], n: int = 4) -> float:
    """The share of the answer's tokens that end an n-gram which occurred earlier in the prompt or the answer."""
    tokens = prompt + answer
    grams = [tuple(tokens[max(0, end - n) : end]) for end in range(1, len(tokens) + 1)]
    return sum(grams[i] in grams[:i] for i in range(len(prompt), len(tokens))) / len(answer)
