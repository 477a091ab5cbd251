import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from rllib_ext import Layout, evaluate
from rllib_ext.envs import RPG, BatchedRPG, TeamRPG, rpg_heuristic, squad_commander
from rllib_ext.envs.rpg.rules import Games, Item
from rllib_ext.envs.rpg.senses import Status, as_lists
from tests.spaces import assert_same


def test_it_passes_gymnasiums_checker():
    import gymnasium

    check_env(gymnasium.make("RPG-v0").unwrapped)


def test_a_duel_follows_the_rules():
    games = Games(1)
    games.position[0, 1], games.health[0, :2], games.team[0, 1] = (2.5, 0), (1, 0.6), 1
    games.items[0, 0, Item.SWORD] = games.items[0, 1, Item.GOLD] = games.items[
        0, 1, Item.POTION
    ] = 1
    assert games.play_quests(0)[0] == 0
    assert games.play_quests(1)[0] == pytest.approx(2 * 0.16 - 0.1)
    assert games.health[0, :2] == pytest.approx([0.9, 0.6 - 0.16 + 0.3])
    assert games.items[0, 1, Item.POTION] == 0


def mean_return(policy, episodes=200):
    env, total = RPG(), 0.0
    for seed in range(episodes):
        players, done = env.reset(seed=seed)[0], False
        while not done:
            players, reward, *ended, _ = env.step(policy(players))
            total, done = total + reward, any(ended)
    return total / episodes


def test_good_play_needs_location_status_and_items():
    rng, foe = (
        np.random.default_rng(0),
        np.eye(len(Status))[[Status.IS_FOE, Status.HEALTH]].sum(axis=0),
    )

    def blind(field, value):
        return lambda players: rpg_heuristic([player | {field: value()} for player in players])

    others = [
        lambda players: rng.integers(9),
        blind("location", lambda: rng.uniform(-100, 100, 2)),
        blind("status", lambda: foe),
        blind("items", list),
    ]
    assert max(map(mean_return, others)) < 0.8 * mean_return(rpg_heuristic)


def test_the_batched_form_plays_the_same_game():
    one, many, rng = RPG(), BatchedRPG(num_envs=1), np.random.default_rng(0)
    assert_same(as_lists(many.reset(seed=3)[0])[0], one.reset(seed=3)[0])
    lengths = set()
    for action in rng.integers(9, size=400):
        players, *results, _ = one.step(action)
        columns, *batched, _ = many.step(action[None])
        assert_same(as_lists(columns)[0], players)
        assert [part.item() for part in batched] == results and one.observation_space.contains(
            players
        )
        lengths.add(len(players))
        if any(results[1:]):
            assert_same(as_lists(many.step(action[None])[0])[0], one.reset()[0])
    assert len(lengths) > 2


def test_the_team_that_wins_earns_more():
    env, layout = TeamRPG(render_mode="rgb_array"), Layout(RPG().observation_space)
    rng, outcomes = np.random.default_rng(0), []
    for seed in range(30):
        observations, returns, done = env.reset(seed=seed)[0], {"blue": 0, "red": 0}, False
        while not done:
            layout.pack(list(observations.values()))
            actions = {
                a: rpg_heuristic(o) if "blue" in a else rng.integers(9)
                for a, o in observations.items()
            }
            observations, rewards, terminateds, _, infos = env.step(actions)
            done = terminateds["__all__"]
            for agent, reward in rewards.items():
                returns[agent.partition("_")[0]] += reward
        outcomes.append(infos["blue_0"]["outcome"])
        assert outcomes[-1] == 0.5 or outcomes[-1] == (returns["blue"] > returns["red"])
    assert np.mean(outcomes) > 0.6 and env.render().shape == (480, 480, 3)


def test_the_scripted_commander_draws_with_itself_and_beats_random_orders():
    mirrored = evaluate(squad_commander, "SquadRPG-v0", episodes=40)
    assert mirrored["episode_return_min"] == mirrored["episode_return_max"] == 0
    assert evaluate("random", "SquadRPG-v0", episodes=40)["episode_return_max"] < -5
