import pytest

from rllib_ext import evaluate
from rllib_ext.errors import SettingError
from rllib_ext.experiments.building import first_config, league_of
from rllib_ext.experiments.experiment import bundled, load
from rllib_ext.experiments.scores import Scores
from rllib_ext.rllib.playing import Lineup
from rllib_ext.rllib.trained import Trained
from tests.support import STACKS, train_until_changed, weights_of

SMALL = ["num_env_runners=0", "num_envs_per_env_runner=4"]


@pytest.mark.parametrize("name", sorted(bundled()))
@pytest.mark.slow
def test_each_experiment_trains_and_plays(build, name):
    experiment = load(name, SMALL)[0]
    experiment.config |= {
        "PPO": {"train_batch_size": 128, "minibatch_size": 64},
        "DQN": {"min_sample_timesteps_per_iteration": 0},
    }.get(experiment.run, {"min_time_s_per_iteration": 0})
    experiment.config.pop("num_gpus_per_learner", None)
    algo = build(first_config(experiment))
    lineup = Lineup(algo.config, Trained(algo))
    train_until_changed(algo, lineup.learners()[0])
    played = lineup.play(2)
    assert played["episodes"] == 2
    assert played["episode_len_mean"] >= 1


@pytest.mark.parametrize("stack", STACKS)
def test_self_play_freezes_snapshots_and_rates_them(build, tmp_path, stack):
    changes = ["train_batch_size=512", "minibatch_size=256", "self_play.every=2"]
    changes.append("self_play.opponents=even")
    experiment = load("tictactoe_self_play", SMALL + changes)[0]
    if stack == "modelv2":
        config = experiment.config
        config.update(enable_rl_module_and_learner=False, entropy_coeff=0.01)
    algo, league = build(first_config(experiment)), league_of(experiment)
    scores = Scores(algo.config)
    for iteration in (1, 2, 3):
        algo.train()
        standings = league.after_iteration(algo, scores.take_games(algo))
        if iteration == 2:
            frozen = weights_of(algo, "main")
    assert (weights_of(algo, "main") != frozen).any()
    algo.save(str(tmp_path / "saved"))
    for holder in (algo, build(tmp_path / "saved")):
        assert (weights_of(holder, "snapshot_0") == frozen).all()
    assert standings.keys() == {"main", "random", "snapshot_0", "snapshot_1", "snapshot_2"}
    assert standings["random"]["games"] > 20
    assert 0.2 < standings["random"]["main_win_rate"] < 0.8
    assert standings["random"]["elo"] != 1000
    met = evaluate(tmp_path / "saved", opponent="snapshot_1", episodes=10)["policies"]
    assert met.keys() == {"main", "snapshot_1"}
    with pytest.raises(SettingError, match="snapshot_0"):
        evaluate(tmp_path / "saved", opponent="nobody")
