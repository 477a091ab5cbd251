"""Export a policy as one ONNX file, and let it play many agents in a loop of your own."""

import rllib_ext
from rllib_ext.envs.tasks import KeyHolder

algo = rllib_ext.default_config(KeyHolder).training(gamma=0).debugging(seed=0).build_algo()
for _ in range(8):
    algo.train()
rllib_ext.export(algo, "policy.onnx")
algo.stop()

# From here on, this is your game's code. A ModelRunner needs neither Ray nor torch.
games = {f"agent_{number}": KeyHolder() for number in range(100)}
observations = {agent: game.reset()[0] for agent, game in games.items()}
total = 0.0
with rllib_ext.ModelRunner("policy.onnx", deterministic=True) as runner:
    done = []
    while observations:
        # One run of the model decides for all agents. Those that are done are forgotten.
        actions = runner.act(observations, done=done)
        observations, done = {}, []
        for agent, action in actions.items():
            observation, reward, terminated, truncated, _ = games[agent].step(action)
            total += reward
            if terminated or truncated:
                done.append(agent)
            else:
                observations[agent] = observation

score = total / len(games)
print(f"The exported policy answers {score:.2f} of 8 questions.")
