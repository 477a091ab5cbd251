# PettingZoo's Knights, Archers and Zombies: learned archers beside scripted knights.
env: pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env
run: PPO
heuristics:
  knights: rllib_ext.envs.knights:knight_heuristic
stop:
  time_total_s: 300
config:
  env_config:
    obs_method: vector-sequence
  policy_mapping_fn: {archer_*: archers, knight_*: knights}
  num_env_runners: 2
  num_envs_per_env_runner: 8
  train_batch_size: 4096
  minibatch_size: 512
  num_epochs: 4
  lr: 1e-3
  gamma: 0.98
  lambda: 0.95
  entropy_coeff: 0.005
  use_kl_loss: false
  clip_param: 0.2
  model_config:
    fcnet_hiddens: [128, 128]
options:
  width: 64
