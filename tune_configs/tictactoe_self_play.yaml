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
  # Play must stay varied until the pool is strong.
  entropy_coeff: [[0, 0.1], [1000000, 0.0]]
  num_envs_per_env_runner: 128
