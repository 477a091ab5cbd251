"""Makes the samples of one format version: `python tests/stored/make.py FOLDER [NAME...]`.

Checkpoints hold the paths of the installation and of the run, so use neutral ones.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

import rllib_ext
from rllib_ext.envs.tasks import Gusts, Heist, Homing, KeyHolder, Sorting
from tests.models import own
from tests.recording.support import Shown, as_plain_data, choices_of, play
from tests.rllib.test_training import EVERYTHING
from tests.stored.tasks import RECORDED, Orders, questions

SMALL = {"fcnet_hiddens": [16]}
EXPERIMENTS = {
    "run": """
env: rllib_ext.envs.tasks:KeyHolder
stop: {training_iteration: 12}
checkpoints: {keep: 1}
options: {width: 8}
config: {num_env_runners: 0, num_envs_per_env_runner: 16, train_batch_size: 1024, gamma: 0,
  minibatch_size: 128, num_epochs: 4, seed: 0, lr: {grid_search: [1e-6, 5e-3]},
  model_config: {fcnet_hiddens: [16]}}
""",
    "self_play": """
env: pettingzoo.classic.tictactoe_v3:env
stop: {training_iteration: 4}
checkpoints: {keep: 1}
self_play: {sides: [player_1, player_2], snapshots: 2, every: 2}
heuristics: {random: random}
config: {num_env_runners: 0, train_batch_size: 256, num_epochs: 2, seed: 0,
  model_config: {fcnet_hiddens: [16]}}
""",
    "guided": """
env: tests.stored.tasks:Levelled
stop: {training_iteration: 10}
checkpoints: {keep: 1}
options: {width: 8}
imitate: {teacher: tests.stored.tasks:holder, steps: 2048, fade: 2048, lr: 2e-2}
curriculum:
  - {env_config: {level: 1}, until: {curriculum/steps: 1024}}
  - {env_config: {level: 2}, until: {curriculum/steps: 2048}}
  - env_config: {level: 3}
config: {num_env_runners: 0, num_envs_per_env_runner: 8, train_batch_size: 256, gamma: 0,
  minibatch_size: 128, num_epochs: 2, seed: 0, model_config: {fcnet_hiddens: [16]}}
""",
}


def ppo(env, stack):
    config = PPOConfig().environment(env).training(train_batch_size=1024, num_epochs=4, lr=5e-3)
    if stack == "rlmodule":
        return config.rl_module(model_config=SMALL)
    return config.api_stack(False, False).framework(stack).training(model=SMALL)


def replaying(config, env, **settings):
    model = SMALL | ({"fusionnet_hiddens": [16]} if isinstance(config, SACConfig) else {})
    config.environment(env).rl_module(model_config=model).env_runners(rollout_fragment_length=1)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=1024)
    return config.training(train_batch_size_per_learner=128, **settings)


CONFIGS = {
    "checkpoint": ppo(KeyHolder, "rlmodule"),
    "modelv2_torch": ppo(KeyHolder, "torch"),
    "modelv2_tf": ppo(KeyHolder, "tf2"),
    "dqn": replaying(DQNConfig(), KeyHolder, lr=5e-3, epsilon=[[0, 1.0], [6000, 0.01]]),
    "sac": replaying(SACConfig(), Homing, actor_lr=5e-3, critic_lr=5e-3, alpha_lr=2e-2),
    "own_modelv2": ppo(KeyHolder, "torch").training(model={"custom_model": own.Encoding}),
    "own_rlmodule": ppo(KeyHolder, "rlmodule").rl_module(rl_module_spec=RLModuleSpec(own.Module)),
    "chain_rlmodule": ppo(Heist, "rlmodule"),
    "for_each_modelv2": ppo(Sorting, "torch"),
    "critic_rlmodule": ppo(Gusts, "rlmodule"),
    "orders_rlmodule": ppo(Orders, "rlmodule"),
    "orders_modelv2": ppo(Orders, "torch"),
}


def make_checkpoint(name, folder):
    config = CONFIGS[name].env_runners(num_env_runners=0, num_envs_per_env_runner=16)
    config.training(gamma=0).debugging(seed=0)
    options = {} if name.startswith("own") else {"width": 8, "mask_order": "sorted"}
    options |= {"critic": "state"} if name.startswith("critic") else {}
    algo = rllib_ext.configure(config, **options).build_algo()
    for _ in range(1 if name.startswith("orders") else 14):
        result = algo.train()
    print(name, result["env_runners"]["episode_return_mean"], flush=True)
    algo.save(str(folder))
    actions = rllib_ext.compute_actions(algo, questions(config.env)[0])
    (folder / "actions.json").write_text(json.dumps(actions, default=np.ndarray.tolist))
    rllib_ext.export(algo, folder / "policy.onnx")
    algo.stop()
    if name == "checkpoint":
        shutil.move(folder / "policy.onnx", folder.parent)


def make_run(name, folder):
    file = folder.with_suffix(".yaml")
    file.write_text(EXPERIMENTS[name])
    command = [sys.executable, "-m", "rllib_ext", "train", file.name, "--out", folder.name]
    subprocess.run(command, cwd=folder.parent, check=True)
    file.rename(folder / "experiment.yaml")
    for path in [folder / "tuner.pkl", *folder.glob("basic-variant-*")]:
        path.unlink(missing_ok=True)  # Nothing reads these, and they name the home folder.


def make_recording(name, folder):
    env = Shown(*RECORDED, mask=lambda rng: {"verb": rng.permutation([0, 1, 1])})
    with rllib_ext.Recorder(env, folder) as recorder:
        played = play(recorder, choices_of(*RECORDED), episodes=3)
    (folder / "_played.json").write_text(json.dumps(as_plain_data(*played)))


MAKERS = dict.fromkeys(CONFIGS, make_checkpoint) | dict.fromkeys(EXPERIMENTS, make_run)
MAKERS["recording"] = make_recording

if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    schema = rllib_ext.Layout(EVERYTHING["observations"]).schema()
    (out / "schema.json").write_text(json.dumps(schema))
    rllib_ext.start_local_ray()
    for name in sys.argv[2:] or MAKERS:
        MAKERS[name](name, out / name)
        shutil.make_archive(str(out / name), "xztar", out / name)
        shutil.rmtree(out / name)
