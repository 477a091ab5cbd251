from collections import defaultdict

import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.policy.policy import PolicySpec

from rllib_ext import HeuristicPolicy, ObservationError, configure, export
from rllib_ext.envs import rpg_heuristic, team_of
from rllib_ext.errors import ActionError, SettingError
from rllib_ext.models import EntityRLModule, TorchEntityModel
from tests.rllib.test_training import LSTM
from tests.support import STACKS, config_for, mean_return, slow, train_until_changed, weights_of


class Timetable(MultiAgentEnv):
    """Each agent observes (time, its number) at its times, and each living one earns every step.

    `a` is always there, `b` acts every third step, `c` joins late and dies, `ghost` never comes.
    With `config["returns"]`, `c` comes back.
    """

    def __init__(self, config):
        self.possible_agents = self.agents = ["a", "b", "c", "ghost"]
        self.observation_spaces = dict.fromkeys(self.agents, Box(0, 10, (2,)))
        self.action_spaces = {
            "a": Discrete(2),
            "b": Box(0, 4, (1,)),
            "c": Discrete(2),
            "ghost": Discrete(2),
        }
        super().__init__()
        self.config = config
        self.agent_episodes = {
            "a": [range(10)],
            "b": [range(10)],
            "c": [range(2, 5)] + [range(7, 10)] * config.get("returns", 0),
        }

    def reset(self, *, seed=None, options=None):
        self.time = 0
        self.asked = {"a", "b"}
        return {agent: self.observe(agent) for agent in "ab"}, {}

    def observe(self, agent):
        broken = self.config.get("broken") == agent and self.time == 3
        return np.array([np.nan if broken else self.time, "abc".index(agent)], np.float32)

    def step(self, actions):
        assert actions.keys() == self.asked and all(
            self.action_spaces[a].contains(actions[a]) for a in actions
        )
        self.time += 1
        present = [
            agent
            for agent, agent_episodes in self.agent_episodes.items()
            if any(self.time in agent_episode for agent_episode in agent_episodes)
        ]
        acted = [
            agent
            for agent in present
            if any(self.time - 1 in agent_episode for agent_episode in self.agent_episodes[agent])
        ]
        observations = {a: self.observe(a) for a in present if a != "b" or self.time % 3 == 0}
        rewards = {agent: self.time + float(np.sum(actions.get(agent, 0))) for agent in acted}
        terminateds = (
            {"c": self.time == 4, "__all__": self.time == 9}
            if "c" in present
            else {"__all__": self.time == 9}
        )
        self.asked = {agent for agent in observations if not terminateds.get(agent)}
        return observations, rewards, terminateds, {"__all__": False}, {}


def by_kind(agent_id, *args, **kwargs):
    return "slow" if agent_id == "b" else "quick"


def timetable(stack, algorithm="PPO", env_config=None, **settings):
    config = config_for(
        stack, Timetable, algorithm, env_config, disable_env_checking=True, **settings
    )
    return config.multi_agent(policies={"quick", "slow"}, policy_mapping_fn=by_kind)


def test_modelv2_batches_equal_the_stock_samplers(build):
    config = timetable(
        "modelv2", explore=False, rollout_fragment_length=8, num_envs_per_env_runner=2, lambda_=0.7
    )
    ours, stock = (
        build(configure(config)),
        build(config.training(model={"custom_model": TorchEntityModel})),
    )
    stock.set_weights(ours.get_weights())
    seen = set()

    def in_order(batch):
        # After a cut, the stock sampler hands over a dead agent's steps a second time.
        keys = list(zip(batch["t"], batch["agent_index"], batch["eps_id"], strict=True))
        new = [index for index, key in enumerate(keys) if key not in seen]
        seen.update(keys)
        return sorted(new, key=lambda index: keys[index][:2])

    for _ in range(4):
        mine, theirs = (algo.env_runner.sample() for algo in (ours, stock))
        assert mine.env_steps() == theirs.env_steps()
        for policy in ("quick", "slow"):
            env_actions = [in_order(batch[policy]) for batch in (mine, theirs)]
            assert len(env_actions[0]) == len(mine[policy])
            for name in (
                "t",
                "agent_index",
                "actions",
                "rewards",
                "terminateds",
                "truncateds",
                "advantages",
            ):
                a, b = (
                    batch[policy][name][order]
                    for batch, order in zip((mine, theirs), env_actions, strict=True)
                )
                np.testing.assert_allclose(a, b, atol=1e-4, err_msg=name)
        mine, theirs = (algo.env_runner.get_metrics() for algo in (ours, stock))
        for a, b in zip(mine, theirs, strict=True):
            assert a.episode_length == b.episode_length and a.agent_rewards == pytest.approx(
                b.agent_rewards
            )


def steps_by_agent(episodes):
    steps = defaultdict(list)
    for episode in episodes:
        for agent, own in episode.agent_episodes.items():
            for index in range(len(own)):
                is_last = own.is_terminated and index == len(own) - 1
                steps[agent, own.module_id].append(
                    [np.sum(own.get_actions(index)), own.get_rewards(index), is_last]
                )
    return steps


def test_rlmodule_episodes_equal_the_stock_samplers(build):
    config = timetable("rlmodule", explore=False)
    ours, stock = (
        build(configure(config)),
        build(config.rl_module(rl_module_spec=RLModuleSpec(EntityRLModule))),
    )
    stock.env_runner.module.set_state(ours.learner_group.get_weights())
    cut = [episode for _ in range(9) for episode in ours.env_runner.sample(num_timesteps=2)]
    shared_out = [
        part
        for episode in ours.env_runner.sample(num_timesteps=18)
        for part in (episode[:4], episode[4:])
    ]
    expected = steps_by_agent(stock.env_runner.sample(num_episodes=2))
    for episodes in (cut, shared_out):
        assert sum(episode.env_steps() for episode in episodes) == 18
        steps = steps_by_agent(episodes)
        assert steps.keys() == expected.keys()
        for key in expected:
            np.testing.assert_allclose(steps[key], expected[key], atol=1e-4)
    mine, theirs = (algo.env_runner.get_metrics() for algo in (ours, stock))
    for group in ("agent_episode_returns_mean", "module_episode_returns_mean"):
        for name, stats in theirs[group].items():
            assert mine[group][name].peek() == pytest.approx(stats.peek())


class Watches(RLlibCallback):
    def on_episode_step(self, **kwargs):
        pass


@pytest.mark.parametrize("callbacks", [RLlibCallback, Watches])
@pytest.mark.parametrize("stack", STACKS)
def test_an_agent_that_returns_starts_afresh(build, stack, callbacks):
    config = timetable(
        stack, env_config={"returns": 1}, model=LSTM, count_steps_by="agent_steps", explore=False
    )
    algo = build(configure(config.callbacks(callbacks)))
    if stack == "modelv2":
        batch = algo.env_runner.sample()["quick"]
        starts = batch["t"][np.cumsum(batch["seq_lens"]) - batch["seq_lens"]]
        assert (
            7 in starts
            and not batch["state_in_0"][starts == 7].any()
            and batch["state_in_0"][starts == 4].all()
        )
    else:
        agent_episodes = algo.env_runner.sample(num_episodes=1)[0].agent_episodes
        assert [
            (len(agent_episodes[key]), agent_episodes[key].t_started) for key in ("c", "c#2")
        ] == [(2, 0), (2, 0)]
    assert np.isfinite(mean_return(train_until_changed(algo, "quick")))


class Clock:
    """Acts on how often it has been asked, which must start again with each episode."""

    def __init__(self):
        self.asked = 0

    def __call__(self, observation):
        assert observation.tolist() == [3 * self.asked, 1]
        self.asked += 1
        return np.array([self.asked], np.float32)


CLOCKS_RETURN = 45 + 1 + 2 + 3


def return_of(result, policy):
    metrics = result["env_runners"]
    return (metrics.get("module_episode_returns_mean") or metrics["policy_reward_mean"])[policy]


@pytest.mark.parametrize(
    ("stack", "algorithm", "workers"),
    [
        ("modelv2", "PPO", 0),
        slow("modelv2", "PPO", 1),
        ("tf2", "PPO", 0),
        ("modelv2", "APPO", 0),
        ("rlmodule", "PPO", 1),
        ("rlmodule", "IMPALA", 0),
        ("rlmodule", "DQN", 0),
    ],
)
def test_a_heuristic_plays_beside_a_learner_and_survives_a_checkpoint(
    build, tmp_path, stack, algorithm, workers
):
    config = timetable(stack, algorithm, num_env_runners=workers, num_envs_per_env_runner=2)
    algo = build(configure(config, heuristics={"slow": Clock}))
    train_until_changed(algo, "quick")
    (sample,) = algo.env_runner_group.foreach_env_runner(
        lambda runner: runner.sample(), local_env_runner=not workers
    )
    shipped = (
        {own.module_id for e in sample for own in e.agent_episodes.values()}
        if stack == "rlmodule"
        else set(sample.policy_batches)
    )
    assert shipped == {"quick"}
    algo.save(str(tmp_path / "saved"))
    restored = build(tmp_path / "saved")
    results = [restored.train() for _ in range(2)]
    assert return_of(results[-1], "slow") == CLOCKS_RETURN


def test_a_heuristic_works_in_a_plain_policy_spec(build, tmp_path):
    config = timetable("modelv2", num_envs_per_env_runner=2)
    config.multi_agent(
        policies={"quick": PolicySpec(), "slow": HeuristicPolicy(Clock).policy_spec()}
    )
    algo = build(config)
    assert set(algo.env_runner.sample().policy_batches) == {"quick"}
    assert return_of(algo.train(), "slow") == CLOCKS_RETURN
    algo.save(str(tmp_path / "saved"))
    assert return_of(build(tmp_path / "saved").train(), "slow") == CLOCKS_RETURN


def test_a_batched_heuristic_gets_all_waiting_agents(build):
    sizes = []
    policy = HeuristicPolicy(
        lambda seen: sizes.append(len(seen)) or np.ones((len(seen), 1)), batched=True
    )
    build(
        configure(timetable("modelv2", num_envs_per_env_runner=4), heuristics={"slow": policy})
    ).train()
    assert set(sizes) == {4}


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    ("heuristic", "env_config", "error", "message"),
    [
        (
            lambda _: [7.0],
            {},
            ActionError,
            r"'slow' gave a bad action for agent 'b'.*action\[0\]: 7.0 is not in Box",
        ),
        (lambda _: 1 / 0, {}, ActionError, "'slow' raised ZeroDivisionError.* for agent 'b'"),
        (
            lambda _: [1.0],
            {"broken": "b"},
            ObservationError,
            r"obs\[0\]: nan.*agent 'b' of environment 0",
        ),
    ],
)
def test_faults_name_the_policy_and_the_agent(build, stack, heuristic, env_config, error, message):
    with pytest.raises(error, match=message):
        build(
            configure(timetable(stack, env_config=env_config), heuristics={"slow": heuristic})
        ).train()


def test_an_unknown_policy_is_named(build):
    config = config_for("rlmodule", "TeamRPG-v0").multi_agent(
        policies={"blue", "redd"}, policy_mapping_fn=team_of
    )
    with pytest.raises(SettingError, match=r"gave 'red' for the agent 'red_0'.*'redd'"):
        build(configure(config)).train()


@pytest.mark.parametrize("stack", STACKS)
def test_an_exported_policy_is_a_frozen_opponent(build, tmp_path, stack):
    config = config_for(stack, "TeamRPG-v0", model=LSTM).multi_agent(
        policies={"blue"}, policy_mapping_fn=team_of
    )
    path = export(
        build(configure(config, heuristics={"red": rpg_heuristic})), tmp_path / "blue.onnx"
    )
    algo = build(configure(config, heuristics={"red": path}))
    path.unlink()
    train_until_changed(algo, "blue")
    algo.save(str(tmp_path / "saved"))
    np.testing.assert_array_equal(
        weights_of(build(tmp_path / "saved"), "blue"), weights_of(algo, "blue")
    )


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize(
    ("env", "env_config"),
    [
        ("pettingzoo.classic.tictactoe_v3:env", {}),
        ("pettingzoo.classic.rps_v2:parallel_env", {}),
        (
            "pettingzoo.butterfly.knights_archers_zombies_v11:parallel_env",
            {"obs_method": "vector-sequence", "max_cycles": 20},
        ),
    ],
)
def test_pettingzoo_needs_no_glue(build, stack, env, env_config):
    config = config_for(stack, env, env_config=env_config).multi_agent(
        policies={"all"}, policy_mapping_fn=lambda *_, **__: "all"
    )
    metrics = train_until_changed(build(configure(config)), "all")["env_runners"]
    assert metrics["episode_len_mean"] > 1
    if "classic" in env:  # Both games sum to zero, unless a move is illegal.
        assert metrics["episode_return_min"] == metrics["episode_return_max"] == 0
