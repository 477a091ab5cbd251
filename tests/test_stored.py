"""What a release has stored, every later one opens.

`stored/N` holds samples of format version N.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import tree
from ray import cloudpickle

from rllib_ext import Layout, ModelRunner, compute_actions, export
from rllib_ext.envs.tasks import Gusts, Heist, Homing, KeyHolder, Sorting
from rllib_ext.inference.exported import EXPORT_VERSION
from rllib_ext.models.options import FORMAT_VERSION
from rllib_ext.recording.format import RECORDING_VERSION
from rllib_ext.rllib.checkpoints import find_checkpoint
from rllib_ext.rllib.foreign_bytecode import guard_unpickling
from tests.cli.commands import figures, iterations, run
from tests.recording.support import as_plain_data, choices_of, read_all
from tests.rllib.test_training import EVERYTHING
from tests.spaces import member
from tests.stored.tasks import RECORDED, Orders, questions
from tests.support import mean_return

VERSIONS = sorted((Path(__file__).parent / "stored").glob("[0-9]*"))
each_version = pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
#: By sample, its task, and the return that one more iteration must still give.
CHECKPOINTS = {
    "modelv2_torch": (KeyHolder, 7.5),
    "modelv2_tf": (KeyHolder, 7.5),
    "dqn": (KeyHolder, 7.5),
    "sac": (Homing, 3.0),  # Format 1 did not store its temperature, so it explores anew.
    "own_modelv2": (KeyHolder, 7.5),
    "own_rlmodule": (KeyHolder, 7.5),
    "chain_rlmodule": (Heist, 6.0),
    "for_each_modelv2": (Sorting, 7.0),
    "critic_rlmodule": (Gusts, 6.0),
    "orders_rlmodule": (Orders, -30),
    "orders_modelv2": (Orders, -30),
}


def unpacked(folder, name, tmp_path):
    shutil.unpack_archive(folder / f"{name}.tar.xz", tmp_path / name)
    return tmp_path / name


def share_right(decide):
    seen, answers = questions(KeyHolder)
    return np.equal(decide(seen), answers).mean()


def test_the_current_versions_have_samples():
    versions = {FORMAT_VERSION, EXPORT_VERSION, RECORDING_VERSION}
    assert versions <= {int(folder.name) for folder in VERSIONS}


@each_version
def test_a_schema_an_export_and_a_checkpoint_open_whole(folder, build, tmp_path):
    space = EVERYTHING["observations"]
    seen = [member(space, np.random.default_rng(seed)) for seed in range(5)]
    stored = Layout.from_schema(json.loads((folder / "schema.json").read_bytes()))
    np.testing.assert_equal(stored.pack(seen).as_dict(), Layout(space).pack(seen).as_dict())

    runner = ModelRunner(folder / "policy.onnx", deterministic=True)
    assert share_right(lambda seen: list(runner.act(dict(enumerate(seen))).values())) > 0.98

    shutil.unpack_archive(folder / "checkpoint.tar.xz", tmp_path / "saved")
    assert share_right(lambda seen: compute_actions(tmp_path / "saved", seen)) > 0.98
    assert mean_return(build(tmp_path / "saved").train()) > 7.5


@each_version
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_acts_as_it_did_and_trains_on(folder, name, build, tmp_path):
    if name.startswith(("own", "chain", "for_each", "critic")) and folder.name == "1":
        pytest.skip("Format 1 had no such policy, or none that could be exported.")
    saved, (task, least) = unpacked(folder, name, tmp_path), CHECKPOINTS[name]
    seen = questions(task)[0]
    expected = tree.flatten(json.loads((saved / "actions.json").read_bytes()))

    def acts_as_before(actions):
        flat = np.concatenate([np.ravel(leaf) for leaf in tree.flatten(list(actions))])
        np.testing.assert_allclose(flat, expected, atol=1e-4)

    # First, since RLlib restores a tf2 checkpoint only once TensorFlow has been made eager.
    acts_as_before(compute_actions(saved, seen))
    algo = build(saved)
    algo.save(str(tmp_path / "again"))
    for source in (algo, tmp_path / "again"):
        acts_as_before(compute_actions(source, seen))
    for path in (saved / "policy.onnx", export(saved, tmp_path / "anew.onnx")):
        acts_as_before(ModelRunner(path, deterministic=True).act(dict(enumerate(seen))).values())
    assert (earned := mean_return(algo.train())) > least
    if task is Orders:  # Unscaled, its `size` stays near 0. Scaled, it centres on -4.
        assert (earned > -8) == (folder.name == "1")


@each_version
def test_a_run_evaluates_and_resumes(folder, tmp_path):
    out = unpacked(folder, "run", tmp_path)
    assert figures(tmp_path, "run")["episode_return_mean"] > 7.5  # Its better trial.
    more = ["--resume", "--set", "stop.training_iteration=13"]
    run(tmp_path, "train", "run/experiment.yaml", "--out", "run", *more)
    assert iterations(out) == {trial: list(range(1, 14)) for trial in (0, 1)}
    assert figures(tmp_path, "run")["episode_return_mean"] > 7.5


@each_version
def test_self_play_resumes_with_its_pool(folder, tmp_path):
    out = unpacked(folder, "self_play", tmp_path)
    games = find_checkpoint(out)[1]["league"]["random"]["games"]
    more = ["--resume", "--set", "stop.training_iteration=5"]
    run(tmp_path, "train", "self_play/experiment.yaml", "--out", "self_play", *more)
    league = find_checkpoint(out)[1]["league"]
    assert league.keys() == {"main", "random", "snapshot_0", "snapshot_1"}
    assert league["random"]["games"] > games > 0


@each_version
def test_a_guided_run_opens_in_its_phase_and_stage(folder, build, tmp_path):
    if folder.name == "1":
        pytest.skip("Format 1 had neither imitation nor curricula.")
    algo = build(find_checkpoint(unpacked(folder, "guided", tmp_path))[0])
    assert share_right(lambda seen: compute_actions(algo, seen)) > 0.95
    results = [algo.train() for _ in range(6)]
    # It was saved 512 steps into a fade of 2,048, and 1,536 into a stage of 2,048.
    assert results[0]["imitation"]["penalty"] == (1 - 768 / 2048) ** 2
    assert results[0]["imitation"]["agreement"] > 0.9
    assert results[0]["curriculum"] == {"stage": 2, "stages": 3, "steps": 1792}
    assert [own["curriculum"]["stage"] for own in results] == [2, 2, 3, 3, 3, 3]
    assert [own["imitation"]["phase"] for own in results] == ["fading"] * 5 + ["done"]
    assert mean_return(results[-1]) > 7.5


@each_version
def test_a_recording_reads_as_it_was_played(folder, tmp_path):
    if folder.name == "1":
        pytest.skip("Format 1 had no recordings.")
    saved, choices = unpacked(folder, "recording", tmp_path), choices_of(*RECORDED)
    steps = read_all(saved, choices)
    found = as_plain_data(steps.observations, choices.actions.split(steps.actions))
    assert found == json.loads((saved / "_played.json").read_bytes())
    assert steps.rewards.tolist() == list(range(1, 10)) and steps.fresh.sum() == 3


def test_a_files_policy_mapping_of_format_1_is_found():
    mapping = pickle.loads(b"crllib_ext.cli.settings\nPatternMapping\n((dp0\nVred_*\nVred\nstR.")
    assert mapping("red_3") == "red"


def test_a_function_that_python_3_11_pickled_loads_and_says_why_it_cannot_run():
    guard_unpickling()
    stored = pickle.loads((VERSIONS[0] / "closure.pkl").read_bytes())
    with pytest.raises(RuntimeError, match=r"sides.<locals>.<lambda> as bytecode of another"):
        stored("red_0")
    offset = 2
    assert pickle.loads(cloudpickle.dumps(lambda: (yield 1 + offset)))().send(None) == 3
