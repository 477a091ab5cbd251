# Jumanji's travelling salesman. The unvisited cities attend to each other, and one is picked.
env: jumanji:TSP-v1
run: PPO
stop:
  time_total_s: 240
config:
  env_config:
    view: rllib_ext.envs.jax.views:tsp
  num_env_runners: 0
  num_envs_per_env_runner: 256
  train_batch_size: 5120
  minibatch_size: 512
  num_epochs: 2
  lr: [[0, 1e-3], [2500000, 2e-4]]
  gamma: 1.0
  lambda: 0.8
  use_kl_loss: false
  clip_param: 0.2
  vf_clip_param: 100
  vf_loss_coeff: 0.5
  metrics_num_episodes_for_smoothing: 1000
  model_config:
    fcnet_hiddens: [64]
options:
  tables:
    cities: {fields: [places], mask: unvisited}
  select: cities
  position: false
  attention_layers: 1
