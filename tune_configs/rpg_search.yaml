# A search over the learning rate and the encoder's width. ASHA stops the weaker trials early.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  training_iteration: 160
tune:
  num_samples: 2
  scheduler: {type: asha, grace_period: 40}
config:
  gym_env_vectorize_mode: vector_entry_point
  gamma: 0.97
  lr: {loguniform: [1e-4, 3e-3]}
options:
  width: {grid_search: [16, 64]}
