# The RPG with double, dueling, prioritized DQN, which are RLlib's defaults.
env: RPG-v0
run: DQN
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 90
config:
  gym_env_vectorize_mode: vector_entry_point
  gamma: 0.95
  training_intensity: 3  # Its steps are cheap.
  target_network_update_freq: 8000
  epsilon: [[0, 1.0], [200000, 0.03]]
