"""Times the compiling of JSON schemas for a tokenizer. With --samples, it also validates a model's outputs."""

import argparse
import json
import statistics
import time
from collections import Counter
from pathlib import Path

import jsonschema

from jaxspec import LLM, SamplingParams, StructuredOutputsParams
from jaxspec.grammar.compiler import compile_grammar
from jaxspec.loading.files.hub import fetch_tokenizer_folder
from jaxspec.replies.plan import vocabulary_of
from jaxspec.structured_outputs import expression_of
from jaxspec.text.tokenizer import Tokenizer


def time_compiling(model: str, paths: list[Path]) -> dict[Path, StructuredOutputsParams]:
    """Returns the schemas that compile. Each time is that of the first compiling, with no cache."""
    tokenizer = Tokenizer.from_folder(fetch_tokenizer_folder(model, None))
    start = time.perf_counter()
    vocabulary = vocabulary_of(tokenizer, len(tokenizer))
    print(f"{vocabulary.size:,} tokens, arranged once in {time.perf_counter() - start:.2f} s")
    accepted, seconds = {}, []
    for path in paths:
        structured = StructuredOutputsParams(json=path.read_text())
        start = time.perf_counter()
        try:
            grammar = compile_grammar(expression_of(structured), vocabulary)
        except ValueError as error:
            print(f"{path.name}: refused: {error}")
            continue
        accepted[path] = structured
        seconds.append(time.perf_counter() - start)
        print(f"{path.name}: {seconds[-1]:.3f} s, {4 * grammar.size / 1e6:.1f} MB", flush=True)
    print(f"{len(accepted)} of {len(paths)} compile, in a median of {statistics.median(seconds):.3f} s")
    return accepted


def validate(model: str, schemas: dict[Path, StructuredOutputsParams], samples: int, max_tokens: int) -> Counter[str]:
    chats = [[{"role": "user", "content": f"Write a short JSON example of: {path.stem}"}] for path in schemas]
    params = [SamplingParams(n=samples, max_tokens=max_tokens, structured_outputs=each) for each in schemas.values()]
    with LLM(model, speculative_config={"method": "ngram"}, seed=0, max_model_len=max_tokens + 128) as llm:
        outputs = llm.chat(chats, params)
    total: Counter[str] = Counter()
    for path, output in zip(schemas, outputs, strict=True):
        schema = json.loads(path.read_text())
        kind = jsonschema.validators.validator_for(schema)
        validator = kind(schema, format_checker=kind.FORMAT_CHECKER)
        counts = Counter(
            ("valid" if validator.is_valid(json.loads(reply.content or "")) else "invalid")
            if reply.finish_reason == "stop"
            else str(reply.finish_reason)
            for reply in output.outputs
        )
        print(f"{path.name}: {dict(counts)}")
        total += counts
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", nargs="+", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, default=0, help="outputs for each schema, at temperature 1")
    parser.add_argument("--max-tokens", type=int, default=384)
    arguments = parser.parse_args()
    accepted = time_compiling(arguments.model, arguments.schemas)
    if arguments.samples:
        print(f"In all: {dict(validate(arguments.model, accepted, arguments.samples, arguments.max_tokens))}")


if __name__ == "__main__":
    main()
