"""The loop."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import count

import numpy as np

from .groups import EnvGroup, Observer
from .lanes import Lane, ModelLane
from .ledger import FAILED, RUNNING, completed, joined_tallies
from .log import Fragment, Log
from .records import Arrivals, Episode, PolicyID


@dataclass
class Rollout:
    #: Of the policies that keep a log and made steps.
    fragments: dict[PolicyID, Fragment]
    #: A `TALLY` for each: those that ended, failed ones among them, then those that go on.
    episodes: np.ndarray
    #: By id. Empty for environments of one agent that no observer watches.
    records: dict[int, Episode]

    @property
    def ended(self) -> np.ndarray:
        return self.episodes[: np.count_nonzero(self.episodes["outcome"] != RUNNING)]

    @property
    def env_steps(self) -> int:
        return int((self.episodes["length"] - self.episodes["handed_over"]).sum())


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
        self.ledger = envs.ledger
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

    def keep_steps(
        self, lane: ModelLane, keep: bool, lookback: int = 0, in_rows: bool = False
    ) -> None:
        """Whether rollouts hold a policy's steps. A change starts new episodes."""
        if keep != (lane.log is not None):
            lane.log = Log(lane.layout, lookback, in_rows) if keep else None
            self.needs_reset = True

    def collect_steps(self, steps: int, by_agent: bool = False) -> Rollout:
        """At least `steps` more, cutting episodes where they are."""
        self._start()
        goal = self._count(by_agent) + steps
        while self._count(by_agent) < goal:
            self._advance()
        episodes = joined_tallies([self.ledger.take_ended(), self.ledger.take_running()])
        return self._hand_over(episodes, whole_only=False)

    def collect_whole(self, steps: int, by_agent: bool = False) -> Rollout:
        """Whole episodes of at least `steps` in all. The others wait for the next call."""
        self._start()
        endings, taken = self._endings(), 0
        while steps > 0:
            tally, taken = next(endings), taken + 1
            if tally["outcome"] != FAILED:
                steps -= self.ledger.agent_steps(tally) if by_agent else tally["length"]
        return self._hand_over(self.ledger.take_ended(taken), whole_only=True)

    def collect_episodes(self, wanted: int) -> Rollout:
        """The first `wanted` episodes to begin after a reset.

        The first to end would favour short ones.
        """
        self.needs_reset, awaited = True, self.ledger.next_id
        self._start()
        endings, outcomes = self._endings(), dict[int, int]()
        while wanted > 0:
            while awaited not in outcomes:
                tally = next(endings)
                outcomes[int(tally["id"])] = int(tally["outcome"])
            wanted -= outcomes.pop(awaited) != FAILED
            awaited += 1
        self.needs_reset = True
        ended = self.ledger.take_ended()
        ended = ended[ended["id"].argsort()]
        return self._hand_over(ended[ended["id"] < awaited], whole_only=True)

    def _endings(self) -> Iterator[np.void]:
        """Episodes in the order in which they end. Makes as many steps as that takes."""
        for index in count():
            while len(self.ledger.ended) <= index:
                self._advance()
            yield from self.ledger.ended[index]

    def _count(self, by_agent: bool) -> int:
        return self.agent_steps if by_agent else self.env_steps

    def _start(self) -> None:
        if self.needs_reset:
            self.ledger.clear()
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

    def _hand_over(self, episodes: np.ndarray, whole_only: bool) -> Rollout:
        records, has_failed = self.ledger.take_records(episodes), episodes["outcome"] == FAILED
        only = None
        if whole_only:
            only = episodes["id"][~has_failed]
            episodes["handed_over"][has_failed] = episodes["length"][has_failed]
        if len(self.lanes) > 1 and records:
            self.matches += [records[i].mean_returns() for i in completed(episodes)["id"].tolist()]
        fragments = {}
        for policy_id, lane in self.lanes.items():
            log = lane.log if isinstance(lane, ModelLane) else None
            if log and (fragment := log.cut(episodes["id"][has_failed], only)):
                fragments[policy_id] = fragment
        return Rollout(fragments, episodes, records)
