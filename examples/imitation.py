"""Start from a hand-written rule: the policy copies it, and then goes on learning from rewards."""

import rllib_ext


def balance(observation):
    """Push the cart towards the side to which the pole is falling."""
    _, _, angle, spin = observation
    return int(angle + 0.5 * spin > 0)


config = rllib_ext.default_config("CartPole-v1", imitate={"teacher": balance, "steps": 6000})
algo = config.debugging(seed=0).build_algo()
for _ in range(8):
    imitation = algo.train()["imitation"]
    print(f"{imitation['phase']}: agrees with {imitation['agreement']:.0%} of the rule's actions")

# In training, the teacher takes some of the steps. `evaluate` plays the student alone.
score = rllib_ext.evaluate(algo, episodes=10, deterministic=True)["episode_return_mean"]
print(f"The student keeps the pole up for {score:.0f} of 500 steps.")
algo.stop()
