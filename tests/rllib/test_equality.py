"""The collector against RLlib's own samplers, with the same model and weights."""

import copy
from operator import itemgetter

import numpy as np
import pytest
import tree
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from rllib_ext import configure
from rllib_ext.models import EntityRLModule, TFEntityModel, TorchEntityModel
from tests.support import Scripted, config_for

ACTIONS = {
    "discrete": Discrete(3),
    "multi": MultiDiscrete([2, 3]),
    "box": Box(-2, 5, (2,)),
    "dict": Dict(b=Box(0, 1, (2,)), a=Tuple([Discrete(2), MultiDiscrete([2, 2])])),
}
LSTM = {"use_lstm": True, "max_seq_len": 4, "lstm_cell_size": 8}
HISTORY = {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}


def assert_close(ours, stock, name):
    tree.map_structure(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, err_msg=name), ours, stock
    )


@pytest.mark.parametrize(
    ("stack", "actions", "model", "settings"),
    [
        *(("modelv2", name, {}, {}) for name in ACTIONS),
        (
            "modelv2",
            "discrete",
            {"vf_share_layers": True},
            {"clip_rewards": 1.5, "num_envs_per_env_runner": 1},
        ),
        (
            "modelv2",
            "box",
            {"free_log_std": True},
            {"normalize_actions": False, "clip_actions": True},
        ),
        ("modelv2", "dict", {}, {"_disable_action_flattening": True}),
        ("modelv2", "discrete", {}, {"batch_mode": "complete_episodes", "use_gae": False}),
        ("modelv2", "multi", LSTM | HISTORY, {}),
        ("modelv2", "discrete", {}, {"exploration_config": {"type": "SoftQ"}}),
        ("tf2", "dict", {}, {}),
        ("tf2", "discrete", LSTM | HISTORY, {}),
    ],
)
def test_modelv2_batches_and_metrics(build, stack, actions, model, settings):
    settings = {
        "num_envs_per_env_runner": 3,
        "rollout_fragment_length": 9,
        "train_batch_size": 54,
        "lambda_": 0.8,
        "explore": False,
    } | settings
    config = config_for(
        stack, Scripted, env_config={"actions": ACTIONS[actions]}, model=model, **settings
    )
    ours = build(configure(config))
    stock = build(
        config.training(
            model={"custom_model": TFEntityModel if stack == "tf2" else TorchEntityModel}
        )
    )
    shaken = tree.map_structure(
        lambda w: w + np.random.normal(0, 0.1, w.shape).astype("f"), ours.get_weights()
    )
    for algo in (ours, stock):
        algo.set_weights(shaken)
    for _ in range(3):
        mine, theirs = (algo.env_runner.sample() for algo in (ours, stock))
        assert mine.env_steps() == theirs.env_steps()
        mine, theirs = mine["default_policy"], theirs["default_policy"]
        if "batch_mode" in settings:  # The same episodes, by environment or as they ended.
            mine, theirs = (
                {k: v[np.lexsort((b["advantages"].round(2), b["t"]))] for k, v in b.items()}
                for b in (mine, theirs)
            )
        assert set(theirs) - {"action_prob", "new_obs", "state_out_0", "state_out_1"} <= set(mine)
        for name in theirs.keys() & mine.keys() - {
            "obs",
            "new_obs",
            "infos",
            "eps_id",
            "unroll_id",
        }:
            assert_close(mine[name], theirs[name], name)
        assert [info["time"] for info in mine["infos"]] == mine["t"].tolist()
        mine, theirs = ([m[:3] for m in algo.env_runner.get_metrics()] for algo in (ours, stock))
        assert_close(
            *(sorted(m, key=lambda episode: episode[0]) for m in (mine, theirs)), "metrics"
        )


@pytest.mark.parametrize(
    ("algorithm", "actions", "model"),
    [
        *(("PPO", name, {}) for name in ACTIONS),
        ("PPO", "box", {"free_log_std": True, "fcnet_use_layernorm": True}),
        ("PPO", "discrete", LSTM),
        ("APPO", "dict", {}),
    ],
)
def test_rlmodule_episodes_metrics_and_train_batches(build, algorithm, actions, model):
    spaces = {"observations": Box(-3, 3, (4,)), "actions": ACTIONS[actions]}
    config = config_for("rlmodule", Scripted, algorithm, spaces, model, explore=False)
    ours = build(configure(config, standardize=False))
    stock = build(config.rl_module(rl_module_spec=RLModuleSpec(EntityRLModule)))
    weights = ours.learner_group.get_weights()
    stock.learner_group.set_weights(weights)
    stock.env_runner.module.set_state(weights["default_policy"])
    layout = ours.get_module().network.layout
    for _ in range(3):
        mine, theirs = (algo.env_runner.sample(num_timesteps=9) for algo in (ours, stock))
        for a, b in zip(mine, theirs, strict=True):
            for name in ("t_started", "t", "is_terminated", "is_truncated"):
                assert getattr(a, name) == getattr(b, name)
            assert_close(
                np.stack(layout.unpack(layout.from_rows(a.get_observations()))),
                b.get_observations(),
                "obs",
            )
            assert_close(a.get_actions(), b.get_actions(), "actions")
            assert_close(a.get_rewards(), b.get_rewards(), "rewards")
            assert a.get_infos() == b.get_infos()
            for name in b.extra_model_outputs.keys() - {"action_logp"}:
                assert_close(a.get_extra_model_outputs(name), b.get_extra_model_outputs(name), name)

        reported, expected = (algo.env_runner.get_metrics() for algo in (ours, stock))
        for name in [
            key for key in expected if key.startswith(("episode_return", "episode_len", "num_e"))
        ]:
            assert reported[name].peek() == pytest.approx(expected[name].peek(), abs=1e-3), name

        # Our learner on our episodes, and RLlib's connectors on both ours and its own.
        quick = ours.learner_group._learner._make_batch_if_necessary(TrainingData(episodes=mine))[
            "default_policy"
        ]
        for episodes in [copy.deepcopy(mine)] + ([] if model is LSTM else [copy.deepcopy(theirs)]):
            slow = stock.learner_group._learner._make_batch_if_necessary(
                TrainingData(episodes=episodes)
            )["default_policy"]
            kept = slice(None)
            if algorithm == "PPO":  # It needs no row or sequence that is wholly masked.
                kept = slow["loss_mask"].any(dim=1) if model is LSTM else slow.pop("loss_mask")
            assert quick.keys() == slow.keys()
            for name in slow.keys() - {"obs", "action_logp"}:
                assert_close(quick[name], tree.map_structure(itemgetter(kept), slow[name]), name)


@pytest.mark.parametrize("actions", ACTIONS)
def test_log_probabilities_are_those_of_rllibs_distributions(build, actions):
    import torch

    algo = build(
        configure(config_for("rlmodule", Scripted, env_config={"actions": ACTIONS[actions]}))
    )
    episode = algo.env_runner.sample(num_episodes=1)[0]
    logits = torch.from_numpy(episode.get_extra_model_outputs("action_dist_inputs"))
    distribution = algo.get_module().get_train_action_dist_cls().from_logits(logits)
    expected = distribution.logp(tree.map_structure(torch.from_numpy, episode.get_actions()))
    assert_close(episode.get_extra_model_outputs("action_logp"), expected, "logp")
