"""Asking for many agents' actions at once: what `ModelRunner` and `HeuristicPolicy` share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Mapping
from typing import Any

from .errors import InputError


class Decider(ABC):
    def __init__(self) -> None:
        self._requests: dict[Hashable, Any] = {}
        self._actions: dict[Hashable, Any] = {}

    def put_observations(
        self, agent_id: Hashable, observation: Any, done: bool = False, action_mask: Any = None
    ) -> None:
        """Ask for an action, on a copy of `observation`. An agent that is `done` is forgotten."""
        if done:
            self._requests.pop(agent_id, None)
            self._actions.pop(agent_id, None)
            self._forget(agent_id)
        else:
            self._requests[agent_id] = self._request(agent_id, observation, action_mask)

    def decide_batch(self) -> None:
        """Decide for all who asked.

        A bad request is dropped, and raised once the rest are served.
        """
        if self._requests:
            faults = self._decide(self._requests)
            self._requests = {}
            _raise_all(faults)

    def get_action(self, agent_id: Hashable) -> Any:
        """The agent's last action, or None if it is unknown or done."""
        return self._actions.get(agent_id)

    def act(
        self,
        observations: Mapping[Any, Any],
        done: Collection[Any] = (),
        action_masks: Mapping[Any, Any] | None = None,
    ) -> dict[Any, Any]:
        """All three steps at once.

        `done` holds the agents that are, or maps each to whether it is.
        """
        ended = {a for a in done if not isinstance(done, Mapping) or done[a]}
        for agent_id in ended:
            self.put_observations(agent_id, None, done=True)
        asking, masks, faults = [a for a in observations if a not in ended], action_masks or {}, []
        for agent_id in asking:
            try:
                self.put_observations(agent_id, observations[agent_id], False, masks.get(agent_id))
            except InputError as fault:
                faults.append(fault)
        try:
            self.decide_batch()
        except InputError as fault:
            faults.append(fault)
        _raise_all(faults)
        return {agent_id: self._actions[agent_id] for agent_id in asking}

    @abstractmethod
    def _request(self, agent_id: Hashable, observation: Any, action_mask: Any) -> Any:
        """What `_decide` needs, sharing no memory with the arguments."""

    @abstractmethod
    def _decide(self, requests: dict[Hashable, Any]) -> list[InputError]:
        """Fill `_actions` for the good requests, and return the faults of the others."""

    @abstractmethod
    def _forget(self, agent_id: Hashable) -> None: ...


def _raise_all(faults: list[InputError]) -> None:
    if len(faults) > 1:
        others = f"\n... and {len(faults) - 10} more" if len(faults) > 10 else ""
        raise type(faults[0])("\n".join(map(str, faults[:10])) + others)
    if faults:
        raise faults[0]
