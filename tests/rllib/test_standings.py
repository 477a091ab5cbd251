"""Every setting takes effect, has no meaning here, or is refused by name."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from ray.rllib.models import MODEL_DEFAULTS
from ray.rllib.utils.replay_buffers import MultiAgentPrioritizedReplayBuffer
from ray.tune import register_env

from rllib_ext import configure, export
from rllib_ext.errors import SettingError
from rllib_ext.experiments.building import first_config
from rllib_ext.experiments.experiment import from_data
from rllib_ext.models.model_keys import MODULE_DEFAULTS
from rllib_ext.rllib.new_stack.replay import ColumnarReplayBuffer
from rllib_ext.rllib.refusals import ALGORITHMS, defaults_of
from rllib_ext.standings import CONFIG, FORMER, MODEL, NEW, OLD
from tests.support import STACKS, Counting, Scripted, config_for, mean_return, train_until_changed

PAIRINGS = [(name, NEW) for name in ALGORITHMS] + [
    (name, OLD) for name in ("PPO", "APPO", "IMPALA")
]


@pytest.mark.parametrize(("algorithm", "stack"), PAIRINGS)
def test_every_attribute_and_model_key_has_a_standing(algorithm, stack):
    keys = MODULE_DEFAULTS if stack == NEW else MODEL_DEFAULTS
    for table, names in ((CONFIG, defaults_of(algorithm, stack == NEW)), (MODEL, keys)):
        assert [name for name in names if not table.of(name, stack, algorithm)] == []


def test_no_standing_is_for_a_name_that_does_not_exist():
    attributes = {name for algorithm in ALGORITHMS for name in defaults_of(algorithm, True)}
    for table, known in (
        (CONFIG, attributes | FORMER.keys()),
        (MODEL, {*MODULE_DEFAULTS, *MODEL_DEFAULTS}),
    ):
        texts = [
            table.honoured,
            *table.without_meaning.values(),
            *(own.names for own in table.refusals),
        ]
        assert set(" ".join(texts).split()) <= known


@pytest.mark.parametrize(("algorithm", "stack"), PAIRINGS)
def test_each_refusal_fires_and_names_its_setting(algorithm, stack):
    base = config_for("rlmodule" if stack == NEW else "modelv2", Counting, algorithm)
    for name in vars(base).keys() - {
        "input_",
        "_rl_module_spec",
        "algorithm_config_overrides_per_module",
        "_model_config",
    }:
        if CONFIG.of(name, stack, algorithm) == "refused":
            config = base.copy(copy_frozen=False)
            vars(config)[name] = 7
            with pytest.raises(SettingError, match=f"'{name.strip('_')}|online"):
                configure(config)


@pytest.mark.parametrize(
    ("run", "config", "advice"),
    [
        ("DQN", {"exploration_config": {"final_epsilon": 0.05}}, "'epsilon'"),
        ("DQN", {"buffer_size": 1000}, "'capacity' in 'replay_buffer_config'"),
        ("DQN", {"hiddens": [256]}, "head_fcnet_hiddens"),
        ("DQN", {"replay_buffer_config": {"replay_burn_in": 2}}, "cannot have 'replay_burn_in'"),
        (
            "SAC",
            {"optimization_config": {"actor_learning_rate": 1.0}},
            "'optimization_config'.*actor_lr",
        ),
        ("SAC", {"q_model_config": {"fcnet_hiddens": [8]}}, "'q_model_config'.*'model_config'"),
        ("SAC", {"horizon": 200}, "max_episode_steps"),
        ("IMPALA", {"sample_batch_size": 50}, "rollout_fragment_length"),
        ("IMPALA", {"num_gpus": 1}, "num_gpus_per_learner"),
        ("PPO", {"model": {"post_fcnet_hiddens": [32]}}, "head_fcnet_hiddens"),
        ("PPO", {"enable_rl_module_and_learner": False, "model": {"dim": 42}}, "'dim'.*AtariPrep"),
        ("PPO", {"train_batch_size": 512, "train_batch_size_per_learner": 256}, "disagree"),
        ("PPO", {"framework": "pytorch"}, "Did you mean 'torch'"),
    ],
)
def test_a_file_is_told_the_real_replacement(run, config, advice):
    with pytest.raises(SettingError, match=advice):
        first_config(from_data({"env": "CartPole-v1", "run": run, "config": config}))


def test_raw_atari_frames_are_refused_on_modelv2(build):
    class AtariEnv(Counting):
        observation_space = Box(0, 255, (210, 160, 3), np.uint8)

        def __str__(self):
            return "<AtariEnv<ALE/Pong-v5>>"

    with pytest.raises(SettingError, match="'dim', 'framestack' and 'grayscale'"):
        build(configure(config_for("modelv2", AtariEnv)))


@pytest.mark.parametrize(
    "kind", ["MultiAgentPrioritizedReplayBuffer", MultiAgentPrioritizedReplayBuffer]
)
def test_sacs_batch_size_and_a_former_buffer_hold_after_later_changes(build, kind):
    config = config_for("rlmodule", Scripted, "SAC", _train_batch_size_per_learner=256)
    buffer = {"type": kind, "capacity": 300, "prioritized_replay_alpha": 0.25}
    config = configure(config.training(replay_buffer_config=buffer)).training(train_batch_size=24)
    config.callbacks(on_algorithm_init=lambda **_: None)
    algo = build(config)
    train_until_changed(algo)
    buffer = algo.local_replay_buffer
    assert isinstance(buffer, ColumnarReplayBuffer) and (buffer.capacity, buffer.alpha) == (
        300,
        0.25,
    )
    assert len(buffer._drawn["default_policy"]) == 24


class Tanh(torch.nn.Module):
    def forward(self, x):
        return x.sin()


@pytest.mark.parametrize(
    "activation",
    [
        partial(torch.nn.LeakyReLU, 0.3),
        partial(torch.nn.ELU, 2.0),
        partial(torch.nn.Softplus, beta=3),
        partial(torch.nn.GELU, "tanh"),
        Tanh,
    ],
)
def test_sampling_uses_the_activation_as_it_is(build, tmp_path, activation):
    algo = build(
        configure(config_for("rlmodule", "CartPole-v1", model={"fcnet_activation": activation}))
    )
    (episode,) = algo.env_runner.sample(num_episodes=1)
    own = algo.get_module().forward_inference({"obs": episode.get_observations()[:-1]})
    sampled = episode.get_extra_model_outputs("action_dist_inputs")
    np.testing.assert_allclose(sampled, own["action_dist_inputs"].detach(), atol=1e-6)
    assert export(algo, tmp_path / "policy.onnx").exists()  # It is checked against the model.


def paying(reward):
    return gym.wrappers.TransformReward(Counting({}), lambda _: reward)


@pytest.mark.parametrize(
    "factory",
    [
        lambda conf=None, **kwargs: paying((conf or {}).get("reward", 0)),
        lambda settings=None, **kwargs: paying((settings or {}).get("reward", 0)),
        lambda anything={}: paying(anything.get("reward", 0)),
        lambda *args: paying(args[0]["reward"]),
        lambda size=None, reward=0: paying(reward),
        lambda render_mode=None, **kwargs: paying(kwargs["reward"]),
    ],
)
def test_env_config_arrives_whatever_its_parameter_is_called(build, factory):
    experiment = config_for("rlmodule", Counting, env_config={"reward": 3})
    experiment.env = f"paying{id(factory)}"
    register_env(experiment.env, factory)
    assert mean_return(build(configure(experiment)).train()) == 12


@pytest.mark.parametrize("stack", STACKS)
def test_a_foreign_object_as_the_environment_is_named(build, stack):
    with pytest.raises(SettingError, match="The environment is a dict"):
        build(
            configure(config_for(stack, type("Foreign", (), {"__new__": lambda cls, config: {}})))
        )
