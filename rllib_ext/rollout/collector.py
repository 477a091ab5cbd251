"""The loop."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Protocol

import numpy as np

from rllib_ext.errors import NoProgressError

from .episode_table import FAILED, RUNNING, completed, joined_tallies
from .groups import EnvGroup, Observer
from .info_numbers import InfoNumbers
from .records import AgentEpisode, EnvActions, Episode, PolicyID, Score, StepResults
from .samplers import ModelSampler, PolicySampler
from .step_buffer import Fragment
from .survey import Survey

#: How long an episode may grow while its end is waited for.
MAX_EPISODE_STEPS = 1_000_000
#: In multiples of a rollout, so that one ends even if every episode fails.
_MOST_MADE_UP = 10


@dataclass
class Rollout:
    #: Of the policies that keep a buffer and made steps.
    fragments: dict[PolicyID, Fragment]
    #: A `TALLY` for each: those that ended, failed ones among them, then those that go on.
    episodes: np.ndarray
    #: By id. Empty for environments of one agent that no observer watches.
    records: dict[int, Episode]
    #: By the same ids, and then by rank, the agent episodes that may have steps in it.
    agent_episodes: dict[int, dict[int, AgentEpisode]]

    @property
    def ended(self) -> np.ndarray:
        return self.episodes[: np.count_nonzero(self.episodes["outcome"] != RUNNING)]

    @property
    def env_steps(self) -> int:
        return int((self.episodes["length"] - self.episodes["handed_over"]).sum())


class Tap(Protocol):
    """Sees every policy's observations before its sampler does, and its actions before they act."""

    def observe(self, results: StepResults) -> None: ...

    def decide(self, policy_id: PolicyID, taken: EnvActions) -> None: ...


class Collector:
    """Steps `envs`, with one decision for each policy and step across all of them."""

    def __init__(
        self,
        envs: EnvGroup,
        samplers: Mapping[PolicyID, PolicySampler],
        observer: Observer | None = None,
        seed: int | None = None,
    ) -> None:
        self.envs, self.samplers, self.observer = envs, samplers, observer or Observer()
        self.episode_table = envs.episode_table
        envs.attach(samplers, self.observer)
        #: Used up by the next reset.
        self.seed = seed
        self.needs_reset = True
        #: Until the environments' first reset is over.
        self.is_starting = True
        self.env_steps = self.agent_steps = 0
        #: Called before each round.
        self.heartbeat: Callable[[], None] | None = None
        self.max_episode_steps = MAX_EPISODE_STEPS
        #: Of the latest episodes of many agents.
        self.scores: deque[dict[PolicyID, Score]] = deque(maxlen=10_000)
        #: The id of the next episode that `collect_episodes` is to give.
        self._awaited = 0
        #: Seconds under "policies" and "environments", which includes packing; and the "rounds" of
        #: both.
        self.totals: dict[str, float] = defaultdict(float)
        #: Kept only where they are asked for.
        self.surveys: dict[PolicyID, Survey] = {}
        self.info_numbers: InfoNumbers | None = None
        self.tap: Tap | None = None

    def start_surveys(self) -> None:
        """Of each policy that has none yet, unless it is a heuristic."""
        for policy_id, sampler in self.samplers.items():
            if isinstance(sampler, ModelSampler) and policy_id not in self.surveys:
                self.surveys[policy_id] = Survey(sampler.choices)

    def collect_steps(self, steps: int, by_agent: bool = False) -> Rollout:
        """At least `steps` more, cutting episodes where they are."""
        self._start()
        goal, errors, dropped = self._count(by_agent) + steps, self.envs.errors.count, 0
        while self._count(by_agent) < goal + dropped:
            self._advance()
            if errors != (errors := self.envs.errors.count):  # Make up for what failures drop.
                ended = joined_tallies(self.episode_table.ended)
                failed = ended[ended["outcome"] == FAILED]
                dropped = min(
                    int((failed["length"] - failed["handed_over"]).sum()), _MOST_MADE_UP * steps
                )
        episodes = joined_tallies(
            [self.episode_table.take_ended(), self.episode_table.take_running()]
        )
        return self._hand_over(episodes, whole_only=False)

    def collect_whole(self, wanted: int, unit: str = "env_steps") -> Rollout:
        """Whole episodes, as they end. The others go on in the next call.

        They hold at least `wanted` of the `unit`: "env_steps", "agent_steps" or "episodes".
        """
        self._start()
        endings, taken = self._endings(), 0
        while wanted > 0:
            tally, taken = next(endings), taken + 1
            if tally["outcome"] == FAILED:
                continue
            if unit == "agent_steps":
                wanted -= self.episode_table.agent_steps(tally)
            else:
                wanted -= 1 if unit == "episodes" else tally["length"]
        return self._hand_over(self.episode_table.take_ended(taken), whole_only=True)

    def collect_episodes(self, wanted: int, go_on: bool = False) -> Rollout:
        """The first `wanted` episodes to begin. The first to end would favour short ones.

        They are counted from a reset, or with `go_on`, from the last that this gave.
        """
        self.needs_reset |= not go_on
        self._start()
        endings, outcomes = self._endings(), dict[int, int]()
        while wanted > 0:
            while self._awaited not in outcomes:
                tally = next(endings)
                outcomes[int(tally["id"])] = int(tally["outcome"])
            wanted -= outcomes.pop(self._awaited) != FAILED
            self._awaited += 1
        self.needs_reset = not go_on
        ended = self.episode_table.take_ended()
        ended = ended[ended["id"].argsort()]
        is_due = ended["id"] < self._awaited
        self.episode_table.ended.append(ended[~is_due])
        return self._hand_over(ended[is_due], whole_only=True)

    def _endings(self) -> Iterator[np.void]:
        """Episodes in the order in which they end. Makes as many steps as that takes."""
        rounds = count(1)
        for index in count():
            while len(self.episode_table.ended) <= index:
                self._advance()
                if next(rounds) % 64 == 0 and self.longest_running > self.max_episode_steps:
                    self.needs_reset = True
                    raise NoProgressError(
                        f"An episode has not ended within {self.max_episode_steps:,} steps, and "
                        "only whole ones count here. Give the environment a time limit."
                    )
            yield from self.episode_table.ended[index]

    @property
    def longest_running(self) -> int:
        return int(self.episode_table.current["length"].max())

    def _count(self, by_agent: bool) -> int:
        return self.agent_steps if by_agent else self.env_steps

    def _start(self) -> None:
        if self.needs_reset:
            self.episode_table.clear()
            self._awaited = self.episode_table.next_id
            for sampler in self.samplers.values():
                sampler.clear()
            self._deliver(self.envs.reset(self.seed))
            self.seed, self.needs_reset, self.is_starting = None, False, False

    def _advance(self) -> None:
        # After an error, nothing half-written may reach a later rollout.
        self.needs_reset = True
        if self.heartbeat:
            self.heartbeat()
        started = time.perf_counter()
        env_actions = {}
        for policy_id, sampler in self.samplers.items():
            if own := sampler.decide(self.observer.watches_steps):
                env_actions[policy_id] = own
                self.agent_steps += len(own.waiting.slots)
                if self.tap:
                    self.tap.decide(policy_id, own)
        decided = time.perf_counter()
        results, steps = self.envs.step(env_actions)
        self._deliver(results)
        self.env_steps += steps
        self.totals["rounds"] += 1
        self.totals["policies"] += decided - started
        self.totals["environments"] += time.perf_counter() - decided
        self.needs_reset = False

    def _deliver(self, all_results: list[StepResults]) -> None:
        for results in all_results:
            if self.tap:
                self.tap.observe(results)
            self.samplers[results.policy_id].set_critic_aside(results)
            if survey := self.surveys.get(results.policy_id):
                survey.note(results)
            if self.info_numbers:
                self.info_numbers.note(results)
            self.samplers[results.policy_id].receive(results)
        if any(sampler.has_idle for sampler in self.samplers.values()):
            self._require_choices()

    def _require_choices(self) -> None:
        """In each environment, some agent that is asked must have a choice."""
        waiting = [
            (sampler, *pair) for sampler in self.samplers.values() for pair in sampler.waiting()
        ]
        can_move = {agent_episode.env_index for _, agent_episode, is_idle in waiting if not is_idle}
        for sampler, agent_episode, _ in waiting:
            if agent_episode.env_index not in can_move:
                raise sampler.choices.no_choice(str(agent_episode))

    def _hand_over(self, episodes: np.ndarray, whole_only: bool) -> Rollout:
        self.envs.update_records()
        records, has_failed = (
            self.episode_table.take_records(episodes),
            episodes["outcome"] == FAILED,
        )
        only = episodes["id"][~has_failed] if whole_only else None
        episodes["handed_over"][has_failed] = episodes["length"][has_failed]
        agent_episodes = {id_: episode.agent_episodes for id_, episode in records.items()}
        if records:
            for id_ in episodes["id"][has_failed].tolist():
                agent_episodes[id_] = {}
            for id_ in episodes["id"][episodes["outcome"] == RUNNING].tolist():
                records[id_].agent_episodes = {
                    r: agent_episode
                    for r, agent_episode in agent_episodes[id_].items()
                    if not agent_episode.over
                }
            ended = [records[id_] for id_ in completed(episodes)["id"].tolist()]
            self.scores += [episode.scores() for episode in ended if None not in episode.agents]
        fragments = {}
        for policy_id, sampler in self.samplers.items():
            buffer = sampler.buffer if isinstance(sampler, ModelSampler) else None
            if buffer and (fragment := buffer.cut(episodes["id"][has_failed], only)):
                fragments[policy_id] = fragment
        return Rollout(fragments, episodes, records, agent_episodes)
