# The RPG on the ModelV2 stack. For TensorFlow, add `--set framework=tf2`.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 60
config:
  enable_rl_module_and_learner: false
  gym_env_vectorize_mode: vector_entry_point
  num_env_runners: 0
  num_envs_per_env_runner: 256
  train_batch_size: 8192
  minibatch_size: 1024
  num_epochs: 3
  lr: 2e-3
  gamma: 0.97
  lambda: 0.9
  entropy_coeff: 0.01
  metrics_num_episodes_for_smoothing: 400
  model:
    fcnet_hiddens: [128, 128]
options:
  width: 64
