# One commander orders each member of a squad to move, or to attack a foe that it picks.
env: SquadRPG-v0
run: PPO
baseline: rllib_ext.envs:squad_commander
stop:
  time_total_s: 300
