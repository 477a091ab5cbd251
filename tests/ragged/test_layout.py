import json
import subprocess
import sys
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    GraphInstance,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Space,
    Text,
    Tuple,
)
from ray.rllib.utils.spaces.repeated import Repeated

from rllib_ext import Layout, ObservationError, register_space
from rllib_ext.errors import FormatError, SpaceError
from rllib_ext.ragged import Columns, RaggedBatch
from rllib_ext.ragged.columns import pack_columns
from tests.spaces import assert_same, member, players_space, random_space


def round_trip(space, observation, **options):
    layout = Layout(space, **options)
    return layout.unpack(layout.pack([observation]))[0]


def player(**changes):
    return {"items": [1], "location": [0, 0], "status": [0, 0], **changes}


@pytest.mark.parametrize("seed", range(150))
def test_random_spaces_survive_every_form(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    observations = [member(space, rng) for _ in range(6)]
    layout = Layout.from_schema(json.loads(json.dumps(Layout(space).schema(), allow_nan=False)))
    batch = layout.pack(observations)
    assert_same(layout.unpack(batch), observations)
    assert [a.dtype for a in batch.arrays] == [column.dtype for column in layout.columns]
    order = rng.integers(6, size=9)
    shuffled = [observations[index] for index in order]
    assert_same(layout.unpack(batch.take(order)), shuffled)
    assert_same(layout.unpack(layout.from_rows(batch.to_rows()[order])), shuffled)
    halves = [layout.pack(observations[:2]), layout.pack([]), layout.pack(observations[2:])]
    assert_same(layout.unpack(RaggedBatch.concatenate(halves)), observations)
    assert_same(layout.unpack(pack_columns(layout, Columns(batch.as_dict()), 6)), observations)


def test_columns_hold_only_what_is_present():
    observations = [[player(items=[4, 2]), player(items=[])], []]
    batch = Layout(players_space()).pack(observations)
    assert batch["obs"].tolist() == [2, 0]
    assert batch["obs[].items"].tolist() == [2, 0]
    assert batch["obs[].items[]"].tolist() == [4, 2]
    assert Layout(players_space(most=4000)).pack(observations).nbytes == batch.nbytes


def test_fields_are_matched_by_key():
    space = Dict(status=Box(0, 9, (1,)), location=Box(0, 9, (1,)))
    for kind in (dict, OrderedDict):
        for pairs in ([("status", [1]), ("location", [2])], [("location", [2]), ("status", [1])]):
            assert round_trip(space, kind(pairs)) == {"status": [1], "location": [2]}


@pytest.mark.parametrize(
    ("space", "given", "expected"),
    [
        (Box(0, 1, (128,)), np.full(128, 0.5), np.full(128, 0.5)),
        (
            Sequence(Box(0, 1, (1,)), stack=True),
            [[0.25], [0.5], [0.75]],
            np.array([[0.25], [0.5], [0.75]]),
        ),
        (Discrete(3, start=1), 3, 3),
        (Discrete(3), np.int8(2), 2),
        (Box(0, 2**40, (1,), np.int64), [16777217], np.array([16777217])),
        (Box(0, 1, (2,)), (0.5, 1), np.array([0.5, 1])),
        (Box(0, 1, (1,)), 0.5, np.array([0.5])),
        (Box(0, 1, (1,)), [1.5], np.array([1.5])),
        (Box(0, np.inf, (1,)), [np.inf], np.array([np.inf])),
        (MultiBinary(2), [True, 0.0], np.array([1, 0])),
        (Repeated(Box(0, 1, (2,)), 3), np.array([]), []),
        (Repeated(Box(0, 1, (2,)), 3), np.ones((1, 2)), [np.ones(2)]),
        (Repeated(Tuple([Discrete(2)] * 2), 3), np.array([[0, 1]]), [(0, 1)]),
    ],
)
def test_ordinary_input_keeps_its_value(space, given, expected):
    assert_same(round_trip(space, given), expected)


def test_a_batch_shares_nothing_with_its_observations():
    space = Dict(
        box=Box(0, 9, (2,)), rows=Sequence(Box(0, 9, ()), stack=True), flags=MultiBinary(1)
    )
    observation = {"box": np.ones(2, "f"), "rows": np.ones(3, "f"), "flags": np.ones(1, np.int8)}
    batch = Layout(space).pack([observation])
    for array in observation.values():
        array[:] = 0
    assert all(array.all() for array in batch.arrays)


STACKED = Sequence(Dict(a=Discrete(2), b=Box(0, 1, (2,))), stack=True)
GRAPH = Graph(Discrete(2), None)


@pytest.mark.parametrize(
    ("space", "bad", "message"),
    [
        (
            players_space(),
            [player(), player(), player(items=[7])],
            'obs[2]["items"][0]: 7 is not in Discrete(5)',
        ),
        (players_space(), [player(items=[0, -1])], 'obs[0]["items"][1]: -1 is not in'),
        (players_space(), [player(items=[1.7])], "1.7 is not in Discrete(5)"),
        (players_space(), [player(items="12")], "expected a list"),
        (players_space(), [player(items={1})], "expected a list"),
        (players_space(), [player(status=[0, np.nan])], 'obs[0]["status"][1]: nan is not in Box'),
        (players_space(), [player(status=[0, np.inf])], "inf is not in Box"),
        (players_space(), [player(status=[0.5])], "expected shape (2,)"),
        (players_space(), [player(status=["1.5", "2"])], "expected numbers"),
        (players_space(), [player(status=None)], "expected numbers"),
        (players_space(), [player(extra=1)], "obs[0]: unexpected key 'extra'"),
        (
            players_space(),
            [{"items": [], "location": [0, 0], "state": 1}],
            "missing key 'status', unexpected key 'state'",
        ),
        (
            players_space(),
            [defaultdict(list, location=[0, 0], status=[0, 0], x=1)],
            "missing key 'items'",
        ),
        (
            players_space(),
            [player()] * 5,
            "obs: 5 entities are more than max_len=4. "
            "Raise max_len, or declare the list as a gymnasium.spaces.Sequence",
        ),
        (players_space(), None, "obs: expected a list, got None"),
        (Discrete(3, start=1), 0, "0 is not in Discrete(3, start=1)"),
        (Discrete(3), 2**70, "expected numbers"),
        (MultiDiscrete([2, 3]), [1, 3], "obs[1]: 3 is not in MultiDiscrete([2, 3])"),
        (MultiBinary(2), [0, 2], "obs[1]: 2 is not in MultiBinary"),
        (Box(0, 255, (1,), np.uint8), [300], "300 is not in Box"),
        (Box(0, 9, (1,), np.int32), [1.5], "1.5 is not in Box"),
        (Box(-np.inf, np.inf, (1,)), [1e300], "1e+300 is not in Box"),
        (Tuple([Discrete(2)] * 2), (1,), "expected a tuple of 2"),
        (STACKED, {"a": [0, 1], "b": np.zeros((1, 2))}, """obs["b"]: 1 rows, but 'a' has 2"""),
        (STACKED, {"a": np.array([0, 2]), "b": np.zeros((2, 2))}, 'obs["a"][1]: 2 is not in'),
        (Text(3, charset="ab"), "abc", "obs[2]: 'c' is not in"),
        (Text(3), "abcd", "max_length=3"),
        (OneOf([Discrete(2), Discrete(3)]), (0, 2), "obs[1]: 2 is not in Discrete(2)"),
        (OneOf([Discrete(2)]), (1, 0), "not one of the 1 options"),
        (
            GRAPH,
            GraphInstance(np.zeros(2, int), None, np.array([[0, 2]])),
            'obs["edge_links"][0]: [0, 2] does not link two of 2 nodes',
        ),
        (Sequence(Discrete(2)), [0] * 1_000_001, "more than a list may hold"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_is_named(space, bad, message):
    good = member(space, np.random.default_rng(0), empty=0)
    with pytest.raises(ObservationError) as raised:
        Layout(space).pack([good, bad, good])
    assert message in str(raised.value)
    assert "observation 1 of the batch" in str(raised.value)


def test_bad_columns_are_named():
    layout = Layout(players_space())
    columns = layout.pack([[player()], [player(), player(items=[1, 2])]]).as_dict()
    with pytest.raises(ObservationError, match=r'obs\[1\]\["items"\]\[1\]: 9 .*observation 1'):
        pack_columns(layout, columns | {"obs[].items[]": [1, 1, 1, 9]}, 2)
    with pytest.raises(ObservationError, match=r"obs\[\].status must be float32 of shape \(3, 2\)"):
        pack_columns(layout, columns | {"obs[].status": np.zeros((2, 2))}, 2)
    with pytest.raises(ObservationError, match="-1 cannot be the length"):
        pack_columns(layout, columns | {"obs": [4, -1]}, 2)


def test_a_table_with_a_presence_column_keeps_only_present_rows():
    layout = Layout(Box(-9, 9, (3, 2)), tables={"": {"presence_column": 0}})
    batch = layout.pack([[[0, np.nan], [1, 5], [1, 6]], np.zeros((3, 2))])
    assert batch["obs"].tolist() == [2, 0]
    assert batch["obs.#"].tolist() == [1, 2]
    assert layout.unpack(batch)[0].tolist() == [[0, 0], [1, 5], [1, 6]]
    with pytest.raises(ObservationError, match=r"obs\[2\]\[1\]: nan"):
        layout.pack([[[0, 0], [0, 0], [1, np.nan]]])


def test_parallel_arrays_become_one_list_and_a_field_can_be_left_out():
    space = Dict(
        hp=Box(0, 9, (3,)), kind=MultiDiscrete([4] * 3), alive=MultiBinary(3), note=Space()
    )
    options = {"tables": {"units": {"fields": ["hp", "kind"], "mask": "alive"}}, "ignore": ["note"]}
    observation = {"hp": [1, 2, 3], "kind": [3, -1, 2], "alive": [1, 0, 1], "note": object()}
    assert Layout(space, **options).pack([observation])["obs.units[].kind"].tolist() == [3, 2]
    expected = {"hp": [1, 0, 3], "kind": [3, 0, 2], "alive": [1, 0, 1]}
    assert_same(
        round_trip(space, observation, **options), {k: np.array(v) for k, v in expected.items()}
    )


def test_a_registered_space_is_read_as_a_standard_one():
    class Colour(Space):
        pass

    with pytest.raises(SpaceError, match=r"obs\[\] is a Colour.*register_space"):
        Layout(Sequence(Colour()))
    register_space(Colour, lambda space: Discrete(2), ["red", "blue"].index)
    assert round_trip(Sequence(Colour()), ["blue", "red"]) == (1, 0)
    with pytest.raises(ObservationError, match=r"obs\[1\]: converting 'green'"):
        round_trip(Sequence(Colour()), ["blue", "green"])


def test_bad_spaces_options_and_schemas_are_refused():
    deep = Discrete(2)
    for _ in range(40):
        deep = Repeated(deep, 2)
    with pytest.raises(SpaceError, match="nested more than 32"):
        Layout(deep)
    with pytest.raises(SpaceError, match="Did you mean 'status'"):
        Layout(players_space(), ignore=["statos"])
    schema = Layout(players_space()).schema()
    with pytest.raises(FormatError, match="version 99"):
        Layout.from_schema(schema | {"version": 99})
    with pytest.raises(FormatError, match="damaged"):
        Layout.from_schema(schema | {"root": {"kind": "entities"}})


def test_packing_loads_no_framework():
    code = "import sys, rllib_ext; rllib_ext.Layout; rllib_ext.envs; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "torch", "tensorflow", "jax"} & set(loaded)
