"""Critics that see more than their policies, and a team's rewards."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Sequence
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ext import Layout, ModelRunner, compute_actions, configure, evaluate, export
from rllib_ext.envs.tasks import Gusts
from rllib_ext.errors import InputError
from rllib_ext.ragged import RaggedBatch
from rllib_ext.ragged.critic_layout import CriticLayout
from rllib_ext.ragged.paths import SHARED
from tests.models import own
from tests.rllib.test_structured import learner_stats
from tests.rllib.test_training import LSTM
from tests.spaces import member, random_space
from tests.support import STACKS, Scripted, config_for, train_until_changed

NUMBER = Box(0, 99, ())


class Crew(MultiAgentEnv):
    """For 6 steps, agent n earns n + 1. Agent 0 dies in the second, and each sees the time."""

    def __init__(self, config=None):
        self.possible_agents = self.agents = [0, 1, 2]
        self.in_info = (config or {}).get("in_info")
        seen = Dict(me=NUMBER, time=NUMBER, hand=Sequence(Dict(back=Discrete(2), face=Discrete(5))))
        self.observation_spaces = dict.fromkeys(self.agents, seen)
        self.action_spaces = dict.fromkeys(self.agents, Discrete(3))
        self.state_space = Dict(time=NUMBER, crew=Sequence(NUMBER))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.agents = 0, [0, 1, 2]
        return self.observe()

    def state(self):
        return {"time": self.time, "crew": self.agents}

    def observe(self):
        hand = self.observation_spaces[0]["hand"]
        seen = {
            n: {"me": n, "time": self.time, "hand": member(hand, self.np_random)}
            for n in self.agents
        }
        state = self.state() | {"time": self.time + 50}
        return seen, {n: {"state": state} for n in self.agents if self.in_info}

    def step(self, actions):
        self.time += 1
        seen, infos = self.observe()
        rewards, ended = {n: n + 1.0 for n in self.agents}, {0: self.time == 2}
        self.agents = [1, 2] if self.time >= 2 else self.agents
        return seen, rewards, {**ended, "__all__": self.time == 6}, {"__all__": False}, infos


def crew(stack, algorithm="PPO", **settings):
    config = config_for(stack, Crew, algorithm, gamma=0.5, **settings)
    return config.multi_agent(policies={"crew"}, policy_mapping_fn=lambda *_, **__: "crew")


def sampled(algo):
    """The observations and rewards of one sample's steps."""
    sample = algo.env_runner.sample()
    if algo.config.enable_rl_module_and_learner:
        learner = algo.learner_group._learner
        batch = learner._make_batch_if_necessary(TrainingData(episodes=sample))["crew"]
        steps = algo.get_module("crew").network.steps
    else:
        batch, steps = sample["crew"], algo.get_policy("crew").model.network.steps
    return steps.from_rows(batch["obs"]), np.asarray(batch["rewards"])


@pytest.mark.parametrize("seed", range(15))
def test_shared_items_stay_with_their_observations(seed):
    rng = np.random.default_rng(seed)
    plain, state = Layout(NUMBER), Layout(space := random_space(rng))
    columns, parts, states = CriticLayout(plain, plain, state, False).columns, [], []
    for _ in range(2):
        packed, owners = state.pack([member(space, rng) for _ in range(3)]), rng.permutation(6) % 3
        parts.append(plain.pack([0] * 6).extended(columns, [owners, *packed.arrays]))
        states.append(packed.take(owners))
    chosen = rng.integers(12, size=7)
    rows = np.concatenate([part.to_rows() for part in parts])[chosen]
    expected = RaggedBatch.concatenate(states).take(chosen)
    joined = RaggedBatch.concatenate(parts).take(chosen)
    for batch in (joined, RaggedBatch.from_rows(joined.columns, rows)):
        count, (owners, *arrays) = batch.items(SHARED), batch.arrays[1:]
        assert count == len(set(owners)) <= 6
        np.testing.assert_equal(
            RaggedBatch(state.columns, arrays, count).take(owners).arrays, expected.arrays
        )


@pytest.mark.parametrize(("stack", "in_info"), [("modelv2", True), ("rlmodule", False)])
def test_each_step_has_its_own_state_once(build, stack, in_info):
    config = crew(stack, env_config={"in_info": in_info}, train_batch_size=60)
    algo = build(configure(config, critic="state"))
    batch, _ = sampled(algo)
    assert batch.items(SHARED) == 60 and len(batch) == 140
    times = batch["obs.@shared[].time"][batch["obs.@shared"]]
    np.testing.assert_array_equal(times, batch["obs.time"] + 50 * in_info)
    assert not in_info or not any(algo.env_runner.sample()["crew"]["infos"])


@pytest.mark.parametrize("stack", STACKS)
def test_a_team_is_those_alive_and_the_dead_are_credited_with_its_later_rewards(build, stack):
    config = crew(stack, train_batch_size=60)
    if stack == "rlmodule":
        config.callbacks(on_episode_end=lambda **_: None)
    algo = build(configure(config, critic="team", team_reward=0.5))
    batch, rewards = sampled(algo)
    me, time, teams = batch["obs.me"], batch["obs.time"], batch["obs.@shared"]
    sizes = batch["obs.@shared[]"]
    assert set(sizes[teams[time < 2]]) == {3} and set(sizes[teams[time > 2]]) == {2}
    np.testing.assert_array_equal(batch["obs.@shared[][].time"][sizes.cumsum() - 1][teams], time)
    later = 2.5 * (0.5 + 0.25 + 0.125 + 0.0625)
    shares = (me + 1 + np.where(time < 2, 2, 2.5)) / 2
    np.testing.assert_allclose(rewards, shares + later * ((me == 0) & (time == 1)))
    assert algo.train()["env_runners"]["episode_return_mean"] == 2 + 6 * 5


@pytest.mark.parametrize(
    ("stack", "algorithm", "model", "critic"),
    [
        ("rlmodule", "PPO", LSTM, "team"),
        ("rlmodule", "APPO", {}, "state"),
        ("rlmodule", "IMPALA", LSTM, "state"),
        ("modelv2", "PPO", {}, "team"),
        ("modelv2", "APPO", LSTM, "state"),
        ("tf2", "PPO", {}, "state"),
    ],
)
def test_what_the_critic_sees_is_learned_from_and_cannot_change_an_action(
    build, tmp_path, stack, algorithm, model, critic
):
    options = {"critic": critic, "critic_only": ["hand.face", "time"], "agent_id": bool(model)}
    algo = build(configure(crew(stack, algorithm, model=model), **options))
    train_until_changed(algo, "crew")
    seen = [Crew().reset(seed=seed)[0][1] for seed in range(8)]
    hidden = [{"me": 1, "hand": [{"back": card["back"]} for card in own["hand"]]} for own in seen]
    other = [
        own | {"time": 77, "hand": [card | {"face": 4} for card in own["hand"]]} for own in seen
    ]
    file, logits = export(algo, tmp_path / "policy.onnx"), []
    for observations in (seen, hidden, other):
        logits.append([])
        runner = ModelRunner(file)
        choose = runner.applier["logits"]
        runner.applier["logits"] = lambda own, batch, choose=choose: (
            logits[-1].append(own) or choose(own, batch)
        )
        for observation in observations:
            runner.act({1: observation})
    np.testing.assert_array_equal(logits[:2], logits[1:])
    if not model:
        assert compute_actions(algo, hidden) == compute_actions(algo, seen)
    assert evaluate(algo.save(str(tmp_path / "saved")), episodes=2)["episode_return_mean"] == 32


@pytest.mark.parametrize("stack", STACKS)
def test_a_state_explains_what_the_observations_cannot(build, stack):
    def explained(**options):
        settings = {"gamma": 0, "lr": 3e-3, "train_batch_size": 512, "minibatch_size": 64}
        algo = build(
            configure(config_for(stack, Gusts, num_envs_per_env_runner=16, **settings), **options)
        )
        return [learner_stats(algo.train()) for _ in range(4)][-1]["vf_explained_var"]

    assert explained(critic="state") > 0.8 and explained() < 0.2


def test_a_field_for_the_critic_moves_its_value(build):
    learner = build(configure(crew("rlmodule"), critic_only=["hand.face"])).learner_group._learner
    module = learner.module["crew"]
    layout = module.network.steps.critic
    seen = [{"me": 1, "time": 0, "hand": [{"back": 0, "face": face}]} for face in (0, 3)]
    batch, hidden = layout.split(layout.whole.pack(seen))
    batch = {"obs": batch.extended(layout.columns, hidden)}
    outputs = module.forward_train(batch)
    values = module.compute_values(batch, outputs["embeddings"])
    assert values[0] != values[1] and torch.allclose(*outputs["action_dist_inputs"], atol=1e-7)
    assert torch.allclose(values, module.compute_values(batch))


def test_agents_that_see_the_same_act_by_their_ids(build, tmp_path):
    class Roles(Crew):
        def observe(self):
            return {n: {"me": 0, "time": 0, "hand": []} for n in self.possible_agents}, {}

        def step(self, actions):
            rewards = {n: float(n == own) for n, own in actions.items()}
            return self.observe()[0], rewards, {"__all__": True}, {"__all__": False}, {}

    algo = build(configure(crew("rlmodule", lr=1e-2).environment(Roles), agent_id=True))
    assert any(algo.train()["env_runners"]["episode_return_mean"] > 2.7 for _ in range(20))
    runner = ModelRunner(export(algo, tmp_path / "policy.onnx"), deterministic=True)
    assert runner.act(Roles().reset()[0]) == {0: 0, 1: 1, 2: 2}
    with pytest.raises(InputError, match="knows no 'ann'"):
        runner.act({"ann": Roles().reset()[0][0]})


def test_each_policy_makes_its_epochs_over_its_own_rows(build):
    config = config_for("rlmodule", Crew, train_batch_size=60, minibatch_size=100, num_epochs=3)
    config.multi_agent(
        policies={"few", "many"}, policy_mapping_fn=lambda n, *_, **__: "many" if n else "few"
    )
    learners = build(configure(config)).train()["learners"]
    assert learners["few"]["num_module_steps_trained"] == 3 * 20
    assert learners["many"]["num_module_steps_trained"] == 400  # 360, in whole minibatches.


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (config_for("rlmodule", Scripted), {"critic": "state"}, "method state"),
        (config_for("modelv2", Scripted), {"critic": "team"}, "several agents"),
        (config_for("rlmodule", Gusts, "DQN"), {"critic": "state"}, "DQN cannot honour"),
        (crew("rlmodule"), {"critic_only": ["hand.fase"]}, "'critic_only'.*hand.face"),
        (crew("modelv2", model={"custom_model": own.Encoding}), {"critic": "team"}, "entity model"),
    ],
)
def test_what_cannot_be_honoured_is_named(build, config, options, message):
    with pytest.raises(InputError, match=message):
        build(configure(config, **options))
