"""Shows an answer with each token marked by where it came from: in colour, or else in brackets."""

from collections import Counter
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from jaxspec.bench.drafters.acceptance import token_origins
from jaxspec.bench.drafters.passes import Answer
from jaxspec.text.detokenizer import Detokenizer
from jaxspec.text.terminal import printable
from jaxspec.text.tokenizer import Tokenizer


class Mark(NamedTuple):
    letter: str
    color: str  # A background, so that spaces show it too. The plot uses the same.
    meaning: str


MARKS = {
    "target": Mark("", "#c8ccd0", "the model's own token, one in each step"),
    "drafter": Mark("D", "#8fb8f0", "the only drafter"),
    "learned": Mark("L", "#66d0e0", "the head or draft model"),
    "history": Mark("H", "#f5b04c", "the request's own prompt and output"),
    "prediction": Mark("P", "#6fcf97", "the request's prediction"),
    "sibling": Mark("S", "#f2a0c8", "another sample of the same prompt"),
    "store": Mark("O", "#f0e442", "the outputs of earlier requests"),
    "grammar": Mark("G", "#c0a0f0", "text that the grammar expects"),
}


def view_answer(answer: Answer, tokenizer: Tokenizer, *, in_color: bool) -> Text:
    """A legend, and then the answer."""
    origins = token_origins(answer.rounds)
    if len(origins) != len(answer.token_ids):  # Each prefill adds a token, and the rounds do not say where.
        return Text(
            "It was preempted, so its tokens cannot be traced. Pick another with --show, or lower --max-num-seqs."
        )

    def marked(text: str, origin: str) -> Text:
        letter, color, _ = MARKS[origin]
        if not letter or not text:
            return Text(text)
        return Text(text, f"#000000 on {color}") if in_color else Text(f"⟦{letter}|{text}⟧")

    counts, view = Counter(origins), Text()
    for origin in filter(counts.__contains__, MARKS):
        view += Text.assemble("  ", marked(origin, origin), f": {MARKS[origin].meaning} ({counts[origin]})\n")
    pieces = zip(origins, _token_texts(answer, tokenizer), strict=True)
    runs = [(origin, "".join(text for _, text in run)) for origin, run in groupby(pieces, key=lambda piece: piece[0])]
    return Text.assemble(view, "\n", *(marked(printable(text), origin) for origin, text in runs))


def _token_texts(answer: Answer, tokenizer: Tokenizer) -> list[str]:
    """A character whose bytes are split over tokens belongs to the one that completes it."""
    detokenizer = Detokenizer(tokenizer, answer.prompt_ids, skip_special_tokens=False, stop=(), include_stop=False)
    texts = []
    for token in answer.token_ids:
        detokenizer.push(token)
        texts.append(detokenizer.take_text())
    detokenizer.finish()
    texts[-1] += detokenizer.take_text()
    return texts
