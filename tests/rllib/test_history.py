"""Models that see earlier observations, and the last action and reward."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence
from gymnasium.wrappers import FrameStackObservation
from ray.tune import register_env

from rllib_ext import Layout, ModelRunner, Select, compute_actions, configure, evaluate, export
from rllib_ext.envs.tasks import Cheapest, Quiz
from rllib_ext.errors import SettingError
from rllib_ext.ragged.steps import StepLayout
from rllib_ext.rollout.history import History
from tests.models import own
from tests.rllib.test_own_models import QUICK, with_model
from tests.spaces import assert_same, member, random_space
from tests.support import config_for, mean_return, train_until_changed


class Echo(Quiz):
    """Pick the entity of the colour shown two steps ago. The first two answers are free."""

    observation_space = Dict(
        shown=Sequence(Discrete(2)), colours=Sequence(Discrete(2)), action_mask=MultiBinary(3)
    )
    action_space = Select("colours", 3)

    def question(self):
        self.shown = [*(self.shown if self.round else []), self.number(0, 1)]
        colours = [*self.np_random.permutation(2).tolist(), 0]
        seen = {"shown": self.shown[-1:], "colours": colours, "action_mask": [1, 1, 0]}
        return seen, colours.index(self.shown[-3]) if self.round > 1 else None

    def score(self, action):
        assert action != 2
        return 1.0 if self.answer is None else super().score(action)


class Switch(Quiz):
    """One lever pays for a whole episode. Only the last action and reward tell which."""

    observation_space, action_space = Box(0, 1), Discrete(2)

    def question(self):
        return np.zeros(1, np.float32), self.answer if self.round else self.number(0, 1)


@pytest.mark.parametrize("seed", range(12))
def test_each_agent_gets_its_own_earlier_observations(seed):
    rng = np.random.default_rng(seed)
    layout = Layout(space := random_space(rng))
    steps, seen = StepLayout(layout, 3), {}
    history = History(steps)
    for _ in range(12):
        slots = rng.permutation(4)[: rng.integers(1, 5)]
        fresh = np.array([slot not in seen or rng.random() < 0.2 for slot in slots])
        batch = layout.pack([member(space, rng) for _ in slots])
        stacked = steps.from_rows(history.observe(batch, slots, fresh, slots * 0).to_rows())
        earlier = [
            [] if is_new else seen[slot][:2] for slot, is_new in zip(slots, fresh, strict=True)
        ]
        counts, *past = steps.split(stacked.arrays)[1]
        assert counts.tolist() == list(map(len, earlier))
        assert_same(
            layout.root.unpack(iter(past), counts.sum()), [o for own in earlier for o in own]
        )
        for slot, newest, before in zip(slots, layout.unpack(batch), earlier, strict=True):
            seen[slot] = [newest, *before]


def learns_and_exports(build, config, task, least, tmp_path):
    algo = build(config)
    assert any(mean_return(algo.train()) > least for _ in range(60))
    algo.save(str(tmp_path / "saved"))
    for source in (tmp_path / "saved", export(algo, tmp_path / "policy.onnx")):
        assert evaluate(source, task, deterministic=True)["episode_return_mean"] > least
    with pytest.raises(SettingError, match="memory"):
        compute_actions(algo, [task().reset()[0]])


@pytest.mark.parametrize("model", ["modelv2", "tf2", "rlmodule", own.Module])
def test_history_solves_what_needs_it(build, tmp_path, model):
    settings = QUICK | {"num_envs_per_env_runner": 16, "eager_tracing": True}
    if isinstance(model, str):
        config = config_for(model, Echo, **settings)
    else:
        config = with_model(model, Echo, keys={"options": {"history": 3}}, **settings)
    learns_and_exports(build, configure(config, history=3), Echo, 7.5, tmp_path)  # Chance is 5.
    runner, env, total = ModelRunner(tmp_path / "policy.onnx", deterministic=True), Echo(), 0
    for episode in range(5):
        seen, is_over = env.reset(seed=episode)[0], False
        while not is_over:
            seen, reward, is_over, *_ = env.step(runner.act({"ann": seen})["ann"])
            total += reward
        runner.put_observations("ann", seen, done=True)
    assert total >= 38


def test_the_default_stack_sees_the_last_action_and_reward(build, tmp_path):
    keys = {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}
    keys |= {"use_lstm": True, "max_seq_len": 8, "lstm_cell_size": 16}
    config = config_for("rlmodule", Switch, model=keys, num_envs_per_env_runner=16, **QUICK)
    learns_and_exports(build, configure(config), Switch, 7, tmp_path)  # The best is 7.5.


@pytest.mark.parametrize(
    ("algorithm", "env"), [("DQN", Echo), ("SAC", "Pendulum-v1"), ("APPO", Echo)]
)
def test_other_algorithms_train_with_it(build, tmp_path, algorithm, env):
    algo = build(configure(config_for("rlmodule", env, algorithm), history=2))
    train_until_changed(algo)
    assert export(algo, tmp_path / "policy.onnx").exists()


def test_a_history_that_the_model_would_not_see_is_refused(build):
    with pytest.raises(SettingError, match="same option 'history'"):
        build(configure(with_model(own.Module, Echo), history=2))


@pytest.mark.parametrize("task", [Cheapest, Echo])
def test_gymnasiums_frame_stack_keeps_the_newest_mask_and_list(build, task):
    """Both tasks raise on an action that the newest observation does not allow."""
    register_env("stacked", lambda _: FrameStackObservation(task(), 3))
    train_until_changed(build(configure(config_for("rlmodule", "stacked"))))
