"""Files that other programs wrote."""

import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiDiscrete, Sequence, Text, Tuple

from rllib_ext import ForEach, Select
from rllib_ext.errors import FormatError, InputError
from rllib_ext.recording.reading import read_steps
from tests.recording.support import assert_same_batch, choices_of, read_all

NUMBER = Box(0, 1e9, ())
UNITS = Dict(units=Sequence(Dict(place=Box(0, 9, (2,)), kind=Discrete(3))), name=Text(4))
ORDERS = Dict(moves=ForEach("units", Discrete(2)), aim=Select("units"), force=Box(0, 1, ()))


def written(path, rows, **more):
    pd.DataFrame(rows).to_parquet(path, **more)
    return path


def army_row(**changes):
    units = [{"place": [1, 2], "kind": 2.0, "note": "x"}, {"place": [3, 4.5], "kind": 0}]
    action = {"moves": [1, 0], "aim": 1, "force": 0.5}
    return {"action": action, "extra": "x", "obs": {"units": units, "name": "ab"}} | changes


def test_a_users_dicts_and_lists_are_read(tmp_path):
    nobody = army_row(obs={"units": [], "name": ""}, action={"moves": [], "aim": 0, "force": 1})
    written(tmp_path / "a.parquet", [army_row(), nobody])
    written(tmp_path / "b.parquet", [nobody])  # Its lists have rows of no type.
    written(tmp_path / "c.parquet", [])
    (tmp_path / "_SUCCESS").touch(), (tmp_path / "._a.parquet").touch()
    choices = choices_of(UNITS, ORDERS)
    steps = read_all(tmp_path, choices)
    assert steps.observations["obs.units[].place"].tolist() == [[1, 2], [3, 4.5]]
    assert steps.observations["obs.units"].tolist() == [2, 0, 0]
    assert choices.actions.split(steps.actions) == [army_row()["action"], *[nobody["action"]] * 2]
    assert steps.fresh.all() and not steps.rewards.any() and len(set(steps.episodes)) == 3


@pytest.mark.parametrize(
    ("space", "array", "expected"),
    [
        (NUMBER, pa.array([Decimal("1.50")]), 1.5),
        (Discrete(3), pa.array([2]).dictionary_encode(), 2),
        (Discrete(3), pa.array([[2.0]], pa.large_list(pa.float64())), 2),
        (Box(0, 9, (1,)), pa.array([4]), [4]),
        (Box(0, 9, (2, 1)), pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2, 1))), None),
        (Tuple([NUMBER, Discrete(3)]), pa.array([[0.5, 2]]), (0.5, 2)),
        (Text(3), pa.array(["ab"], pa.large_string()), "ab"),
        (Sequence(Dict(a=NUMBER, b=NUMBER), stack=True), pa.array([{"a": [1], "b": [2]}]), None),
        (Graph(NUMBER, None), pa.array([{"nodes": [1], "edge_links": None}]), ([1], None, None)),
    ],
)
def test_other_types_are_read(space, array, expected, tmp_path):
    pq.write_table(pa.table({"observation": array, "action": [0]}), tmp_path / "a.parquet")
    if expected is None:
        expected = np.ones((2, 1)) if isinstance(space, Box) else array[0].as_py()
    choices = choices_of(space)
    assert_same_batch(read_all(tmp_path, choices).observations, choices.layout.pack([expected]))


def test_padding_may_be_nan(tmp_path):
    choices = choices_of(Box(0, 9, (2, 2)), tables={"": {"presence_column": 0}})
    path = written(tmp_path / "a.parquet", [{"obs": [[0, np.nan], [1, 5]], "action": 0}])
    assert read_all(path, choices).observations["obs[]"].tolist() == [[1, 5]]
    written(path, [{"obs": [[1, np.nan], [1, 5]], "action": 0}])
    with pytest.raises(InputError, match=r"observation\[0\]\[1\]: nan"):
        read_all(path, choices)


def test_masks_may_be_a_column_of_their_own(tmp_path):
    row = {"obs": 0, "action": [1, 2], "action_mask": [[False, True], [True, False, True]]}
    path = written(tmp_path / "a.parquet", [row, row | {"action_mask": None}])
    forbidden = read_all(path, choices_of(NUMBER, MultiDiscrete([2, 3]))).observations.forbidden
    assert forbidden.tolist() == [[1, 0, 0, 1, 0], [0] * 5]


def with_unit(**changes):
    row = army_row()
    row["obs"]["units"][1] |= changes
    return {"obs": row["obs"]}


def with_action(**changes):
    return {"action": army_row()["action"] | changes}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_unit(kind=1.7), 'observation["units"][1]["kind"]: 1.7 is not in Discrete(3)'),
        (with_unit(kind=None), 'observation["units"][1]["kind"]: is null'),
        (with_unit(place=[1, None]), 'observation["units"][1]["place"][1]: is null'),
        (with_unit(place=[1, 1e99]), 'observation["units"][1]["place"][1]: 1e+99 is not in Box'),
        (with_unit(place=[1, 2, 3]), 'observation["units"][1]["place"]: expected 2 values'),
        ({"obs": {"name": "ab"}}, 'observation["units"]: is null'),
        ({"obs": {"name": "a?", "units": []}}, """observation["name"][1]: '?' is not in"""),
        ({"obs": None}, "observation: is null"),
        (with_action(moves=[0]), 'action["moves"]: 1 actions, but obs.units has 2 rows'),
        (with_action(moves=[0, 2]), 'action["moves"][1]: 2 is not in Discrete(2)'),
        (with_action(aim=2), 'action: 2 for action["aim"] is masked, or names no entity'),
        (with_action(force=1.5), 'action["force"]: 1.5 is not in Box'),
        ({"reward": np.inf}, "reward: inf is not finite"),
        ({"reward": None}, "reward: is null"),
        ({"episode": None}, "episode: is null"),
        ({"done": 2}, "done: expected true or false"),
        ({"t": 1}, "t: 1 is also in row 1"),
    ],
)
def test_a_row_that_does_not_fit_names_its_file_row_and_field(change, message, tmp_path):
    rows = [army_row(episode=n % 2, t=n, reward=0, done=0) for n in range(7)]
    rows[5] |= change
    path = written(tmp_path / "mine.parquet", rows, row_group_size=2)
    with pytest.raises(InputError, match=rf"^{re.escape(message)}.*mine\.parquet, row 5\)$"):
        list(read_steps(str(path), choices_of(UNITS, ORDERS), size=2))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"obs": {"unit": [], "name": ""}, "action": 0}, r"is missing. Did you mean 'unit'\?"),
        ({"obs": "{}", "action": 0}, "observation: expected a struct, got '{}'"),
        ({"obs": {"units": [], "name": ""}, "action": "1"}, "action: expected a number, got '1'"),
        ({"obs": "[]", "action": 0}, "The whole column is stored as text"),
        ({"obs": {"units": 3, "name": ""}, "action": 0}, "expected a list, got 3"),
        ({"obs": 0, "act": 0}, "no column 'action'. Did you mean 'act'"),
    ],
)
def test_a_column_of_the_wrong_kind_is_named(row, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read_all(written(tmp_path / "a.parquet", [row]), choices_of(UNITS))


@pytest.mark.parametrize(
    "names",
    [
        ["Episode ID", "Observation", "Action", "Reward"],
        ["episodeId", " observation", " action", " reward "],
        ["\ufeffEPISODE-ID", "OBS", "ACTIONS", "REWARDS"],
    ],
)
def test_columns_may_be_named_as_headings_are(names, tmp_path):
    rows = [dict(zip(names, row, strict=True)) for row in [(7, 0, 1, 0.5), (7, 1, 2, 1.5)]]
    steps = read_all(written(tmp_path / "a.parquet", rows), choices_of(NUMBER))
    assert (steps.rewards.tolist(), steps.fresh.tolist()) == ([0.5, 1.5], [True, False])


def test_of_two_spellings_only_the_exact_one_is_taken(tmp_path):
    path, row = tmp_path / "a.parquet", {"obs": 0, "action": 0, "Reward": 1}
    assert read_all(written(path, [row | {"reward": 2}]), choices_of(NUMBER)).rewards == [2]
    with pytest.raises(FormatError, match=r"\['Reward', 'REWARD'\]"):
        read_all(written(path, [row | {"REWARD": 2}]), choices_of(NUMBER))


def test_a_source_with_nothing_to_read_is_an_error(tmp_path):
    choices, path = choices_of(NUMBER), tmp_path / "a.parquet"
    with pytest.raises(InputError, match="no recording at"):
        read_all(path, choices)
    with pytest.raises(InputError, match="holds no file"):
        read_all(tmp_path, choices)
    with pytest.raises(InputError, match=r"holds no steps\."):
        read_all(written(path, {"obs": [], "action": []}), choices)
    written(path, [{"obs": 0, "action": 0, "agent": "a"}])
    with pytest.raises(InputError, match=r"of a wanted agent.*\('a', None\)"):
        read_all(path, choices, wanted=lambda *who: False)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(FormatError, match=r"a\.parquet cannot be read"):
        read_all(path, choices)


def log(rng):
    """Three environments' rows in turn. An observation spells its episode, agent and step."""
    waiting = []
    for episode in range(12):
        lengths = rng.integers(1, 40, 3)
        waiting.append(
            [
                {"episode": f"e{episode}", "agent": agent, "step": step, "done": step == length - 1}
                | {"obs": episode * 1000 + agent * 100 + step, "action": 0}
                for step in range(40)
                for agent, length in enumerate(lengths)
                if step < length
            ]
        )
    rows = []
    while waiting:
        rows.append((own := waiting[rng.integers(min(3, len(waiting)))]).pop(0))
        if not own:
            waiting.remove(own)
    return pd.DataFrame(rows)


@pytest.mark.parametrize("seed", range(12))
def test_each_agents_episode_comes_whole_and_in_order(seed, tmp_path):
    rng, asked = np.random.default_rng(seed), []
    frame = log(rng)
    frame = [
        frame.drop(columns=["step", "done"]),
        frame.sample(frac=1, random_state=seed),
        frame.sort_values("obs"),
        frame.sort_values("obs").drop(columns=["episode", "step"]),
        frame.sort_values("obs").drop(columns=["episode", "done"]),
        frame,
    ][seed % 6]
    layout = {"partition_cols": ["agent"]} if seed % 6 == 5 else {"row_group_size": 7}
    path, size = written(tmp_path / "a.parquet", frame, **layout), int(rng.integers(20, 300))
    hashes = []
    for shuffler in (None, rng):
        asked.clear()
        chunks = list(
            read_steps(
                str(path),
                choices_of(NUMBER),
                rng=shuffler,
                size=size,
                wanted=lambda *who: asked.append(who) or who[0] != 1,
            )
        )
        assert sorted(asked) == [(0, None), (1, None), (2, None)] and max(map(len, chunks)) <= size
        seen = np.concatenate([own.observations["obs"] for own in chunks]).astype(int)
        fresh, agents, episodes = (
            np.concatenate([getattr(own, name) for own in chunks])
            for name in ("fresh", "agent_ids", "episodes")
        )
        assert sorted(seen) == sorted(frame.obs[frame.agent != 1])
        assert (fresh == (seen % 100 == 0)).all() and (np.diff(seen)[~fresh[1:]] == 1).all()
        assert (agents == seen // 100 % 10).all()
        hashes.append(dict(zip(seen, episodes, strict=True)))
        assert len(set(episodes)) == len(set(zip(episodes, seen // 1000, strict=True))) == 12
    assert hashes[0] == hashes[1]
    assert seed % 6 != 2 or list(hashes[0]) != list(hashes[1])


def test_memory_does_not_grow_with_a_file(tmp_path):
    def peak(count):
        values = np.random.default_rng(0).random(count * 64, np.float32)
        columns = {"obs": pa.FixedSizeListArray.from_arrays(values, 64)}
        columns |= {"episode": np.arange(count) // 50, "action": np.zeros(count, np.int8)}
        pq.write_table(pa.table(columns), tmp_path / "a.parquet", use_dictionary=False)
        before = pa.total_allocated_bytes()
        chunks = read_steps(str(tmp_path), choices_of(Box(0, 1, (64,))))
        return max(pa.total_allocated_bytes() for _ in chunks) - before

    assert peak(80_000) < 1.5 * peak(8_000)


def test_a_minari_dataset_is_read(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    from minari.data_collector import EpisodeBuffer

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    space = Dict(pair=Tuple([Discrete(9), Box(0, 9, (2,))]), word=Text(3))
    episode = {
        "observations": {"pair": (np.arange(3), np.ones((3, 2), "f")), "word": ["a", "bb", "c"]},
        "actions": np.array([2, 0]),
        "rewards": [1.0, 2.0],
        "terminations": [False, True],
        "truncations": [False, False],
        "infos": {"action_mask": np.int8([[0, 1, 1], [1, 1, 0], [0, 0, 0]])},
    }
    buffers = [EpisodeBuffer(id=number, **episode) for number in range(3)]
    with pytest.warns(UserWarning):  # It has no author.
        minari.create_dataset_from_buffers(
            "own/toy-v0", buffers, observation_space=space, action_space=Discrete(3)
        )
    choices, hashes = choices_of(space), []
    for source in ("minari:own/toy-v0", tmp_path / "own/toy-v0"):
        steps = read_all(source, choices, rng=np.random.default_rng(0))
        assert [own["word"] for own in choices.layout.unpack(steps.observations)] == ["a", "bb"] * 3
        assert steps.actions[0].tolist() == [2, 0] * 3 and steps.rewards.tolist() == [1, 2] * 3
        assert steps.observations.forbidden[:2].tolist() == [[1, 0, 0], [0, 0, 1]]
        hashes.append(set(steps.episodes))
    assert hashes[0] == hashes[1] and len(hashes[0]) == steps.fresh.sum() == 3
    with pytest.raises(InputError, match=r'\["word"\].*episode 0, step 1\)'):
        read_all(source, choices_of(Dict(word=Text(1))))
    with pytest.raises(InputError, match="not on this machine"):
        read_all("minari:own/other-v0", choices)


def test_minari_is_named_where_it_is_missing(monkeypatch):
    monkeypatch.setattr("rllib_ext.recording.minari_source.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install"):
        read_all("minari:own/toy-v0", choices_of(NUMBER))
