"""Replay buffers, V-trace batches and resident rows."""

import copy
import pickle

import numpy as np
import pytest
import torch
import tree
from ray.rllib.core.learner.training_data import TrainingData
from ray.rllib.utils.minibatch_utils import MiniBatchCyclicIterator

from rllib_ext import Layout, ObservationError, configure
from rllib_ext.models.backends import torch_resident
from rllib_ext.ragged.rows import read_numbered
from rllib_ext.rllib.new_stack.chunks import joined, joined_observations
from rllib_ext.rllib.new_stack.minibatches import minibatches
from rllib_ext.rllib.new_stack.replay import ColumnarReplayBuffer
from rllib_ext.rllib.old_stack.learning import _prepared
from tests.rllib.drifting import assert_alike, learned_statistics
from tests.rllib.test_training import EVERYTHING, LSTM
from tests.spaces import member, random_space
from tests.support import STACKS, Counting, Scripted, config_for, weights_of


@pytest.fixture
def counting(build):
    return build(
        configure(config_for("rlmodule", Counting, "DQN", num_envs_per_env_runner=3))
    ).env_runner


@pytest.mark.parametrize("capacity", [10, 1000])
def test_n_step_transitions_run_across_cuts_and_stop_at_ends(counting, capacity):
    buffer, layout = ColumnarReplayBuffer(capacity, 0.6, 0), counting.module.network.layout
    for _ in range(16):
        buffer.add(counting.sample(num_timesteps=3))
    assert len(buffer) == min(capacity, 48)
    batch = buffer.sample(500, n_step=3, gamma=0.5)[0].batches["default_policy"]
    now, then = (layout.from_rows(batch[key])["obs"].ravel() for key in ("obs", "new_obs"))
    assert set(now) == {0, 1, 2, 3} and np.array_equal(then, np.minimum(now + 3, 4))
    assert np.array_equal(batch["n_step"], then - now) and not batch["terminateds"].any()
    np.testing.assert_allclose(batch["rewards"], 2 - 2 * 0.5 ** batch["n_step"])


def test_steps_are_drawn_and_weighted_by_priority(counting):
    buffer = ColumnarReplayBuffer(1000, 0.5, 0)
    buffer.add(counting.sample(num_timesteps=300))
    ring = buffer.rings["default_policy"]
    ring.prioritize(np.arange(300), np.where(np.arange(300) < 200, 1.0, 16.0))
    weights = buffer.sample(9000, beta=1.0)[0].batches["default_policy"]["weights"]
    assert set(weights) == {0.25, 1} and np.mean(weights < 1) == pytest.approx(2 / 3, abs=0.02)
    buffer.update_priorities(np.zeros(9000))
    assert ring._sums.sum() < 1


def test_vtrace_stops_at_each_trajectorys_end_and_still_bootstraps(build):
    algo = build(
        configure(
            config_for(
                "modelv2",
                Counting,
                "IMPALA",
                rollout_fragment_length=10,
                train_batch_size=40,
                gamma=0.5,
            )
        )
    )
    policy, batch = algo.get_policy(), algo.env_runner.sample()["default_policy"]
    prepared = _prepared(batch, policy, policy.model.network.layout)
    assert prepared["terminateds"].tolist() == [0, 0, 0, 1, 0, 0, 0, 1, 0, 1]
    np.testing.assert_allclose(
        prepared["rewards"], 1 + 0.5 * batch["values_bootstrapped"] * prepared["terminateds"]
    )


@pytest.mark.parametrize("seed", range(30))
def test_a_resident_batch_is_cut_as_its_rows_are(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    batch = Layout(space).pack([member(space, rng) for _ in range(9)])
    chosen = rng.integers(9, size=5)
    cut = torch_resident.Resident(batch, torch.device("cpu")).cut(chosen)
    for tensor, array in zip(cut, batch.take(chosen).arrays, strict=True):
        np.testing.assert_array_equal(tensor, array)


@pytest.mark.parametrize("model", [{}, LSTM], ids=["plain", "lstm"])
@pytest.mark.parametrize("stack", STACKS)
def test_learning_from_resident_rows_gives_the_same_weights(build, stack, model, monkeypatch):
    def trained():
        config = config_for(stack, Scripted, env_config=EVERYTHING, model=model)
        algo = build(configure(config, standardize=False))  # Each samples other rows.
        algo.train()
        return weights_of(algo)

    expected, cuts, cut = trained(), [], torch_resident.Resident.cut
    monkeypatch.setattr(torch_resident, "RESIDENT_ON", {"cpu"})
    monkeypatch.setattr(
        torch_resident.Resident, "cut", lambda self, n: cuts.append(self) or cut(self, n)
    )
    np.testing.assert_allclose(trained(), expected, atol=1e-6)
    assert len(cuts) > 3 and len(set(cuts)) == 1


@pytest.mark.parametrize("model", [{}, LSTM], ids=["plain", "lstm"])
@pytest.mark.parametrize("stack", STACKS)
def test_resident_rows_give_the_same_statistics(build, stack, model, monkeypatch):
    expected = learned_statistics(build, stack, model)
    monkeypatch.setattr(torch_resident, "RESIDENT_ON", {"cpu"})
    assert_alike(learned_statistics(build, stack, model), expected)


def test_episodes_share_their_columns_yet_copy_and_change_alone(build):
    episodes = build(configure(config_for("rlmodule", Counting))).env_runner.sample()
    first, second = pickle.loads(pickle.dumps(episodes))[:2]
    assert first.shared is second.shared
    alone = copy.deepcopy(second)
    alone.validate()
    assert not hasattr(alone, "shared")
    first.set_rewards(new_data=np.arange(4.0), at_indices=slice(0, 4))
    assert joined([first, second, alone], "rewards").tolist() == [0, 1, 2, 3] + [1] * 8


def test_observations_reach_the_learner_in_columns_unless_someone_has_read_them(build):
    runner = build(configure(config_for("rlmodule", Scripted))).env_runner
    layout, sent = runner.module.network.layout, pickle.dumps(runner.sample() + runner.sample())
    expected = joined(pickle.loads(sent), "observations")
    episodes = pickle.loads(sent)
    episodes[1] = copy.deepcopy(episodes[1])
    episodes[2].observations.data[-1] = expected[sum(len(e) + 1 for e in episodes[:3]) - 1] = (
        layout.blank_rows(1)[0]
    )
    batch, numbers = joined_observations(episodes, layout)
    assert "_rows" not in vars(episodes[-1].shared.columns["observations"])
    rows = torch_resident.rows_for(torch.device("cpu"), batch, numbers)
    assert layout.from_rows(rows).to_rows().tolist() == expected.tolist()
    other = torch_resident.rows_for(torch.device("cpu"), batch.take(numbers), numbers)
    with pytest.raises(ObservationError, match="different train batches"):
        read_numbered(np.concatenate([rows, other]))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("model", "size"), [({}, 16), ({}, 23), ({}, 150), (LSTM, 20)])
def test_minibatches_are_rllibs_own(build, model, size, shuffle):
    algo = build(configure(config_for("rlmodule", Scripted, env_config=EVERYTHING, model=model)))
    learner, episodes = algo.learner_group._learner, algo.env_runner.sample()

    def cut(iterate):
        batch = learner._make_batch_if_necessary(TrainingData(episodes=episodes))
        learner._set_slicing_by_batch_id(batch, value=True)
        np.random.seed(0)
        plan = MiniBatchCyclicIterator(
            batch, num_epochs=3, minibatch_size=size, shuffle_batch_per_epoch=shuffle
        )
        parts = [part["default_policy"] for part in iterate(plan)]
        return [{**part, "obs": part["obs"][..., 1], "count": len(part)} for part in parts]

    def shuffled_first(plan):
        if shuffle:  # RLlib shuffles only after an epoch.
            plan._batch["default_policy"].shuffle()
        return plan

    tree.map_structure(np.testing.assert_array_equal, cut(minibatches), cut(shuffled_first))


@pytest.mark.parametrize("algorithm", ["APPO", "IMPALA"])
def test_vtrace_keeps_the_value_of_a_fragments_last_observation(build, algorithm):
    """Each step pays 1, so at a `gamma` of a half, a critic that says 2 everywhere is right."""
    config = config_for("rlmodule", Counting, algorithm, gamma=0.5)
    algo = build(configure(config, standardize=False))
    learner, losses = algo.learner_group._learner, []
    module = learner.module["default_policy"]
    module.compute_values = lambda batch, embeddings: 2 + 0 * embeddings.sum(-1)
    learner.metrics.log_dict = lambda values, **_: losses.append(values)
    learner._update(
        dict(
            learner._make_batch_if_necessary(
                TrainingData(episodes=algo.env_runner.sample())
            ).policy_batches
        )
    )
    assert next(own["vf_loss"] for own in losses if "vf_loss" in own) < 1e-10
