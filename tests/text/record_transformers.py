"""Records the answers of transformers' tokenizer for each layout, so that the tests need not install transformers.

Run `python -m tests.text.record_transformers` in an environment with transformers and jinja2. PyTorch is not needed.
"""

import json
import tempfile
from pathlib import Path

import transformers

from tests.text.layouts import LAYOUTS, answers, write_layout

if __name__ == "__main__":
    with Path(__file__).with_name("transformers_answers.jsonl").open("w", encoding="utf-8") as output:
        for name in LAYOUTS:
            with tempfile.TemporaryDirectory() as folder:
                tokenizer = transformers.AutoTokenizer.from_pretrained(write_layout(name, Path(folder)))
            row = {"layout": name, "transformers": transformers.__version__, "answers": answers(tokenizer)}
            print(json.dumps(row, ensure_ascii=False), file=output)
