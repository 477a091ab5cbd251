"""Our loop over PPO's minibatches, against RLlib's own."""

from itertools import product

import numpy as np
import pytest
import torch
import tree
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Sequence
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.policy.sample_batch import concat_samples
from ray.tune.utils.util import flatten_dict

from rllib_ext import configure
from rllib_ext.envs.tasks import Heist, KeyHolder
from rllib_ext.errors import DivergenceError
from rllib_ext.models.backends.torch_resident import Resident, rows_for
from rllib_ext.ragged.rows import are_numbered, numbered_rows
from rllib_ext.rllib.ppo.descent import Descent
from rllib_ext.rllib.ppo.loss import Categorical, Loss
from rllib_ext.rllib.ppo.static import StaticSteps
from rllib_ext.rllib.ppo.update import Epochs, Step
from rllib_ext.rllib.taking import taken
from tests.models import own
from tests.models.test_encoder import make
from tests.rllib.test_own_models import with_model
from tests.spaces import member, random_space
from tests.support import STACKS, Scripted, config_for, train_until_changed, weights_of

CASES = {
    "discrete": (Scripted, {}, {"grad_clip": 0.5, "entropy_coeff": 0.1}),
    "continuous": (Scripted, {"actions": Box(-1, 1, (2,))}, {"vf_clip_param": 0.5}),
    "several": (Scripted, {"actions": Dict(a=MultiDiscrete([2, 3]), b=Discrete(2))}, {}),
    "no penalty": (Scripted, {}, {"kl_coeff": 0.0, "minibatch_size": 24}),
    "no critic": (Scripted, {}, {"use_critic": False, "use_kl_loss": False}),
    "select": (KeyHolder, {}, {}),
    "chain": (Heist, {}, {}),
}


def assert_learns_as_rllib(build, monkeypatch, make_config, **options):
    skipped = ["throughput", *["total_loss"] * ("imitate" in options)]

    def trained():
        algo = build(
            configure(make_config(), standardize=False, **options)
        )  # Each samples other rows.
        result = [algo.train() for _ in range(2)][-1]
        figures = flatten_dict(result.get("learners") or result["info"]["learner"])
        steady = {key: value for key, value in figures.items() if not any(map(key.count, skipped))}
        return weights_of(algo), steady

    calls, learn = [], Epochs.learn
    monkeypatch.setattr(Epochs, "learn", lambda *a, **k: calls.append(1) or learn(*a, **k))
    weights, figures = trained()
    for module in ("new_stack.learners", "old_stack.units"):
        monkeypatch.setattr(f"rllib_ext.rllib.{module}.makes_epochs_itself", lambda *_: False)
    expected_weights, expected = trained()
    assert len(calls) == 2
    np.testing.assert_allclose(weights, expected_weights, atol=2e-5)
    assert figures == pytest.approx(expected, rel=1e-3, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("stack", STACKS)
def test_it_gives_rllibs_weights_and_figures(build, monkeypatch, stack, case):
    env, env_config, settings = CASES[case]
    if case == "no critic" and stack == "modelv2":
        settings = settings | {"use_gae": False, "batch_mode": "complete_episodes"}
    assert_learns_as_rllib(
        build, monkeypatch, lambda: config_for(stack, env, "PPO", env_config, lr=3e-4, **settings)
    )


@pytest.mark.parametrize("model", [own.Encoding, own.Module])
def test_it_serves_a_model_of_the_users_own(build, monkeypatch, model):
    assert_learns_as_rllib(build, monkeypatch, lambda: with_model(model, KeyHolder))


def first_choice(observation):
    return 0


@pytest.mark.parametrize("stack", STACKS)
def test_it_holds_a_student_and_then_adds_the_penalty(build, monkeypatch, stack):
    imitate = {"teacher": first_choice, "steps": 64, "lr": 1e-4}
    assert_learns_as_rllib(build, monkeypatch, lambda: config_for(stack, Scripted), imitate=imitate)


def test_a_wrapped_loss_is_still_called(build):
    algo, calls = build(configure(config_for("rlmodule", Scripted))), []
    learner = algo.learner_group._learner
    plain = learner.compute_loss_for_module
    learner.compute_loss_for_module = lambda **given: calls.append(1) or plain(**given)
    algo.train()
    assert len(calls) == 4


def test_a_callback_still_sees_each_minibatch(build):
    sizes = []

    class Counts(RLlibCallback):
        def on_learn_on_batch(self, *, train_batch, **kwargs):
            sizes.append(len(train_batch))

    build(configure(config_for("modelv2", Scripted).callbacks(Counts))).train()
    assert sizes == [32] * 4


def test_a_remote_modelv2_worker_sends_columns_that_join_with_other_samples(build):
    algo = build(configure(config_for("modelv2", Scripted, num_env_runners=1)))
    drawn = [
        algo.env_runner_group.foreach_env_runner(lambda w: w.sample(), local_env_runner=False)[0]
        for _ in range(2)
    ]
    joined = concat_samples(drawn)["default_policy"]
    assert are_numbered(joined["obs"])
    layout, order = algo.get_policy().model.network.layout, np.random.permutation(len(joined))
    env, possible = Scripted({}), set()
    for env.episodes, env.time in product(range(2), range(7)):
        possible.add((env.time, *layout.pack([env.observe()]).to_rows()[0]))
    rows = layout.from_rows(joined["obs"][order]).to_rows()
    assert {(time, *row) for time, row in zip(joined["t"][order], rows, strict=True)} <= possible
    train_until_changed(algo)
    sent = algo.env_runner_group.foreach_env_runner(lambda worker: worker.get_weights())
    np.testing.assert_equal(sent[1], sent[0])


def learner_for(space):
    torch.manual_seed(0)
    ops = make(space)
    model = torch.nn.ModuleList([ops, last := torch.nn.Linear(ops.network.width, 4)])

    def predict(batch):
        given = batch["obs"]
        outputs = last(ops.network.features(ops.read(given) if ops.are_rows(given) else given))
        return outputs[:, :3], outputs[:, 3]

    descent = Descent(torch.optim.Adam(model.parameters(), 1e-3, fused=True), 1.0, skips=False)
    return ops, Step(model, predict, Loss(Categorical, 0.2, 10, True, True), descent)


def batch_for(ops, observations):
    torch.manual_seed(1)
    count = len(observations)
    resident = Resident(ops.network.layout.pack(observations), torch.device("cpu"))
    return {
        "obs": numbered_rows(resident, np.arange(count)),
        "actions": torch.randint(3, (count,)),
        "action_dist_inputs": torch.randn(count, 3),
        "action_logp": -torch.rand(count) - 0.5,
        "advantages": torch.randn(count),
        "value_targets": torch.randn(count),
    }


RATES = torch.tensor([1e-3, 1, 1, -0.01, 0.2])


def assert_static_shapes_change_nothing(space, observations, minibatches, prepare=lambda _: None):
    (ops, step), (other_ops, other_step) = learner_for(space), learner_for(space)
    batch, static = batch_for(ops, observations), StaticSteps(other_step, other_ops)
    prepare(static)
    for rows in minibatches:
        expected = step(taken(batch, rows, "cpu"), RATES, reports=True)
        torch.testing.assert_close(static.learn(batch, [rows], RATES), [expected])
        torch.testing.assert_close(other_step.descent.flat, step.descent.flat)


@pytest.mark.parametrize("seed", range(25))
def test_spare_rows_change_neither_figures_nor_gradients(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    observations = [member(space, rng) for _ in range(6)]
    assert_static_shapes_change_nothing(space, observations, [np.array([4, 0, 5, 0])])


@pytest.mark.parametrize("seed", range(25))
def test_prepared_inputs_change_neither_features_nor_gradients(seed, monkeypatch):
    monkeypatch.setattr("rllib_ext.models.backends.torch_prepared._CHUNK", 4)
    rng = np.random.default_rng(seed)
    ops = make(space := random_space(rng))
    batch = ops.network.layout.pack([member(space, rng) for _ in range(6)])
    found = []
    for prepares in (False, True):
        rows = rows_for("cpu", batch, np.arange(6), prepares)
        ops.start_recording()
        features = torch.cat([ops.encode(rows[own])[0] for own in ([4, 0, 4], [1, 5])])
        loss = features.square().sum() + sum(weight.sum() for weight in ops.parameters())
        gradients = torch.autograd.grad(loss, list(ops.parameters())) if loss.requires_grad else ()
        found.append((features, gradients, sorted(ops.take_samples())))
    torch.testing.assert_close(found[1][:2], found[0][:2], atol=1e-4, rtol=1e-4)
    assert found[1][2] == found[0][2]


@pytest.mark.parametrize("prepares", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_blocks_change_neither_features_nor_rows_nor_gradients(seed, prepares, monkeypatch):
    rng = np.random.default_rng(seed)
    ops = make(space := Sequence(random_space(rng)))
    seen = [tuple(member(space.feature_space, rng) for _ in range(n)) for n in (0, 3, 0, 7, 1, 0)]
    rows, found = rows_for("cpu", ops.network.layout.pack(seen), np.arange(6), prepares), []
    for block in (10**9, 2 * ops.network.options.width):
        monkeypatch.setattr("rllib_ext.models.backends.torch_blocks._BLOCK", block)
        features, forward = ops.encode(rows)
        assert (len(forward.rows[()]) > 1) == (block < 10**9)
        loss = features.square().sum() + forward.encoded(()).sum()
        gradients = torch.autograd.grad(loss, list(ops.parameters()), materialize_grads=True)
        found.append((features, forward.encoded(()), gradients))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_prepared_batchs_statistics_follow_all_of_it(monkeypatch):
    monkeypatch.setattr("rllib_ext.models.backends.torch_prepared._CHUNK", 100)
    ops = make(Sequence(Box(0, 2000, (1,))))
    batch = ops.network.layout.pack([(np.float32([number]),) for number in range(2000)])
    ops.start_recording()
    ops.encode(rows_for("cpu", batch, np.arange(8), prepares=True))
    (sample,) = ops.take_samples().values()
    assert 800 < sample.mean() < 1200


@pytest.mark.slow
def test_the_whole_update_compiles_as_one_graph_with_few_variants():
    from torch._dynamo.testing import CompileCounterWithBackend

    from benchmarks.relic import scenes
    from benchmarks.workloads import Varied

    compiler, rng = CompileCounterWithBackend("eager"), np.random.default_rng(0)

    def compile_it(static):
        static.replayed = torch.compile(
            static.update, backend=compiler, fullgraph=True, dynamic=False
        )

    observations = [players for players, _ in scenes("large", 4096)]
    minibatches = [rng.permutation(4096)[:512] for _ in range(40)]
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        space = Varied({"size": "large"}).observation_space
        assert_static_shapes_change_nothing(space, observations, minibatches, compile_it)
    assert 1 <= compiler.frame_count <= 8


def test_gradients_that_are_not_finite_are_dropped_and_end_training_in_time(caplog):
    rng, space = np.random.default_rng(0), Box(-1, 1, (2,))
    ops, step = learner_for(space)
    batch, epochs = batch_for(ops, [member(space, rng) for _ in range(4)]), Epochs(ops)
    batch["advantages"][0] = torch.nan
    before = tree.map_structure(torch.clone, step.descent.weights)
    epochs.learn(step, batch, [np.arange(4)] * 99, 1, 0, 0, reports_all=False)
    assert "99 gradients were not finite" in caplog.text
    torch.testing.assert_close(step.descent.weights, before)
    with pytest.raises(DivergenceError, match="100 gradients in a row"):
        epochs.learn(step, batch, [np.arange(4)], 1, 0, 0, reports_all=False)
