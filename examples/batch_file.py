"""Answers every row of a file with `jaxspec batch`. Usage: python examples/batch_file.py [MODEL]

With files that are kept, running the same command again resumes an interrupted job.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
rows = [
    {"id": "capital", "prompt": "The capital of France is"},
    {"id": "story", "prompt": "Once upon a time", "max_tokens": 24},  # A row's own options override the flags.
]

with tempfile.TemporaryDirectory() as folder:
    prompts, results = Path(folder, "prompts.jsonl"), Path(folder, "results.jsonl")
    prompts.write_text("".join(json.dumps(row) + "\n" for row in rows))

    flags = ["--model", model, "--temperature", "0", "--max-tokens", "8"]
    subprocess.run([sys.executable, "-m", "jaxspec", "batch", "-i", prompts, "-o", results, *flags], check=True)

    for result in map(json.loads, results.read_bytes().splitlines()):
        print(f"{result['id']}: {result['text']!r} ({result['usage']['completion_tokens']} tokens)")
