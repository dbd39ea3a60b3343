"""What the n-gram drafter proposes, from the text so far and from a prediction."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec import SamplingParams
from jaxspec.drafters.ngram import NgramLookup
from jaxspec.sampling.rows import NO_TOKEN
from tests.sampling.engines import complete, generate, tokens
from tests.sampling.slots import all_rows, make_request, make_slots

DEPTH = 7


@jax.jit(static_argnums=0)
def propose(drafter, state, slots):
    usable = jnp.full(len(slots.lengths), DEPTH)
    drafts, state = drafter.propose({}, state, all_rows(slots), usable, DEPTH, lambda *_: None)
    return drafts.tokens, state


def stated(text, shortest, longest):
    for size in range(longest, shortest - 1, -1):
        for start in range(len(text) - 1, size - 1, -1):
            if text[start - size : start] == text[-size:]:
                return (text[start:] * DEPTH)[:DEPTH]
    return [NO_TOKEN] * DEPTH


@pytest.mark.parametrize(("shortest", "longest"), [(1, 1), (2, 4), (5, 5)])
def test_lookup_continues_the_latest_occurrence_of_the_longest_suffix(shortest, longest):
    random = np.random.default_rng(0)
    whole = [random.integers(1 + row % 4, size=24).tolist() for row in range(240)]
    texts = [text[: 1 + row // 10] for row, text in enumerate(whole)]
    slots = make_slots([make_request(text[:3], text[3:], SamplingParams()) for text in texts], vocab=4, length=24)
    drafter = NgramLookup(shortest, longest)
    state = jnp.zeros(len(texts), jnp.int32)
    drafts, _ = propose(drafter, state, slots._replace(tokens=np.array(whole, np.int32)))  # leftovers past each end
    assert drafts.tolist() == [stated(text, shortest, longest) for text in texts]


def count_rounds(output, prediction, state=None):
    """The rounds that it takes a target to write `output`, and the drafter's state afterwards."""
    drafter, text = NgramLookup(2, 4), [0, *output.encode()]
    request = make_request(text[:1], text[1:], SamplingParams(), prediction=list(prediction.encode()))
    slots = make_slots([request], vocab=256, length=1024)
    state = jnp.zeros(1, jnp.int32) if state is None else state
    length, rounds = 2, 0
    while length < len(text):
        drafts, state = propose(drafter, state, slots._replace(lengths=np.array([length], np.int32)))
        right = [draft == actual for draft, actual in zip(drafts[0].tolist(), text[length:], strict=False)]
        length, rounds = length + [*right, False].index(False) + 1, rounds + 1
    return rounds, state


def fewest_rounds(output):
    return -(-(len(output) - 1) // (DEPTH + 1))


RANDOM = np.random.default_rng(0)
WORDS = ["".join(RANDOM.choice(list("abcdefghijklmnopqrstuvwxyz"), 5)) for _ in range(20)]
FILES = {
    "distinct lines": [f"{word} = {word[::-1]}({word.upper()})\n" for word in WORDS],
    "repeated lines": [f"{word}:\n    raise NotImplementedError(name)\n" for word in WORDS],
}
NEW = "0123456789" * 6 + "\n"
EDITS = {  # with the number of new characters that nothing could predict
    "insertion": (lambda lines: [*lines[:4], NEW, *lines[4:]], 13),
    "deletion": (lambda lines: lines[:4] + lines[7:], 0),
    "replacement": (lambda lines: [*lines[:4], "#@\n", *lines[6:]], 3),
    "new beginning": (lambda lines: ["#@\n", *lines[2:]], 3),
}


@pytest.mark.parametrize("file", FILES)
def test_a_correct_prediction_is_followed_without_a_miss(file):
    text = "".join(FILES[file])
    assert count_rounds(text, text)[0] == fewest_rounds(text) < count_rounds(text, "")[0] / 1.5


@pytest.mark.parametrize("file", FILES)
@pytest.mark.parametrize("edit", EDITS)
def test_a_prediction_is_found_again_after_an_edit(file, edit):
    change, unpredictable = EDITS[edit]
    output = "".join(change(FILES[file]))
    assert count_rounds(output, "".join(FILES[file]))[0] <= fewest_rounds(output) + unpredictable + 4


def test_a_slots_last_owner_has_no_say():
    lines = FILES["repeated lines"]
    prediction, output = "".join(lines), "#" + "".join(lines)[5:]
    _, used = count_rounds("".join(lines[9:]), prediction)
    assert count_rounds(output, prediction, used)[0] == count_rounds(output, prediction)[0]


def test_a_prediction_saves_rounds_and_changes_no_text(plain, engine):
    options = {"seed": 0, "max_tokens": 81, "allowed_token_ids": tokens("abcdefghijklmnopqrstuvwxyz")}
    expected = complete(plain, "go", **options)
    text = expected.text
    predictions = {"right": text, "edited": text[:20] + "XYZ" + text[30:], "wrong": "한" * 500, "none": None}
    rounds = {}
    for name, prediction in predictions.items():
        result = generate(engine("ngram", DEPTH), "go", prediction=prediction, **options)
        assert result.outputs[0] == expected
        rounds[name] = result.metrics.speculative_decoding.num_spec_steps
    assert 10 == rounds["right"] < rounds["edited"] < rounds["none"] / 2
    assert rounds["wrong"] == rounds["none"]


def test_an_engine_without_lookup_takes_a_prediction_and_gives_the_same_text(plain):
    assert complete(plain, "go", seed=0, prediction="abc") == complete(plain, "go", seed=0)
