"""Models of the user's own, on the fast sampler."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.ppo.torch.default_ppo_torch_rl_module import DefaultPPOTorchRLModule
from ray.rllib.algorithms.ppo.torch.ppo_torch_learner import PPOTorchLearner
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.connectors.env_to_module import FlattenObservations
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.envs.classes.action_mask_env import ActionMaskEnv
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from ray.rllib.models import ModelCatalog
from ray.rllib.models.modelv2 import restore_original_dimensions
from ray.rllib.models.preprocessors import get_preprocessor
from ray.rllib.models.repeated_values import RepeatedValues
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.utils.spaces.repeated import Repeated

from examples.own_module import RewardPredictor
from rllib_ext import Layout, ModelRunner, compute_actions, configure, evaluate, export
from rllib_ext.envs import rpg_heuristic
from rllib_ext.envs.tasks import Cheapest, KeyHolder
from rllib_ext.errors import SettingError, SpaceError
from rllib_ext.experiments.building import first_config
from rllib_ext.experiments.experiment import from_data
from rllib_ext.models import CustomTFRPGModel, CustomTorchRPGModel, EntityRLModule, TorchEntityModel
from rllib_ext.models.encoder.padding import Padding
from rllib_ext.rllib.api_stack import has_fast_sampler
from tests.models import own
from tests.spaces import member, players_space, random_space
from tests.support import Scripted, config_for, mean_return, train_until_changed, weights_of

QUICK = {"gamma": 0, "lr": 1e-2, "train_batch_size": 1024, "minibatch_size": 128, "num_epochs": 4}


def with_model(model, env, algorithm="PPO", arguments=None, keys=None, **settings):
    """The stack follows from the model's class."""
    if issubclass(model, own.TorchModelV2 | own.TFModelV2):
        stack = "modelv2" if issubclass(model, own.TorchModelV2) else "tf2"
        keys = {"custom_model": model, "custom_model_config": arguments or {}, **(keys or {})}
        return config_for(stack, env, algorithm, model=keys, **settings)
    config = config_for("rlmodule", env, algorithm, model=keys, **settings)
    return config.rl_module(rl_module_spec=RLModuleSpec(model))


def assert_equal_tensors(mine, theirs):
    if isinstance(theirs, RepeatedValues):
        assert isinstance(mine, RepeatedValues) and mine.max_len == theirs.max_len
        assert_equal_tensors([mine.values, mine.lengths], [theirs.values, theirs.lengths])
    elif isinstance(theirs, dict | list | tuple):
        assert type(mine) is type(theirs) and len(mine) == len(theirs)
        if isinstance(theirs, dict):
            assert list(mine) == list(theirs)
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            assert_equal_tensors(mine[key], theirs[key])
    else:
        torch.testing.assert_close(mine, theirs)


class Keeping(own.Flat):
    def forward(self, input_dict, state, seq_lens):
        self.given = input_dict
        return super().forward(input_dict, state, seq_lens)


def as_stock_can(space):
    """RLlib's preprocessor ignores `start`, and mixes up fields whose keys are not sorted."""
    if hasattr(space, "start"):
        space.start = space.start * 0
    if isinstance(space, Dict):
        space.spaces = dict(sorted(space.spaces.items()))
    children = getattr(space, "spaces", [space.child_space] if isinstance(space, Repeated) else [])
    for child in children.values() if isinstance(children, dict) else children:
        as_stock_can(child)
    return space


@pytest.mark.parametrize("seed", range(16))
def test_a_modelv2_reads_what_stock_rllib_would_give_it(build, seed):
    rng = np.random.default_rng(seed)
    inner = as_stock_can(random_space(rng, paddable=True))
    space = [Dict(a=Discrete(3), z=inner), Repeated(inner, 3)][seed % 2]
    algo = build(configure(with_model(Keeping, Scripted, env_config={"observations": space})))
    seen, stock = [member(space, rng) for _ in range(4)], get_preprocessor(space)(space)
    flat = torch.from_numpy(np.stack([stock.transform(one) for one in seen])).float()
    model = algo.get_policy().model
    model({"obs": Layout(space).pack(seen).to_rows()})
    assert model.obs_space == stock.observation_space
    assert repr(model.obs_space.original_space) == repr(space)
    assert_equal_tensors(model.given["obs_flat"], flat)
    expected = restore_original_dimensions(flat, stock.observation_space, "torch")
    assert_equal_tensors(model.given["obs"], expected)
    assert_equal_tensors({**model.given}["obs"], expected)


def test_lists_can_be_unbatched_and_are_padded_only_if_read(build, monkeypatch):
    algo = build(configure(with_model(Keeping, Scripted)))
    seen = [member(players_space(), np.random.default_rng(seed)) for seed in range(4)]
    compute_actions(algo, seen)
    players = algo.get_policy().model.given["obs"]
    assert [[len(p["items"]) for p in one] for one in players.unbatch_all()] == [
        [len(p["items"]) for p in one] for one in seen
    ]
    assert len(players.unbatch_repeat_dim()["location"]) == 4
    monkeypatch.setattr(Padding, "flat", None)
    monkeypatch.setattr(Padding, "nested", None)
    for model in (own.Encoding, own.Module):
        train_until_changed(build(configure(with_model(model, Scripted))))


@pytest.mark.parametrize(
    ("model", "task"),
    [
        *((model, Cheapest) for model in (own.Encoding, own.TFEncoding, own.Module)),
        *((model, KeyHolder) for model in (own.PaddedModule, own.Recurrent, RewardPredictor)),
    ],
)
def test_it_learns_and_plays_from_its_checkpoint_and_export(build, tmp_path, model, task):
    keys = {"max_seq_len": 8}
    algo = build(configure(with_model(model, task, keys=keys, num_envs_per_env_runner=16, **QUICK)))
    assert has_fast_sampler(algo.config)
    assert any(mean_return(algo.train()) > 7.3 for _ in range(40))  # The best is 8.
    algo.save(str(tmp_path / "saved"))
    sources = [algo, tmp_path / "saved"]
    if model is own.TFEncoding:
        with pytest.raises(SettingError, match="TFEncoding"):
            export(algo, tmp_path / "policy.onnx")
    else:
        sources.append(export(tmp_path / "saved", tmp_path / "policy.onnx"))
    returns = [evaluate(one, task, deterministic=True)["episode_return_mean"] for one in sources]
    assert returns == pytest.approx([returns[0]] * len(returns), abs=0.03) and returns[0] > 7.3
    assert mean_return(build(tmp_path / "saved").train()) > 7


class StockPPO(DefaultPPOTorchRLModule):
    pass


class StockDQN(DefaultDQNTorchRLModule):
    pass


class StockSAC(DefaultSACTorchRLModule):
    pass


LSTM = {"use_lstm": True, "max_seq_len": 4, "lstm_cell_size": 8}
HISTORY = LSTM | {"lstm_use_prev_action": True, "lstm_use_prev_reward": True}


@pytest.mark.parametrize(
    ("model", "env", "algorithm", "keys"),
    [
        *((own.Flat, Scripted, name, {}) for name in ("PPO", "APPO", "IMPALA")),
        (own.Flat, Scripted, "PPO", HISTORY),
        (own.Flat, "Pendulum-v1", "PPO", {}),
        (own.Flat, "FrozenLake-v1", "PPO", {}),
        (own.TFFlat, Scripted, "PPO", {}),
        (CustomTorchRPGModel, "RPG-v0", "PPO", {}),
        (CustomTFRPGModel, "RPG-v0", "PPO", {}),
        (own.Module, Scripted, "IMPALA", {}),
        (StockPPO, "CartPole-v1", "PPO", LSTM),
        (StockDQN, "CartPole-v1", "DQN", {}),
        (StockSAC, "Pendulum-v1", "SAC", {}),
    ],
)
def test_an_unchanged_model_trains_and_exports(build, tmp_path, model, env, algorithm, keys):
    algo = build(configure(with_model(model, env, algorithm, keys=keys, eager_tracing=True)))
    assert has_fast_sampler(algo.config)
    train_until_changed(algo)
    if algo.config.framework_str == "torch":  # `export` checks the file against the model.
        assert export(algo, tmp_path / "policy.onnx").exists()


def test_its_weights_and_results_are_those_on_stock_rllib(build):
    ModelCatalog.register_custom_model("flat", own.Flat)
    space = as_stock_can(players_space())
    config = config_for(
        "modelv2", Scripted, "PPO", {"observations": space}, {"custom_model": "flat"}
    )
    ours, stock = build(configure(config.copy().env_runners(num_env_runners=1))), build(config)
    ours.train()
    stock.set_weights(ours.get_weights())
    seen = member(space, np.random.default_rng(1))
    mine, theirs = (
        algo.compute_single_action(seen, full_fetch=True)[2]["action_dist_inputs"]
        for algo in (ours, stock)
    )
    np.testing.assert_allclose(mine, theirs, atol=1e-6)


@pytest.mark.parametrize("stack", ["modelv2", "rlmodule"])
def test_each_policy_has_its_own_kind_of_model(build, stack):
    config = config_for(stack, "TeamRPG-v0")
    names = ["mine", "built_in", "scripted", "other"]
    specs = {name: PolicySpec() for name in names}
    if stack == "modelv2":
        for name, model in (("mine", own.Encoding), ("other", own.Flat)):
            specs[name] = PolicySpec(config={"model": {"custom_model": model}})
    else:
        modules = {"mine": RLModuleSpec(own.Module), "other": RLModuleSpec(RandomRLModule)}
        config.rl_module(rl_module_spec=MultiRLModuleSpec(rl_module_specs=modules))
    config.multi_agent(
        policies=specs,
        policies_to_train=names[:2],
        policy_mapping_fn=lambda agent, *_, **__: names[
            agent.startswith("red") * 2 + int(agent[-1]) % 2
        ],
    )
    algo = build(configure(config, heuristics={"scripted": rpg_heuristic}, width=8))
    for name in names[:2]:
        train_until_changed(algo, name)
    assert evaluate(algo, episodes=3)["policies"].keys() == set(names)


class Forbidding(Scripted):
    """Only the action 1 is allowed, by the mask that `config["where"]` says."""

    def __init__(self, config):
        self.where, mask = config["where"], {"action_mask": MultiBinary(3)}
        super().__init__({"observations": Dict(x=Box(0, 1), **mask if self.where == "obs" else {})})

    def observe(self):
        return super().observe() | (
            {"action_mask": np.int8([0, 1, 0])} if self.where == "obs" else {}
        )

    def _info(self):
        return {"action_mask": np.int8([0, 1, 0])} if self.where == "info" else {}

    def reset(self, **kwargs):
        return super().reset(**kwargs)[0], self._info()

    def step(self, action):
        assert action == 1
        return *super().step(action)[:4], self._info()


@pytest.mark.parametrize("where", ["obs", "info"])
@pytest.mark.parametrize("model", [own.Flat, own.TFFlat, own.Module])
def test_masks_bind_a_model_that_knows_nothing_of_them(build, model, where):
    result = build(configure(with_model(model, Forbidding, env_config={"where": where}))).train()
    learned = result.get("learners") or result["info"]["learner"]
    stats = learned["default_policy"].get("learner_stats", learned["default_policy"])
    assert stats["entropy"] == pytest.approx(0, abs=1e-6)


def test_rllibs_own_example_of_masks_trains_unchanged(build, tmp_path):
    """Its `compute_values` rearranges the batch that it is then trained on."""
    spaces = {"action_space": Discrete(100), "observation_space": Box(-1, 1, (5,))}
    algo = build(
        configure(with_model(ActionMaskingTorchRLModule, ActionMaskEnv, env_config=spaces))
    )
    train_until_changed(algo)  # The environment raises on a masked action.
    assert export(algo, tmp_path / "policy.onnx").exists()


def test_a_model_that_reads_the_mask_the_other_way_is_told(build):
    class Inverted(own.Flat):
        def forward(self, input_dict, state, seq_lens):
            logits, state = super().forward(input_dict, state, seq_lens)
            return logits - 1e8 * input_dict["obs"]["action_mask"], state

    algo = build(configure(with_model(Inverted, Forbidding, env_config={"where": "obs"})))
    with pytest.raises(SettingError, match="action_mask_key"):
        algo.train()


def test_losses_of_the_users_own_see_tensors(build):
    class Learner(PPOTorchLearner):
        def compute_loss_for_module(self, *, batch, **given):
            longest = batch["obs"].lengths.max().item()
            self.metrics.log_value("longest", longest, reduce="max")
            return super().compute_loss_for_module(batch=batch, **given)

    class Regularised(own.Flat):
        def custom_loss(self, policy_loss, loss_inputs):
            self.width = loss_inputs["obs"].shape[1]
            return [policy_loss[0] + self({"obs": loss_inputs["obs"]})[0].square().mean()]

    config = with_model(own.Module, KeyHolder).learners(learner_class=Learner)
    assert build(configure(config)).train()["learners"]["longest"] == 5
    algo = build(configure(with_model(Regularised, Scripted)))
    train_until_changed(algo)
    assert algo.get_policy().model.width == 1 + 4 * (4 + 1 + 3 * 5)


def test_what_cannot_be_done_is_named(build):
    with pytest.raises(SettingError, match=r"\['width'\].*EntityEncoder"):
        configure(with_model(own.Module, KeyHolder), width=8)

    class Reading(own.Encoding):
        def forward(self, input_dict, state, seq_lens):
            return input_dict["obs_flat"]

    with pytest.raises(SpaceError, match="no obs_flat"):
        build(configure(with_model(Reading, KeyHolder)))


def test_a_connector_keeps_rllibs_sampler(build):
    config = with_model(StockPPO, "FrozenLake-v1")
    config.env_runners(env_to_module_connector=lambda *_, **__: FlattenObservations())
    algo = build(configure(config))
    assert not has_fast_sampler(algo.config)
    train_until_changed(algo)


@pytest.mark.parametrize("seed", range(8))
def test_any_space_exports_through_a_module_of_the_users_own(build, tmp_path, seed):
    rng = np.random.default_rng(seed)
    space = Dict(units=Sequence(random_space(rng, 2)), rest=random_space(rng, 2))
    keys = {"options": {"attention_layers": seed % 2}}
    algo = build(
        configure(with_model(own.Module, Scripted, keys=keys, env_config={"observations": space}))
    )
    runner = ModelRunner(export(algo, tmp_path / "policy.onnx"), deterministic=True)
    seen = [member(space, rng) for _ in range(20)]
    assert list(runner.act(dict(enumerate(seen))).values()) == compute_actions(algo, seen)


@pytest.mark.parametrize("layer", [own.Branching, own.Spectrum])
def test_a_layer_that_cannot_be_exported_is_named(build, tmp_path, layer):
    algo = build(configure(with_model(own.Module, KeyHolder, keys={"layer": layer})))
    with pytest.raises(SettingError, match=f"'last', a {layer.__name__}"):
        export(algo, tmp_path / "policy.onnx")
    assert not list(tmp_path.glob("*.onnx"))


class Reporting(TorchEntityModel):
    def metrics(self):
        return {"one": 1}


class Extended(EntityRLModule):
    def setup(self):
        super().setup()
        self.extra = torch.nn.Linear(2, 2)


class Sharpened(EntityRLModule):
    def logits(self, forward, outputs):
        return super().logits(forward, 3 * outputs)


@pytest.mark.parametrize("model", [Reporting, Extended, Sharpened])
def test_a_subclass_samples_in_onnxruntime_unless_it_acts_otherwise(build, tmp_path, model):
    algo = build(configure(with_model(model, KeyHolder)))
    algo.train()
    actor = algo.env_runner.samplers["default_policy"].actor
    assert hasattr(getattr(actor, "own", actor), "live") == (model is not Sharpened)
    assert export(algo, tmp_path / "policy.onnx").exists()


def test_sac_steps_no_weight_from_two_optimizers(build):
    class Projected(torch.nn.Linear):
        width = 4

        def __init__(self, field, weights):
            super().__init__(field.size, self.width)

        def forward(self, ops, column):
            return super().forward(column)

    config = configure(config_for("rlmodule", "Pendulum-v1", "SAC"), encoders={"": Projected})
    optimizers = build(config).learner_group._learner._named_optimizers.values()
    stepped = [id(weight) for one in optimizers for weight in one.param_groups[0]["params"]]
    assert len(stepped) == len(set(stepped))


@pytest.mark.parametrize("workers", [0, 1])
def test_weights_changed_on_the_module_reach_the_learner(build, workers):
    algo = build(configure(config_for("rlmodule", "CartPole-v1", num_env_runners=workers, lr=1e-6)))
    module = algo.get_module()
    algo.train()
    module.pi.net.mlp[-1].bias.data[:] = torch.tensor([9.0, -9.0])
    algo.train()
    assert np.isclose(weights_of(algo), -9, atol=0.01).sum() == 1
    assert evaluate(algo, episodes=20)["episode_len_mean"] < 11  # It always pushes left.


@pytest.mark.parametrize(
    "settings",
    [
        {"model": {"custom_model": "tests.models.own:Encoding"}},
        {"rl_module_spec": "tests.models.own:Module", "model_config": {"options": {"width": 4}}},
        {"rl_module_spec": {"module_class": "tests.models.own:Module"}},
    ],
)
def test_a_file_names_a_model(build, settings):
    settings = settings | {"num_env_runners": 0, "train_batch_size": 128, "num_epochs": 1}
    algo = build(first_config(from_data({"env": "RPG-v0", "config": settings})))
    train_until_changed(algo)
    model = algo.get_policy().model if "model" in settings else algo.get_module()
    assert isinstance(model, own.Encoding | own.Module)
    assert model.encoder.width == (9 if "model_config" in settings else 65)
