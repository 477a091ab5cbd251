"""Numbers reach a model in the same form, whatever their units."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Sequence

from rllib_ext.models import EntityEncoder

ANY = Box(-np.inf, np.inf, (1,), np.float64)


def features(encoder, values):
    return encoder([np.array([value]) for value in values]).features.detach().numpy()[:, 0]


def fitted(batches, space=ANY):
    encoder = EntityEncoder(space)
    for batch in batches:
        encoder.update_statistics([np.array([value]) for value in batch])
    return encoder


def normal(seed=0, batches=4):
    return np.random.default_rng(seed).normal(size=(batches, 400))


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("space", [ANY, Box(-1e15, 1e15, (1,), np.float64)])
def test_no_unit_or_bound_changes_the_features(seed, space):
    rng = np.random.default_rng(seed)
    unit = 10.0 ** rng.uniform(-9, 6)
    shift = unit * rng.choice([0, -1e3, 1e8])
    encoder, probes = fitted(normal(seed) * unit + shift, space), np.linspace(-2, 2, 9)
    np.testing.assert_allclose(features(encoder, probes * unit + shift), probes, atol=0.25)


def test_a_constant_is_zero_and_a_later_change_is_seen():
    encoder = fitted(np.full((3, 100), 1e6))
    same, changed, huge = features(encoder, [1e6, 1e6 + 1, 1e30])
    assert same == 0
    assert 0.1 < changed < huge < 20


@pytest.mark.parametrize("stray", [1e9, 1e300, np.inf])
def test_late_outliers_and_sentinels_leave_the_scale(stray):
    batches = normal()
    batches[-1, :8] = stray
    encoder = fitted(batches)
    np.testing.assert_allclose(features(encoder, [-1, 1]), [-1, 1], atol=0.2)
    assert 4 < features(encoder, [stray])[0] < 20


def test_a_heavy_tail_keeps_its_small_values_apart():
    encoder = fitted(np.exp(4 * normal()))
    assert (np.diff(features(encoder, [0.03, 1, 30, 1e3, 1e5])) > 0.4).all()


def test_the_statistics_follow_a_drift():
    encoder = fitted([*normal(), *(normal(1, 60) + 100)])
    assert abs(features(encoder, [100])[0]) < 0.5


def test_only_the_rows_present_count_and_a_call_changes_nothing():
    encoder = EntityEncoder(Sequence(ANY))
    seen = [[np.array([500 + value])] * (index % 3) for index, value in enumerate(normal()[0])]
    encoder.update_statistics(seen)
    (table,) = (own.clone() for name, own in encoder.state_dict().items() if "statistics" in name)
    assert table[0, 0] == pytest.approx(500, abs=0.2)
    encoder([[np.array([-1e9])]])
    assert any(
        own.shape == table.shape and own.equal(table) for own in encoder.state_dict().values()
    )


@pytest.mark.parametrize(
    "options",
    [
        {"relative": {"jobs": "now"}, "ignore": ["now", "clocks"]},
        {"relative": {"jobs": "clocks"}, "ignore": ["now", "clocks"]},
    ],
    ids=["an ignored field", "row 0 of another list"],
)
def test_an_origin_may_itself_be_unseen(options):
    encoder = EntityEncoder(Dict(now=ANY, clocks=Sequence(ANY), jobs=Sequence(ANY)), **options)

    def at(now, *waits):
        now = np.array([now])
        return {"now": now, "clocks": [now, now * 2], "jobs": [now + wait for wait in waits]}

    early, late, other = encoder([at(1.7e9, 1, 3), at(1.8e9, 1, 3), at(1.7e9, 1, 4)]).features
    assert early.equal(late)
    assert not early.allclose(other, atol=1e-4)
