import itertools
import random
import re

import pytest

from jaxspec.grammar.expressions import Choice, Concat, FreeText, Json, Marker, Regex, Repeat, Text
from jaxspec.grammar.patterns import pattern_language
from tests.grammar.walks import PADDING, SPECIAL, allows, can_end, compiled, random_texts

ATOMS = ["a", "b", "é", "1", ".", "[ab]", "[^a]", r"\d", r"\W", r"[^\s1]", r"\n", "[0-9A-Zé-日]", "^", r"\Z", "(?i:A)"]
SHORT_TEXTS = ["".join(letters) for size in range(5) for letters in itertools.product("ab1\n", repeat=size)]


def random_pattern(rng, depth=3):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(ATOMS)
    forms = ["{}{}"] * 4 + ["(?:{}|{})", "({})*", "({})+?", "({})?", "({}){{2}}", "({}){{1,3}}", "(?={}){}", "(?!{}){}"]
    return rng.choice(forms).format(random_pattern(rng, depth - 1), random_pattern(rng, depth - 1))


@pytest.mark.parametrize("seed", range(4))
def test_a_generated_pattern_allows_what_re_matches(seed):
    rng, num_outputs = random.Random(seed), 0
    for _ in range(60):
        pattern = random_pattern(rng)
        whole, anywhere = pattern_language(pattern), pattern_language(pattern, anywhere=True)
        for text in SHORT_TEXTS:
            assert (text in whole) == bool(re.fullmatch(pattern, text)), (pattern, text)
            assert (text in anywhere) == bool(re.search(pattern, text)), (pattern, text)
        if whole:
            grammar = compiled(Regex(pattern))
            assert all(allows(grammar, text) == (text in whole) for text in SHORT_TEXTS), pattern
            for text in random_texts(grammar, 5):
                assert re.fullmatch(pattern, text) and re.fullmatch(pattern, text, re.ASCII), (pattern, text)
                num_outputs += 1
    assert num_outputs > 150


@pytest.mark.parametrize("pattern", [r"\d", r"\D", r"\w", r"\W", r"[^\W]", r"[^\d]", r"(?!\d).", r"\S"])
def test_a_class_allows_only_what_its_unicode_and_ascii_readings_both_match(pattern):
    grammar = compiled(Regex(pattern))
    for text in "a1_ -é٣日\u2003😀":
        assert allows(grammar, text) == all(re.fullmatch(pattern, text, flag) for flag in (re.UNICODE, re.ASCII))


def test_the_end_anchor_allows_no_final_line_break_and_its_negation_neither():
    assert "a" in pattern_language("^a$", anywhere=True)
    assert "a\n" not in pattern_language("^a$", anywhere=True)
    assert "a\n" not in pattern_language("^(?!a$)", anywhere=True)


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        (r"(a)\1", "backreference"),
        (r"(?<=a)b", "lookbehind"),
        (r"\bword", "word boundary"),
        (r"(?m)^a", r"\(\?m\)"),
        (r"a++", "possessive"),
        (r"(a", "not a valid regular expression"),
        (r"a{99999999999}", "not a valid regular expression"),
        (r"a(?!)", "no output can satisfy"),
    ],
)
def test_a_pattern_that_cannot_be_enforced_is_refused_with_its_cause(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        compiled(Regex(pattern))


@pytest.mark.parametrize(
    "pattern", ["[ab]*a[ab]{40}", "((a{1000}){1000}){1000}", "(){4000000000}", "(" * 5000 + ")" * 5000]
)
def test_a_pattern_that_is_too_large_is_refused(pattern):
    with pytest.raises(ValueError, match="the grammar is too large"):
        compiled(Regex(pattern))


@pytest.mark.parametrize("text", [b"\xc0\x80", b"\xe0\x80\x80", b"\xed\xa0\x80", b"\xf4\x90\x80\x80", b"\x80", b"\xc3"])
def test_only_valid_utf8_is_allowed(text):
    grammar = compiled(Regex("(?s).*"))
    assert allows(grammar, "\0\x7f\x80\u07ff\u0800\ud7ff\ue000\uffff\U00010000\U0010ffff")
    assert not allows(grammar, text)


def test_choices_are_literal_and_may_be_prefixes_of_each_other():
    assert set(random_texts(compiled(Choice(("a.", "a.b*", "日本", ""))), 60)) == {"a.", "a.b*", "日本", ""}


def test_special_and_padding_tokens_are_never_text():
    grammar = compiled(Regex(".*"))
    assert allows(grammar, "<|special|>")
    assert not allows(grammar, [SPECIAL]) and not allows(grammar, [PADDING])


def test_a_marker_is_its_special_token_if_it_has_one():
    grammar = compiled(Concat((Repeat(Marker("<|special|>")), Marker("<plain>"))))
    assert can_end(grammar, grammar.walk([SPECIAL, SPECIAL, *b"<plain>"]))
    assert not allows(grammar, "<|special|><plain>")


def test_free_text_lasts_until_its_first_marker():
    grammar = compiled(Concat((FreeText(("</think>",)), Text("</think>"), Json('{"type": "integer"}'))))
    assert allows(grammar, '{ </thin\\ é "</think>12')
    assert not allows(grammar, "a</think>b</think>12")
    assert not allows(grammar, "still thinking")
