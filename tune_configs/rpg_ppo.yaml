# The RPG's hero learns which monsters are worth a fight.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 60
config:
  gym_env_vectorize_mode: vector_entry_point
  gamma: 0.97
