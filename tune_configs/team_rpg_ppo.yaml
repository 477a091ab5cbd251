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
  num_env_runners: 2
  num_envs_per_env_runner: 32
  train_batch_size: 4096
  minibatch_size: 1024
  num_epochs: 3
  lr: [[0, 1e-3], [3000000, 2e-4]]
  gamma: 0.99
  lambda: 0.9
  entropy_coeff: 0.005
  use_kl_loss: false
  clip_param: 0.2
  vf_clip_param: 100
  vf_loss_coeff: 0.05
  metrics_num_episodes_for_smoothing: 400
  model_config:
    fcnet_hiddens: [128, 128]
options:
  width: 64
