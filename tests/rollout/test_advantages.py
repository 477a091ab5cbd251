import numpy as np
import pytest

from rllib_ext.rollout.advantages import discounted_sums


@pytest.mark.parametrize("seed", range(10))
def test_sums_equal_the_plain_loop(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=rng.integers(1, 300))
    discounts = 0.97 * (rng.random(len(values)) > seed / 20)
    expected, total = [], 0.0
    for value, discount in zip(values[::-1], discounts[::-1], strict=True):
        total = value + discount * total
        expected.append(total)
    np.testing.assert_allclose(discounted_sums(values, discounts), expected[::-1])
