"""`ForEach`, `Chain` and `Select` through real RLlib."""

import numpy as np
import pytest
import tree
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import SyncVectorEnv
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.multi_agent_env import make_multi_agent
from ray.rllib.utils.spaces.repeated import Repeated
from torch import nn

import rllib_ext
from rllib_ext import (
    ForEach,
    ModelRunner,
    compute_actions,
    configure,
    default_config,
    evaluate,
    export,
)
from rllib_ext.envs.tasks import ROUNDS, Heist, Sorting
from rllib_ext.errors import InputError
from rllib_ext.models import ActionHead, EntityEncoder
from rllib_ext.models.encoder.structured_head import clipping
from tests.models import own
from tests.rllib.test_training import LSTM
from tests.structured import Army, Checked, Legacy
from tests.support import STACKS, config_for, mean_return, train_until_changed, weights_of


def learner_stats(result):
    if "learners" in result:
        return result["learners"]["default_policy"]
    return result["info"]["learner"]["default_policy"]["learner_stats"]


def assert_exports(algo, env, path, has_memory=False):
    """The file acts as the live policy does, and only as the environment allows."""
    file = export(algo, path / "policy.onnx")
    assert evaluate(file, type(env), episodes=4)["episodes"] == 4
    with ModelRunner(file, deterministic=True) as runner:
        for seed in range(3):
            observation, info = env.reset(seed=seed)
            action = runner.act({seed: observation}, action_masks={seed: info.get("action_mask")})
            env.step(action[seed])
            if not has_memory:
                (live,) = compute_actions(algo, [observation], infos=[info])
                for ours, theirs in zip(*map(tree.flatten, (action[seed], live)), strict=True):
                    np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("stack", "env", "model", "options"),
    [
        ("rlmodule", Army, LSTM, {"attention_layers": 1}),
        ("rlmodule", Legacy, {}, {}),
        ("modelv2", Army, {}, {"history": 2}),
        ("modelv2", Legacy, LSTM, {}),
        ("tf2", Legacy, {}, {}),
    ],
)
def test_ppo_scores_each_step_as_it_was_sampled(build, tmp_path, stack, env, model, options):
    """With no learning, every ratio is 1 only if actions stay with their own rows and masks."""
    config = config_for(stack, env, model=model, lr=1e-12, num_envs_per_env_runner=4)
    algo = build(configure(config, **env.options, **options, standardize=False))
    for _ in range(2):
        stats = learner_stats(algo.train())
        assert abs(stats.get("kl", stats.get("mean_kl_loss"))) < 1e-6 and stats["entropy"] > 0.3
    assert_exports(algo, env(), tmp_path, has_memory=bool(model or options))


@pytest.mark.parametrize(
    ("stack", "algorithm", "env", "model"),
    [
        ("rlmodule", "APPO", Army, {}),
        ("rlmodule", "IMPALA", Legacy, LSTM),
        ("modelv2", "APPO", Legacy, LSTM),
        ("modelv2", "IMPALA", Army, {}),
        ("tf2", "APPO", Heist, {}),
    ],
)
def test_appo_and_impala_learn_them(build, stack, algorithm, env, model):
    config = config_for(stack, env, algorithm, model=model, num_env_runners=int(stack == "tf2"))
    train_until_changed(build(configure(config, **getattr(env, "options", {}))))


@pytest.mark.parametrize(("task", "new"), [(Heist, True), (Sorting, False)])
def test_defaults_reach_nine_tenths_of_the_best_return(build, task, new):
    config = default_config(task).api_stack(new, new).training(gamma=0).debugging(seed=0)
    algo = build(config)
    assert any(mean_return(algo.train()) > 0.9 * ROUNDS for _ in range(40))


class Commander(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.encoder = EntityEncoder(self.observation_space)
        self.head = ActionHead(self.encoder, self.action_space)
        self.pi, self.vf = (nn.Linear(self.encoder.width, own) for own in (self.head.inputs, 1))

    def _forward(self, batch, **kwargs):
        encoded = self.encoder(batch)
        return {"action_dist_inputs": self.head(self.pi(encoded.features), encoded)}

    def compute_values(self, batch, embeddings=None):
        return self.vf(self.encoder(batch).features)[..., 0]


@pytest.mark.parametrize(
    ("stack", "model"),
    [("rlmodule", Commander), ("modelv2", own.Encoding), ("tf2", own.TFEncoding)],
)
def test_models_of_the_users_own_learn_export_and_restore(build, tmp_path, stack, model):
    config = config_for(stack, Heist if stack == "tf2" else Army)
    if stack == "rlmodule":
        config.rl_module(rl_module_spec=RLModuleSpec(model))
    else:
        config.model["custom_model"] = model
    algo = build(configure(config))
    before, _ = weights_of(algo), algo.train()
    assert np.mean(weights_of(algo) != before) > 0.5
    checkpoint = algo.save(str(tmp_path / "saved")).checkpoint.path
    assert evaluate(checkpoint, episodes=3) == evaluate(algo, episodes=3)
    if stack != "tf2":
        assert_exports(algo, Army(), tmp_path)


class Headless(own.Encoding):
    def __init__(self, *args):
        super().__init__(*args)
        del self.head

    def forward(self, input_dict, state, seq_lens):
        return self.backbone({"obs": self.encoder(input_dict).features}, state, seq_lens)


class Bounded(Checked):
    observation_space, action_space = Repeated(Box(0, 1, (2,)), 4), ForEach("", Discrete(3))

    def check(self, action):
        assert len(action) == len(self.seen)


@pytest.mark.parametrize("model", [own.Flat, Headless])
def test_a_modelv2_without_a_head_is_given_one(build, tmp_path, model):
    algo = build(configure(config_for("modelv2", Bounded, model={"custom_model": model})))
    train_until_changed(algo)
    assert_exports(algo, Bounded(), tmp_path)


@pytest.mark.parametrize("stack", STACKS)
def test_many_agents_with_a_heuristic_and_random_play(build, stack):
    def heavy(seen):
        return (seen["parcels"] > seen["limit"]).astype(int)

    config = config_for(stack, make_multi_agent(lambda _: Sorting()), env_config={"num_agents": 4})
    names = ["main", "main", "rule", "random"]
    config.multi_agent(policies={"main"}, policy_mapping_fn=lambda agent, *_, **__: names[agent])
    algo = build(configure(config, heuristics={"rule": heavy, "random": "random"}))
    train_until_changed(algo, "main")
    scores = evaluate(algo, episodes=30)["policies"]
    assert scores["rule"]["return_mean"] == ROUNDS and 3 < scores["random"]["return_mean"] < 5


def test_vector_environments_and_callbacks_get_the_actions_as_lists(build):
    seen = []
    config = config_for("rlmodule", lambda _: SyncVectorEnv([Army] * 2), num_envs_per_env_runner=2)
    config.callbacks(on_episode_end=lambda episode, **_: seen.extend(episode.get_actions()))
    build(configure(config)).train()
    assert seen and all(map(Army.action_space.contains, seen))


@pytest.mark.parametrize(
    ("stack", "algorithm", "model", "message"),
    [
        ("rlmodule", "DQN", {}, "DQN cannot learn a ForEach"),
        ("rlmodule", "SAC", {}, "SAC cannot learn a ForEach"),
        ("rlmodule", "PPO", LSTM | {"lstm_use_prev_action": True}, "lstm_use_prev_action"),
        ("modelv2", "PPO", LSTM | {"lstm_use_prev_action": True}, "lstm_use_prev_action"),
    ],
)
def test_what_cannot_learn_them_says_so(build, stack, algorithm, model, message):
    with pytest.raises(InputError, match=message):
        build(configure(config_for(stack, Sorting, algorithm, model=model)))


def test_rllibs_own_way_to_an_action_is_refused(build):
    algo = build(configure(config_for("modelv2", Sorting)))
    with pytest.raises(InputError, match=rllib_ext.compute_actions.__name__):
        algo.compute_single_action(Sorting().reset()[0])


@pytest.mark.parametrize("stack", STACKS)
def test_ppo_clips_each_entitys_ratio_by_the_configs_limit(build, monkeypatch, stack):
    algo, limits = build(configure(config_for(stack, Sorting, clip_param=0.125))), []
    monkeypatch.setattr(
        "rllib_ext.rllib.structured.clipping",
        lambda advantages, limit: limits.append(limit) or clipping(advantages, limit),
    )
    algo.train()
    assert limits == [0.125] * 4


def test_a_modelv2_of_the_users_own_may_be_given_an_lstm(build):
    config = config_for("modelv2", Bounded, model={"custom_model": own.Flat, **LSTM})
    train_until_changed(build(configure(config)))
