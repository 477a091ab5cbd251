"""Learning does not depend on the units of observations or of rewards."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, Sequence
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ext import ModelRunner, compute_actions, configure, evaluate, export
from rllib_ext.rllib.new_stack.train_batches import _advantages
from rllib_ext.rllib.stacks import stack_of
from rllib_ext.rollout.return_scale import ReturnScale
from tests.models import own
from tests.support import STACKS, Scripted, config_for, mean_return, train_until_changed


class Late(gym.Env):
    """Say whether a timestamp is past a certain second. The best return is `pay`."""

    observation_space, action_space = Sequence(Box(0, 4e9, (1,), np.float64)), Discrete(2)

    def __init__(self, config):
        self.pay = config.get("pay", 1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.offset = self.np_random.choice([-1, 1]) * self.np_random.uniform(1, 3)
        return stamp(self.offset), {}

    def step(self, action):
        return stamp(0), self.pay * float(action == (self.offset > 0)), True, False, {}


def stamp(offset):
    return [np.array([1.7e9 + offset])]


def config_of(stack, algorithm="PPO", pay=1, **settings):
    rate = {"SAC": {"actor_lr": 1e-2, "critic_lr": 1e-2, "initial_alpha": 0.1}}
    settings = rate.get(algorithm, {"lr": 1e-2}) | {"num_envs_per_env_runner": 8} | settings
    config = config_for(stack, Late, algorithm, {"pay": pay}, **settings)
    if stack.startswith("tf") and algorithm != "PPO":
        config.num_env_runners = 1
    return config


def is_right(source):
    return compute_actions(source, [stamp(offset) for offset in (-2, -1, 1, 2)]) == [0, 0, 1, 1]


def learn(algo):
    for _ in range(300):
        result = algo.train()
        if is_right(algo):
            return result
    raise AssertionError("It was not learned.")


def statistics(algo):
    stack = stack_of(algo.config)
    weights = stack.weights_of(stack.live_policy(algo, "default_policy"))
    return [np.array(value) for name, value in weights.items() if "running_statistics" in name]


@pytest.mark.parametrize(
    ("stack", "algorithm", "pay"),
    [
        ("rlmodule", "PPO", 1e-6),
        ("rlmodule", "APPO", 1e6),
        ("rlmodule", "IMPALA", 1e-6),
        ("rlmodule", "DQN", 1e-6),
        ("rlmodule", "SAC", 1e-6),
        ("modelv2", "PPO", 1e6),
        ("modelv2", "APPO", 1e-6),
        ("modelv2", "IMPALA", 1e-6),
        ("tf2", "PPO", 1e-6),
        ("tf2", "IMPALA", 1e-6),
    ],
)
def test_it_learns_in_any_units_and_keeps_them(build, tmp_path, stack, algorithm, pay):
    algo = build(configure(config_of(stack, algorithm, pay)))
    for _ in range(3):
        learn(algo)
    scale = stack_of(algo.config).return_scales(algo)["default_policy"]
    assert 0.1 * pay < scale.spread < 2 * pay
    if algorithm in ("APPO", "IMPALA"):  # They go on learning meanwhile.
        return
    assert 0.2 * pay < mean_return(algo.train()) <= 1.001 * pay
    learn(algo)
    algo.save(str(tmp_path / "saved"))
    restored = build(tmp_path / "saved")
    assert is_right(restored)
    assert stack_of(algo.config).return_scales(restored)["default_policy"] == scale
    runner = ModelRunner(export(algo, tmp_path / "policy.onnx"), deterministic=True)
    assert runner.act({"early": stamp(-1), "late": stamp(1)}) == {"early": 0, "late": 1}


@pytest.mark.parametrize("stack", STACKS)
def test_an_encoder_in_a_users_model_is_standardised(build, stack):
    config = config_of(stack)
    if stack == "rlmodule":
        config.rl_module(rl_module_spec=RLModuleSpec(own.Module))
    else:
        config.training(model={"custom_model": own.Encoding})
    algo = build(configure(config))
    learn(algo)
    assert statistics(algo)[0][0, 0] == pytest.approx(1.7e9)


def test_a_tensorflow_1_graph_is_standardised(build):
    class Flat(Late):
        observation_space = Box(0, 1e5, (1,))

        def reset(self, **kwargs):
            return np.float32(super().reset(**kwargs)[0][0] - 1.7e9 + 1000), {}

        def step(self, action):
            return np.float32([1000]), *super().step(action)[1:]

    algo = build(configure(config_of("tf").environment(Flat)))
    assert max(mean_return(algo.train()) for _ in range(30)) > 0.9


@pytest.mark.parametrize("stack", STACKS)
def test_a_step_is_learned_as_it_was_sampled_and_evaluation_changes_nothing(build, stack):
    algo = build(configure(config_of(stack, lr=0.0, evaluation_duration=4, evaluation_interval=9)))
    for weight in (
        algo.get_module() if stack == "rlmodule" else algo.get_policy().model
    ).parameters():
        weight.data.normal_(0, 0.3)
    for _ in range(3):
        result = algo.train()
        if stack == "rlmodule":
            assert abs(result["learners"]["default_policy"]["mean_kl_loss"]) < 1e-6
        else:
            assert abs(result["info"]["learner"]["default_policy"]["learner_stats"]["kl"]) < 1e-6
    before = statistics(algo)
    algo.evaluate()
    evaluate(algo, episodes=20)
    np.testing.assert_equal(statistics(algo), before)


def test_two_learners_share_their_statistics(build):
    algo = build(configure(config_of("rlmodule", num_learners=2, num_env_runners=1)))
    learn(algo)
    first, second = (
        own.get()
        for own in algo.learner_group.foreach_learner(
            lambda learner: (
                learner.module["default_policy"].unwrapped().get_state(),
                vars(learner._rllib_ext_units["default_policy"].returns),
            )
        )
    )
    np.testing.assert_equal(first, second)


@pytest.mark.parametrize("stack", STACKS)
def test_mean_std_filter_is_accepted(build, stack):
    config = config_of(stack)
    if stack == "modelv2":
        config.env_runners(observation_filter="MeanStdFilter")
    else:
        config.env_runners(env_to_module_connector=lambda env, spaces, device: MeanStdFilter())
    learn(build(configure(config)))


@pytest.mark.parametrize("stack", STACKS)
def test_without_standardize_nothing_adapts(build, stack):
    algo = build(configure(config_of(stack), standardize=False))
    before = statistics(algo)
    algo.train()
    np.testing.assert_equal(statistics(algo), before)
    assert not stack_of(algo.config).return_scales(algo)


@pytest.mark.parametrize("seed", range(10))
def test_rescaled_rewards_give_the_standardised_returns(seed):
    rng = np.random.default_rng(seed)
    rewards = (rng.normal(size=200) + rng.uniform(-5, 5)) * 10 ** rng.uniform(-8, 8)
    is_last = np.append(rng.random(199) < 0.1, True)
    discounts, scale = rng.uniform(0, 1) * ~is_last, ReturnScale()

    def returns(own):
        found = [0.0]
        for reward, discount in zip(own[::-1], discounts[::-1], strict=True):
            found.append(reward + discount * found[-1])
        return np.array(found[1:])

    learned = returns(scale.rescaled(rewards, discounts, is_last))
    np.testing.assert_allclose(scale.mean + scale.spread * learned, returns(rewards), rtol=1e-6)
    assert 0.5 < learned.std() < 1.5


def test_a_critics_small_error_is_not_magnified_once_returns_have_varied():
    scale, rng = ReturnScale(), np.random.default_rng(0)
    flags = dict.fromkeys(("terminateds", "truncateds", "loss_mask"), np.ones(500, bool))
    for rewards in (rng.integers(0, 2, 500), np.ones(500)):
        batch, values = flags | {"rewards": rewards}, rng.normal(1, 0.005, 500)
        advantages = _advantages(batch, values, config_of("rlmodule"), scale)["advantages"]
        assert advantages.std() == pytest.approx(0.05 if rewards.all() else 1, rel=0.2)


@pytest.mark.slow
def test_tensorflow_appos_target_network_gets_the_statistics(build):
    algo = build(configure(config_for("tf2", Scripted, "APPO", num_env_runners=1)))
    train_until_changed(algo)
    policy = algo.get_policy()
    with policy._lock:
        own, target = policy.model.ops, policy.target_model.ops
        for name, statistics in own.network.weights.statistics.items():
            np.testing.assert_array_equal(own.read_statistics(name), target.read_statistics(name))
            assert not np.array_equal(own.read_statistics(name), statistics.initial())
