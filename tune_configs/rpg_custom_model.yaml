# The hand-written example model, which reads RLlib's padded RepeatedValues on RLlib's own sampler.
env: RPG-v0
run: PPO
baseline: rllib_ext.envs:rpg_heuristic
stop:
  time_total_s: 120
config:
  gamma: 0.97
  model:
    custom_model: torch_rpg
