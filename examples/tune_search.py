"""A search with Ray Tune from Python. A configured config is an ordinary `param_space`."""

from pathlib import Path

from ray import tune

import rllib_ext
from rllib_ext.envs.tasks import KeyHolder

config = rllib_ext.default_config(KeyHolder).debugging(seed=0)
config.training(gamma=0, lr=tune.grid_search([1e-5, 3e-3]))

# Tune starts a Ray on loopback, unless one is running or RAY_ADDRESS names one.
results = tune.Tuner(
    "PPO",
    param_space=config,
    tune_config=tune.TuneConfig(metric="env_runners/episode_return_mean", mode="max"),
    run_config=tune.RunConfig(
        storage_path=str(Path("runs").resolve()),
        stop={"training_iteration": 8},
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
        verbose=0,
    ),
).fit()

best = results.get_best_result()
score = rllib_ext.evaluate(best.checkpoint, deterministic=True)["episode_return_mean"]
print(f"The best learning rate is {best.config['lr']}. It answers {score:.2f} of 8 questions.")
