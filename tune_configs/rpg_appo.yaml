# The RPG with APPO, which learns while it samples.
env: RPG-v0
run: APPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 90
config:
  gym_env_vectorize_mode: vector_entry_point
  gamma: 0.97
  num_env_runners: 1
  num_envs_per_env_runner: 64
  train_batch_size: 1024
