"""Tries each cell of the table in `docs/compatibility.md`."""

import re
from contextlib import nullcontext

import pytest
from gymnasium.spaces import Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from rllib_ext import export
from rllib_ext.envs.tasks import KeyHolder
from rllib_ext.errors import InputError
from rllib_ext.experiments.building import first_config, league_of
from rllib_ext.experiments.experiment import from_data
from rllib_ext.experiments.scores import Scores
from rllib_ext.rllib.playing import Lineup
from rllib_ext.rllib.trained import Trained
from tests.conftest import ROOT
from tests.support import train_until_changed


class ManyParts(KeyHolder):
    action_space = Dict(a=MultiDiscrete([2, 3]), b=Tuple([MultiBinary(2), Discrete(3)]))

    def score(self, action):
        return float(action["b"][1] == self.answer)


def task(name, **keys):
    return {"env": f"rllib_ext.envs.tasks:{name}", **keys}


def case(env, **config):
    return {"env": env, "config": config}


TICTACTOE = "pettingzoo.classic.tictactoe_v3:env"
#: By the start of a row's name, its experiment.
ROWS = {
    "Gymnasium's": case("RPG-v0", gym_env_vectorize_mode="vector_entry_point"),
    "Gymnasium": case("CartPole-v1"),
    "gymnax": case("gymnax:CartPole-v1"),
    "Jumanji": case("jumanji:Knapsack-v1"),
    "RLlib's": case("TeamRPG-v0"),
    "PettingZoo": case(TICTACTOE),
    "rware": case("lbforaging:Foraging-8x8-2p-3f-v3"),
    "VMAS": case("vmas:balance", env_config={"continuous_actions": False}),
    "JaxMARL": case("jaxmarl:MPE_simple_spread_v3"),
    "pgx": case("pgx:tic_tac_toe"),
    "Discrete": task("Cheapest"),
    "Box": task("Homing"),
    "MultiDiscrete": case(f"{__name__}:ManyParts"),
    "ForEach": case("SquadRPG-v0"),
    "Attention": task("KeyHolder", options={"attention_layers": 1, "history": 2}),
    "use_lstm": task("Recall", config={"model": {"use_lstm": True, "max_seq_len": 8}}),
    "A central": task("Gusts", options={"critic": "state"}),
    "Your own": task("KeyHolder"),
    "Heuristics": {
        **case("TeamRPG-v0", policy_mapping_fn={"blue_*": "blue", "red_*": "red"}),
        "heuristics": {"red": "rllib_ext.envs:rpg_heuristic"},
    },
    "Self-play": {"env": TICTACTOE, "self_play": {"sides": ["player_1", "player_2"], "every": 1}},
    "Imitation": {"env": "RPG-v0", "imitate": {"teacher": "rllib_ext.envs:rpg_heuristic"}},
    "Old weights": task("KeyHolder"),
    "A curriculum": task("KeyHolder", curriculum=[{"until": {"curriculum/steps": 1}}, {}]),
    "Export of the": task("KeyHolder"),
    "Export of your": task("KeyHolder"),
}
#: By column, its settings, and those that name a model of the user's own.
COLUMNS = {
    "rlmodule": ({}, {"rl_module_spec": "tests.models.own:Module"}),
    "modelv2": (
        {"enable_rl_module_and_learner": False},
        {"model": {"custom_model": "tests.models.own:Encoding"}},
    ),
    "tf2": ({"framework": "tf2"}, {"model": {"custom_model": "tests.models.own:TFEncoding"}}),
    "DQN": ({}, {}),
    "SAC": ({}, {}),
}
ON_POLICY = ("PPO", "APPO", "IMPALA")


def cells():
    text = (ROOT / "docs" / "compatibility.md").read_text()
    rows = re.findall(r"^\| (.+?) \| ((?:yes|no) .*) \|$", text, re.MULTILINE)
    assert len(rows) == len(ROWS)
    for number, (name, answers) in enumerate(rows):
        row = next(own for own in ROWS if re.sub(r"[`\[]", "", name).startswith(own))
        for turn, (column, answer) in enumerate(zip(COLUMNS, answers.split(" | "), strict=True)):
            algorithm = column if column.isupper() else ON_POLICY[(number + turn) % 3]
            if answer != "untested":
                yield row, column, algorithm, answer


def experiment_for(row, column, algorithm):
    settings, own_model = COLUMNS[column]
    config = {"num_envs_per_env_runner": 4, "min_time_s_per_iteration": 0, **settings}
    config |= ROWS[row].get("config", {}) | (own_model if "your" in row.lower() else {})
    if column.isupper():
        config |= {"num_steps_sampled_before_learning_starts": 64, "train_batch_size": 32}
        config |= {"min_sample_timesteps_per_iteration": 128, "training_intensity": 1}
    else:
        config |= {"train_batch_size": 128}
    return from_data(ROWS[row] | {"run": algorithm, "config": config})


@pytest.mark.slow
@pytest.mark.parametrize(("row", "column", "algorithm", "answer"), list(cells()))
def test_a_yes_trains_and_a_no_is_refused(build, tmp_path, row, column, algorithm, answer):
    with nullcontext() if answer == "yes" else pytest.raises(InputError):
        experiment = experiment_for(row, column, algorithm)
        if row == "Old weights":
            experiment.init_from = str(tmp_path / "old")
            build(first_config(experiment_for(row, column, algorithm))).save(experiment.init_from)
        algo = build(first_config(experiment))
        lineup = Lineup(algo.config, Trained(algo))
        train_until_changed(algo, lineup.learners()[0])
        if league := league_of(experiment):
            assert "snapshot_0" in league.after_iteration(
                algo, Scores(algo.config).take_games(algo)
            )
        if row.startswith("Export"):
            assert export(algo, tmp_path / "policy.onnx").exists()
        assert lineup.play(1)["episodes"] == 1
