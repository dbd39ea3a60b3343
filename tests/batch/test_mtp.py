"""A job on a hybrid model that drafts with its own head."""

import json
import re

from jaxspec.loading.convert import convert


def test_a_job_begun_without_a_drafter_resumes_with_the_converted_models_head(workspace, tiny_hybrid, tmp_path):
    workspace.model = tmp_path / "native"
    convert(str(tiny_hybrid), workspace.model, target=None, revision=None, dtype="auto", layout="native")
    workspace.write({"prompt": f"prompt {seed}", "seed": seed, "max_tokens": 24} for seed in range(4))
    flags = ["--max-num-seqs", "1", "--max-model-len", "64", "--max-num-batched-tokens", "16"]
    assert workspace.run(*flags) == 0, workspace.message
    plain = workspace.records()

    workspace.output.write_text(json.dumps(plain[0]) + "\n")
    assert workspace.run(*flags, "--drafter", "mtp", "--num-speculative-tokens", "3") == 0, workspace.message
    assert workspace.records() == plain and "1 from an earlier run" in workspace.message
    assert float(re.search(r"([\d.]+) tokens/step", workspace.message)[1]) > 1


def test_a_job_on_a_model_without_a_head_is_refused_and_writes_nothing(workspace, tiny_model):
    workspace.model = tiny_model
    workspace.write_prompts(1)
    assert workspace.run("--drafter", "mtp") == 2
    assert "needs an MTP head" in workspace.message and not workspace.output.exists()
