# Jumanji's bin packing. A free space is picked, and then an item that fits into it.
env: jumanji:BinPack-v2
run: PPO
baseline: rllib_ext.envs.jax.views:largest_first
stop:
  time_total_s: 120
config:
  env_config:
    view: rllib_ext.envs.jax.views:bin_pack
  gamma: 1.0
options:
  tables:
    spaces: {fields: [rooms], mask: is_useful}
    items: {fields: [sides], mask: fits}
  select: {0: spaces, 1: items}
  position: false
