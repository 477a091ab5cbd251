# PettingZoo's tic-tac-toe, against earlier selves and a random player. Its action mask just works.
env: pettingzoo.classic.tictactoe_v3:env
run: PPO
self_play:
  sides: [player_1, player_2]
  snapshots: 3
  every: 8
heuristics:
  random: random
stop:
  time_total_s: 120
config:
  num_env_runners: 2
  num_envs_per_env_runner: 64
  train_batch_size: 4096
  minibatch_size: 512
  num_epochs: 4
  lr: 1e-3
  entropy_coeff: [[0, 0.1], [1500000, 0.0]]
  use_kl_loss: false
  clip_param: 0.2
  model_config:
    fcnet_hiddens: [128, 128]
    fcnet_activation: relu
