"""Suites of several agents, by name and against their own stepping."""

import gymnasium as gym
import jax
import numpy as np
import pytest
import torch
from ray.rllib.env.env_context import EnvContext

from rllib_ext import configure, evaluate
from rllib_ext.envs.jax import agents
from rllib_ext.errors import SettingError
from rllib_ext.rllib.environments import make_env
from tests.support import config_for, mean_return, train_until_changed

FORAGING, WAREHOUSE = "lbforaging:Foraging-5x5-2p-1f-v3", "rware:rware-tiny-2ag-v2"
SPREAD = "jaxmarl:MPE_simple_spread_v3"


def make(name, copies=3, **config):
    return make_env(name, EnvContext(config, 0), copies)


@pytest.mark.parametrize(
    ("name", "stack", "env_config"),
    [
        (FORAGING, "rlmodule", {}),
        ("vmas:balance", "modelv2", {"max_steps": 7}),
        (SPREAD, "rlmodule", {}),
        ("pgx:tic_tac_toe", "rlmodule", {}),
    ],
)
def test_each_trains_by_name(build, name, stack, env_config):
    config = config_for(stack, name, env_config=env_config, num_envs_per_env_runner=2)
    returns = []
    config.multi_agent(policies={"all"}, policy_mapping_fn=lambda *_, **__: "all")
    if "pgx" in name:
        config.callbacks(on_episode_end=lambda episode, **_: returns.append(episode.get_return()))
    algo = build(configure(config, critic="team", team_reward=0.5))
    train_until_changed(algo, "all")
    assert np.isfinite(mean_return(algo.train())) and set(returns) <= {0}


@pytest.mark.parametrize("name", [FORAGING, WAREHOUSE])
def test_a_tuple_has_one_entry_for_each_agent(name):
    ours, theirs = make(name), gym.make(name, disable_env_checker=True)
    np.testing.assert_equal(list(ours.reset(seed=1)[0].values()), list(theirs.reset(seed=1)[0]))
    for actions in np.random.default_rng(0).integers(5, size=(30, 2)).tolist():
        seen, rewards, terminated, *_ = ours.step(dict(zip(ours.agents, actions, strict=True)))
        found = list(seen.values()), list(rewards.values()), terminated["__all__"]
        np.testing.assert_equal(found, theirs.step(actions)[:3])


def test_vmas_steps_as_it_does_by_itself():
    import vmas

    ours, theirs = make("vmas:navigation", max_steps=4), vmas.make_env("navigation", 3, max_steps=4)
    np.testing.assert_allclose(ours.reset(seed=1)[0].observations, theirs.reset(seed=1))
    for actions in np.random.default_rng(0).uniform(-1, 1, (4, 4, 3, 2)).astype(np.float32):
        turn, rewards, terminated, truncated, _ = ours.step(list(actions))
        seen, paid, done, _ = theirs.step(list(torch.from_numpy(actions)))
        np.testing.assert_allclose(turn.observations, seen)
        np.testing.assert_allclose(rewards.T, paid)
        assert (terminated | truncated).tolist() == done.tolist()
    again = ours.reset(options={"reset_mask": np.array([True, False, True])})[0]
    assert (again.observations[0] == turn.observations[0]).all(axis=1).tolist() == [0, 1, 0]


def test_jaxmarl_steps_as_it_does_by_itself():
    import jaxmarl

    ours, theirs = make(SPREAD), jaxmarl.make(SPREAD.partition(":")[2])
    ours.reset(seed=1)
    compiled = agents._step_all._cache_size()
    state = jax.tree.map(lambda own: own[2], ours.states[1])
    for actions in np.random.default_rng(0).integers(5, size=(4, 3, 3)):
        turn, rewards, *_ = ours.step(list(actions))
        given = dict(zip(theirs.agents, actions[:, 2], strict=True))
        seen, state, paid, *_ = theirs.step(jax.random.PRNGKey(0), state, given)
        np.testing.assert_allclose(
            np.array(turn.observations)[:, 2], list(seen.values()), atol=1e-5
        )
        np.testing.assert_allclose(rewards[2], list(paid.values()), atol=1e-5)
    assert agents._step_all._cache_size() <= compiled + 1


def leftmost(seen):
    return int(seen["action_mask"].argmax())


def test_pgx_has_one_agent_for_each_seat():
    """On the first free cells, who begins has a diagonal after seven moves."""
    given = {"episodes": 600, "env": "pgx:tic_tac_toe"}
    found = evaluate(leftmost, opponent=leftmost, **given)
    seats = found["policies"]["shared"]["seats"]
    assert found["episode_len_mean"] == 7 and seats["player_0"]["win_rate"] == 1
    assert seats["player_1"]["return_mean"] == -1


def test_an_unknown_name_gets_a_suggestion():
    for name, meant in (("vmas:balanse", "balance"), ("pgx:connect4", "connect_four")):
        with pytest.raises(SettingError, match=meant):
            make(name)
    with pytest.raises(SettingError, match="n_agnets"):
        make("vmas:balance", n_agnets=2)
