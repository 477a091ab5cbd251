# SAC points at the marked one of several beacons. The best return is 8.
env: rllib_ext.envs.tasks:Homing
run: SAC
stop:
  episode_return_mean: 7.6
  time_total_s: 120
config:
  num_envs_per_env_runner: 16
  train_batch_size_per_learner: 128
  actor_lr: 2e-3
  critic_lr: 2e-3
  alpha_lr: 1e-2
  initial_alpha: 0.1
  target_entropy: -4
  gamma: 0
  model_config:
    fcnet_hiddens: [64, 64]
    fusionnet_hiddens: [64]
    fcnet_activation: relu
    fusionnet_activation: relu
