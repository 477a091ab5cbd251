"""`curriculum` through real RLlib."""

import gymnasium as gym
import numpy as np
import pytest
import ray
from gymnasium.spaces import Discrete

from rllib_ext import configure, evaluate
from rllib_ext.errors import InputError
from tests.support import STACKS, config_for, mean_return


class Paying(gym.Env):
    """An episode of four steps returns `pay` + `extra`."""

    observation_space = Discrete(1)

    def __init__(self, pay=0.0, extra=0.0, actions=2):
        self.reward, self.action_space = (pay + extra) / 4, Discrete(actions)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, self.reward, self.time == 4, False, {}


STAGES = [
    {"env_config": {"pay": 8, "extra": 0}, "until": {"episode_return_mean": 7}},
    # The returns of the first stage would end this one at once.
    {"env_config": {"pay": 0}, "until": {"episode_return_mean": 2, "curriculum/steps": 256}},
    {"env_config": {"extra": -4}, "until": {"trained_return_mean": {"below": -1}}},
    {"env_config": {"pay": 20}},
]
RETURNS = {1: 8, 2: 1, 3: -2, 4: 21}


def staged(stack, stages=STAGES, **settings):
    settings["metrics_num_episodes_for_smoothing"] = 24
    config = config_for(stack, Paying, env_config={"pay": 2, "extra": 1}, **settings)
    return configure(config, curriculum=stages)


@pytest.mark.parametrize("stack", STACKS)
def test_stages_end_by_their_own_results_and_are_resumed(build, tmp_path, stack):
    algo = build(staged(stack, evaluation_interval=1, evaluation_duration=2))
    results = [algo.train() for _ in range(3)]
    algo.save_checkpoint(str(tmp_path))
    algo = build(tmp_path)
    results += [algo.train() for _ in range(7)]
    stages = [result["curriculum"]["stage"] for result in results]
    assert stages == [1, 1, 2, 2, 2, 2, 3, 3, 4, 4]
    for index in (1, 5, 7, 9):
        assert mean_return(results[index]) == RETURNS[stages[index]]
    assert [mean_return(own["evaluation"]) for own in results] == list(map(RETURNS.get, stages))
    assert [own["is_assisted"] for own in results] == [True] * 9 + [False]
    assert evaluate(tmp_path, episodes=2)["episode_return_mean"] == RETURNS[4]


@pytest.mark.slow
def test_a_restarted_worker_is_in_the_stage_of_the_others(build):
    stages = [{"env_config": {"pay": 4}, "until": {"training_iteration": 10**6}}, {}]
    algo = build(
        staged("rlmodule", stages, num_env_runners=1, delay_between_env_runner_restarts_s=0)
    )
    assert mean_return(algo.train()) == 5
    ray.kill(algo.env_runner_group._worker_manager.actors()[1], no_restart=False)
    returns = [mean_return(algo.train()) for _ in range(4)]
    assert algo.env_runner_group.num_remote_worker_restarts() and np.nanmin(returns) == 5


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"env_config": {}}, "must be a list of stages"),
        ([{}, {}], "stage 1 of 2: each stage but the last needs 'until'"),
        (STAGES[:1], "the last has none"),
        ([{"untill": {}}], "no key 'untill'"),
        ([{"until": {"episode_retrun_mean": 1}}, {}], "no metric 'episode_retrun_mean'"),
        ([{"until": {"steps": 1}}, {}], "'curriculum/steps' for those of a stage"),
        ([{"until": {"curriculum/step": 1}}, {}], "no metric 'curriculum/step'"),
        ([{"until": {"episode_return_mean": "high"}}, {}], "must be a number"),
        ([{**STAGES[0], "env_config": {"actions": 3}}, {}], "the same spaces"),
        ([STAGES[0], {**STAGES[0], "env_config": {"actions": 3}}, {}], "the same spaces"),
        ([STAGES[0], {**STAGES[0], "env_config": {"size": 3}}, {}], "env_config does not fit"),
    ],
)
def test_a_mistake_is_named_before_any_training(build, stages, message):
    with pytest.raises(InputError, match=message):
        build(staged("rlmodule", stages))
