"""Wrote the folder `release_0_1_0` by running commit 7197e64. That folder must never be written again.

It stands for users' scripts and files, so a test that disagrees with it has found a break. To pin a later release as
well, record into a new folder. With OLD as a checkout of the release and the `ray` extra installed, copy this
folder to OLD/tests and run this in OLD:

    PYTHONPATH=$PWD:$PWD/kernels python -m tests.compat.record NEW_FOLDER
"""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import jaxspec
from jaxspec.batch.ray import Predictor
from tests.compat import cases, interface

VOCAB, HIDDEN, INNER, LAYERS = 257, 16, 24, 4
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "eos_token_id": VOCAB - 1,
}
LAYER = {
    "input_layernorm": (HIDDEN,),
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (HIDDEN // 2, HIDDEN),
    "self_attn.v_proj": (HIDDEN // 2, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "post_attention_layernorm": (HIDDEN,),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
TOKENIZER_MEMBERS = (  # The tokenizer's other members are not in the manual.
    "__len__",
    "apply_chat_template",
    "batch_decode",
    "convert_tokens_to_ids",
    "decode",
    "encode",
    "get_vocab",
)
BATCH_ROWS = [
    {"id": "first", "prompt": "one", "max_tokens": 8, "note": "copied"},
    {"prompt": "two", "max_tokens": 8, "temperature": "hot"},
    {"prompt": "three", "max_tokens": 8, "temperature": 0},
    {"prompt": "four", "max_tokens": 8},
    {"prompt_token_ids": [5, 6, 7], "max_tokens": 8, "n": 2, "seed": 9},
    {"messages": [{"role": "user", "content": "six"}], "max_tokens": 8},
    {"prompt": "seven", "ignore_eos": True, "temperature": 0},
]


def write_random_checkpoint(folder, config, shapes):
    random, tensors = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        mean, scale = (1, 0.1) if len(shape) == 1 else (0, 3 * shape[1] ** -0.5 if VOCAB in shape else shape[1] ** -0.5)
        tensors[f"{name}.weight"] = random.normal(mean, scale, shape).astype(np.float32)
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def write_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>", "chat_template": template}))


def record_checkpoints(scratch):
    """Converts a random model, and a random head for each method that `checkpoints/tiny` lacks."""
    shapes = {"model.embed_tokens": (VOCAB, HIDDEN), "lm_head": (VOCAB, HIDDEN), "model.norm": (HIDDEN,)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(LAYERS) for name, shape in LAYER.items()}
    write_random_checkpoint(scratch / "model", CONFIG, shapes)
    write_tokenizer(scratch / "model")
    assert cases.run_command("convert", scratch / "model", "model") == 0

    shapes = {f"layers.0.{name}": shape for name, shape in LAYER.items()} | {"fc": (HIDDEN, 2 * HIDDEN)}
    config = CONFIG | {"num_hidden_layers": 1}
    eagle_shapes = {name: shape for name, shape in shapes.items() if "input_layernorm" not in name}
    write_random_checkpoint(scratch / "eagle", config | {"bias": False}, eagle_shapes)

    shapes |= {"hidden_norm": (HIDDEN,), "norm": (HIDDEN,)}
    shapes |= {f"layers.0.self_attn.{name}_norm": (HIDDEN // 2,) for name in "qk"}
    shapes |= {f"markov_head.markov_w{index}": (VOCAB, 4) for index in (1, 2)}
    config |= {"architectures": ["DSparkDraftModel"], "model_type": "qwen3", "head_dim": HIDDEN // 2, "block_size": 4}
    config |= {"dflash_config": {"mask_token_id": 7, "target_layer_ids": [0, 2], "markov_rank": 4}}
    write_random_checkpoint(scratch / "dspark", config, shapes)
    for method in ("eagle", "dspark"):
        assert cases.run_command("convert", scratch / method, method, "--target", "model") == 0


def record_batch_job():
    """Runs the job to its end, then leaves its output as a kill does: out of order, and with half a line."""
    Path("in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in BATCH_ROWS))
    assert cases.run_command(*cases.BATCH_COMMAND) == 1
    shutil.copy("out.jsonl", "finished.jsonl")
    lines = Path("out.jsonl").read_bytes().splitlines(keepends=True)
    Path("out.jsonl").write_bytes(lines[1] + lines[2] + lines[0] + lines[3][:30])


def record_training(scratch):
    """Stops a run with Ctrl-C half way, keeps its folder, and then keeps the head that resuming gives."""
    prompts = np.random.default_rng(0).integers(VOCAB - 1, size=(10, 4)).tolist()
    Path("prompts.jsonl").write_text("".join(json.dumps({"prompt_token_ids": ids}) + "\n" for ids in prompts))
    command = [sys.executable, "-m", "jaxspec", *cases.TRAIN_COMMAND]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        reports = (line for line in process.stderr if line.startswith("Step "))
        for _ in range(4):
            next(reports)
        process.send_signal(signal.SIGINT)
        process.communicate()
    assert process.returncode == 130
    shutil.copytree("eagle3.training", scratch / "interrupted")
    assert cases.run_command(*cases.TRAIN_COMMAND) == 0
    shutil.rmtree("eagle3.training")
    shutil.copytree(scratch / "interrupted", "eagle3.training")


def record_interface_and_outputs():
    with cases.open_engine(cases.TINY / "target") as llm:
        outputs = {"tiny": cases.generate_samples(llm), "tiny_logprobs": cases.generate_logprobs(llm)}
        classes = {name: interface.describe_class(cls) for name, cls in interface.public_classes(llm).items()}
        metrics = [metric.name for metric in llm.get_metrics()]
    with cases.open_engine(cases.TINY / "target", cases.TINY / "draft", rejection_sample_method="standard") as llm:
        outputs["tiny_standard"] = cases.generate_samples(llm)
    with cases.open_engine("model") as llm:
        outputs |= {"stored": cases.generate_samples(llm), "stored_logprobs": cases.generate_logprobs(llm)}

    classes["LLM.get_tokenizer()"] = {name: classes["LLM.get_tokenizer()"][name] for name in TOKENIZER_MEMBERS}
    for name in ("RequestOutput.metrics", "RequestOutput.metrics.speculative_decoding"):
        del classes[name]["__init__"]  # These classes are not exported, so users do not construct them.
    described = {
        "names": jaxspec.__all__,
        "classes": classes,
        "Predictor": interface.describe_class(Predictor),
        "metrics": metrics,
        "commands": interface.describe_commands(),
    }
    Path("interface.json").write_text(json.dumps(described, indent=1) + "\n")
    Path("outputs.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    with contextlib.chdir(sys.argv[1]), tempfile.TemporaryDirectory() as scratch:
        record_checkpoints(Path(scratch))
        record_batch_job()
        record_training(Path(scratch))
        record_interface_and_outputs()
