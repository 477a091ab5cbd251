"""The head of structured actions, against enumeration and across frameworks."""

from itertools import product

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple

from rllib_ext import Chain, ForEach, ObservationError, Select
from rllib_ext.actions.assembly import in_columns
from rllib_ext.errors import SpaceError
from rllib_ext.inference.runtime import new_session
from rllib_ext.models.backends.onnx_ops import OnnxOps
from rllib_ext.models.backends.tf_ops import TFOps
from rllib_ext.models.backends.torch_ops import TorchOps
from rllib_ext.models.encoder import EntityNetwork
from rllib_ext.models.encoder.structured_head import INPUTS, clipping
from rllib_ext.models.options import Options
from rllib_ext.ragged.node import BadValue
from tests.models.test_encoder import encoded
from tests.spaces import member
from tests.structured import ARMY, ORDERS, Army, Legacy

THINGS = Sequence(Box(-1, 1, ()), stack=True)


def make(observations, actions, seed=0, **options):
    parsed = Options.parse(options)
    layout = parsed.layout(observations)
    torch.manual_seed(seed)
    ops = TorchOps(EntityNetwork(layout, parsed.actions(actions, layout), parsed))
    for weight in ops.parameters():
        weight.data += 0.08 * torch.randn_like(weight)
    return ops


def through_head(network, features, forward):
    outputs = forward.ops.columns(forward.ops.concat([features] * INPUTS), 0, INPUTS)
    return network.head.logits(forward, outputs)


def draw(ops, observations, rng=None):
    """The actions, and the batch that holds them."""
    network, choices = ops.network, ops.network.choices
    batch = network.layout.pack(observations)
    _, *columns = through_head(network, *ops.encode(choices.with_noise(batch, rng)))
    columns = [own.detach().numpy() for own in columns]
    parts = network.actions.to_env(choices.assemble(batch, columns), True, True)
    return network.actions.split(parts), batch.extended(network.steps.decided, columns)


def summary(ops, batch):
    return through_head(ops.network, *ops.encode(batch))


def scored(ops, observation, actions, old_logps):
    """The logp, entropy and KL of each action, where all that is chosen is at one level."""
    network, choices = ops.network, ops.network.choices
    batch = network.layout.pack([observation] * len(actions))
    values = dict(zip(network.actions.paths, network.actions.stack(actions), strict=True))
    given = in_columns(choices.tree.root, choices._on_host(batch), values)
    arrays = [np.float32(own) for own in (*map(given.get, sorted(given)), old_logps)]
    return summary(ops, batch.extended(network.steps.decided, arrays)).detach().numpy().T


JOINT = np.array([[[1, 0], [0, 0]], [[0, 0], [0, 0]], [[1, 1], [0, 1]], [[1, 1], [1, 1]]])
SMALL = {
    "a chain under a joint mask, of which one row is absent": (
        Dict(jobs=THINGS, action_mask=MultiBinary([4, 2, 2])),
        Chain(job=Select("jobs", 4), b=Discrete(2), a=Discrete(2)),
        {"jobs": [0.1, -0.7, 0.9], "action_mask": JOINT},
        [{"job": j, "b": b, "a": a} for j, b, a in np.argwhere(JOINT[:3]).tolist()],
    ),
    "a MultiDiscrete that its mask makes a chain": (
        Dict(x=Box(-1, 1, ()), action_mask=MultiBinary([4, 2, 2])),
        MultiDiscrete([4, 2, 2], start=[0, 5, 0]),
        {"x": 0.5, "action_mask": JOINT},
        list(np.argwhere(JOINT) + np.array([0, 5, 0])),
    ),
    "a Select from two lists, beside flags": (
        Dict(foes=THINGS, allies=THINGS),
        Tuple([Select(["foes", "allies"]), MultiBinary(2)]),
        {"foes": [0.3], "allies": [-0.9, 0.8]},
        [(who, [a, b]) for who, a, b in product(range(3), range(2), range(2))],
    ),
    "a chain in the one row of a ForEach": (
        Dict(foes=THINGS, units=THINGS),
        ForEach("units", Chain(foe=Select("foes"), how=Discrete(3))),
        {"foes": [0.3, -0.8], "units": [0.5]},
        [[{"foe": foe, "how": how}] for foe, how in product(range(2), range(3))],
    ),
}


@pytest.mark.parametrize("case", SMALL)
def test_probabilities_entropy_and_kl_are_those_of_enumeration(case):
    *spaces, observation, allowed = SMALL[case]
    old, new = make(*spaces, seed=0), make(*spaces, seed=1)
    before, entropies, _ = scored(old, observation, allowed, np.zeros(len(allowed)))
    after, _, divergences = scored(new, observation, allowed, before)
    chances = np.exp(before)
    assert chances.sum() == pytest.approx(1, abs=1e-5) and np.ptp(chances) > 0.02
    assert chances @ entropies == pytest.approx(-chances @ before, abs=1e-5)
    assert chances @ divergences == pytest.approx(chances @ (before - after), abs=1e-5)

    layout = old.network.actions
    drawn = list(map(repr, draw(old, [observation] * 4000, np.random.default_rng(0))[0]))
    counts = [drawn.count(repr(own)) for own in layout.split(layout.stack(allowed))]
    assert sum(counts) == 4000
    np.testing.assert_allclose(np.divide(counts, 4000), chances, atol=0.03)


def test_floats_in_a_chain_have_the_density_of_their_gaussian():
    ops = make(THINGS, Chain(a=Box(-np.inf, np.inf, ()), b=Box(-np.inf, np.inf, ())))
    grid = np.linspace(-7, 7, 57)
    actions = [{"a": a, "b": b} for a, b in product(grid, grid)]
    logps, entropies, _ = scored(ops, [0.5], actions, np.zeros(len(actions)))
    chances = np.exp(logps) * 0.25**2
    assert chances.sum() == pytest.approx(1, abs=1e-3)
    assert chances @ entropies == pytest.approx(-chances @ logps, abs=1e-2)


UNITS = Sequence(Dict(x=Box(-1, 1, ()), action_mask=MultiBinary(3)))


@pytest.mark.parametrize("advantage", [1.0, -1.0])
def test_each_units_ratio_is_clipped_by_itself_and_idle_ones_add_nothing(advantage):
    ops = make(UNITS, ForEach("", Discrete(3)))
    masks = [[1, 1, 1], [0, 0, 0], [1, 0, 1], [1, 1, 0]]
    units = [{"x": x, "action_mask": own} for x, own in zip([0, 1, -1, 0.5], masks, strict=True)]
    _, batch = draw(ops, [units, [], units[1:2]], np.random.default_rng(0))
    logps = batch.arrays[-1].copy()
    assert logps[1] == 0 and summary(ops, batch)[0, 0].item() == pytest.approx(logps.sum() / 3)
    ratios = np.array([1.5, 9.0, 1.1, 0.5, 9.0])
    batch.arrays[-1][:] = logps - np.log(ratios)
    with clipping(torch.full((3,), advantage), 0.2):
        found = summary(ops, batch).detach().numpy()
    ratio, acting = np.exp(found[0, 0] - batch.arrays[-1][[0, 2, 3]].mean()), ratios[[0, 2, 3]]
    surrogate = min(advantage * ratio, advantage * ratio.clip(0.8, 1.2))  # As RLlib goes on.
    each = np.minimum(advantage * acting, advantage * acting.clip(0.8, 1.2))
    assert surrogate == pytest.approx(each.mean(), abs=1e-5) and not found[1:].any()


def test_the_summary_keeps_its_scale_with_any_number_of_units():
    ops = make(THINGS, ForEach("", Discrete(5)))
    _, batch = draw(ops, [[0.5] * 2, [0.5] * 500], np.random.default_rng(0))
    entropies = summary(ops, batch)[:, 1]
    assert (entropies > 0.5).all() and (entropies < np.log(5)).all()


@pytest.mark.parametrize("attention", [0, 1])
@pytest.mark.parametrize("seed", range(3))
def test_reordering_the_units_reorders_the_actions(seed, attention):
    rng = np.random.default_rng(seed)
    space = ForEach("units", Chain(foe=Select("foes"), how=Discrete(4)))
    ops = make(
        Dict(units=THINGS, foes=THINGS), space, seed, position=False, attention_layers=attention
    )
    units, foes = rng.uniform(-9, 9, 12), rng.uniform(-9, 9, 5)
    order, foes_order = rng.permutation(12), rng.permutation(5)
    both = [{"units": units, "foes": foes}, {"units": units[order], "foes": foes[foes_order]}]
    (first, second), batch = draw(ops, both)
    assert [first[unit] for unit in order] == [
        own | {"foe": foes_order[own["foe"]]} for own in second
    ]
    logps = batch.arrays[-1]
    assert np.ptp(logps) > 0.01
    np.testing.assert_allclose(logps[:12][order], logps[12:], atol=1e-4)


@pytest.mark.parametrize("empty", [0.25, 1])
def test_frameworks_draw_the_same_actions_from_the_same_noise(empty):
    ops, rng = make(ARMY, ORDERS), np.random.default_rng(0)
    network, steps = ops.network, ops.network.steps
    observations = [member(ARMY, rng, empty) for _ in range(9)]
    batch = network.choices.with_noise(network.layout.pack(observations), rng)
    expected = [own.detach().numpy() for own in summary(ops, batch)]
    weights = {name: weight.numpy() for name, weight in ops.state_dict().items()}

    graph = OnnxOps({k: own.copy for k, own in weights.items()}, network.weights.constants, False)
    columns = zip(steps.names, steps.inputs, strict=True)
    inputs = [graph.input(name, own.dtype, (name, *own.shape)) for name, own in columns]
    for index, value in enumerate(through_head(network, *encoded(network, graph, inputs))):
        graph.output(str(index), value, (f"rows{index}", *expected[index].shape[1:]))
    session = new_session(graph.model(frozen=True).SerializeToString(), 1)
    in_onnx = session.run(None, dict(zip(steps.names, batch.arrays, strict=True)))

    tf_ops = TFOps(network)
    for name, variable in tf_ops.weights.items():
        variable.assign(weights[name])
    for found in (in_onnx, summary(tf_ops, batch)):
        for own, wanted in zip(found, expected, strict=True):
            np.testing.assert_allclose(own, wanted, atol=1e-4)

    stored = draw(ops, observations, rng)[1]
    summary(ops, stored).sum().backward()
    assert all(weight.grad.isfinite().all() for weight in ops.parameters())
    np.testing.assert_allclose(
        summary(tf_ops, stored.to_rows()), summary(ops, stored).detach(), atol=1e-4
    )


@pytest.mark.parametrize("env", [Army(), Legacy()], ids=["army", "legacy"])
def test_random_play_is_allowed_and_passes_the_check_of_heuristics(env):
    choices = make(env.observation_space, env.action_space, **env.options).network.choices
    layout, rng, seen = choices.actions, np.random.default_rng(0), set()
    for seed in range(60):
        observation, info = env.reset(seed=seed)
        batch = choices.with_info_masks(choices.layout.pack([observation]), [info], str)
        (action,) = layout.split(layout.to_env(choices.at_random(batch, True, rng)[0], True, True))
        env.step(action)
        choices.require_allowed(batch, parts := layout.stack([action]))
        seen.add(repr(action))
        env.reset(seed=seed)
        env.step(layout.split(parts)[0])
    assert len(seen) > 50


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([0], "1 actions, but obs has 2 rows"),
        ([0, 1], r"1 for action\[\] in row 1 is masked"),
        ([0, 7], "7 is not in Discrete"),
    ],
)
def test_a_bad_action_is_named(action, message):
    choices = make(UNITS, ForEach("", Discrete(3))).network.choices
    batch = choices.layout.pack([[{"x": 0, "action_mask": [1, 0, 1]}] * 2] * 2)
    with pytest.raises(BadValue, match=message) as fault:
        choices.require_allowed(batch, choices.actions.stack([[2, 2], action]))
    assert fault.value.index == 1


def test_a_list_that_outgrows_its_padded_action_is_named():
    choices = make(THINGS, MultiDiscrete([3, 3]), for_each="").network.choices
    with pytest.raises(ObservationError, match=r"has 3 rows, but the action has room for 2 \(1\)"):
        choices.check(choices.layout.pack([[0.0], [0.0] * 3, []]), str)


PAIR = Dict(a=Discrete(2), b=Discrete(3))


@pytest.mark.parametrize(
    ("observations", "actions", "options", "message"),
    [
        (Dict(units=THINGS), ForEach("unit", Discrete(2)), {}, "ForEach at action.*'units'"),
        (Dict(a=Sequence(Dict(b=THINGS))), ForEach("a.b", Discrete(2)), {}, "in no list"),
        (THINGS, Sequence(Discrete(2)), {}, "option 'for_each'"),
        (THINGS, MultiDiscrete([2, 3]), {"for_each": ""}, "rows offer the same choices"),
        (THINGS, PAIR, {"chain": ["a", "c"]}, "names each part once"),
        (UNITS, ForEach("", Discrete(4)), {}, r"4 for action\[\]"),
        (UNITS, Tuple([ForEach("", Discrete(3))] * 2), {}, "could mask any"),
        (Dict(x=THINGS, action_mask=MultiBinary([2, 3])), PAIR, {}, "needs a Chain"),
        (Dict(x=THINGS, action_mask=MultiBinary([3, 2])), PAIR, {"chain": True}, r"shape \(2, 3\)"),
        (Dict(x=THINGS, action_mask=MultiBinary(4)), Select("x"), {}, "give it an n"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(observations, actions, options, message):
    with pytest.raises(SpaceError, match=message):
        make(observations, actions, **options)
