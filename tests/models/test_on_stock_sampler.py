"""The ModelV2 classes as plain `custom_model`s."""

import logging
from collections import OrderedDict

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from ray.rllib.examples.envs.classes.simple_rpg import SimpleRPG
from ray.rllib.models import MODEL_DEFAULTS
from ray.rllib.models.preprocessors import get_preprocessor

from rllib_ext import ObservationError, configure, register
from rllib_ext.envs import RPG
from rllib_ext.errors import SettingError, SpaceError
from rllib_ext.models import CustomTorchRPGModel, TorchEntityModel
from rllib_ext.rllib.old_stack.stock_sampler import Padder
from tests.spaces import member, random_space
from tests.support import Counting, Scripted, config_for, train_until_changed


@pytest.fixture(autouse=True)
def registered(local_ray):
    register()


def plain(env=Scripted, stack="modelv2", custom_model="torch_entity", model=None, **settings):
    return config_for(stack, env, model={"custom_model": custom_model, **(model or {})}, **settings)


@pytest.mark.parametrize("seed", range(40))
def test_repeated_values_give_the_features_of_packed_columns(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng, paddable=True)
    flat_space = get_preprocessor(space)(space).observation_space
    model = TorchEntityModel(flat_space, Discrete(2), 2, dict(MODEL_DEFAULTS), "test")
    batch = model.network.layout.pack([member(space, rng) for _ in range(5)])
    logits, _ = model({"obs": torch.from_numpy(Padder(space).pad(batch))})
    expected, _ = model.backbone.forward({"obs_flat": model.ops.encode(batch)[0]}, [], None)
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("kind", [dict, OrderedDict])
def test_fields_are_never_swapped_or_taken_for_atari_memory(build, kind):
    class Fixed(Counting):
        observation_space = Dict(
            status=Box(0, 9, (128,)), location=Box(0, 9, (128,)), kind=Discrete(2, start=5)
        )

        def reset(self, **kwargs):
            return kind(location=np.full(128, 2.0), kind=6, status=[0.5] * 128), {}

        def step(self, action):
            return self.reset()[0], 0, True, False, {}

    row = build(plain(Fixed)).env_runner.sample()["default_policy"]["obs"][0]
    assert row.tolist() == [0.5] * 128 + [2.0] * 128 + [0, 1]


def test_every_step_is_checked_and_copied(build):
    batch = build(plain(Counting)).env_runner.sample()["default_policy"]
    assert batch["obs"][:4, 0].tolist() == [0, 1, 2, 3]
    with pytest.raises(ObservationError, match="nan"):
        build(plain(Counting, env_config={"at": 3, "fault": "observation"})).train()


@pytest.mark.parametrize("actions", [Discrete(3, start=-1), MultiDiscrete([2, 2], start=[5, -5])])
def test_action_starts_are_honoured_also_after_a_restore(build, actions, tmp_path):
    build(plain(env_config={"actions": actions})).save(str(tmp_path / "saved"))
    algo = build(tmp_path / "saved")
    algo.train()
    assert np.array_equal(np.min(algo.env_runner.env.taken, axis=0), actions.start)


def test_what_rllib_would_damage_is_refused(build):
    with pytest.raises(SettingError, match="observation_filter"):
        build(plain(observation_filter="MeanStdFilter"))
    with pytest.raises(SpaceError, match=r"would damage obs\.id"):
        build(plain(env_config={"observations": Dict(id=Box(2**30, 2**30 + 9, (1,), np.int64))}))


@pytest.mark.parametrize(
    ("stack", "name", "env"),
    [
        ("modelv2", "torch_entity", SimpleRPG),
        ("modelv2", "torch_rpg", SimpleRPG),
        ("modelv2", "torch_rpg", "RPG-v0"),
        ("tf2", "tf_entity", SimpleRPG),
        ("tf2", "tf_rpg", SimpleRPG),
        ("tf", "tf_entity", "RPG-v0"),
        ("tf", "tf_rpg", "RPG-v0"),
    ],
)
def test_each_model_trains_quietly(build, stack, name, env, caplog):
    with caplog.at_level(logging.DEBUG, "rllib_ext"):
        train_until_changed(build(plain(env, stack, name)))
    assert not [record for record in caplog.records if record.name.startswith("rllib_ext")]


@pytest.mark.parametrize(
    ("stack", "name"), [("modelv2", "torch_rpg"), ("tf2", "tf_rpg"), ("tf", "tf_rpg")]
)
def test_debug_logs_the_unpacked_forms(build, stack, name, caplog):
    build(plain(SimpleRPG, stack, name, {"custom_model_config": {"debug": True}}))
    assert "unpacked tensors" in caplog.text and "unbatch_repeat_dim()" in caplog.text
    assert ("unbatch_all()" in caplog.text) == (stack != "tf")


def test_the_example_ignores_padding():
    space = RPG().observation_space
    model = CustomTorchRPGModel(
        get_preprocessor(space)(space).observation_space, Discrete(9), 9, MODEL_DEFAULTS, "test"
    )
    padder = Padder(space)
    clean = padder.pad(
        padder.layout.pack([[{"items": [1], "location": [5, 5], "status": [0.5] * 10}]])
    )
    dirty, player_size = clean.copy(), (padder.size - 1) // space.max_len
    dirty[0, 1 + player_size :] = 3  # Other players.
    dirty[0, 7:37] = 3  # This player's other items.
    torch.testing.assert_close(
        *(model({"obs": torch.from_numpy(obs)})[0] for obs in (clean, dirty))
    )


def test_configure_keeps_a_model_of_ones_own(build):
    config = configure(plain("RPG-v0", custom_model="torch_rpg"))
    assert isinstance(build(config).get_policy().model, CustomTorchRPGModel)
