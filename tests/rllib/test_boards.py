"""The option `boards`, and the defaults of self-play."""

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from rllib_ext import configure, evaluate, export
from rllib_ext.envs.tasks import ROUNDS, KeyHolder, Quiz
from rllib_ext.errors import SettingError
from rllib_ext.experiments.building import make_config
from rllib_ext.experiments.experiment import from_data
from rllib_ext.rllib.heuristics import shared_options
from rllib_ext.rllib.probing import Probe
from tests.support import config_for, mean_return


class Stone(Quiz):
    """Name the row, the column or the cell of the one stone."""

    observation_space = Box(0, 1, (5, 6, 1), np.uint8)

    def __init__(self, choices):
        self.action_space = Discrete(choices)

    def question(self):
        cell, board = self.number(0, 29), np.zeros(30, np.uint8)
        board[cell] = 1
        return board.reshape(5, 6, 1), {5: cell // 6, 6: cell % 6}.get(self.action_space.n, cell)


@pytest.mark.parametrize(("stack", "choices"), [("rlmodule", 6), ("modelv2", 31), ("tf2", 5)])
def test_each_place_of_a_board_scores_its_own_choice(build, tmp_path, stack, choices):
    sizes = {"train_batch_size": 256, "minibatch_size": 64, "num_envs_per_env_runner": 16}
    env_config = {"choices": choices}
    config = config_for(stack, Stone, env_config=env_config, gamma=0, lr=2e-3, **sizes)
    algo = build(configure(config, boards=True))
    assert any(mean_return(algo.train()) > 0.8 * ROUNDS for _ in range(20))
    file = export(algo, tmp_path / "policy.onnx")
    found = evaluate(file, Stone, env_config=env_config, episodes=20, deterministic=True)
    assert found["episode_return_mean"] > 0.9 * ROUNDS


def test_it_is_refused_without_a_board(build):
    with pytest.raises(SettingError, match="'boards' needs an image"):
        build(configure(config_for("rlmodule", KeyHolder), boards=True))


@pytest.mark.parametrize("is_new", [True, False])
def test_self_play_stays_undecided_unless_its_user_says_otherwise(is_new):
    def made(**config):
        config["enable_rl_module_and_learner"] = is_new
        data = {"env": "any", "self_play": {"sides": ["a", "b"]}, "config": config}
        return make_config(from_data(data), True, Probe(has_board=True))

    chosen, given = made(), made(entropy_coeff=0.003)
    schedule = chosen.entropy_coeff if is_new else chosen.entropy_coeff_schedule
    assert schedule[0][1] > 10 * schedule[-1][1] and shared_options(chosen).boards
    assert (given.entropy_coeff, given.entropy_coeff_schedule) == (0.003, None)
