"""Small tokenizer folders in the layouts that published models use, and the questions that tests ask of each."""

import json

from tokenizers.pre_tokenizers import ByteLevel

TEXTS = ["go", " go  go", "go</s>go", "<s> go\n", "go <end> go<tool>o", "<pad><image>go", "é🚀", ""]
TEMPLATE = (
    "{{ bos_token }}{{ image_token }}{% for m in messages %}{{ m.content | trim }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}go{% endif %}"
)
MESSAGES = [{"role": "user", "content": " go "}, {"role": "assistant", "content": "og"}]


def added(content, **flags):
    off = dict.fromkeys(("special", "normalized", "single_word", "lstrip", "rstrip"), False)
    return {"content": content} | off | flags


def tokenizer_json(pieces, merges, *, appends=(), byte_fallback=False, **parts):
    vocab = {piece: i for i, piece in enumerate(["<s>", "</s>", "<unk>", *pieces, *map("".join, merges)])}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text]
    single += [{"SpecialToken": {"id": token, "type_id": 0}} for token in appends]
    special = {token: {"id": token, "ids": [vocab[token]], "tokens": [token]} for token in ("<s>", "</s>")}
    pair = [*single, {"Sequence": {"id": "B", "type_id": 0}}]
    return {
        "version": "1.0",
        "added_tokens": [added(token, id=vocab[token], special=True) for token in ("<s>", "</s>")],
        "model": {"type": "BPE", "vocab": vocab, "merges": merges, "byte_fallback": byte_fallback},
        "post_processor": {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special},
    } | parts


def byte_level(*extra_tokens, **options):
    """The first free id is 261."""
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    merges = [["g", "o"], ["Ġ", "go"]]
    spec = tokenizer_json(sorted(ByteLevel.alphabet()), merges, pre_tokenizer=step, decoder=step, **options)
    spec["added_tokens"] += extra_tokens
    return spec


def sentencepiece():
    to_mark = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    to_space = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    strip = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    return tokenizer_json(
        [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁go"],
        [["g", "o"], ["▁", "go"]],
        byte_fallback=True,
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, to_mark]},
        decoder={"type": "Sequence", "decoders": [to_space, {"type": "ByteFallback"}, {"type": "Fuse"}, strip]},
    )


def layout(spec, other_files=None, **config):
    defaults = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    return {"tokenizer.json": spec, "tokenizer_config.json": defaults | config} | (other_files or {})


LLAMA = {"tokenizer_class": "LlamaTokenizer", "unk_token": "<unk>"}
LAYOUTS = {
    "byte level": layout(byte_level()),
    "appends EOS": layout(byte_level(appends=["</s>"])),
    "listed in the config": layout(
        byte_level(), added_tokens_decoder={262: added("<tool>"), 261: added("<end>", special=True)}, eos_token="<end>"
    ),
    "listed with a gap": layout(byte_level(), added_tokens_decoder={270: added("<end>")}),
    "flags in the config": layout(
        byte_level(added("<end>", id=261)), added_tokens_decoder={261: added("<end>", special=True, lstrip=True)}
    ),
    "added_tokens.json": layout(
        byte_level(added("<image>", id=261)),
        {"added_tokens.json": {"<end>": 263, "<tool>": 262, "<pad>": 261}},
        additional_special_tokens=["<end>"],
    ),
    "special_tokens_map.json": layout(
        byte_level(), {"special_tokens_map.json": {"eos_token": added("<end>", rstrip=True), "pad_token": "<pad>"}}
    ),
    "named without ids": layout(byte_level(), pad_token="<pad>", additional_special_tokens=["<tool>", "<end>"]),
    "the model's own roles": layout(byte_level(), extra_special_tokens={"image_token": "<image>"}),
    "legacy false": layout(sentencepiece(), **LLAMA, legacy=False),
    "legacy false in a generic class": layout(sentencepiece(), legacy=False),
    "no prefix space": layout(sentencepiece(), **LLAMA, add_prefix_space=False),
    "legacy false with a listed token": layout(
        sentencepiece(), **LLAMA, legacy=False, added_tokens_decoder={264: added("<end>", normalized=True)}
    ),
}


def write_layout(name, folder):
    for filename, content in LAYOUTS[name].items():
        (folder / filename).write_text(json.dumps(content))
    return folder


def answers(tokenizer):
    """Works with both jaxspec's tokenizer and that of transformers."""
    ids = [tokenizer.encode(text) for text in TEXTS]
    chat = {"conversation": MESSAGES, "chat_template": TEMPLATE, "return_dict": False}
    return {
        "ids": ids,
        "decoded": tokenizer.batch_decode(ids),
        "decoded without special tokens": tokenizer.batch_decode(ids, skip_special_tokens=True),
        "spelled": tokenizer.convert_ids_to_tokens(ids[2]),
        "called": [dict(tokenizer(text, add_special_tokens=False, padding=False)) for text in (TEXTS[0], TEXTS[:2])],
        "special ids": [getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad", "unk")],
        "sizes": [tokenizer.vocab_size, len(tokenizer)],
        "chat": tokenizer.apply_chat_template(**chat, add_generation_prompt=True),
        "continued chat": tokenizer.apply_chat_template(**chat, continue_final_message=True),
    }
