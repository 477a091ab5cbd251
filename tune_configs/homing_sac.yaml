# SAC points at the marked one of several beacons. The best return is 8.
env: rllib_ext.envs.tasks:Homing
run: SAC
stop:
  episode_return_mean: 7.6
  time_total_s: 120
config:
  gamma: 0
