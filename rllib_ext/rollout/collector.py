"""The loop."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .groups import EnvGroup, Observer
from .lanes import Lane, ModelLane
from .log import Fragment, Log
from .records import Arrivals, Episode, PolicyID


class Span(NamedTuple):
    """The steps of an episode that one rollout holds."""

    episode: Episode
    start: int
    stop: int


@dataclass
class Rollout:
    #: Of the policies that keep a log and made steps.
    fragments: dict[PolicyID, Fragment]
    spans: list[Span]
    #: In the order in which they ended. Failed ones are among them.
    ended: list[Episode]

    @property
    def env_steps(self) -> int:
        return sum(span.stop - span.start for span in self.spans)


class Collector:
    """Steps `envs`, with one decision for each policy and step across all of them."""

    def __init__(
        self,
        envs: EnvGroup,
        lanes: Mapping[PolicyID, Lane],
        observer: Observer | None = None,
        seed: int | None = None,
    ) -> None:
        self.envs, self.lanes, self.observer = envs, lanes, observer or Observer()
        envs.attach(lanes, self.observer)
        #: Used up by the next reset.
        self.seed = seed
        self.needs_reset = True
        self.env_steps = self.agent_steps = 0
        #: Called before each round.
        self.heartbeat: Callable[[], None] | None = None
        #: For the latest episodes of several policies, what an agent of each earned on average.
        self.matches: deque[dict[PolicyID, float]] = deque(maxlen=10_000)
        #: Seconds under "policies" and "environments", which includes packing; and the "rounds" of
        #: both.
        self.totals: dict[str, float] = defaultdict(float)

    def keep_steps(self, lane: ModelLane, keep: bool, lookback: int = 0) -> None:
        """Whether rollouts hold a policy's steps. A change starts new episodes."""
        if keep != (lane.log is not None):
            lane.log = Log(lane.layout, lookback) if keep else None
            self.needs_reset = True

    def collect_steps(self, steps: int, by_agent: bool = False) -> Rollout:
        """At least `steps` more, cutting episodes where they are."""
        self._start()
        goal = self._count(by_agent) + steps
        while self._count(by_agent) < goal:
            self._advance()
        self.envs.update_episodes()
        ended, self.envs.ended = self.envs.ended, []
        ongoing = [episode for episode in self.envs.episodes.values() if not episode.outcome]
        return self._hand_over(ended, ongoing)

    def collect_whole(self, steps: int, by_agent: bool = False) -> Rollout:
        """Whole episodes of at least `steps` in all. The others wait for the next call."""
        self._start()
        taken = 0
        while steps > 0:
            while len(self.envs.ended) <= taken:
                self._advance()
            episode = self.envs.ended[taken]
            taken += 1
            if episode.outcome != "failed":
                steps -= sum(life.steps for life in episode.lives) if by_agent else episode.length
        ended, self.envs.ended = self.envs.ended[:taken], self.envs.ended[taken:]
        return self._hand_over(ended)

    def collect_episodes(self, count: int) -> Rollout:
        """The first `count` episodes to begin after a reset.

        The first to end would favour short ones.
        """
        self.needs_reset = True
        self._start()
        ended: list[Episode] = []
        while count > 0:
            while len(self.envs.begun) <= len(ended) or not self.envs.begun[len(ended)].outcome:
                self._advance()
            ended.append(self.envs.begun[len(ended)])
            count -= ended[-1].outcome != "failed"
        self.needs_reset = True
        return self._hand_over(ended)

    def _count(self, by_agent: bool) -> int:
        return self.agent_steps if by_agent else self.env_steps

    def _start(self) -> None:
        self.envs.begun.clear()
        if self.needs_reset:
            self.envs.ended.clear()
            for lane in self.lanes.values():
                lane.clear()
            self._deliver(self.envs.reset(self.seed))
            self.seed, self.needs_reset = None, False

    def _advance(self) -> None:
        # After an error, nothing half-written may reach a later rollout.
        self.needs_reset = True
        if self.heartbeat:
            self.heartbeat()
        started = time.perf_counter()
        orders = {}
        for policy_id, lane in self.lanes.items():
            if own := lane.decide(self.observer.watches_steps):
                orders[policy_id] = own
                self.agent_steps += len(own.waiting.slots)
        decided = time.perf_counter()
        arrivals, steps = self.envs.step(orders)
        self._deliver(arrivals)
        self.env_steps += steps
        self.totals["rounds"] += 1
        self.totals["policies"] += decided - started
        self.totals["environments"] += time.perf_counter() - decided
        self.needs_reset = False

    def _deliver(self, all_arrivals: list[Arrivals]) -> None:
        for arrivals in all_arrivals:
            self.lanes[arrivals.policy_id].receive(arrivals)

    def _hand_over(self, ended: list[Episode], ongoing: list[Episode] | None = None) -> Rollout:
        whole = [episode for episode in ended if episode.outcome != "failed"]
        if len(self.lanes) > 1:
            self.matches += [episode.mean_returns() for episode in whole]
        fragments = {}
        for policy_id, lane in self.lanes.items():
            log = lane.log if isinstance(lane, ModelLane) else None
            if log and (fragment := log.cut(set(whole) if ongoing is None else None)):
                fragments[policy_id] = fragment
        spans = []
        for episode in whole if ongoing is None else ended + ongoing:
            if episode.length > episode.handed_over:
                spans.append(Span(episode, episode.handed_over, episode.length))
                episode.handed_over = episode.length
        return Rollout(fragments, spans, ended)
