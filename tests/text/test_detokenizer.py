import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxspec.text.detokenizer import Detokenizer, decode_completion

seeded = settings(max_examples=150, derandomize=True, deadline=None)

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
texts = st.text("abc  th\né안녕하😀😁", max_size=20)
any_ids = st.lists(st.integers(0, 305), max_size=20)  # These include special tokens, bytes and padding ids.


def start(tokenizer, prompt=(), *, stop=(), include_stop=False, skip=True):
    return Detokenizer(tokenizer, prompt, skip_special_tokens=skip, stop=stop, include_stop=include_stop)


def stream(detokenizer, tokens):
    """Returns the text after each token and at the end, and checks that no text was taken back."""
    shown = [""]
    for token in tokens:
        detokenizer.push(token)
        shown.append(detokenizer.text)
    detokenizer.finish()
    assert all(detokenizer.text.startswith(text) for text in shown)
    return [*shown[1:], detokenizer.text]


def ids_of(tokenizer, tokens):
    return [tokenizer.get_vocab()[token] for token in tokens]


@seeded
@given(prompt=any_ids, output=any_ids, skip=st.booleans())
def test_streaming_equals_one_shot_decoding_for_any_tokens(any_tokenizer, prompt, output, skip):
    expected = decode_completion(any_tokenizer, prompt, output, skip_special_tokens=skip)
    assert stream(start(any_tokenizer, prompt, skip=skip), output)[-1] == expected


@seeded
@given(text=texts, cut=st.integers(0, 30), skip=st.booleans())
def test_a_completion_continues_its_prompt_wherever_that_ends(any_tokenizer, text, cut, skip):
    ids = any_tokenizer.encode(text)
    prompt_text = stream(start(any_tokenizer, skip=skip), ids[:cut])[-1].rstrip(REPLACEMENT)
    shown = stream(start(any_tokenizer, ids[:cut], skip=skip), ids[cut:])
    assert prompt_text + shown[-1] == any_tokenizer.decode(ids, skip_special_tokens=skip)
    assert REPLACEMENT not in "".join(shown)


@seeded
@given(ids=any_ids, skip=st.booleans())
def test_invalid_bytes_decode_as_in_the_byte_level_tokenizer(byte_level_tokenizer, ids, skip):
    expected = byte_level_tokenizer.decode(ids, skip_special_tokens=skip)
    assert decode_completion(byte_level_tokenizer, [], ids, skip_special_tokens=skip) == expected


def test_an_invalid_byte_does_not_replace_the_characters_before_it(byte_fallback_tokenizer):
    ids = ids_of(byte_fallback_tokenizer, [f"<0x{byte:02X}>" for byte in "😀".encode() + b"\xff\xed\x95"])
    shown = stream(start(byte_fallback_tokenizer), ids)
    assert shown[2:4] == ["", "😀"]
    assert shown[-2:] == ["😀" + REPLACEMENT, "😀" + 2 * REPLACEMENT]


def test_the_leading_space_is_kept_after_a_prompt(byte_fallback_tokenizer):
    tokenizer = byte_fallback_tokenizer
    word = ids_of(tokenizer, ["▁ab"])
    assert decode_completion(tokenizer, tokenizer.encode("a</s>"), word, skip_special_tokens=True) == " ab"
    assert decode_completion(tokenizer, [tokenizer.bos_token_id], word, skip_special_tokens=True) == "ab"


@seeded
@given(
    text=st.text("ab 안😀", max_size=20),
    stops=st.lists(st.text("ab 안😀", min_size=1, max_size=3), max_size=3),
    include_stop=st.booleans(),
)
def test_the_text_ends_at_the_stop_that_completes_first(any_tokenizer, text, stops, include_stop):
    ends = ((end, stop) for end in range(len(text) + 1) for stop in stops if text[:end].endswith(stop))
    end, stop = next(ends, (len(text), ""))
    ids = any_tokenizer.encode(text)

    shown = stream(start(any_tokenizer, stop=stops, include_stop=include_stop), ids)
    assert shown[-1] == text[: end if include_stop else end - len(stop)]
    detokenizer = start(any_tokenizer, stop=stops, include_stop=include_stop)
    assert list(filter(None, map(detokenizer.push, ids))) == ([stop] if stop else [])


@pytest.mark.parametrize(
    ("include_stop", "expected"),
    [(False, ["c", "c", "c", "cab", "cabat", "cabat", "cabata"]), (True, ["c", "ca", "cab", "caba", "cabat"])],
)
def test_only_the_start_of_a_stop_that_would_be_cut_is_held_back(any_tokenizer, include_stop, expected):
    shown = stream(start(any_tokenizer, stop=["abc"], include_stop=include_stop), ids_of(any_tokenizer, "cabata"))
    assert shown[: len(expected)] == expected


def test_a_stop_in_the_prompt_does_not_count(any_tokenizer):
    detokenizer = start(any_tokenizer, ids_of(any_tokenizer, "a"), stop=["ab"])
    assert stream(detokenizer, ids_of(any_tokenizer, "bc"))[-1] == "bc"


@pytest.mark.parametrize(("last", "stop", "text"), [("t", None, "abt"), ("c", "abc", "")])
def test_an_unchecked_token_can_begin_a_stop_but_not_end_one(any_tokenizer, last, stop, text):
    detokenizer = start(any_tokenizer, stop=["b", "abc"])
    *early, final = ids_of(any_tokenizer, "ab" + last)
    assert [detokenizer.push(token, check_stop=False) for token in early] == [None, None]
    assert (detokenizer.push(final), detokenizer.text) == (stop, text)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "matches", "shown"),
    [("<s>", True, "ab"), ("b<s>", True, "a"), ("<s>c</s>", True, "ab"), ("<s>t", False, "ab<s>c</s>t")],
)
def test_a_stop_string_may_contain_special_tokens(any_tokenizer, skip, stop, matches, shown):
    ids = ids_of(any_tokenizer, ["a", "b", "<s>", "c", "</s>", "t"])
    detokenizer = start(any_tokenizer, stop=[stop], skip=skip)
    assert list(filter(None, map(detokenizer.push, ids))) == ([stop] if matches else [])
    expected = shown.replace("<s>", "").replace("</s>", "") if skip else shown
    assert stream(start(any_tokenizer, stop=[stop], skip=skip), ids)[-1] == expected


def test_an_included_stop_string_leaves_out_its_skipped_special_token(any_tokenizer):
    detokenizer = start(any_tokenizer, stop=["b<s>"], include_stop=True)
    assert stream(detokenizer, ids_of(any_tokenizer, ["a", "b", "<s>", "c"])) == ["a", "ab", "ab", "ab", "ab"]


def test_a_special_token_spelled_in_ordinary_tokens_also_stops(byte_level_tokenizer):
    detokenizer = start(byte_level_tokenizer, stop=["<s>"])
    assert stream(detokenizer, ids_of(byte_level_tokenizer, "a<s>b"))[-1] == "a"
