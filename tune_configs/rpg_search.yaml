# A search over the learning rate and the encoder's width. ASHA stops the weaker trials early.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  training_iteration: 40
tune:
  num_samples: 2
  scheduler: {type: asha, grace_period: 10}
config:
  gym_env_vectorize_mode: vector_entry_point
  num_env_runners: 0
  num_envs_per_env_runner: 128
  train_batch_size: 8192
  minibatch_size: 512
  num_epochs: 3
  lr: {loguniform: [1e-4, 3e-3]}
  gamma: 0.97
  lambda: 0.9
options:
  width: {grid_search: [16, 64]}
