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
  gamma: 0.98
  # Kills are rare, so small batches level off early.
  train_batch_size: 4096
  minibatch_size: 512
