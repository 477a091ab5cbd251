# The RPG on the ModelV2 stack. For TensorFlow, add `--set framework=tf2`.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 60
config:
  gym_env_vectorize_mode: vector_entry_point
  gamma: 0.97
  enable_rl_module_and_learner: false
