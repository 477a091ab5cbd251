"""Generated environments and settings, on both samplers. docs/from-rllib.md lists what differs."""

from collections import defaultdict
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ext import configure
from rllib_ext.errors import NoProgressError
from rllib_ext.models import EntityRLModule, TorchEntityModel
from tests.rllib.test_training import LSTM
from tests.support import STACKS, Counting, config_for, mean_return, slow, train_until_changed

SEEN = Box(0, 1000, (4,))
#: Of each copy of an environment, the episodes that are compared.
EPISODES = 3


class Plot:
    """What happens in each episode follows from the seed, the copy and the episode's number."""

    def __init__(self, config):
        self.seed, self.copy, self.episode, self.time = config["seed"], 0, 0, 0

    def begin(self):
        self.episode, self.time = (
            self.episode + bool(self.time),
            0,
        )  # A reset alone counts for nothing.
        self.rng = np.random.default_rng([self.seed, self.copy, self.episode])
        self.length, self.is_cut = self.rng.integers(2, 9), self.rng.random() < 0.4

    def seen(self, agent):
        return np.float32([self.copy, self.episode, agent, self.time])

    def reward(self, agent, action):
        return float(np.sin(self.episode + agent + self.time) * 3 + np.sum(action))


class Solo(gym.Env):
    observation_space = SEEN

    def __init__(self, config):
        self.plot, self.action_space = Plot(config), config["actions"]

    def reset(self, *, seed=None, options=None):
        self.plot.begin()
        return self.plot.seen(0), {}

    def step(self, action):
        plot = self.plot
        plot.time += 1
        ends = plot.time == plot.length
        return (
            plot.seen(0),
            plot.reward(0, action),
            bool(ends and not plot.is_cut),
            bool(ends and plot.is_cut),
            {},
        )


class Party(MultiAgentEnv):
    """Agent 0 is always there. The others join late, skip turns and die early."""

    def __init__(self, config):
        self.plot, self.agents, self.possible_agents = Plot(config), [0, 1, 2], [0, 1, 2]
        self.observation_spaces = dict.fromkeys(self.agents, SEEN)
        self.action_spaces = dict.fromkeys(self.agents, config["actions"])
        self.says_all = config["says_all"]
        super().__init__()

    def reset(self, *, seed=None, options=None):
        plot = self.plot
        plot.begin()
        self.joins = [0, *plot.rng.integers(plot.length, size=2)]
        self.leaves = [
            plot.length,
            *(plot.rng.integers(at, plot.length) + 1 for at in self.joins[1:]),
        ]
        self.pace = [1, *plot.rng.integers(1, 3, 2)]
        return {a: plot.seen(a) for a in self.agents if not self.joins[a]}, {}

    def step(self, actions):
        plot = self.plot
        plot.time = time = plot.time + 1
        here = [a for a in self.agents if self.joins[a] <= time <= self.leaves[a]]
        asked = [
            a for a in here if (time - self.joins[a]) % self.pace[a] == 0 or time == self.leaves[a]
        ]
        rewards = {a: plot.reward(a, actions.get(a, 0)) for a in here if time > self.joins[a]}
        is_over = bool(time == plot.length)
        done = {a: bool(time == self.leaves[a]) for a in here} | {
            "__all__": is_over and self.says_all
        }
        flags = [done, {"__all__": False}][:: -1 if is_over and plot.is_cut else 1]
        return {a: plot.seen(a) for a in asked}, rewards, *flags, {}


class Doubles(RLlibCallback):
    def on_episode_step(self, *, episode, **_):
        for own in getattr(episode, "agent_episodes", {0: episode}).values():
            if own.is_done and not own.custom_data.get("doubled"):
                own.custom_data["doubled"] = True
                own.set_rewards(new_data=2 * own.get_rewards(-1), at_indices=-1)


def drawn_config(stack, seed):
    rng = np.random.default_rng(seed)
    new, many = stack == "rlmodule", seed % 2
    env_config = {
        "seed": seed,
        "actions": [Discrete(3), Box(-2, 5, (2,))][rng.integers(2)],
        "says_all": bool(not new or rng.integers(2)),
    }
    settings = {
        "explore": False,
        "num_envs_per_env_runner": int(rng.integers(1, 4)),
        "rollout_fragment_length": int(rng.integers(1, 12)),
        "clip_rewards": None if new else [None, True, 1.5][rng.integers(3)],
        "normalize_actions": bool(rng.integers(2)),
        "clip_actions": True,
        "disable_env_checking": True,
        "batch_mode": "truncate_episodes" if new or rng.integers(2) else "complete_episodes",
        "_validate_config": False,
    }
    config = config_for(stack, Party if many else Solo, env_config=env_config, **settings)
    if many:
        trained = [None, ["p0"]][rng.integers(2)]
        config.multi_agent(
            policies={"p0", "p1"},
            policy_mapping_fn=lambda agent, *_, **__: f"p{agent % 2}",
            policies_to_train=trained,
        )
    return config.callbacks(Doubles) if new and rng.integers(2) else config


def steps_of(algo):
    """By policy and observation: the action, the reward and both flags."""
    found, is_new = {}, algo.config.enable_rl_module_and_learner

    def plain(observations):
        observations = np.asarray(observations)
        if observations.dtype != object:
            return observations
        return np.array([np.frombuffer(row[0], np.float32) for row in observations])

    def rows(sample):
        if not is_new:
            for policy, batch in sample.as_multi_agent().policy_batches.items():
                columns = (
                    batch[name] for name in ("actions", "rewards", "terminateds", "truncateds")
                )
                yield from (
                    (policy, *row) for row in zip(plain(batch["obs"]), *columns, strict=True)
                )
            return
        for episode in sample:
            for own in getattr(episode, "agent_episodes", {0: episode}).values():
                for at, seen in enumerate(plain(own.get_observations())[:-1] if len(own) else ()):
                    # Once any agent has died, RLlib takes a time limit for an end too.
                    flags = [own.is_terminated and not own.is_truncated, own.is_truncated]
                    flags = np.array(flags) & (at == len(own) - 1)
                    yield own.module_id, seen, own.get_actions(at), own.get_rewards(at), *flags

    runner, reached = algo.env_runner, defaultdict(int)
    envs = runner.env.unwrapped.envs if is_new else runner.async_env.get_sub_environments()
    for index, env in enumerate(envs):
        env.unwrapped.plot.copy = index
    while len(reached) < algo.config.num_envs_per_env_runner or min(reached.values()) < EPISODES:
        for policy, seen, action, *rest in rows(algo.env_runner.sample()):
            reached[seen[0]] = max(reached[seen[0]], seen[1])
            if seen[1] < EPISODES:
                found[policy, *seen.tolist()] = np.hstack([action, *rest])
    return found


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("stack", STACKS)
def test_both_samplers_give_the_same_steps(build, stack, seed):
    config = drawn_config(stack, seed)
    ours = build(configure(config))
    config.env_config["says_all"] = True  # Or RLlib would end the episode, and not reset.
    if stack == "rlmodule":
        stock = build(config.rl_module(rl_module_spec=RLModuleSpec(EntityRLModule)))
        stock.env_runner.module.set_state(ours.env_runner.module.get_state())
    else:
        stock = build(config.training(model={"custom_model": TorchEntityModel}))
        stock.set_weights(ours.get_weights())
    mine, theirs = steps_of(ours), steps_of(stock)
    assert mine.keys() == theirs.keys()
    for key, expected in theirs.items():
        np.testing.assert_allclose(mine[key], expected, atol=1e-3, err_msg=str(key))
    if stack == "rlmodule":
        mine, theirs = (algo.env_runner.get_metrics() for algo in (ours, stock))
        assert {
            key
            for key in theirs
            if key.startswith(("episode_", "agent_", "module_episode", "num_e"))
        } <= mine.keys()


def party(stack, **settings):
    env_config = {"seed": 1, "actions": Discrete(2), "says_all": True}
    config = config_for(stack, Party, env_config=env_config, **settings)
    return config.multi_agent(
        policies={"p0", "p1"}, policy_mapping_fn=lambda agent, *_, **__: f"p{agent % 2}"
    )


@pytest.mark.parametrize("algorithm", ["PPO", "APPO", "DQN"])
def test_an_untrained_policy_is_sampled_but_not_trained(build, algorithm):
    algo = build(configure(party("rlmodule", algorithm=algorithm, policies_to_train=["p0"])))
    before = algo.learner_group.get_weights()["p1"]
    train_until_changed(algo, "p0")
    np.testing.assert_equal(algo.learner_group.get_weights()["p1"], before)


@pytest.mark.parametrize("swappable", [False, True])
def test_a_small_policy_map_changes_nothing(build, swappable):
    def weights(**settings):
        algo = build(
            configure(
                party("modelv2", model=LSTM, policy_states_are_swappable=swappable, **settings)
            )
        )
        algo.train()
        return algo.env_runner.sample()["p0"]["action_dist_inputs"].shape, len(
            algo.env_runner.policy_map.cache
        )

    assert weights(policy_map_capacity=1) == weights()


class Geometric(Counting):
    """Episodes last 20 steps on average."""

    steps_made = 0

    def step(self, action):
        Geometric.steps_made += 1
        return self.array, 3.0, bool(self.np_random.random() < 0.05), False, {}


def test_whole_episodes_waste_no_steps(build):
    config = config_for(
        "rlmodule", Geometric, batch_mode="complete_episodes", num_envs_per_env_runner=16
    )
    runner, Geometric.steps_made = build(configure(config)).env_runner, 0
    episodes = [episode for _ in range(20) for episode in runner.sample()]
    assert all(episode.is_done and not episode.t_started for episode in episodes)
    assert sum(map(len, episodes)) > 0.9 * Geometric.steps_made


@pytest.mark.parametrize(
    ("stack", "workers"), [("modelv2", 0), slow("modelv2", 1), ("rlmodule", 0)]
)
def test_evaluation_is_not_biased_towards_short_episodes(build, stack, workers):
    config = config_for(stack, Geometric, num_envs_per_env_runner=512)
    config.evaluation(
        evaluation_interval=1, evaluation_duration=100, evaluation_num_env_runners=workers
    )
    metrics = build(configure(config)).evaluate()["env_runners"]
    assert metrics["num_episodes"] == 100 and 15 < metrics["episode_len_mean"] < 26


def test_an_endless_episode_is_named(build):
    class Endless(Counting):
        def step(self, action):
            return self.array, 0.0, False, False, {}

    runner = build(configure(config_for("rlmodule", Endless))).env_runner
    runner.collector.max_episode_steps = 100
    with pytest.raises(NoProgressError, match="not ended within 100 steps"):
        runner.sample(num_episodes=1)


def test_rlmodule_learns_from_clipped_rewards_and_reports_raw_returns(build):
    algo = build(configure(config_for("rlmodule", Geometric, clip_rewards=0.5)))
    episodes, metrics = algo.env_runner.sample(num_episodes=9), algo.env_runner.get_metrics()
    assert set(np.concatenate([episode.get_rewards() for episode in episodes])) == {0.5}
    assert metrics["episode_return_mean"].peek() == pytest.approx(
        3 * metrics["episode_len_mean"].peek()
    )


def test_a_replaced_environment_is_set_up_once_and_its_episode_dropped(build):
    def prepare(*, env, **_):
        env.set_attr(
            "config", [{"set_up": own.get("set_up", 0) + 1} for own in env.get_attr("config")]
        )

    config = config_for(
        "rlmodule", Counting, num_envs_per_env_runner=2, restart_failed_sub_environments=True
    )
    runner = build(configure(config.callbacks(on_environment_created=prepare))).env_runner
    runner.env.envs[0].config |= {"at": 3, "fault": "raise"}
    episodes = runner.sample(num_timesteps=40)
    assert runner.env.unwrapped.call("config") == ({"set_up": 1}, {"set_up": 1})
    assert sum(map(len, episodes)) >= 40 and all(len(own) == 4 for own in episodes if own.is_done)


class Seeds(Counting):
    def reset(self, *, seed=None, options=None):
        self.first_seed = getattr(self, "first_seed", seed)
        return super().reset(seed=seed)


@pytest.mark.slow
def test_seeds_of_modelv2_workers_never_overlap(build):
    config = config_for("modelv2", Seeds, num_env_runners=2, num_envs_per_env_runner=1100)
    seeds = build(configure(config)).env_runner_group.foreach_env(lambda env: env.first_seed)
    assert len({seed for own in seeds for seed in own}) == sum(map(len, seeds)) >= 2200


@dataclass
class Stats:
    hits: list


@pytest.mark.parametrize("stack", STACKS)
def test_nested_values_of_a_reused_info_are_each_steps_own(build, stack):
    class Reuses(Counting):
        def reset(self, **kwargs):
            self.info |= {"deep": {"array": self.array, "stats": (Stats([]),)}}
            return super().reset(**kwargs)

        def step(self, action):
            self.info["deep"]["stats"][0].hits.append(0)
            return super().step(action)

    sample = build(configure(config_for(stack, Reuses))).env_runner.sample()
    infos = sample[0].get_infos() if stack == "rlmodule" else sample["default_policy"]["infos"]
    seen = [(info["deep"]["array"][0], len(info["deep"]["stats"][0].hits)) for info in infos[:4]]
    assert seen == [(time, time) for time in range(4)]


class Spawner(MultiAgentEnv):
    """Every third step, both agents die and two with new ids come."""

    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def __init__(self, config):
        super().__init__()
        self.length, self.count = config["length"], 0

    def spawn(self):
        self.count += 2
        return {f"unit_{self.count + n}": [0.0] for n in range(2)}

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return self.spawn(), {}

    def step(self, actions):
        self.time += 1
        ends, die = self.time == self.length, self.time % 3 == 0
        observations = {agent: [1.0] for agent in actions} | (
            self.spawn() if die and not ends else {}
        )
        done = dict.fromkeys(actions, die) | {"__all__": ends}
        return observations, dict.fromkeys(actions, 1.0), done, {"__all__": False}, {}


@pytest.mark.parametrize("callbacks", [RLlibCallback, Doubles])
@pytest.mark.parametrize("length", [12, None])
def test_ids_from_a_counter_leave_nothing_that_grows(build, length, callbacks):
    config = config_for("rlmodule", Spawner, env_config={"length": length}).callbacks(callbacks)
    algo = build(
        configure(config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_, **__: "p"))
    )
    results = [algo.train() for _ in range(4)]
    steps = [result["env_runners"]["num_agent_steps_sampled_lifetime"] for result in results]
    assert len(steps[1]) == len(steps[3]) < 40 and sum(steps[3].values()) == 2 * 4 * 64
    assert all(
        len(own.agent_episodes) == 2
        for own in algo.env_runner.collector.episode_table.records.values()
    )
    assert length is None or mean_return(results[-1]) == 24
