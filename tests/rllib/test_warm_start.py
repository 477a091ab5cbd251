"""`init_from` in real algorithms. `tests/models/test_transfer.py` has the changes of spaces."""

import json
import shutil

import gymnasium as gym
import numpy as np
import pytest
import torch
import tree
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.spaces.repeated import Repeated

import rllib_ext
from rllib_ext import compute_actions, configure
from rllib_ext.envs.tasks import Gusts, Homing, KeyHolder
from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.statistics import NAME, Row
from rllib_ext.rllib.league import League
from rllib_ext.rllib.stacks import stack_of
from rllib_ext.rllib.warm_start import inherit_settings, start_from
from tests.conftest import ROOT
from tests.models import own
from tests.stored.tasks import Orders, questions
from tests.support import config_for, mean_return, train_until_changed, weights_of

POLICY = "default_policy"


class Growing(gym.Env):
    """Each `version` adds to the spaces. Its episodes, and what an action earns, stay the same."""

    def __init__(self, config):
        self.version, self.is_discrete = config.get("version", 0), config.get("discrete")
        more = {f"a{number}": Box(-9, 9, (2,)) for number in range(self.version)}
        row = Dict(more | {"kind": Discrete(3 + self.version), "place": Box(0, 100, (2,))})
        things = Repeated(row, config["most"]) if "most" in config else Sequence(row)
        self.observation_space = Dict(more | {"clock": Box(0, 9, (1,)), "things": things})
        self.action_space = Box(-5, 5, (1 + self.version * config.get("grows", 1),))
        if self.is_discrete:
            self.action_space = Discrete(3 + self.version)

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.observe(), {}

    def observe(self):
        rng = np.random.default_rng(self.time)
        more = {f"a{number}": np.float32([self.time, 3]) for number in range(self.version)}
        things = [
            more | {"kind": rng.integers(3), "place": rng.uniform(0, 30, 2).astype(np.float32)}
            for _ in range(self.time % 3)
        ]
        return more | {"clock": np.float32([self.time]), "things": tuple(things)}

    def step(self, action):
        self.time += 1
        return self.observe(), 50 + self.time * np.ravel(action)[0], self.time == 6, False, {}


def played(algo):
    """The return of the likeliest actions, which depends on each of them."""
    return rllib_ext.evaluate(algo, episodes=1, deterministic=True)["episode_return_mean"]


def assert_earns(actual, expected):
    assert actual == pytest.approx(expected, abs=1e-3)


def saved(algo, folder):
    algo.save(str(folder))
    return str(folder)


@pytest.fixture
def started(build):
    def started(source, config, **options):
        algo = build(configure(config, **inherit_settings(config, source, options)))
        algo.said = " ".join(" ".join(start_from(algo, source)).split())
        return algo

    return started


def plain(stack, algorithm="PPO", **env_config):
    """With no model keys, so that all are inherited."""
    config = config_for(stack, Growing, algorithm, env_config)
    config._model_config, config.model["fcnet_hiddens"] = {}, [256, 256]
    return config


NORMED = {"fcnet_use_layernorm": True, "fcnet_activation": "relu", "free_log_std": True}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (NORMED | {"vf_share_layers": False}, {}),
        pytest.param(
            {"use_lstm": True, "lstm_cell_size": 8, "vf_share_layers": True},
            {},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["norms", "lstm"],
)
def test_weights_cross_stacks_frameworks_and_algorithms(model, options, build, started, tmp_path):
    first = build(
        configure(config_for("rlmodule", Growing, model=model, lr=0.01), width=8, **options)
    )
    first.train()
    algo, expected = first, played(first)
    assert abs(expected - 300) > 0.1  # Which an untrained policy earns.
    scale = stack_of(first.config).return_scales(first)[POLICY]
    steps = [("modelv2", "APPO"), ("tf2", "PPO"), ("rlmodule", "APPO")]
    for version, (stack, algorithm) in enumerate(steps, 1):
        algo = started(saved(algo, tmp_path / stack), plain(stack, algorithm, version=version))
        assert_earns(played(algo), expected)
        assert f"Added: obs.a{version - 1};" in algo.said and "anew" not in algo.said
        assert stack_of(algo.config).return_scales(algo)[POLICY] == scale
        if stack == "modelv2":
            policy = algo.get_policy()
            torch.testing.assert_close(policy.target_model.state_dict(), policy.model.state_dict())
    modules = [own.learner_group._learner.module[POLICY] for own in (first, algo)]
    for own_network, target in modules[1].get_target_network_pairs():
        torch.testing.assert_close(target.state_dict(), own_network.state_dict())
    torch.testing.assert_close(modules[1].vf.state_dict(), modules[0].vf.state_dict())


@pytest.mark.parametrize("stack", ["rlmodule", "modelv2"])
def test_the_first_batch_is_the_old_policys_and_moves_no_statistics(
    stack, build, started, tmp_path
):
    old = build(configure(config_for(stack, Growing, lr=0.01), width=8))
    for _ in range(4):
        old.train()
    config = plain(stack, version=1).env_runners(explore=False)
    config.evaluation(evaluation_interval=1, evaluation_duration=1)
    new = started(saved(old, tmp_path / "old"), config, history=2)
    assert_earns(mean_return(new.evaluate()), played(old))
    assert_earns(mean_return(new.train()), played(old))
    before, after = (
        next(table for name, table in weights.items() if name.endswith(f"place/{NAME}"))
        for weights in (stack_of(own.config).learned_weights(own, POLICY) for own in (old, new))
    )
    np.testing.assert_allclose(after[Row.CENTRE], before[Row.CENTRE], rtol=0.05)
    assert (after[Row.COUNT] > before[Row.COUNT]).all()


@pytest.mark.parametrize(
    ("version", "name", "env", "stack", "algorithm"),
    [
        (1, "modelv2_tf", KeyHolder, "rlmodule", "IMPALA"),
        (1, "orders_rlmodule", Orders, "modelv2", "PPO"),
        (1, "dqn", KeyHolder, "rlmodule", "DQN"),
        (2, "sac", Homing, "rlmodule", "SAC"),
        (2, "critic_rlmodule", Gusts, "modelv2", "PPO"),
    ],
)
def test_stored_checkpoints_serve(version, name, env, stack, algorithm, started, tmp_path):
    shutil.unpack_archive(ROOT / f"tests/stored/{version}/{name}.tar.xz", tmp_path / name)
    config = config_for(stack, env, algorithm, model={"fcnet_hiddens": [16]})
    algo = started(str(tmp_path / name), config, **({"critic": "state"} if env is Gusts else {}))
    actions = tree.flatten(compute_actions(algo, questions(env)[0]))
    expected = tree.flatten(json.loads((tmp_path / name / "actions.json").read_bytes()))
    np.testing.assert_allclose(np.hstack(actions), expected, atol=1e-4)
    assert ("were not standardised" in algo.said) == (version == 1)
    assert "Added: nothing Dropped: nothing" in algo.said


@pytest.mark.parametrize("algorithm", ["DQN", "SAC", "PPO"])
def test_other_models_follow_their_fields(algorithm, build, started, tmp_path):
    def config(version):
        given = {"version": version, "discrete": algorithm == "DQN", "grows": algorithm == "PPO"}
        model = {"fusionnet_hiddens": [8]} if algorithm == "SAC" else {}
        made = config_for("rlmodule", Growing, algorithm, given, model)
        return (
            made.rl_module(rl_module_spec=RLModuleSpec(own.Module)) if algorithm == "PPO" else made
        )

    old = build(configure(config(0)))
    train_until_changed(old)
    new = started(saved(old, tmp_path / "old"), config(1))
    assert_earns(played(new), played(old))
    with pytest.raises(SettingError, match="cannot start"):
        inherit_settings(
            plain("rlmodule", "DQN" if algorithm == "PPO" else "PPO"), str(tmp_path / "old"), {}
        )


def test_chosen_settings_give_way_to_the_old_ones_and_given_ones_do_not(build, tmp_path):
    config = config_for("modelv2", Growing, model={"fcnet_activation": "swish"})
    source = saved(build(configure(config, position=False)), tmp_path)
    config = rllib_ext.default_config(Growing)
    config.rl_module(model_config=config.model_config | {"fcnet_hiddens": [8]})
    options = inherit_settings(config, source, {"position": True})
    assert (options["width"], options["position"]) == (32, True)
    keys = ("fcnet_hiddens", "fcnet_activation", "fcnet_use_layernorm")
    assert [config.model_config[key] for key in keys] == [[8], "swish", False]
    with pytest.raises(SettingError, match=r"Set 'fcnet_hiddens' to \[32\]\.$"):
        start_from(algo := build(configure(config, **options)), source)
    assert algo.config.model_config["fcnet_activation"] == "swish"


def test_policies_match_by_id_or_by_name_and_snapshots_follow_their_learner(
    build, started, tmp_path
):
    def config(sides):
        made = config_for("modelv2", "pettingzoo.classic.tictactoe_v3:env")
        League.parse({"sides": sides, "snapshots": 1}, []).set_policies(made)
        return made

    def weights(algo):
        return {key: weights_of(algo, key).tobytes() for key in algo.config.policies}

    solo, pair = config(["player_1", "player_2"]), config({"x": "player_1", "o": "player_2"})
    old = build(configure(solo))
    source, before = saved(old, tmp_path / "solo"), weights(old)
    assert before["main"] != before["snapshot_0"]
    assert set(weights(started(source, pair)).values()) == {before["main"]}
    new = started({"x": f"{source}#snapshot_0"}, pair)
    assert weights(new)["x"] == weights(new)["x_snapshot_0"] == before["snapshot_0"]
    assert "from nothing" in new.said
    start_from(old, {"main": f"{saved(new, tmp_path / 'pair')}#o"})
    assert weights(old)["snapshot_0"] == weights(new)["o"]
    with pytest.raises(SettingError, match="Give a source for each policy"):
        start_from(old, str(tmp_path / "pair"))
    with pytest.raises(SettingError, match="Did you mean 'main'"):
        start_from(old, {"mian": source})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "settings"),
    [("rlmodule", {"num_learners": 2}), ("modelv2", {}), ("tf2", {}), ("tf", {})],
)
def test_workers_and_learners_start_from_the_old_weights(stack, settings, build, started, tmp_path):
    old = build(configure(config_for("rlmodule", Growing, model=NORMED, lr=0.01), width=8))
    old.train()
    config = plain(stack, version=1).env_runners(num_env_runners=1, explore=False)
    if stack == "tf":  # RLlib's own sampler takes no Sequence.
        config.env_config["most"] = 3
    vars(config).update(settings)
    new = started(saved(old, tmp_path / "old"), config)
    assert_earns(mean_return(new.train()), played(old))
    again = started(saved(new, tmp_path / "new"), plain("rlmodule", version=1))
    assert_earns(played(again), played(new))
    exported = rllib_ext.export(new, tmp_path / "new.onnx")
    result = rllib_ext.evaluate(
        exported, Growing, env_config=config.env_config, episodes=1, deterministic=True
    )
    assert_earns(result["episode_return_mean"], played(new))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "model"),
    [
        ("modelv2", {"custom_model": own.Encoding}),
        ("tf2", {"custom_model": own.TFEncoding}),
        ("modelv2", {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True}),
        (
            "rlmodule",
            {"use_lstm": True, "lstm_use_prev_action": True, "lstm_use_prev_reward": True},
        ),
    ],
)
def test_more_models_follow_their_fields(stack, model, build, started, tmp_path):
    old = build(configure(config_for(stack, Growing, model=model, lr=0.01)))
    old.train()
    config = config_for(stack, Growing, env_config={"version": 1}, model=model)
    assert_earns(played(started(saved(old, tmp_path / "old"), config)), played(old))
