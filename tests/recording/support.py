"""Plays with a `Recorder`, and reads recordings back."""

import json

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Discrete

from rllib_ext import Layout
from rllib_ext.actions import ActionLayout, choices_for
from rllib_ext.actions.choices import mask_in
from rllib_ext.recording.reading import read_steps
from tests.spaces import member


def choices_of(observation_space, action_space=None, tables=None, ignore=(), **rereads):
    layout = Layout(observation_space, tables=tables, ignore=ignore)
    action_space = Discrete(3) if action_space is None else action_space
    actions = ActionLayout(action_space, rereads, mask_in(layout, "action_mask"))
    return choices_for(layout, actions, "action_mask")


def read_all(source, choices, **more):
    (steps,) = read_steps(str(source), choices, size=10**6, **more)
    return steps


def assert_same_batch(found, expected):
    for mine, theirs in zip(found.arrays, expected.arrays, strict=True):
        np.testing.assert_array_equal(mine, theirs, strict=True)


def assert_same_actions(steps, choices, taken):
    """Checking an action settles the parts of it that do not count, such as its padding."""
    parts = choices.actions.stack(taken)
    choices.require_allowed(steps.observations, parts)
    np.testing.assert_equal(steps.actions, parts)


def as_plain_data(batch, actions):
    """For a stored sample, and what is read from it."""
    data = [batch.as_dict(), batch.forbidden, actions]
    return json.loads(json.dumps(data, default=lambda array: array.tolist()))


class Shown(gym.Env):
    """Episodes of 3 random observations. The reward counts all steps."""

    def __init__(self, observation_space, action_space=None, mask=lambda rng: None):
        self.observation_space, self.mask, self.steps = observation_space, mask, 0
        self.action_space = Discrete(3) if action_space is None else action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def observe(self):
        info = {"action_mask": self.mask(self.np_random)}
        return member(self.observation_space, self.np_random), info

    def step(self, action):
        self.time, self.steps = self.time + 1, self.steps + 1
        observation, info = self.observe()
        return observation, self.steps, self.time == 3, False, info


def play(env, choices, episodes, seed=0):
    """At random. Returns the observations, with their masks, and the actions."""
    rng, batches, actions = np.random.default_rng(seed), [], []
    for number in range(episodes):
        (observation, info), flags = env.reset(seed=seed + number), ()
        while not any(flags):
            batches.append(choices.with_info_masks(choices.layout.pack([observation]), [info], str))
            drawn = choices.at_random(batches[-1], True, rng)[0]
            actions += choices.actions.split(choices.actions.to_env(drawn, True, True))
            observation, _, *flags, info = env.step(actions[-1])
    return batches[0].concatenate(batches), actions
