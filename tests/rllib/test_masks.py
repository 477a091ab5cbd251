"""No algorithm, on either stack, takes a forbidden action or learns from a forced one."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ext import ModelRunner, ObservationError, compute_actions, configure, export
from rllib_ext.envs.tasks import Quiz
from rllib_ext.errors import SettingError, SpaceError
from rllib_ext.rllib.heuristics import RANDOM
from rllib_ext.rllib.playing import Lineup
from tests.ragged.test_masks import Side
from tests.rllib.test_training import LSTM
from tests.support import STACKS, Scripted, config_for, mean_return, train_until_changed


class Hinted(gym.Env):
    """Only `info` tells which two of four doors are open. The higher pays, so 8 is the best.

    The first step of every other episode has no mask, and any door pays.
    """

    observation_space, action_space = Box(0, 1, (1,)), Discrete(4)

    def __init__(self, config=None):
        self.episodes = 0

    def look(self):
        if not self.time and self.episodes % 2:
            self.open = None
            return [0.0], {}
        self.open = self.np_random.choice(4, 2, replace=False)
        return [1.0], {"action_mask": np.isin(range(4), self.open).astype(np.int8)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.episodes = 0, self.episodes + 1
        return self.look()

    def step(self, action):
        assert self.open is None or action in self.open
        reward, self.time = float(self.open is None or action == self.open.max()), self.time + 1
        observation, info = self.look()
        return observation, reward, self.time == 8, False, info


@pytest.mark.parametrize(
    ("stack", "algorithm", "model"),
    [
        *((stack, "PPO", model) for stack in (*STACKS, "tf2") for model in ({}, LSTM)),
        *((stack, "APPO", {}) for stack in STACKS),
        ("rlmodule", "DQN", {}),
        ("rlmodule", "DQN", LSTM),
        ("rlmodule", "SAC", {}),
    ],
)
def test_a_mask_in_info_holds_in_training_and_in_exports(build, tmp_path, stack, algorithm, model):
    algo = build(configure(config_for(stack, Hinted, algorithm, model=model)))
    train_until_changed(algo)
    path = export(algo, tmp_path / "policy.onnx")
    for stand_in in (RANDOM, path.read_bytes()):
        assert Lineup(algo.config, stand_in=stand_in).play(8)["episode_len_mean"] == 8
    if not model:
        infos = [{"action_mask": np.eye(4)[door]} for door in range(4)]
        assert compute_actions(algo, [[1.0]] * 4, infos=infos) == [0, 1, 2, 3]


@pytest.mark.parametrize("stack", [*STACKS, "tf2"])
def test_the_learner_sees_the_mask_that_the_sampler_did(build, stack):
    settings = {"gamma": 0, "lr": 1e-2, "train_batch_size": 512, "minibatch_size": 128}
    algo = build(configure(config_for(stack, Hinted, num_envs_per_env_runner=8, **settings)))
    sample = algo.env_runner.sample()
    if stack == "rlmodule":
        learner = algo.learner_group._learner
        batch = learner._make_batch_if_necessary(TrainingData(episodes=sample))["default_policy"]
        logits = learner.module["default_policy"].forward_train(batch)["action_dist_inputs"]
    else:
        batch, policy = sample["default_policy"], algo.get_policy()
        logits = policy.model(policy._lazy_tensor_dict(batch.copy()))[0]
    logits = logits.detach() if stack != "tf2" else logits
    np.testing.assert_allclose(logits, batch["action_dist_inputs"], atol=1e-4)
    assert any(mean_return(algo.train()) > 7.5 for _ in range(25))


def test_taxi_never_takes_a_masked_action(build):
    runner = build(configure(config_for("rlmodule", "Taxi-v3"))).env_runner
    (episode,) = runner.sample(num_episodes=1)
    masks = np.array([info["action_mask"] for info in episode.get_infos()])[:-1]
    assert masks[np.arange(len(masks)), episode.get_actions()].all() and not masks.all()


def test_the_graph_mode_sampler_refuses_a_mask_in_info(build):
    with pytest.raises(SettingError, match="action_mask in info"):
        build(configure(config_for("tf", Hinted))).train()


class Grid(Quiz):
    """One cell has no unit, and of the flags, two are fixed."""

    observation_space = Dict(
        x=Box(-1, 1, (1,)),
        action_mask=Dict(cells=MultiBinary([2, 3]), flags=Box(0, 2, (3,), np.int8)),
    )
    action_space = Dict(flags=MultiBinary(3), cells=MultiDiscrete([3, 3]))

    def question(self):
        mask = {"cells": [[0, 0, 0], [0, 1, 1]], "flags": [0, 1, 2]}
        return {"x": self.uniform(1), "action_mask": mask}, None

    def score(self, action):
        assert action["cells"][0] == 0 < action["cells"][1] and action["flags"][:2].tolist() == [
            0,
            1,
        ]
        return float(action["flags"][2])


@pytest.mark.parametrize("stack", [*STACKS, "tf2"])
def test_an_idle_cell_takes_its_first_choice_and_fixed_flags_hold(build, tmp_path, stack):
    algo, env = build(configure(config_for(stack, Grid))), Grid()
    train_until_changed(algo)
    actions = ModelRunner(export(algo, tmp_path / "policy.onnx")).act(
        dict.fromkeys(range(99), env.reset()[0])
    )
    assert set(map(env.score, actions.values())) == {0, 1}


def test_an_idle_cell_has_no_entropy_and_no_gradient(build):
    module = build(configure(config_for("rlmodule", Grid))).learner_group._learner.module[
        "default_policy"
    ]
    outputs = torch.randn(1, 12, requires_grad=True)
    run = module.entities.encode(module.network.layout.pack([Grid().reset()[0]]))[1]
    idle = torch.distributions.Categorical(logits=module.logits(run, outputs)[:, :3])
    loss = idle.log_prob(torch.tensor([0])) + idle.entropy()
    loss.sum().backward()
    assert loss.item() == 0 and not outputs.grad.any()


def test_a_very_low_score_never_lets_a_forbidden_action_win(build):
    module = build(configure(config_for("rlmodule", Grid))).get_module()
    run = module.entities.encode(module.network.layout.pack([Grid().reset()[0]]))[1]
    assert module.logits(run, torch.full((1, 12), -1e12))[0, 3:6].argmax() > 0


class Turns(MultiAgentEnv):
    """Both are always asked, and only one may move. From `config["stuck"]` on, neither may."""

    def __init__(self, config):
        self.agents = self.possible_agents = ["a", "b"]
        self.observation_space, self.action_space = Dict(action_mask=MultiBinary(3)), Discrete(3)
        self.stuck = config.get("stuck", 99)
        super().__init__()

    def look(self):
        self.mover = "ab"[self.time % 2] if self.time < self.stuck else None
        return {a: {"action_mask": np.int8([0, 1, 1]) * (a == self.mover)} for a in self.agents}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.look(), {}

    def step(self, actions):
        assert all((action > 0) == (agent == self.mover) for agent, action in actions.items())
        self.time += 1
        return (
            self.look(),
            {a: float(v) for a, v in actions.items()},
            {"__all__": self.time == 6},
            {},
            {},
        )


def lowest_allowed(observation):
    return np.flatnonzero(observation["action_mask"])[0]


@pytest.mark.parametrize(
    ("stack", "algorithm", "other"),
    [
        ("modelv2", "PPO", None),
        ("rlmodule", "PPO", lowest_allowed),
        ("rlmodule", "DQN", "random"),
        ("rlmodule", "SAC", None),
    ],
)
def test_a_player_may_wait_but_not_all_of_them(build, stack, algorithm, other):
    def algo(**env_config):
        config = config_for(stack, Turns, algorithm, env_config, num_envs_per_env_runner=2)
        config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: agent)
        return build(configure(config, heuristics={"b": other} if other else None))

    train_until_changed(algo(), "a")
    with pytest.raises(ObservationError, match=r"allows no choice.*nobody else"):
        algo(stuck=3).train()


@pytest.mark.parametrize("stack", STACKS)
def test_open_boxes_and_enum_keys_reach_the_environment(build, tmp_path, stack):
    box = Box(np.float32([100, 5]), np.float32([200, np.inf]))
    spaces = {
        "actions": Dict([(Side.RED, box), (Side.BLUE, Discrete(2))]),
        "observations": Box(0, 1),
    }
    algo = build(configure(config_for(stack, Scripted, env_config=spaces)))
    algo.train()
    env = algo.env_runner.collector.envs.envs[0]
    exported = ModelRunner(export(algo, tmp_path / "policy.onnx")).act(
        dict.fromkeys(range(99), (0.5,))
    )
    for actions in (env.taken, exported.values()):
        taken = np.array([action[Side.RED] for action in actions])
        assert 130 < taken[:, 0].mean() < 170 and taken[:, 1].max() > 5.5


def test_what_cannot_reach_an_open_bound_is_refused(build):
    spaces = {"actions": Box(5, np.inf, (1,))}
    with pytest.raises(SpaceError, match="SAC squashes"):
        build(configure(config_for("rlmodule", Scripted, "SAC", spaces)))
    with pytest.raises(SettingError, match="does not scale action"):
        build(configure(config_for("tf", Scripted, env_config=spaces)))
