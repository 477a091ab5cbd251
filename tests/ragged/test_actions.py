import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

from rllib_ext import Layout, ObservationError, Select
from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.errors import SpaceError
from tests.spaces import assert_same


@pytest.mark.parametrize(
    ("space", "from_policy", "expected"),
    [
        (Discrete(3, start=-1), 0, -1),
        (MultiDiscrete([[2, 3]], start=[[5, -1]]), [1, 0], np.array([[6, -1]])),
        (MultiBinary(2), [1, 0], np.array([1, 0])),
        (Box(2, 4, (2,), np.int32), [2, 0], np.array([4, 2])),
        (Box(0, 10, (1, 2)), [0.0, 7.0], np.array([[5.0, 10.0]])),
        (Box(0, np.inf, (2,)), [-3.0, 7.0], np.array([0.0, 7.0])),
    ],
)
def test_a_policys_action_becomes_a_member_of_the_space(space, from_policy, expected):
    actions = ActionLayout(Dict(part=Tuple([space])))
    (action,) = actions.split(actions.to_env([np.array([from_policy])], normalize=True, clip=False))
    assert_same(action, {"part": (expected,)})
    assert space.contains(action["part"][0])


def choices_of(mask_space, action_space):
    return Choices(
        Layout(Dict(action_mask=mask_space, units=Sequence(Discrete(2)))),
        ActionLayout(action_space),
        "action_mask",
    )


@pytest.mark.parametrize(
    ("mask_space", "mask", "action_space"),
    [
        (MultiBinary(5), [0, 1, 1, 0, 1], MultiDiscrete([2, 3])),
        (Tuple([MultiBinary(2), Box(0, 1, (3,))]), ([0, 1], [1, 0, 1]), MultiDiscrete([2, 3])),
        (MultiBinary(5), [0, 1, 1, 0, 1], Tuple([Discrete(2), Box(0, 1), Discrete(3)])),
        (
            Dict(b=MultiBinary(3), a=MultiBinary(2)),
            {"a": [0, 1], "b": [1, 0, 1]},
            Dict(b=Discrete(3), a=Discrete(2)),
        ),
    ],
)
def test_each_form_of_mask_reaches_its_choices(mask_space, mask, action_space):
    choices = choices_of(mask_space, action_space)
    batch = choices.layout.pack([{"action_mask": mask, "units": []}])
    allowed = [
        choices.allowed(batch, restriction)
        for restriction in choices.restrictions
        if restriction.masks
    ]
    assert np.concatenate(allowed, axis=1).tolist() == [[False, True, True, False, True]]


def test_select_allows_present_entities_or_else_zero():
    choices = choices_of(MultiBinary(3), Select("units", 3))
    cases = [([1, 1, 1], 2), ([0, 1, 1], 5), ([0, 0, 0], 0)]
    batch = choices.layout.pack([{"action_mask": mask, "units": [0] * n} for mask, n in cases])
    assert choices.allowed(batch, choices.restrictions[0]).tolist() == [
        [1, 1, 0],
        [0, 1, 1],
        [1, 0, 0],
    ]


def test_a_branch_with_nothing_allowed_takes_its_first_choice_unless_nobody_has_one():
    choices = choices_of(MultiBinary(5), MultiDiscrete([2, 3]))
    batch = choices.layout.pack([{"action_mask": [0, on, 0, 0, 0], "units": []} for on in (1, 0)])
    assert choices.allowed(batch, choices.restrictions[0]).tolist() == [
        [0, 1, 1, 0, 0],
        [1, 0, 1, 0, 0],
    ]
    choices.check(batch, str)
    with pytest.raises(ObservationError, match=r'obs\["action_mask"\]: allows no choice'):
        choices.check(batch.take(np.array([1])), str)


def test_what_does_not_fit_is_refused():
    with pytest.raises(SpaceError, match="4 for action"):
        choices_of(MultiBinary(3), Discrete(4))
    with pytest.raises(SpaceError, match="Did you mean 'units'"):
        choices_of(MultiBinary(3), Select("unit", 3))
    with pytest.raises(SpaceError, match="no fixed size"):
        ActionLayout(Sequence(Discrete(2)))
