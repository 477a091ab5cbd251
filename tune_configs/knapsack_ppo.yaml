# Jumanji's knapsack, jitted and vmapped. The items that still fit are the entities to pick from.
env: jumanji:Knapsack-v1
run: PPO
stop:
  time_total_s: 60
config:
  env_config:
    view: rllib_ext.envs.jax.views:knapsack
  gamma: 1.0
options:
  tables:
    goods: {fields: [items], mask: fits}
  select: goods
  position: false
