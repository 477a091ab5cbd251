import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Sequence
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.vector.utils import batch_space, iterate

from rllib_ext import Layout, ObservationError, configure
from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.errors import InputError
from rllib_ext.ragged.columns import pack_stacked
from rllib_ext.rollout.actors import Decision
from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.groups import EnvSettings, Observer
from rllib_ext.rollout.samplers import ModelSampler
from rllib_ext.rollout.single_agent import GymGroup
from rllib_ext.rollout.step_buffer import StepBuffer
from rllib_ext.rollout.vector import VectorGroup, _split_infos
from tests.support import STACKS, Counting, Scripted, config_for, mean_return, train_until_changed

SPACE = Dict(units=Sequence(Box(0, 1, (2,))), level=Discrete(4, start=1), grid=Box(0, 1, (3, 2)))


class ByLevel:
    def decide(self, waiting):
        return Decision([waiting.observations["obs.level"] % 3], {})


def collector_of(group, space=SPACE, **options):
    layout = Layout(space, **options)
    sampler = ModelSampler(
        Choices(layout, ActionLayout(Discrete(3)), ""),
        ByLevel(),
        True,
        False,
        StepBuffer(layout, in_rows=True),
    )
    observer = Observer()
    observer.watches_steps = True  # So that each episode's environment is on record.
    return Collector(group, {"default_policy": sampler}, observer, seed=0)


def out_of_step(index):
    env = Scripted({"observations": SPACE})
    env.episodes = 1 + index
    return env


def episodes_of(collector):
    """By environment, each whole episode's columns, over several cuts."""
    steps = {}
    for _ in range(12):
        rollout = collector.collect_steps(5)
        fragment = rollout.fragments["default_policy"]
        for _, first, last, _, id_, _ in zip(*fragment.trajectories, strict=True):
            for at in range(first, last):
                after = [
                    getattr(fragment, name)[at + 1]
                    for name in ("rewards", "terminated", "truncated")
                ]
                step = (
                    fragment.observations[fragment.places[at : at + 2]].tolist(),
                    fragment.decisions[0][at],
                    *after,
                    fragment.infos[at + 1]["time"],
                )
                steps.setdefault(rollout.records[id_].env_index, []).append(step)
    return {index: own[:19] for index, own in steps.items()}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_every_autoreset_mode_gives_the_steps_of_single_environments(mode):
    options = {"tables": {"grid": {}}}
    vector = SyncVectorEnv(
        [lambda index=index: out_of_step(index) for index in range(3)], autoreset_mode=mode
    )
    expected = episodes_of(
        collector_of(GymGroup(list(map(out_of_step, range(3))), EnvSettings()), **options)
    )
    assert episodes_of(collector_of(VectorGroup(vector, EnvSettings()), **options)) == expected


@pytest.mark.parametrize("ignore", [(), ("b.flags",)])
def test_plain_arrays_are_packed_as_single_observations_are(ignore):
    space = Dict(a=Box(0, 1, (2,)), b=Dict(flags=MultiBinary(3), level=Discrete(4, start=1)))
    layout, stacked = Layout(space, ignore=ignore), batch_space(space, 300).sample()
    expected = layout.pack(list(iterate(batch_space(space, 300), stacked)))
    packed = pack_stacked(layout, stacked, 300)
    stacked["a"][:] = np.nan
    assert packed.to_rows().tolist() == expected.to_rows().tolist()
    assert pack_stacked(layout, stacked, 300) is None
    assert pack_stacked(layout, {"b": stacked["b"]}, 300) is None


def test_infos_are_split_by_copy():
    infos = {
        "score": np.array([1.0, 2.0, 3.0]),
        "_score": np.array([True, False, True]),
        "episode": {"r": np.array([[0, 0], [5, 6], [0, 0]])},
        "_episode": np.array([False, True, False]),
        "names": ["a", ["b"], None],
        "version": 7,
        "final_obs": None,
    }
    np.testing.assert_equal(
        _split_infos(infos, np.array([1, 2])),
        [
            {"episode": {"r": [5, 6]}, "names": ["b"], "version": 7},
            {"score": 3.0, "names": None, "version": 7},
        ],
    )


@pytest.mark.parametrize("rewards", [1.0, [1.0], np.ones((2, 2))])
def test_a_reward_is_needed_for_each_copy(rewards):
    vector = SyncVectorEnv([lambda: out_of_step(0)] * 2)
    step = vector.step
    vector.step = lambda actions: ((result := step(actions))[0], rewards, *result[2:])
    with pytest.raises(InputError, match="for each of its 2 environments, not an array of shape"):
        collector_of(VectorGroup(vector, EnvSettings())).collect_steps(2)


def test_a_bad_observation_names_its_copy():
    makers = [lambda at=at: Counting({"at": at, "fault": "observation"}) for at in (9, 2)]
    collector = collector_of(
        VectorGroup(SyncVectorEnv(makers), EnvSettings()), Counting.observation_space
    )
    collector.samplers["default_policy"].actor.decide = lambda waiting: Decision(
        [np.zeros(2, int)], {}
    )
    with pytest.raises(ObservationError, match=r"obs\[0\]: nan .*environment 1"):
        collector.collect_steps(20)


@pytest.mark.parametrize(
    ("stack", "algorithm"), [*((stack, "PPO") for stack in STACKS), ("modelv2", "APPO")]
)
def test_the_batched_rpg_trains(build, stack, algorithm):
    config = config_for(
        stack,
        "RPG-v0",
        algorithm,
        num_envs_per_env_runner=4,
        gym_env_vectorize_mode="vector_entry_point",
    )
    algo = build(configure(config))
    train_until_changed(algo)
    assert any(np.isfinite(mean_return(algo.train())) for _ in range(9))
