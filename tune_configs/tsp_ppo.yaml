# Jumanji's travelling salesman. The unvisited cities attend to each other, and one is picked.
env: jumanji:TSP-v1
run: PPO
stop:
  time_total_s: 240
config:
  env_config:
    view: rllib_ext.envs.jax.views:tsp
  gamma: 1.0
  lambda: 0.8
  num_epochs: 2
  entropy_coeff: 0
options:
  tables:
    cities: {fields: [places], mask: unvisited}
  select: cities
  position: false
  width: 32
  attention_layers: 1
