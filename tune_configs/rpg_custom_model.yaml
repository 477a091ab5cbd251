# The hand-written example model, which reads RLlib's padded RepeatedValues on RLlib's own sampler.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 120
config:
  num_env_runners: 1
  num_envs_per_env_runner: 16
  train_batch_size: 4096
  minibatch_size: 256
  num_epochs: 4
  lr: 1e-3
  gamma: 0.97
  lambda: 0.9
  model:
    custom_model: torch_rpg
