# The RPG with double, dueling, prioritized DQN, which are RLlib's defaults.
env: RPG-v0
run: DQN
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 90
config:
  gym_env_vectorize_mode: vector_entry_point
  num_envs_per_env_runner: 32
  rollout_fragment_length: 3
  n_step: 3
  train_batch_size_per_learner: 256
  lr: 1e-3
  gamma: 0.95
  epsilon: [[0, 1.0], [200000, 0.03]]
  target_network_update_freq: 8000
  replay_buffer_config:
    capacity: 300000
  min_sample_timesteps_per_iteration: 10000
  metrics_num_episodes_for_smoothing: 400
  model_config:
    fcnet_hiddens: [128, 128]
    fcnet_activation: relu
options:
  width: 64
