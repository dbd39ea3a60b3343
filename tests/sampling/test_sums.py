import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.sampling.sums import MIN_ROWS_FOR_PARTS, PARTS, sums_where


@pytest.mark.parametrize("rows", [1, MIN_ROWS_FOR_PARTS])
@pytest.mark.parametrize("vocab", [3 * PARTS, 1500, 1001])
def test_sums_are_exact_however_a_row_is_cut(rows, vocab):
    weights = np.random.default_rng(0).integers(1 << 20, size=(rows, 1, vocab), dtype=np.int32)
    masks = [True, weights % 3 == 0]
    for mask, got in zip(masks, sums_where([True, jnp.asarray(masks[1])], jnp.asarray(weights)), strict=True):
        np.testing.assert_array_equal(got, (weights * mask).sum(axis=-1, keepdims=True))
