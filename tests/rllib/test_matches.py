"""Opponents, tournaments and leagues."""

import json

import pytest
from gymnasium.spaces import Box, Discrete
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from rllib_ext import evaluate, export, tournament
from rllib_ext.cli.main import main
from rllib_ext.errors import SettingError
from rllib_ext.experiments.building import first_config, league_of
from rllib_ext.experiments.experiment import from_data
from rllib_ext.experiments.inspection import inspect
from rllib_ext.experiments.scores import Scores
from tests.support import weights_of


class Auction(MultiAgentEnv):
    """The higher bid wins, and the east adds a throw of a die. `pays` says how that is told."""

    def __init__(self, config=None):
        self.possible_agents = self.agents = ["west_0", "east_0"]
        self.pays, uneven = (config or {}).get("pays", "opposed"), (config or {}).get("uneven", 0)
        self.observation_spaces = {"west_0": Box(0, 1, (1,)), "east_0": Box(0, 1, (1 + uneven,))}
        self.action_spaces = dict.fromkeys(self.agents, Discrete(4))
        super().__init__()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.die = int(self.np_random.integers(2))
        return {key: own.low for key, own in self.observation_spaces.items()}, {}

    def step(self, bids):
        self.np_random.random(bids["west_0"])  # Play uses up random numbers.
        lead = bids["west_0"] - bids["east_0"] - self.die
        rewards = {"west_0": float(lead), "east_0": -lead if self.pays == "opposed" else 9.0 + lead}
        word = {"winner": "west" if lead > 0 else "east" if lead else None}
        infos = {key: {"die": self.die} | (word if self.pays == "word" else {}) for key in bids}
        seen = {key: own.low for key, own in self.observation_spaces.items()}
        return seen, rewards, {"__all__": True}, {"__all__": False}, infos


def low(seen):
    return 0


def middle(seen):
    return 1


def high(seen):
    return 3


def by_the_wests_return(infos, returns):
    return "west_0" if returns["west_0"] > 0 else "east_0" if returns["west_0"] else None


@pytest.mark.parametrize(
    ("pays", "winner"), [("opposed", None), ("word", None), ("together", by_the_wests_return)]
)
def test_results_are_by_seat_and_on_the_same_seeds(pays, winner):
    given = {"env_config": {"pays": pays}, "episodes": 400, "winner": winner}
    found, other = (evaluate(own, Auction, opponent=low, **given) for own in (middle, high))
    assert found["info"]["die"] == other["info"]["die"]
    own, theirs = found["policies"]["shared"], found["policies"]["low"]
    west, east = own["seats"]["west"], own["seats"]["east"]
    assert west["episodes"] == 200 and east["win_rate"] == 1 and own["loss_rate"] == 0
    assert west["win_rate"] == pytest.approx(1 - found["info"]["die"]["mean"])
    assert west["win_interval"][0] < 0.5 < west["win_interval"][1] < west["win_rate"] + 0.08
    assert theirs["seats"]["east"]["loss_rate"] == west["win_rate"]


def test_nobody_wins_where_returns_do_not_oppose_each_other():
    data = {"env": f"{__name__}:Auction", "config": {"env_config": {"pays": "together"}}}
    data["config"]["policy_mapping_fn"] = {"west_*": "west", "east_*": "east"}
    for own in evaluate("random", from_data(data))["policies"].values():
        assert "win_rate" not in own and own["return_interval"][0] < own["return_mean"]
    assert "ratings" not in tournament([low, high], from_data(data))


def test_a_tournament_rates_every_kind_of_player(build, tmp_path, capsys):
    data = {"env": f"{__name__}:Auction", "config": {"num_env_runners": 0}}
    algo = build(first_config(from_data(data)))
    saved, file = (
        algo.save(str(tmp_path / "<b>")).checkpoint.path,
        export(algo, tmp_path / "a.onnx"),
    )
    players = [saved, str(file), "random", f"{__name__}:low", f"{__name__}:high"]
    assert not main(
        ["tournament", *players, "--json", "--verbose", "--page", str(tmp_path / "t.html")]
    )
    found = json.loads(capsys.readouterr().out)
    assert found["players"][::4] == players[:2:-1] and len(found["results"][saved]) == 4
    untrained = [found["ratings"][name] for name in players[:3]]
    assert (
        max(untrained) - min(untrained) < 100 and "&lt;b&gt;" in (tmp_path / "t.html").read_text()
    )


def league(**self_play):
    settings = {"num_env_runners": 0, "train_batch_size": 512, "num_epochs": 1, "seed": 0}
    return {
        "env": f"{__name__}:Auction",
        "config": settings,
        "self_play": {"snapshots": 1, "every": 2, **self_play},
    }


def trained(build, data, iterations):
    experiment = from_data(data)
    algo, own = build(first_config(experiment)), league_of(experiment)
    scores = Scores(algo.config)
    for _ in range(iterations):
        algo.train()
        standings = own.after_iteration(algo, games := scores.take_games(algo))
    return algo, standings, games


@pytest.mark.parametrize("new_stack", [True, False])
def test_sides_with_different_spaces_each_have_a_learner(build, new_stack):
    data = league(sides={"west": "west_*", "east": "east_*"})
    data["config"] |= {"env_config": {"uneven": 1}, "enable_rl_module_and_learner": new_stack}
    data["heuristics"] = {"east_rule": f"{__name__}:middle"}
    algo, standings, games = trained(build, data, 2)
    assert {frozenset(game) for game in games} == {
        frozenset(pair.split())
        for pair in ("west east", "west east_rule", "west east_snapshot_0", "east west_snapshot_0")
    }
    for side in ("west", "east"):
        assert (weights_of(algo, f"{side}_snapshot_0") == weights_of(algo, side)).all()
    assert standings["east_rule"]["games"] > 15  # About 50 are expected.
    assert evaluate(algo, opponent="east_rule")["policies"]["learners"]["seats"].keys() == {"west"}
    text = "\n".join(inspect(algo.config, 200)[0])
    assert text.count("Field ") == 2 and "east_rule" in text


@pytest.mark.parametrize("opponents", ["hardest", {"snapshots": 0, "low": 1, "high": 20}])
def test_opponents_are_drawn_by_weight_and_some_are_only_evaluated_against(build, opponents):
    data = league(sides=["west_*", "east_*"], opponents=opponents, evaluate_only=["middle"])
    data["heuristics"] = {name: f"{__name__}:{name}" for name in ("low", "middle", "high")}
    _, standings, games = trained(build, data, 2)
    met = {name: sum(name in game for game in games) for name in data["heuristics"]}
    assert met["high"] > 3 * met["low"] > 0 == met["middle"]
    assert standings["middle"]["games"] == 200 and 0.3 < standings["middle"]["main_win_rate"] < 0.9


@pytest.mark.parametrize(
    ("self_play", "message"),
    [
        ({"sides": ["a", "b"], "evaluate_only": ["rul"]}, "evaluate_only.*'rule'"),
        ({"sides": ["a", "b"], "opponents": {"snapshots": 0, "rule": 0}}, "nobody to draw"),
        ({"sides": {"west": "a", "east": "b"}}, "as west_rule does"),
    ],
)
def test_a_league_that_cannot_be_played_is_refused(self_play, message):
    with pytest.raises(SettingError, match=message):
        league_of(from_data(league(**self_play) | {"heuristics": {"rule": "random"}}))
