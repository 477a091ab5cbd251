# A learned blue team against the hand-written red one.
env: TeamRPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
heuristics:
  red: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 450
config:
  policy_mapping_fn: {blue_*: blue, red_*: red}
  num_env_runners: 2  # The heuristic takes most of the time.
  train_batch_size: 4096
