# The RPG's hero learns which monsters are worth a fight.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 60
config:
  gym_env_vectorize_mode: vector_entry_point
  num_env_runners: 0
  num_envs_per_env_runner: 128
  train_batch_size: 8192
  minibatch_size: 512
  num_epochs: 3
  lr: 1e-3
  gamma: 0.97
  lambda: 0.9
  entropy_coeff: 0.01
  use_kl_loss: false
  clip_param: 0.2
  metrics_num_episodes_for_smoothing: 400
  model_config:
    fcnet_hiddens: [128, 128]
options:
  width: 64
