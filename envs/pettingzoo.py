"""PettingZoo's environments with the interface of RLlib's `MultiAgentEnv`."""

from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv

Results = tuple[dict[Any, Any], dict[Any, Any], dict[Any, Any], dict[Any, Any], dict[Any, Any]]


class _Adapter(MultiAgentEnv):
    def __init__(self, env: Any) -> None:
        self.env, self.metadata = env, getattr(env, "metadata", {})
        if not (agents := getattr(env, "possible_agents", None)):
            env.reset()  # The first agents' spaces then stand for those who follow.
        self.possible_agents, self.agents = list(agents or env.agents), list(agents or env.agents)
        self.observation_spaces = {agent: env.observation_space(agent) for agent in self.agents}
        self.action_spaces = {agent: env.action_space(agent) for agent in self.agents}
        self.state_space = getattr(env, "state_space", None)
        super().__init__()

    def _closed(self, results: Results) -> Results:
        """With "__all__", which PettingZoo says by having no agent left."""
        observations, rewards, terminateds, truncateds, infos = results
        self.agents = list(self.env.agents)
        out_of_time = not self.agents and any(truncateds.values())
        terminateds = {**terminateds, "__all__": not self.agents and not out_of_time}
        return observations, rewards, terminateds, {**truncateds, "__all__": out_of_time}, infos

    def state(self) -> Any:
        return self.env.state()

    def render(self) -> Any:
        return self.env.render()

    def close(self) -> None:
        self.env.close()


class ParallelAdapter(_Adapter):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: dict[Any, Any]) -> Results:
        return self._closed(self.env.step(actions))


class TurnBasedAdapter(_Adapter):
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.env.reset(seed=seed, options=options)
        observations, *_, infos = self._next_turn()
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> Results:
        self.env.step(actions[self.env.agent_selection])
        return self._closed(self._next_turn())

    def _next_turn(self) -> Results:
        """The agent whose turn it is, after any that are done. Rewards have added up till now."""
        results: Results = ({}, {}, {}, {}, {})
        while self.env.agents:
            agent, last = self.env.agent_selection, self.env.last()
            for by_agent, value in zip(results, last, strict=True):
                by_agent[agent] = value
            if not (last[2] or last[3]):
                break
            self.env.step(None)
        return results
