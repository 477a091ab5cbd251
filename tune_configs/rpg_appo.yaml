# The RPG with APPO, which learns while it samples.
env: RPG-v0
run: APPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 90
config:
  gym_env_vectorize_mode: vector_entry_point
  num_env_runners: 1
  num_learners: 0
  num_envs_per_env_runner: 64
  rollout_fragment_length: 16
  train_batch_size_per_learner: 1024
  lr: 2e-3
  gamma: 0.97
  entropy_coeff: 0.01
  vf_loss_coeff: 0.5
  min_time_s_per_iteration: 2
  metrics_num_episodes_for_smoothing: 400
  model_config:
    fcnet_hiddens: [128, 128]
options:
  width: 64
