import numpy as np

from jaxspec.training.examples import Answer, pack, random_anchors
from jaxspec.training.trainer import replay_rounds

ANSWERS = [Answer([1], [2, 3], 5), Answer([4, 5], [6, 7, 8, 9], 4), Answer([10, 11], [12, 13, 14], 3)]


def test_answers_share_rows():
    examples = pack(ANSWERS, width=9)
    assert examples.tokens.tolist() == [[4, 5, 6, 7, 8, 9, 1, 2, 3], [10, 11, 12, 13, 14, 0, 0, 0, 0]]
    assert examples.positions[0].tolist() == [0, 1, 2, 3, 4, 5, 0, 1, 2]
    assert examples.remaining[0].tolist() == [0, 0, 3, 2, 1, 0, 0, 1, 0]
    assert examples.max_drafts[0].tolist() == [0, 0, 2, 1, 0, 0, 0, 3, 2]


def test_anchors_come_from_the_answers():
    anchors = random_anchors(pack(ANSWERS, width=9), 4, np.random.default_rng(0))
    assert set(anchors[0]) == {2, 3, 4, 7}
    assert set(anchors[1, :2]) == {2, 3}


def test_a_round_starts_where_the_last_ended():
    matching, remaining = np.array([3, 2, 3, 3, 0, 3, 3, 3]), np.array([0, 6, 5, 4, 3, 2, 1, 0])
    assert replay_rounds(matching, remaining, depth=3).acceptance_histogram == [1, 1, 1, 0]
