"""One policy's share of sampling: its waiting agents, its decisions and its steps."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any

import numpy as np

from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.steps import StepLayout

from .actors import Actor
from .critic_inputs import CriticInputs
from .history import History, history_for
from .records import AgentEpisode, EnvActions, StepResults, Waiting
from .step_buffer import StepBuffer

if TYPE_CHECKING:
    from .teaching import Teacher


@dataclass
class PolicySampler:
    """Gathers a policy's waiting agents from all environments, and decides for them at once."""

    choices: Choices
    _arrived: list[Waiting] = field(default_factory=list, init=False)

    @property
    def layout(self) -> Layout:
        return self.choices.layout

    @property
    def state_layout(self) -> Layout | None:
        """That of the environment's state, if it is wanted."""
        return None

    def set_critic_aside(self, results: StepResults) -> None:
        """Leave in `results.observations` only what the policy sees."""

    @property
    def actions(self) -> ActionLayout:
        return self.choices.actions

    @property
    def has_idle(self) -> bool:
        """Whether some waiting agent has nothing to choose."""
        return any(waiting.idle is not None for waiting in self._arrived)

    def waiting(self) -> Iterator[tuple[AgentEpisode, bool]]:
        """Each agent that wants a decision, and whether it has nothing to choose."""
        for own in self._arrived:
            yield from zip(
                own.agent_episodes,
                repeat(False) if own.idle is None else own.idle.tolist(),
                strict=False,
            )

    def clear(self) -> None:
        self._arrived = []

    def receive(self, results: StepResults) -> None:
        if results.observations is None:
            return
        a = results

        def source(index: int) -> str:
            return str(a.agent_episodes[index])

        self.choices.require_room(results.observations, source)
        if a.infos is not None:
            results.observations = self.choices.with_info_masks(
                results.observations, a.infos.tolist(), source
            )
        waiting = Waiting(
            a.agent_episodes, a.slots, results.observations, a.raw, a.steps == 0, a.rewards
        )
        done = a.terminated | a.truncated
        if np.count_nonzero(done):
            waiting = waiting.take((~done).nonzero()[0])
        if len(waiting.slots):
            waiting.idle = self.choices.idle(waiting.observations)
            self._arrived.append(waiting)

    def decide(self, record: bool) -> EnvActions | None:
        """`record` asks for each agent's decision to be left on its `AgentEpisode`."""
        if not self._arrived:
            return None
        env_actions = self._decide(_merge(self._arrived), record)
        self._arrived = []
        return env_actions

    def _decide(self, waiting: Waiting, record: bool) -> EnvActions:
        raise NotImplementedError


@dataclass
class ModelSampler(PolicySampler):
    """For a policy that reads packed observations. Without a `buffer`, no steps are kept."""

    actor: Actor
    normalize_actions: bool
    clip_actions: bool
    buffer: StepBuffer | None = None
    history: History | None = None
    critic: CriticInputs | None = None
    teacher: "Teacher | None" = None

    @property
    def layout(self) -> Layout:
        return self.critic.layout.whole if self.critic else self.choices.layout

    @property
    def state_layout(self) -> Layout | None:
        return self.critic.layout.state if self.critic else None

    def set_critic_aside(self, results: StepResults) -> None:
        if self.teacher:  # As any heuristic, it sees all.
            self.teacher.receive(results)
        if self.critic:
            self.critic.take_from(results)

    def clear(self) -> None:
        super().clear()
        if self.teacher:
            self.teacher.clear()
        if self.critic:
            self.critic.clear()
        if self.buffer:
            self.buffer.clear()

    def receive(self, results: StepResults) -> None:
        results.raw = None  # The buffer must not keep environments' objects alive.
        if self.history and results.observations is not None and len(results.slots):
            results.observations = self.history.observe(
                results.observations,
                results.slots,
                results.steps == 0,
                results.rewards,
                lambda index: results.agent_episodes[index].agent_id,
            )
        if self.critic and results.observations is not None and results.critic:
            columns = self.critic.layout.columns
            results.observations = results.observations.extended(columns, results.critic)
        super().receive(results)
        if self.buffer:
            self.buffer.observe(results)

    def _decide(self, waiting: Waiting, record: bool) -> EnvActions:
        actions, extras, columns = decision = (self.teacher or self.actor).decide(waiting)
        arrays = self.actions.to_env(actions, self.normalize_actions, self.clip_actions)
        if self.history:
            self.history.act(waiting.slots, actions)
        if self.teacher:
            arrays = self.teacher.steer(waiting, decision, arrays)
        if self.buffer:
            # An action's parts are kept under their numbers.
            parts = [np.zeros(len(waiting.slots), np.int64)] if columns else actions
            self.buffer.decide(waiting.slots, {**dict(enumerate(parts)), **extras}, columns)
        if record:
            for index, action in enumerate(self._shown(actions, arrays)):
                own = {key: values[index] for key, values in extras.items()}
                waiting.agent_episodes[index].decision = action, own
        return EnvActions(waiting, arrays)

    def _shown(self, actions: list[Any], arrays: list[Any]) -> list[Any]:
        """Each agent's, for callbacks: as RLlib has it, or if structured, as it is taken."""
        layout = self.actions
        if layout.is_structured:
            return layout.split(deepcopy(arrays))  # An environment may change them.
        return [layout.nest(parts) for parts in zip(*actions, strict=True)]


def training_sampler(
    choices: Choices, steps: StepLayout, actor: Actor, scaling: tuple[bool, bool], **buffer: Any
) -> ModelSampler:
    """One that keeps its steps. `scaling` says whether actions are normalized, and if clipped."""
    critic = CriticInputs(steps.critic) if steps.critic else None
    return ModelSampler(
        choices, actor, *scaling, StepBuffer(steps, **buffer), history_for(steps), critic
    )


def _merge(parts: Sequence[Waiting]) -> Waiting:
    if len(parts) == 1:
        return parts[0]
    raws = [part.raw for part in parts if part.raw is not None]
    merged = Waiting(
        np.concatenate([part.agent_episodes for part in parts]),
        np.concatenate([part.slots for part in parts]),
        RaggedBatch.concatenate([part.observations for part in parts]),
        list(chain.from_iterable(raws)) if len(raws) == len(parts) else None,
        np.concatenate([part.fresh for part in parts]),
        np.concatenate([part.rewards for part in parts]),
    )
    return merged.take(np.argsort(merged.slots))
