"""GPU paths on the simulated device. `test_device.py` runs these in a process of their own."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import tree
from gymnasium.spaces import Box
from ray.rllib.utils.spaces.repeated import Repeated

from rllib_ext import compute_actions, configure, export
from rllib_ext.envs.tasks import KeyHolder
from rllib_ext.models.backends.torch_ops import TorchOps
from rllib_ext.models.backends.torch_resident import rows_for
from rllib_ext.rllib.new_stack.chunks import OUTPUTS, joined
from rllib_ext.rllib.ppo.static import StaticSteps
from tests.models import own
from tests.models.test_encoder import RICH, RICH_ACTIONS, RICH_OPTIONS, make, with_head
from tests.rllib.drifting import assert_alike, learned_statistics
from tests.rllib.test_own_models import with_model
from tests.rllib.test_training import EVERYTHING, LSTM
from tests.spaces import member, random_space
from tests.support import STACKS, Scripted, config_for, train_until_changed, weights_of

from .simulated import DEVICE, counts, offer_to_rllib

ON_GPU = {"modelv2": {"num_gpus": 1}, "rlmodule": {"num_gpus_per_learner": 1}}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    offer_to_rllib(monkeypatch)


@pytest.fixture
def on_gpu(build):
    def on_gpu(stack, algorithm="PPO", env_config=EVERYTHING, gpu=True, options=(), **settings):
        settings |= ON_GPU[stack] if gpu else {}
        return build(
            configure(
                config_for(stack, Scripted, algorithm, env_config, **settings), **dict(options)
            )
        )

    return on_gpu


@pytest.mark.parametrize("model", [{}, LSTM], ids=["plain", "lstm"])
@pytest.mark.parametrize("stack", STACKS)
def test_ppo_learns_as_on_the_cpu(on_gpu, stack, model):
    def trained(gpu):
        # Their statistics would follow different samples of the batch.
        algo = on_gpu(stack, model=model, gpu=gpu, options={"standardize": False})
        algo.train()
        algo.train()
        return weights_of(algo)

    counts.clear()
    np.testing.assert_allclose(trained(True), trained(False), atol=1e-5)
    assert counts["kernels"]


@pytest.mark.parametrize("model", [{}, LSTM], ids=["plain", "lstm"])
@pytest.mark.parametrize("stack", STACKS)
def test_statistics_follow_as_on_the_cpu(build, stack, model):
    expected = learned_statistics(build, stack, model)
    counts.clear()
    assert_alike(learned_statistics(build, stack, model, **ON_GPU[stack]), expected)
    assert counts["kernels"]


@pytest.mark.parametrize("model", [{}, LSTM], ids=["plain", "lstm"])
@pytest.mark.parametrize("algorithm", ["APPO", "IMPALA"])
@pytest.mark.parametrize("stack", STACKS)
def test_asynchronous_algorithms_learn(on_gpu, stack, algorithm, model):
    algo = on_gpu(stack, algorithm, {}, model=model)
    counts.clear()
    train_until_changed(algo)
    assert counts["kernels"]


@pytest.mark.parametrize("model", [own.Flat, own.Encoding, own.Module, own.PaddedModule])
def test_a_model_of_the_users_own_learns_as_on_the_cpu(build, model, tmp_path):
    def trained(gpu):
        stack = "modelv2" if issubclass(model, own.TorchModelV2) else "rlmodule"
        env, settings = KeyHolder, dict(ON_GPU[stack] if gpu else {})
        if model is own.Flat:  # It needs a limit, and scales nothing.
            env, settings["env_config"] = Scripted, {"observations": Repeated(Box(-1, 1, (2,)), 3)}
        algo = build(configure(with_model(model, env, **settings)))
        algo.train()
        export(algo, tmp_path / "policy.onnx")
        return weights_of(algo)

    counts.clear()
    np.testing.assert_allclose(trained(True), trained(False), atol=1e-5)
    assert counts["kernels"]


@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_replay_algorithms_learn(on_gpu, algorithm):
    algo = on_gpu("rlmodule", algorithm, {})
    counts.clear()
    train_until_changed(algo)
    assert counts["kernels"]


@pytest.mark.parametrize("model", [{}, LSTM], ids=["plain", "lstm"])
@pytest.mark.parametrize("stack", STACKS)
def test_workers_act_on_the_device_as_on_the_cpu(on_gpu, stack, model, monkeypatch):
    def logits(gpu):
        settings = {"num_gpus_per_env_runner": int(gpu), "explore": False}
        runner = on_gpu(stack, model=model, gpu=gpu, **settings).env_runner
        counts.clear()
        if stack == "modelv2":
            return runner.sample()["default_policy"]["action_dist_inputs"]
        return joined(runner.sample(), OUTPUTS, "action_dist_inputs")

    expected = logits(False)
    for module in ("old_stack.worker", "new_stack.runner"):  # Or only remote workers would.
        monkeypatch.setattr(f"rllib_ext.rllib.{module}.acts_on_gpu", lambda *_: True)
    np.testing.assert_allclose(logits(True), expected, atol=1e-4)
    assert counts["kernels"]


@pytest.mark.parametrize("stack", STACKS)
def test_a_checkpoint_goes_on_and_acts_without_the_device(on_gpu, stack, tmp_path, monkeypatch):
    algo, space, rng = on_gpu(stack), EVERYTHING["observations"], np.random.default_rng(0)
    algo.train()
    algo.save(folder := str(tmp_path / "checkpoint"))
    export(algo, tmp_path / "live.onnx")
    seen = [member(space, rng) for _ in range(9)]
    expected = compute_actions(algo, seen)
    again = on_gpu(stack)
    again.restore(folder)
    again.train()
    monkeypatch.undo()
    for path in Path(folder).rglob("*.pkl"):
        assert b"simulated" not in path.read_bytes(), path
    tree.map_structure(
        partial(np.testing.assert_allclose, atol=1e-4), compute_actions(folder, seen), expected
    )
    on_cpu = on_gpu(stack, gpu=False)
    on_cpu.restore(folder)
    np.testing.assert_array_equal(weights_of(on_cpu), weights_of(algo))
    counts.clear()
    train_until_changed(on_cpu)
    assert not counts["kernels"]


def minibatch_costs(ops, observations):
    """Of one pass each way, which must give the CPU's results."""
    batch, numbers = ops.network.layout.pack(observations), np.array([3, 0, 3, 4])
    expected = with_head(ops.network, *ops.encode(batch.take(numbers)))
    rows = rows_for(DEVICE, batch, numbers)
    ops.to(DEVICE)
    counts.clear()
    actual = with_head(ops.network, *ops.encode(rows))
    if actual.requires_grad:
        actual.sum().backward()
    costs = counts["uploads"], counts["waits"]
    np.testing.assert_allclose(actual.numpy(force=True), expected.detach(), atol=1e-5)
    return costs


@pytest.mark.parametrize("seed", range(25))
def test_a_minibatch_is_one_upload_and_no_wait(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    assert minibatch_costs(make(space), [member(space, rng) for _ in range(5)]) == (1, 0)


def test_attention_waits_once_for_all_its_layers():
    rng = np.random.default_rng(0)
    ops = make(RICH, RICH_ACTIONS, relative={"players.location": "me"}, **RICH_OPTIONS)
    assert minibatch_costs(ops, [member(RICH, rng) for _ in range(5)])[1] == 1


@pytest.mark.parametrize("algorithm", ["DQN", "SAC"])
def test_replay_uploads_each_column_once(on_gpu, algorithm, monkeypatch):
    algo, reads, read = on_gpu("rlmodule", algorithm, {}), [], TorchOps.read
    train_until_changed(algo)
    learner = algo.learner_group._learner
    monkeypatch.setattr(TorchOps, "read", lambda *given: reads.append(1) or read(*given))
    learner.update(episodes=algo.local_replay_buffer.sample(num_items=8, n_step=1, gamma=0.9))
    assert len(reads) == 2  # The observations, and the next ones.


@pytest.mark.parametrize("free_log_std", [False, True])
@pytest.mark.parametrize("stack", STACKS)
def test_ppos_update_of_floats_could_be_captured(on_gpu, stack, free_log_std, monkeypatch):
    costs, update = [], StaticSteps.update

    def counted(*given):
        counts.clear()
        result = update(*given)
        costs.append((counts["uploads"], counts["waits"]))
        return result

    monkeypatch.setattr(StaticSteps, "update", counted)
    model = {"free_log_std": free_log_std, "vf_share_layers": False}
    on_gpu(stack, env_config={"actions": Box(-1, 1, (2,))}, model=model).train()
    assert costs == [(0, 0)] * 3
