# Jumanji's knapsack, jitted and vmapped. The items that still fit are the entities to pick from.
env: jumanji:Knapsack-v1
run: PPO
stop:
  time_total_s: 60
config:
  env_config:
    view: rllib_ext.envs.jax.views:knapsack
  num_env_runners: 0
  num_envs_per_env_runner: 256
  train_batch_size: 8192
  minibatch_size: 512
  num_epochs: 1
  lr: [[0, 6e-3], [600000, 6e-3], [1500000, 1e-3]]
  gamma: 1.0
  lambda: 0.9
  use_kl_loss: false
  clip_param: 0.2
  vf_clip_param: 1000
  vf_loss_coeff: 0.05
  metrics_num_episodes_for_smoothing: 1000
  model_config:
    fcnet_hiddens: [64]
options:
  tables:
    goods: {fields: [items], mask: fits}
  select: goods
  position: false
