"""Stops inside an accepted run. Prefill gives the first token, and each round four more."""

import pytest

from tests.sampling.engines import SCRIPTS, complete, counter, generate, make_llm, token, tokens, write_reciter
from tests.tiny import BOS, EOS

ALPHABET = "bcdefghijk"  # what follows "a"
each_offset = pytest.mark.parametrize("count", range(1, 10))
with_max_tokens = pytest.mark.parametrize("spare", [0, 1, 20], ids="max_tokens+{}".format)


def recite(llm, prompt, **options):
    return complete(llm, prompt, temperature=0, **options)


def check_cut(llm, prompt, ids, ending, **options):
    """`ending` is the text, the finish reason and the stop reason."""
    totals = ("generation_tokens", "spec_decode_num_accepted_tokens", "spec_decode_num_draft_tokens")
    before = [counter(llm, name) for name in totals]
    result = generate(llm, prompt, temperature=0, logprobs=0, **options)
    output, metrics = result.outputs[0], result.metrics.speculative_decoding
    assert output.token_ids == ids
    assert (output.text, output.finish_reason, output.stop_reason) == ending
    assert [list(scores) for scores in output.logprobs] == [[each] for each in ids]
    assert output.cumulative_logprob == sum(at[each].logprob for at, each in zip(output.logprobs, ids, strict=True))

    rounds = [len(ids[start : start + 4]) for start in range(1, len(ids), 4)]
    accepted = sum(rounds) - len(rounds)
    assert (metrics.num_spec_steps, metrics.num_accepted_draft_tokens) == (len(rounds), accepted)
    assert metrics.num_draft_tokens == accepted
    assert [counter(llm, name) - old for name, old in zip(totals, before, strict=True)] == [len(ids), *[accepted] * 2]


@each_offset
@with_max_tokens
@pytest.mark.parametrize("script", SCRIPTS[:3], ids=["config", "generation_config", "tokenizer"])
def test_an_end_token_cuts_the_run(reciting, script, count, spare):
    prompt, ids = script[: 12 - count], script[12 - count : 12]
    text = reciting.get_tokenizer().decode(ids[:-1])
    check_cut(reciting, {"prompt_token_ids": prompt}, ids, (text, "stop", None), max_tokens=count + spare)


@each_offset
@with_max_tokens
def test_a_stop_id_cuts_the_run(reciting, count, spare):
    ids = tokens(ALPHABET[:count])
    ending = ALPHABET[: count - 1], "stop", ids[-1]
    check_cut(reciting, "a", ids, ending, stop_token_ids=[token("k"), ids[-1]], max_tokens=count + spare)


@each_offset
@with_max_tokens
@pytest.mark.parametrize("include", [False, True])
def test_a_stop_string_cuts_the_run(reciting, count, spare, include):
    text = ALPHABET[:count]
    stop = text[-3:]
    ending = text if include else text.removesuffix(stop), "stop", stop
    options = {"stop": ["k", stop], "include_stop_str_in_output": include, "max_tokens": count + spare}
    check_cut(reciting, "a", tokens(text), ending, **options)


@each_offset
def test_max_tokens_cuts_the_run_before_a_later_stop(reciting, count):
    text, after = ALPHABET[:count], ALPHABET[count]
    options = {"max_tokens": count, "stop": text[-1] + after, "stop_token_ids": [token(after)]}
    check_cut(reciting, "a", tokens(text), (text, "length", None), **options)


def test_the_earlier_of_two_stops_in_one_round_wins(reciting):
    check_cut(reciting, "a", tokens("bcd"), ("bc", "stop", "d"), stop="d", stop_token_ids=[token("e")])
    check_cut(reciting, "a", tokens("bcd"), ("bc", "stop", token("d")), stop="e", stop_token_ids=[token("d")])


def test_a_rejected_end_token_ends_nothing(reciter, tmp_path):
    quitter = write_reciter(tmp_path, [[*tokens("bc"), EOS], [*tokens("e"), EOS], [*tokens("fgh"), EOS]])
    with make_llm(reciter, {"model": quitter, "num_speculative_tokens": 3}) as llm:
        assert recite(llm, "a").text == ALPHABET


def test_the_prompt_holds_no_stop(reciting):
    assert recite(reciting, "!ab", stop=["ab", "bc"], stop_token_ids=[token("b")]).text == ALPHABET[1:]


def test_ignore_eos_passes_every_end_token_but_not_a_stop_id(reciting):
    for script in SCRIPTS[:3]:
        output = recite(reciting, {"prompt_token_ids": script[:9]}, ignore_eos=True, stop_token_ids=script[-1:])
        assert (output.token_ids, output.stop_reason) == (script[9:], script[-1])


def test_the_stopping_token_is_shown_only_on_request(reciting):
    assert recite(reciting, "a", stop_token_ids=[token("d")], include_stop_str_in_output=True).text == "bcd"
    assert recite(reciting, "8", skip_special_tokens=False).text == "9_"
    assert recite(reciting, "8", include_stop_str_in_output=True).text == "9_"
    assert recite(reciting, "8", skip_special_tokens=False, include_stop_str_in_output=True).text == "9_</s>"


def test_a_stop_string_matches_a_whole_special_token_and_a_part_only_if_it_is_shown(reciting):
    output = recite(reciting, "A", stop=["<s>", "é"])
    assert (output.text, output.token_ids, output.stop_reason) == ("B", [token("B"), BOS], "<s>")
    assert recite(reciting, "A", stop=["<s", "é"]).text == "BC"
    output = recite(reciting, "A", stop=["<s", "é"], skip_special_tokens=False)
    assert (output.text, output.token_ids) == ("B", [token("B"), BOS])


@each_offset
def test_min_tokens_bars_a_stop_id_until_it_is_reached(reciting, count):
    ids = tokens(ALPHABET[:count])
    assert recite(reciting, "a", stop_token_ids=ids[-1:], min_tokens=count - 1).token_ids == ids
    barred = recite(reciting, "a", stop_token_ids=ids[-1:], min_tokens=count, max_tokens=count)
    assert barred.token_ids[:-1] == ids[:-1]
    assert barred.finish_reason == "length"


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_min_tokens_bars_the_end_tokens(reciting, ignore_eos):
    assert recite(reciting, "8", min_tokens=2, max_tokens=3, ignore_eos=ignore_eos).token_ids[-1] == EOS
    assert EOS not in recite(reciting, "8", min_tokens=3, max_tokens=3, ignore_eos=ignore_eos).token_ids


@each_offset
def test_a_stop_string_counts_only_if_it_ends_after_min_tokens(reciting, count):
    stop = ALPHABET[:count][-2:]
    assert recite(reciting, "a", stop=stop, min_tokens=count - 1).text == ALPHABET[:count].removesuffix(stop)
    assert recite(reciting, "a", stop=stop, min_tokens=count).text == ALPHABET
