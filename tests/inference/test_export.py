import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Sequence, flatten

from rllib_ext import ModelRunner, compute_actions, configure, export, register
from rllib_ext.envs import tasks
from rllib_ext.errors import FormatError, SettingError
from rllib_ext.models import EntityRLModule
from tests.cli.commands import run
from tests.conftest import ROOT
from tests.rllib.test_training import EVERYTHING, LSTM
from tests.spaces import member
from tests.support import Scripted, config_for, slow, train_until_changed

HISTORY = LSTM | {"lstm_use_prev_action": True}


@pytest.mark.parametrize(
    ("stack", "algorithm", "env", "model", "settings"),
    [
        ("modelv2", "PPO", Scripted, {}, {}),
        ("rlmodule", "PPO", Scripted, {"fcnet_activation": "silu", "head_fcnet_hiddens": [8]}, {}),
        slow("tf2", "PPO", Scripted, {"fcnet_activation": "relu"}, {}),
        ("modelv2", "APPO", tasks.Homing, {"free_log_std": True}, {}),
        ("tf2", "IMPALA", tasks.Homing, {"free_log_std": True}, {}),
        ("rlmodule", "APPO", tasks.Homing, {"free_log_std": True}, {}),
        ("rlmodule", "SAC", tasks.Homing, {}, {}),
        ("rlmodule", "SAC", tasks.Cheapest, {}, {}),
        ("rlmodule", "DQN", tasks.Cheapest, {}, {}),
        ("rlmodule", "DQN", tasks.KeyHolder, {}, {"num_atoms": 5}),
    ],
)
def test_the_runner_acts_as_the_algorithm_and_its_checkpoint(
    build, tmp_path, stack, algorithm, env, model, settings
):
    config = (
        config_for(stack, env, algorithm, EVERYTHING, model, **settings)
        if env is Scripted
        else config_for(stack, env, algorithm, None, model, **settings)
    )
    algo = build(configure(config, attention_layers=1))
    train_until_changed(algo)
    algo.save(str(tmp_path / "saved"))
    game, rng = env(EVERYTHING) if env is Scripted else env(), np.random.default_rng(0)
    observations = [
        member(game.observation_space, rng) if env is Scripted else game.reset(seed=seed)[0]
        for seed in range(41)
    ]
    expected = compute_actions(tmp_path / "saved", observations)
    learns_on = algorithm in ("APPO", "IMPALA")
    sources = [tmp_path / "saved"] + ([] if learns_on else [algo])
    for source in sources:
        runner = ModelRunner(export(source, tmp_path / "policy.onnx"), deterministic=True)
        for actions in (
            runner.act(dict(enumerate(observations))).values(),
            compute_actions(source, observations),
        ):
            for action, wanted in zip(actions, expected, strict=True):
                assert game.action_space.contains(action)
                flat = (flatten(game.action_space, a) for a in (action, wanted))
                np.testing.assert_allclose(*flat, atol=1e-4)


@pytest.mark.parametrize(
    ("stack", "algorithm", "model"),
    [
        ("modelv2", "PPO", HISTORY),
        ("tf2", "PPO", HISTORY),
        ("rlmodule", "PPO", LSTM),
        ("rlmodule", "DQN", LSTM),
    ],
)
def test_the_runner_remembers_as_the_sampler_does(build, tmp_path, stack, algorithm, model):
    algo = build(
        configure(
            config_for(
                stack, Scripted, algorithm, model=model, explore=False, rollout_fragment_length=64
            )
        )
    )
    algo.env_runner.sample()
    sampled = (algo.env_runner.env.envs[0] if stack == "rlmodule" else algo.env_runner.env).taken
    runner, env = (
        ModelRunner(export(algo, tmp_path / "policy.onnx"), deterministic=True),
        Scripted({}),
    )
    observation, _ = env.reset(seed=0)
    observation = observation if stack == "rlmodule" else env.reset()[0]
    while len(env.taken) < len(sampled):
        observation, _, *ended, _ = env.step(runner.act({"ann": observation})["ann"])
        if any(ended):
            runner.put_observations("ann", None, done=True)
            observation, _ = env.reset()
    assert env.taken == sampled
    with pytest.raises(SettingError, match="has memory"):
        compute_actions(algo, [observation])


@pytest.mark.parametrize(("stack", "name"), [("modelv2", "torch_entity"), ("tf", "tf_entity")])
def test_a_model_trained_on_rllibs_sampler_exports(build, tmp_path, stack, name):
    register()
    algo = build(config_for(stack, "RPG-v0", model={"custom_model": name}))
    algo.save(str(tmp_path / "saved"))
    observations = {seed: algo.env_runner.env.reset(seed=seed)[0] for seed in range(9)}
    runner = ModelRunner(export(tmp_path / "saved", tmp_path / "policy.onnx"), deterministic=True)
    expected = [algo.compute_single_action(o, explore=False) for o in observations.values()]
    assert list(runner.act(observations).values()) == expected


def test_a_failed_export_leaves_the_old_file(build, tmp_path):
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

    class Counting(EntityRLModule):
        def _forward(self, batch, **kwargs):
            return {key: len(value) * value for key, value in super()._forward(batch).items()}

    path = tmp_path / "out" / "policy.onnx"
    config = config_for("rlmodule", Scripted)
    export(build(configure(config)), path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(FormatError, match="does not compute what Counting does"):
        export(build(configure(config.rl_module(rl_module_spec=RLModuleSpec(Counting)))), path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_a_file_is_right_under_threads_and_runs_without_frameworks(build, tmp_path):
    space = Dict({key: EVERYTHING["observations"][key] for key in ("players", "roads")})
    algo = build(configure(config_for("rlmodule", Scripted, env_config={"observations": space})))
    path, rng = export(algo, tmp_path / "policy.onnx"), np.random.default_rng(0)
    feeds = (
        algo.get_module().network.layout.pack([member(space, rng) for _ in range(1500)]).as_dict()
    )

    def session(threads):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(path, options)

    (expected,), threaded = session(1).run(["logits"], feeds), session(4)
    for _ in range(30):
        np.testing.assert_allclose(threaded.run(None, feeds)[0], expected, atol=1e-5)
    code = f"import sys, rllib_ext; rllib_ext.ModelRunner({str(path)!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"ray", "torch", "tensorflow", "onnx"} & set(loaded)


def test_one_long_list_costs_the_short_ones_no_memory(build, tmp_path):
    spaces = {"observations": Sequence(Box(-1, 1, (2,)), stack=True)}
    algo = build(configure(config_for("rlmodule", Scripted, env_config=spaces), attention_layers=1))
    code = f"""
import re, numpy as np, rllib_ext
runner = rllib_ext.ModelRunner({str(export(algo, tmp_path / "policy.onnx"))!r})
def peak(lengths):
    runner.act(dict(enumerate(np.ones((n, 2), "f") for n in lengths)))
    return re.search("VmHWM:[^0-9]*([0-9]+)", open("/proc/self/status").read())[1]
print(peak([2000]), peak([2000, *range(63)]))
"""
    alone, together = map(int, subprocess.check_output([sys.executable, "-c", code]).split())
    assert together < 2 * alone


@pytest.mark.slow
def test_a_new_process_exports_a_tensorflow_checkpoint(tmp_path):
    shutil.unpack_archive(ROOT / "tests/stored/1/modelv2_tf.tar.xz", tmp_path / "saved")
    run(tmp_path, "export", "saved", "--format", "unity", "--max-length", "3")
    holder = [1, 2, 1, 3, 0, 0]  # It has colour 2, and the key.
    runner = ModelRunner(tmp_path / "policy.onnx", deterministic=True)
    assert runner.act({"ann": [[[1, 0, 0, 0, 0, 0], holder]]})["ann"].tolist() == [2]
