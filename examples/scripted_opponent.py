"""Learn to beat a hand-written opponent, and measure how often."""

from nim import Nim, short_sighted

import rllib_ext

config = rllib_ext.default_config(Nim).debugging(seed=0)
config.multi_agent(
    policies={"learner", "script"},
    policy_mapping_fn=lambda agent, *_, **__: "learner" if agent == "first" else "script",
)
# The script is a plain function of one observation. It is never trained.
algo = rllib_ext.configure(config, heuristics={"script": short_sighted}).build_algo()
for _ in range(10):
    returns = algo.train()["env_runners"]["module_episode_returns_mean"]
    print(f"The learner's return: {returns['learner']:.2f}")

# RLlib's episode_return_mean adds up both sides, which is always 0 here. So ask by policy.
score = rllib_ext.evaluate(algo, deterministic=True)["policies"]["learner"]["win_rate"]
print(f"It wins {score:.0%} of the games.")
algo.stop()
