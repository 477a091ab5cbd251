"""Each form of a mask reaches the choices that Gymnasium's own reading would give it."""

import enum
import json
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import Space
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from ray.rllib.utils.spaces.simplex import Simplex

from rllib_ext import Columns, HeuristicPolicy, Layout, ObservationError, Select, register_space
from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.actions.kinds import DiscretePart
from rllib_ext.errors import ActionError, SpaceError
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.columns import pack_columns
from rllib_ext.ragged.custom import conversions
from tests.spaces import member, random_space

VERB_ITEM = Dict(verb=Discrete(3), item=Discrete(3))
TERNARY = Box(0, 2, (2,), np.int8)


def allowed(actions, mask, mask_space=None, order=None):
    """By part. Without a `mask_space`, the mask comes in an info."""
    fields = {"x": Discrete(1)} | ({"action_mask": mask_space} if mask_space is not None else {})
    choices = Choices(Layout(Dict(fields)), ActionLayout(actions), "action_mask", order)
    batch = choices.layout.pack([{"x": 0, "action_mask": mask} if len(fields) > 1 else {"x": 0}])
    if mask_space is None:
        batch = choices.with_info_masks(batch, [{"action_mask": mask}], str)
    return {own.part.path: choices.allowed(batch, own)[0].tolist() for own in choices.restrictions}


@pytest.mark.parametrize("in_info", [False, True])
@pytest.mark.parametrize(
    ("actions", "mask_space", "mask", "declared", "by_name"),
    [
        (
            VERB_ITEM,
            MultiBinary(6),
            [1, 0, 0, 0, 0, 1],
            {("verb",): [1, 0, 0], ("item",): [0, 0, 1]},
            {("item",): [1, 0, 0], ("verb",): [0, 0, 1]},
        ),
        (
            Tuple([Discrete(2), Dict(b=Discrete(2), a=Discrete(2))]),
            MultiBinary([3, 2]),
            [[1, 1], [1, 0], [0, 1]],
            {(0,): [1, 1], (1, "b"): [1, 0], (1, "a"): [0, 1]},
            {(0,): [1, 1], (1, "a"): [1, 0], (1, "b"): [0, 1]},
        ),
        (
            MultiDiscrete([2, 2]),
            Dict(y=MultiBinary(2), x=MultiBinary(2)),
            {"y": [1, 0], "x": [0, 1]},
            {(): [1, 0, 0, 1]},
            {(): [0, 1, 1, 0]},
        ),
    ],
)
def test_two_orders_are_refused_until_one_is_chosen(
    actions, mask_space, mask, declared, by_name, in_info
):
    mask_space = None if in_info else mask_space
    with pytest.raises(
        ValueError, match=r"action_mask.*as declared.*sorted.*MultiBinary.*mask_order"
    ):
        allowed(actions, mask, mask_space)
    assert allowed(actions, mask, mask_space, "declared") == declared
    assert allowed(actions, mask, mask_space, "sorted") == by_name


@pytest.mark.parametrize("seed", range(30))
def test_a_mask_in_gymnasiums_form_allows_what_gymnasium_samples(seed):
    rng = np.random.default_rng(seed)

    def draw(depth):
        kind = rng.integers(5 if depth < 2 else 3)
        if kind == 0:
            return Discrete(n := rng.integers(1, 4), start=-1), rng.integers(
                2, size=n, dtype=np.int8
            )
        if kind == 1:
            counts = rng.integers(1, 4, 2)
            return MultiDiscrete(counts), tuple(
                rng.integers(2, size=n, dtype=np.int8) for n in counts
            )
        if kind == 2:
            return MultiBinary(2), rng.integers(3, size=2, dtype=np.int8)
        spaces, masks = zip(draw(depth + 1), draw(depth + 1), strict=True)
        if kind == 3:
            return Tuple([*spaces, Box(0, 1)]), (*masks, None)
        return Dict(z=spaces[0], a=spaces[1]), {"z": masks[0], "a": masks[1]}

    space, mask = draw(0)
    space.seed(seed)
    actions, found = ActionLayout(space), allowed(space, mask)
    samples = [space.sample(mask) for _ in range(60)]
    for part, taken in zip(actions.parts, actions.stack(samples), strict=True):
        if isinstance(part, DiscretePart):
            places = taken.reshape(60, -1) - part.starts + part.counts.cumsum() - part.counts
            assert np.unique(places).tolist() == np.flatnonzero(found[part.path]).tolist()


def test_flags_and_shapes_that_could_be_misread_are_refused():
    assert allowed(MultiBinary(2), [1, 2], TERNARY) == {(): [0, 1, 1, 1]}
    with pytest.raises(SpaceError, match="cannot hold 2"):
        allowed(MultiBinary(2), [1, 0], MultiBinary(2))
    with pytest.raises(SpaceError, match="whole branches"):
        allowed(MultiDiscrete([3, 3]), np.ones((3, 2)), MultiBinary([3, 2]))
    with pytest.raises(ObservationError, match=r'info\["action_mask"\] does not match'):
        allowed(Discrete(3), [1, 0])
    with pytest.raises(ObservationError, match="expected numbers"):
        allowed(Discrete(3), "all")


@pytest.mark.parametrize("seed", range(20))
def test_masks_from_infos_stay_with_their_observations(seed):
    rng = np.random.default_rng(seed)
    layout = Layout(space := random_space(rng))
    plain, masked = (layout.pack([member(space, rng) for _ in range(3)]) for _ in range(2))
    masked = RaggedBatch(layout.columns, masked.arrays, 3, np.array([[1, 0], [0, 0], [0, 1]], bool))
    order = rng.permutation(6)
    joined = RaggedBatch.concatenate([plain, masked]).take(order)
    by_rows = layout.from_rows(np.concatenate([plain.to_rows(), masked.to_rows()])[order])
    np.testing.assert_equal(by_rows.as_dict(), joined.as_dict())
    expected = np.concatenate([np.zeros((3, 2), bool), masked.forbidden])[order].tolist()
    assert by_rows.forbidden.tolist() == joined.forbidden.tolist() == expected


@pytest.mark.parametrize(
    ("mask", "good", "bad"),
    [
        (([0, 1], [1, 0, 1]), np.array([1, 2]), np.array([1, 1])),
        (np.array([[0, 0], [0, 1]]), [0, 1], [1, 1]),
        ({"verb": [0, 1], "aim": None}, {"verb": 1, "aim": [0.5]}, {"verb": 0, "aim": [0.5]}),
        (np.int8([0, 1, 2]), [0, 1, 1], [0, 0, 1]),
        ([0, 1], np.array(1), -1),
    ],
)
def test_a_heuristic_is_held_to_a_mask_of_any_form(mask, good, bad):
    policy = HeuristicPolicy(lambda action: action)
    np.testing.assert_equal(policy.act({0: good}, action_masks={0: mask})[0], good)
    with pytest.raises(ActionError, match="its mask"):
        policy.act({0: bad}, action_masks={0: mask})


def test_each_number_of_a_box_is_scaled_by_its_own_bounds():
    low, high = np.float32([[100, 0, 50, -np.inf], [200, np.inf, np.inf, -7]])
    actions = ActionLayout(Box(low, high))
    (taken,) = actions.to_env([np.float32([[0.5, 2, 2, -2], [-3, -2, -2, 2]])], True, False)
    assert taken.tolist() == [[175, 2, 52, -9], [100, 0, 50, -7]]


def test_selects_differ_by_their_lists_and_a_simplex_is_named():
    assert Select("a", 4) == Select("a", 4) == Discrete(4) and Select("a", 4) != Select("b", 4)
    with pytest.raises(SpaceError, match=r"^action\.mix is a Simplex"):
        ActionLayout(Dict(mix=Simplex((3,))))


@pytest.mark.parametrize(
    ("space", "columns", "message"),
    [
        (Box(0, 1, (5, 1)), {"obs": [1], "obs.#": [259], "obs[]": [[1]]}, "259 is not in"),
        (Box(0, 1, (5, 1)), {"obs": [1], "obs.#": [1.5], "obs[]": [[1]]}, "1.5 is not in"),
        (
            Box(0, 1, (5, 1)),
            {"obs": [2], "obs.#": [3, 3], "obs[]": [[1], [1]]},
            "row 3 is there twice",
        ),
        (
            OneOf([Discrete(2)] * 2),
            {"obs.0": [0], "obs.0[]": [], "obs.1": [0], "obs.1[]": []},
            "not 0",
        ),
        (
            OneOf([Discrete(2)] * 2),
            {"obs.0": [1], "obs.0[]": [0], "obs.1": [1], "obs.1[]": [0]},
            "not 2",
        ),
        (Text(2, charset="a"), {"obs": [3], "obs[]": [0, 0, 0]}, "max_length=2"),
    ],
)
def test_columns_that_no_observation_gives_are_refused(space, columns, message):
    layout = Layout(space, tables={"": {}} if isinstance(space, Box) else None)
    with pytest.raises(ObservationError, match=message):
        pack_columns(layout, Columns(columns), 1)


class Name(enum.StrEnum):
    JOBS = "jobs"


class Side(enum.Enum):
    RED, BLUE = 1, 2


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ([Name.JOBS, np.int64(3)], ["3", "jobs"]),
        ([Side.RED, Side.BLUE], ["BLUE", "RED"]),
        ([(0, 1), None, 1.5], ["(0, 1)", "1.5", "None"]),
    ],
)
def test_any_hashable_key_is_read_and_given_back(keys, names):
    space = Dict([(key, Discrete(9)) for key in keys])
    value = dict(zip(keys, range(1, 9), strict=False))
    layout = Layout.from_schema(json.loads(json.dumps(Layout(Sequence(space)).schema())))
    assert layout.names == ("obs", *(f"obs[].{name}" for name in names))
    assert layout.unpack(layout.pack([[value]])) == [(value,)]
    actions = ActionLayout(space)
    assert actions.split(actions.stack([value])) == [value]
    assert len(Layout(space, ignore=[[keys[0]]]).names) == len(keys) - 1


def test_a_process_with_only_the_schema_finds_an_enums_members():
    schema = Layout(Dict([(Side.RED, Discrete(9))])).schema()
    code = (
        "import enum, rllib_ext; Side = enum.Enum('Side', 'RED BLUE');"
        f"layout = rllib_ext.Layout.from_schema({schema});"
        "assert layout.unpack(layout.pack([{Side.RED: 4}])) == [{Side.RED: 4}]"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_users_class_is_not_taken_for_another_of_its_name():
    mine, other = (type("Graph", (Space,), {"__module__": module}) for module in ("game", "maps"))
    before = dict(conversions)
    register_space(mine, lambda _: Discrete(9), len)
    register_space(other, lambda _: Discrete(9), max)
    layout = Layout(Tuple([mine(), other(), Graph(Discrete(2), None)]))
    packed = layout.pack([([7], [7], (np.array([1]), None, None))])
    conversions.clear()
    conversions.update(before)
    assert (packed["obs.0.value"], packed["obs.1.value"], packed["obs.2.nodes[]"]) == (1, 7, 1)
