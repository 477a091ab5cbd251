"""Fixed tasks whose observations and rewards are not scaled for learning."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence

import rllib_ext

GIB = 2.0**30


def number(high: float = np.inf, low: float = 0.0) -> Box:
    return Box(low, high, (), np.float64)


class Scheduler(gym.Env):
    """Assign 40 jobs to 3 to 6 machines, in natural units: seconds, bytes and Unix time.

    A job that does not fit a machine's memory runs three times slower. The reward is minus the
    seconds that jobs spend in the system, and half again for each second past a deadline.
    `bounds` declares true but loose limits. Random play returns -45,900, `shortest_first` -26,300.
    """

    def __init__(self, bounds: bool = False):
        seconds = size = time = speed = number()
        if bounds:
            seconds, size, speed = number(86400), number(1024 * GIB), number(4)
            time = number(2e9, 1.6e9)
        self.observation_space = Dict(
            now=time,
            jobs=Sequence(Dict(seconds=seconds, bytes=size, submitted=time, deadline=time)),
            machines=Sequence(Dict(speed=speed, memory=size, free_at=time)),
            action_mask=Dict(machine=MultiBinary(8)),
        )
        self.action_space = Dict(
            job=rllib_ext.Select("jobs", 64), machine=rllib_ext.Select("machines", 8)
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        rng = self.np_random
        count = int(rng.integers(3, 7))
        self.speed = rng.uniform(0.5, 2.0, count).tolist()
        self.memory = (rng.choice([8, 16, 64], count) * GIB).tolist()
        self.now = 1.7e9 + rng.uniform(0, 3e7)
        self.free_at = [self.now] * count
        seconds = np.clip(rng.lognormal(5.3, 0.9, 40), 10, 3600)
        gaps = rng.exponential(200 / sum(self.speed), 40)
        gaps[:8] = 0
        submitted = self.now + np.cumsum(gaps)
        deadline = submitted + seconds * rng.uniform(2, 8, 40)
        size = np.exp(rng.uniform(np.log(0.5), np.log(32), 40)) * GIB
        self.future = list(
            zip(*(a.tolist() for a in (seconds, size, submitted, deadline)), strict=True)
        )[::-1]
        self.waiting = []
        self.advance()
        return self.observe(), {}

    def advance(self) -> float:
        """Run to the next decision, and return the seconds that jobs waited meanwhile."""
        waited = 0.0
        while True:
            while self.future and self.future[-1][2] <= self.now:
                self.waiting.append(self.future.pop())
            can_start = self.waiting and min(self.free_at) <= self.now
            if can_start or not (self.waiting or self.future):
                return waited
            events = [t for t in self.free_at if t > self.now] + [j[2] for j in self.future[-1:]]
            waited += (min(events) - self.now) * len(self.waiting)
            self.now = min(events)

    def step(self, action):
        seconds, size, _, deadline = self.waiting.pop(int(action["job"]))
        machine = int(action["machine"])
        assert self.free_at[machine] <= self.now, "a busy machine was chosen"
        runs = seconds / self.speed[machine] * (3 if size > self.memory[machine] else 1)
        self.free_at[machine] = self.now + runs
        cost = runs + 0.5 * max(0.0, self.now + runs - deadline) + self.advance()
        done = not (self.waiting or self.future)
        return self.observe(), -cost, done, False, {"queue": len(self.waiting)}

    def observe(self) -> dict:
        free = np.zeros(8, np.int8)
        free[: len(self.free_at)] = [t <= self.now for t in self.free_at]
        machines = zip(self.speed, self.memory, self.free_at, strict=True)
        return {
            "now": self.now,
            "jobs": [
                dict(zip(("seconds", "bytes", "submitted", "deadline"), j, strict=True))
                for j in self.waiting
            ],
            "machines": [
                dict(zip(("speed", "memory", "free_at"), m, strict=True)) for m in machines
            ],
            "action_mask": {"machine": free},
        }


def shortest_first(observation: dict) -> dict:
    jobs, machines = observation["jobs"], observation["machines"]
    job = min(range(len(jobs)), key=lambda j: jobs[j]["seconds"])

    def slowdown(m: int) -> float:
        return (3 if jobs[job]["bytes"] > machines[m]["memory"] else 1) / machines[m]["speed"]

    free = np.flatnonzero(observation["action_mask"]["machine"])
    return {"job": job, "machine": int(min(free, key=slowdown))}


class Parity(gym.Env):
    """The parity of a list of two unbounded bits and a flag. Chance returns 0.5, the best 1."""

    bit = Box(-np.inf, np.inf, (1,))
    observation_space, action_space = Dict(bits=Sequence(bit, stack=True), negate=bit), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bits = self.np_random.integers(0, 2, (3, 1)).astype(np.float32)
        self.seen = {"bits": self.bits[:2], "negate": self.bits[2]}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(action == self.bits.sum() % 2), True, False, {}
