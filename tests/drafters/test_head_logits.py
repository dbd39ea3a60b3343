"""A wrong head still gives the right text, so these tests look at its logits."""

from pathlib import Path

import numpy as np
import pytest

from tests.drafters import harness
from tests.drafters.layouts import HIDDEN, LAYOUTS, write_head
from tests.drafters.reference import Reference

pytestmark = pytest.mark.installed

FIXTURES = Path(__file__).parent / "fixtures"  # from tests/drafters/record_heads.py
RECORDED = dict(np.load(FIXTURES / "expected.npz"))
BORROWED = {name: RECORDED[name] for name in ("embed.weight", "head.weight")}
TOKENS, FEATURES, ANCHORS = (RECORDED[name] for name in ("tokens", "features", "anchors"))


def our_logits(folder, depth=4, **options):
    return harness.published_logits(folder, BORROWED, TOKENS, FEATURES, ANCHORS, depth, **options)


@pytest.mark.parametrize("name", sorted(path.parent.name for path in FIXTURES.glob("*/config.json")))
def test_logits_match_the_speculators_package(name):
    expected = RECORDED[name]
    # A window ends on a page's edge, so only pages of one position give it exactly.
    page_size = 1 if harness.open_head(FIXTURES / name).config.sliding_window else 4
    np.testing.assert_allclose(our_logits(FIXTURES / name, expected.shape[1], page_size=page_size), expected, atol=2e-5)


def test_a_window_shrinks_to_the_edge_of_a_page():
    exact = np.isclose(our_logits(FIXTURES / "dflash-sliding", page_size=4), RECORDED["dflash-sliding"], atol=2e-5)
    assert exact.all(axis=(1, 2)).tolist() == [True, False, True]  # the windows begin before 0, at 3 and at 12


@pytest.mark.parametrize("name", LAYOUTS)
def test_logits_match_the_uncached_maths(name, tmp_path):
    layout = LAYOUTS[name]
    reference, features = Reference(layout, BORROWED), FEATURES[:, : len(layout.taps) * HIDDEN]
    expected = [reference.logits(TOKENS, features, anchor, depth=4) for anchor in ANCHORS]
    np.testing.assert_allclose(our_logits(write_head(tmp_path, name)), expected, atol=2e-5)
