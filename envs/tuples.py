"""rware and lbforaging, which are Gymnasium environments with a tuple entry for each agent."""

from typing import Any

from gymnasium.wrappers import OrderEnforcing, PassiveEnvChecker, TimeLimit
from ray.rllib.env.multi_agent_env import MultiAgentEnv


def has_agent_tuples(env: Any) -> bool:
    """Any other such environment may be one agent's, and so may these under a user's wrapper."""
    while isinstance(env, TimeLimit | OrderEnforcing | PassiveEnvChecker):
        env = env.env
    return type(env).__module__.partition(".")[0] in ("rware", "lbforaging")


class TupleAdapter(MultiAgentEnv):
    """Its agents are `agent_0`, `agent_1` and so on, and all get the one info."""

    def __init__(self, env: Any) -> None:
        self.env, self.metadata = env, env.metadata
        self.possible_agents = [f"agent_{index}" for index in range(len(env.action_space))]
        self.agents = list(self.possible_agents)
        self.observation_spaces = self._by_agent(env.observation_space)
        self.action_spaces = self._by_agent(env.action_space)
        super().__init__()

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, info = self.env.reset(seed=seed, options=options)
        return self._by_agent(observations), dict.fromkeys(self.agents, info)

    def step(self, actions: dict[Any, Any]) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(
            tuple(actions[agent] for agent in self.agents)
        )
        flags = ({"__all__": bool(own)} for own in (terminated, truncated))
        infos = dict.fromkeys(self.agents, info)
        return self._by_agent(observations), self._by_agent(rewards), *flags, infos

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()

    def _by_agent(self, values: Any) -> dict[str, Any]:
        return dict(zip(self.agents, values, strict=True))
