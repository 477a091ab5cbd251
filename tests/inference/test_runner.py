import tracemalloc

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, MultiBinary, MultiDiscrete, Sequence

from rllib_ext import HeuristicPolicy, Layout, ModelRunner, ObservationError, configure, export
from rllib_ext.actions.kinds import draw_categories
from rllib_ext.errors import ActionError, FormatError, SettingError
from rllib_ext.ragged.cells import RowWriter
from tests.rllib.test_training import LSTM
from tests.spaces import member, players_space, random_space
from tests.support import Scripted, config_for


@pytest.fixture(scope="module")
def path(local_ray, tmp_path_factory):
    """A policy with memory, whose action has two branches."""
    config = config_for(
        "rlmodule", Scripted, env_config={"actions": MultiDiscrete([2, 3])}, model=LSTM
    )
    algo = configure(config).build_algo()
    yield export(algo, tmp_path_factory.mktemp("export") / "policy.onnx")
    algo.stop()


def seen(seed):
    return member(players_space(), np.random.default_rng(seed), empty=0)


def recording(path, **options):
    """A runner, and each agent's latest logits."""
    runner, logits = ModelRunner(path, **options), {}
    choose = runner.applier["logits"]

    def note(tensor, batch):
        logits.update(zip(batch.agent_ids, tensor.tolist(), strict=True))
        choose(tensor, batch)

    runner.applier["logits"] = note
    return runner, logits


@pytest.mark.parametrize("seed", range(60))
def test_one_by_one_gives_the_rows_of_a_batch(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    layout, observations = Layout(space), [member(space, rng) for _ in range(4)]
    assert [RowWriter(layout).row(o, "ann") for o in observations] == layout.pack(
        observations
    ).to_rows().tolist()


def test_requests_are_decided_together_and_done_agents_forgotten(path):
    runner, logits = recording(path)
    runner.decide_batch()
    assert not runner.timings and runner.get_action("ann") is None
    runner.put_observations("ann", seen(0))
    runner.decide_batch()
    first = logits["ann"]
    runner.act({"bob": seen(0), "ann": seen(0)})
    assert logits["bob"] == pytest.approx(first, abs=1e-6) != logits["ann"]
    assert runner.act({"ann": seen(1)}, done={"ann": True, "bob": False}) == {}
    assert runner.get_action("ann") is None and runner.get_action("bob") is not None
    runner.act({"ann": seen(0)})
    assert logits["ann"] == pytest.approx(first, abs=1e-6)
    assert set(runner.timings) == {"gather", "generate", "model", "apply", "distribute"}


def test_an_observation_may_be_refilled_after_it_is_put(path):
    (runner, logits), (fresh, expected) = recording(path), recording(path)
    shared = seen(0)
    for agent in range(3):
        shared[0]["location"][:] = 30 * agent
        runner.put_observations(agent, shared)
        fresh.act({agent: shared})
    runner.decide_batch()
    np.testing.assert_allclose(list(logits.values()), list(expected.values()), atol=1e-6)


@pytest.mark.parametrize(
    ("field", "value"),
    [("items", [9]), ("status", np.float32([0, np.nan])), ("status", np.zeros(3, "f"))],
)
def test_one_bad_observation_costs_the_others_nothing(path, field, value):
    (runner, logits), (clean, expected) = recording(path), recording(path)
    for each in (runner, clean):
        each.act({"ann": seen(0), "bob": seen(1)})
    with pytest.raises(ObservationError, match=rf"""obs\[0\]\["{field}"\].*agent 'bob'"""):
        runner.act({"bob": [seen(2)[0] | {field: value}], "ann": seen(3)})
    runner.act({"bob": seen(4)})
    clean.act({"ann": seen(3), "bob": seen(4)})
    np.testing.assert_allclose([logits[a] for a in expected], list(expected.values()), atol=1e-6)


def test_masks_and_seeds(path):
    def actions(seed, masks=None):
        return np.array(
            list(
                ModelRunner(path, seed=seed)
                .act(dict.fromkeys(range(200), seen(0)), (), masks)
                .values()
            )
        )

    assert np.array_equal(actions(1), actions(1)) and not np.array_equal(actions(1), actions(2))
    masked = actions(1, dict.fromkeys(range(100), ([0, 1], [1, 0, 1])))
    assert set(map(tuple, masked[:100].tolist())) == {(1, 0), (1, 2)}
    assert len(set(map(tuple, masked[100:].tolist()))) == 6
    waiting = actions(1, {**dict.fromkeys(range(99), ([0, 1], [0, 0, 0])), 99: [0] * 5})
    assert waiting[:100].tolist() == [[1, 0]] * 99 + [[0, 0]]
    with pytest.raises(ObservationError, match=r"nobody else has one \(agent 0\)"):
        actions(1, dict.fromkeys(range(200), np.zeros(5)))


def test_short_lived_agents_leave_no_growth(path):
    runner = ModelRunner(path)

    def live(first, last):
        for start in range(first, last, 100):
            agents = range(start, start + 100)
            runner.act({agent: [] for agent in agents})
            runner.act({}, done=agents)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        settled = live(0, 2_000)
        assert live(2_000, 60_000) - settled < 50_000
    finally:
        tracemalloc.stop()


def test_sharing_closing_and_refusals(path, tmp_path):
    with ModelRunner(path) as runner:
        assert runner.has_model(str(path), "cpu") and not runner.has_model(path, "gpu")
        assert not runner.has_model(tmp_path / "other.onnx")
    assert not runner.has_model(path)
    with pytest.raises(RuntimeError, match="closed"):
        runner.put_observations("ann", [])
    if "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        with pytest.raises(SettingError, match="onnxruntime-gpu"):
            ModelRunner(path, device="gpu")
    for data in (path.read_bytes()[:2000], b"not a model", b""):
        (tmp_path / "bad.onnx").write_bytes(data)
        with pytest.raises(FormatError, match="no whole ONNX model"):
            ModelRunner(tmp_path / "bad.onnx")
    (tmp_path / "later.onnx").write_bytes(
        path.read_bytes().replace(b'"format_version": 2', b'"format_version": 9')
    )
    with pytest.raises(FormatError, match="format version 9"):
        ModelRunner(tmp_path / "later.onnx")


@pytest.mark.parametrize("scored", [True, False])
def test_categories_are_drawn_with_their_chances(scored):
    logits = np.tile(np.float32([-1e9, 0, np.log(3), -1e9]), (40_000, 1))
    chosen, logp = draw_categories(logits, np.random.default_rng(0), scored)
    assert np.bincount(chosen, minlength=4) / len(chosen) == pytest.approx(
        [0, 0.25, 0.75, 0], abs=0.01
    )
    assert np.exp(logp) == pytest.approx(np.where(chosen == 1, 0.25, 0.75) ** scored, abs=1e-6)


def test_a_heuristic_serves_the_same_calls():
    class Counter:
        def __init__(self):
            self.total = 0

        def __call__(self, observation):
            self.total += observation
            return self.total

    policy = HeuristicPolicy(Counter)
    assert policy.act({"ann": 1, "bob": 5}) == {"ann": 1, "bob": 5}
    with pytest.raises(ActionError, match=r"'Counter' raised TypeError.* for agent 'bob'"):
        policy.act({"bob": None, "ann": 1})
    policy.put_observations("bob", None, done=True)
    assert (policy.get_action("ann"), policy.get_action("bob")) == (2, None)
    assert policy.act({"bob": 1}) == {"bob": 1}
    assert HeuristicPolicy(lambda all_: all_[::-1], batched=True).act({1: "a", 2: "b"}) == {
        1: "b",
        2: "a",
    }
    with pytest.raises(ActionError, match="its mask"):
        HeuristicPolicy(abs).act({"ann": 1}, action_masks={"ann": [1, 0]})


@pytest.mark.parametrize("model", [{"fcnet_activation": "relu"}, LSTM], ids=["plain", "lstm"])
def test_one_agent_with_huge_numbers_costs_the_others_nothing(build, tmp_path, model):
    spaces = {"observations": Dict(x=Sequence(Box(0, 1e-3, (2,))), action_mask=MultiBinary(3))}
    algo = build(configure(config_for("rlmodule", Scripted, env_config=spaces, model=model)))
    for weight in algo.get_module().entities.parameters():
        weight.data *= 20  # So that such numbers overflow.
    path = export(algo, tmp_path / "policy.onnx")
    (runner, logits), (clean, expected) = recording(path), recording(path)
    fine, huge = ({"x": [np.float32([x, -x])], "action_mask": [0, 1, 1]} for x in (1e-4, 3e38))
    with pytest.raises(ObservationError, match=r"huge numbers.*agent 'bob'"):
        runner.act({"bob": huge, "ann": fine})
    clean.act({"ann": fine})
    for each in (runner, clean):
        each.act({"ann": fine, "bob": fine})
    np.testing.assert_allclose([logits[a] for a in expected], list(expected.values()), atol=1e-6)


def test_a_mask_may_mark_what_is_forbidden(path):
    runner, masks = (
        ModelRunner(path, mask_marks="forbidden"),
        [[True, False], np.array([True, True, False])],
    )
    assert runner.act({"ann": seen(0)}, action_masks={"ann": masks})["ann"].tolist() == [1, 2]
    with pytest.raises(SettingError, match="mask_marks must be"):
        ModelRunner(path, mask_marks="unavailable")


def test_many_agents_at_once_act_and_remember_as_one_by_one(path):
    (together, logits), (apart, expected) = recording(path), recording(path)
    crowds = [range(12), range(12), range(11, -1, -1), range(3), range(20), range(20), range(20)]
    for time, agents in enumerate(crowds):
        asked, done = {agent: seen(time + agent) for agent in agents}, [time] * (time > 3)
        assert list(together.act(asked, done)) == [agent for agent in agents if agent not in done]
        for agent in agents:
            apart.put_observations(agent, asked[agent], done=agent in done)
            apart.decide_batch()
        np.testing.assert_allclose(
            [logits[a] for a in expected], list(expected.values()), atol=1e-5
        )
    with pytest.raises(ObservationError, match=r"expected a list.*agent 30"):
        together.act({**asked, 30: "nonsense", 31: seen(0)})
    assert together.get_action(31) is not None
