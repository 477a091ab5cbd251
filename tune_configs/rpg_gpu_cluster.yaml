# Twelve rollout workers feed one learner on a GPU. Run it with `--address`, or as a Ray job.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  num_env_steps_sampled_lifetime: 100_000_000
checkpoints:
  every_s: 120
config:
  gym_env_vectorize_mode: vector_entry_point
  gamma: 0.97
  num_env_runners: 12
  num_envs_per_env_runner: 128
  num_gpus_per_learner: 1
  train_batch_size: 98304
