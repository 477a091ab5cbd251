import numpy as np
import pytest
import tensorflow as tf
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple
from ray.rllib.utils.spaces.repeated import Repeated

from rllib_ext import Select
from rllib_ext.actions import ActionLayout
from rllib_ext.errors import SettingError, SpaceError
from rllib_ext.inference.runtime import new_session
from rllib_ext.models.backends.onnx_ops import OnnxOps
from rllib_ext.models.backends.tf_ops import TFOps
from rllib_ext.models.backends.torch_kernels import QuickLinear, QuickTanh
from rllib_ext.models.backends.torch_ops import TorchOps
from rllib_ext.models.encoder import EntityNetwork, ForwardPass, Linear
from rllib_ext.models.options import Options
from rllib_ext.rllib.old_stack.stock_sampler import Padder
from tests.spaces import member, players_space, random_space


def make(space, actions=None, shaken=True, **options):
    """`shaken` moves the weights that start at zero, so that they count."""
    parsed = Options.parse(options)
    torch.manual_seed(0)
    ops = TorchOps(
        EntityNetwork(parsed.layout(space), ActionLayout(actions or Discrete(2)), parsed)
    )
    for weight in ops.parameters() if shaken else ():
        weight.data += 0.1 * torch.randn_like(weight)
    return ops


def features(ops, *observations):
    return ops.encode(ops.network.layout.pack(observations))[0].detach().numpy()


def encoded(network, ops, columns):
    forward = ForwardPass.of_steps(ops, network.steps, columns)
    return network.features(forward), forward


def with_head(network, features, forward):
    """Features beside logits, so that one comparison covers both."""
    ops, head = forward.ops, network.head
    outputs = ops.columns(ops.concat([features] * sum(head.inputs)), 0, sum(head.inputs))
    return ops.concat([features, ops.clip(head.logits(forward, outputs), -9.0, None)])


def assert_frameworks_agree(ops, observations):
    network, batch = ops.network, ops.network.layout.pack(observations)
    expected = with_head(network, *ops.encode(batch))
    assert expected.isfinite().all()
    weights = {name: weight.numpy() for name, weight in ops.state_dict().items()}
    for one_thread in (False, True):
        graph = OnnxOps(
            {name: value.copy for name, value in weights.items()},
            network.weights.constants,
            one_thread,
        )
        names = network.layout.names
        inputs = [
            graph.input(n, c.dtype, (n, *c.shape))
            for n, c in zip(names, batch.columns, strict=True)
        ]
        graph.output(
            "out", with_head(network, *encoded(network, graph, inputs)), ("batch", "width")
        )
        (actual,) = new_session(graph.model(frozen=True).SerializeToString(), 1).run(
            None, batch.as_dict()
        )
        np.testing.assert_allclose(actual, expected.detach(), atol=1e-5, rtol=1e-5)

    twin = TFOps(network)
    for name, value in weights.items():
        twin.weights[name].assign(value)
    direction = torch.randn_like(expected) / expected.numel()
    with tf.GradientTape() as tape:
        actual = with_head(network, *twin.encode(tf.constant(batch.to_rows())))
        loss = tf.reduce_sum(actual * direction.numpy())
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-5, rtol=1e-5)
    if network.weights.trainable:
        (expected * direction).sum().backward()
        gradients = tape.gradient(loss, dict(twin.weights))
        for name, weight in ops.named_parameters():
            assert weight.grad.isfinite().all()
            np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-5)


@pytest.mark.parametrize("seed", range(40))
def test_torch_tensorflow_and_onnx_agree_on_random_spaces(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    for empty in (0.25, 1.0):
        assert_frameworks_agree(make(space), [member(space, rng, empty) for _ in range(5)])


RICH = Dict(
    me=Box(-100, 100, (2,)),
    players=players_space(most=30),
    walls=Sequence(Dict(view=Box(0, 255, (3, 9, 12), np.uint8), kind=MultiDiscrete([500, 3]))),
    map=Box(0, 1, (20, 17, 2)),
    grid=Box(-1, 1, (4, 3)),
    action_mask=Dict(pick=MultiBinary(3), move=MultiBinary(2)),
)
RICH_ACTIONS = Dict(
    pick=Select("players", 3), move=Discrete(2), push=Box(0, 1), cell=Select("grid", 4)
)
RICH_OPTIONS = {"attention_layers": 2, "tables": {"grid": {"presence_column": 1}}}


@pytest.mark.parametrize("empty", [0.3, 1.0])
@pytest.mark.parametrize("origin", ["me", 1])
def test_they_agree_on_attention_images_masks_and_select(empty, origin):
    rng = np.random.default_rng(0)
    observations = [member(RICH, rng, empty) for _ in range(70)]
    observations[0]["grid"][:2, 1] = 0
    ops = make(RICH, RICH_ACTIONS, relative={"players.location": origin}, **RICH_OPTIONS)
    assert_frameworks_agree(ops, observations)


@pytest.mark.parametrize("seed", range(15))
def test_an_observation_is_encoded_alike_in_any_batch(seed):
    rng = np.random.default_rng(seed)
    space = Tuple([random_space(rng), players_space(most=40)])
    ops, observations = make(space, attention_layers=1), [member(space, rng) for _ in range(50)]
    alone = np.concatenate([features(ops, observation) for observation in observations])
    np.testing.assert_allclose(features(ops, *observations), alone, atol=1e-4)


def test_the_graphs_limits_equal_those_on_the_host():
    ops, rng = make(RICH, RICH_ACTIONS, **RICH_OPTIONS), np.random.default_rng(1)
    observations = [member(RICH, rng, 0.3) for _ in range(30)]
    observations[0]["grid"][:2, 1] = observations[1]["grid"][:, 1] = 0
    batch, choices = ops.network.layout.pack(observations), ops.network.choices
    expected = np.concatenate(
        [choices.allowed(batch, restriction) for restriction in choices.restrictions], axis=1
    )
    logits = ops.network.head.masked(ops.encode(batch)[1], torch.zeros(expected.shape))
    for _, _, restriction in choices.discrete:
        counts = restriction.part.counts.tolist()
        possible = torch.cat(
            [own.softmax(1) > 0 for own in logits[:, restriction.span].split(counts, 1)], 1
        )
        np.testing.assert_array_equal(possible, expected[:, restriction.span])


def test_order_counts_only_through_weights_that_start_at_zero():
    space = players_space()
    first, second = (
        {"items": items, "location": [9, 9], "status": [0, len(items) / 3]}
        for items in ([1, 2], [3])
    )
    env_actions = [[first, second], [second, first], [first | {"items": [2, 1]}, second]]
    for options, blind in (({"shaken": False}, True), ({"position": False}, True), ({}, False)):
        base, *others = features(make(space, **options), *env_actions)
        assert [np.allclose(base, other, atol=1e-6) for other in others] == [blind, blind]


@pytest.mark.parametrize(
    ("space", "values", "expected"),
    [
        (Box(9000, 9999, (2,)), [9000, 9999], [-1, 1]),
        (Box(0, 1, (128,)), [0.5] * 128, [0] * 128),
        (Box(10**12, 10**12 + 10, (1,), np.int64), [10**12 + 6], [0.2]),
        (Box(0, 255, (1,), np.uint8), [255], [1]),
        (Box(3, 3, (1,)), [3], [0]),
        (Box(-np.inf, np.inf, (2,)), [-1000, 0], [-np.log(1001), 0]),
        (Box(np.float32([0, -3.4e38]), np.float32([4, 3.4e38])), [1, 5], [-0.5, np.log(6)]),
        (Box(0, 32767, (1,), np.int16), [9], [np.log(10)]),
        (Box(0, np.inf, (1,)), [np.inf], [np.log(1e38)]),
        (Discrete(3, start=1), 3, [0, 0, 1]),
        (MultiBinary(2), [0, 1], [0, 1]),
    ],
)
def test_numbers_are_scaled_and_nothing_else_is(space, values, expected):
    np.testing.assert_allclose(features(make(space), values)[0], expected, atol=1e-5)


def test_weights_do_not_depend_on_declared_limits():
    def shapes(rows, n):
        ops = make(Dict(units=rows, action_mask=MultiBinary(n)), Select("units", n))
        return {
            name: weight.shape for name, weight in ops.named_parameters()
        }, ops.network.head.inputs

    assert shapes(Repeated(Box(0, 1), 4), 4) == shapes(Sequence(Box(0, 1)), 400)


def test_a_relative_field_ignores_where_the_group_stands():
    ops = make(players_space(), relative={"location": 0})
    here, there = (
        [{"items": [], "status": [0, 0], "location": [x + shift, 0]} for x in (1, 5)]
        for shift in (0, 50)
    )
    np.testing.assert_allclose(*features(ops, here, there), atol=1e-6)


class Doubled:
    def __init__(self, field, weights):
        self.width, self.layer = 4, Linear(weights, field.size, 4)

    def __call__(self, ops, column):
        return self.layer(ops, column * 2.0)


class TorchOnly(torch.nn.Linear):
    width = 4

    def __init__(self, field, weights):
        super().__init__(field.size, 4)

    def forward(self, ops, column):
        return super().forward(column)


def test_users_encoders_are_trained():
    observations = [member(players_space(), np.random.default_rng(0), empty=0)]
    assert_frameworks_agree(make(players_space(), encoders={"status": Doubled}), observations)
    ops = make(players_space(), encoders={"status": TorchOnly})
    ops.encode(ops.network.layout.pack(observations))[0].sum().backward()
    assert dict(ops.named_parameters())["users_modules.0.weight"].grad.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"widht": 8}, "Did you mean 'width'"),
        ({"width": 0}, "'width' must be a positive integer"),
        ({"attention_layers": 1, "attention_heads": 5}, "divisor of width"),
        ({"ignore": "items"}, "a list of fields"),
        ({"relative": {"location": "nowhere"}}, "names 'nowhere'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((SettingError, SpaceError), match=message):
        make(players_space(), **options)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="They need oneDNN.")
def test_quick_kernels_equal_torchs(monkeypatch):
    for name in ("mkl_is_slow", "_onednn_is_quicker"):
        monkeypatch.setattr(f"rllib_ext.models.backends.torch_kernels.{name}", lambda: True)
    quick = torch.nn.Sequential(QuickLinear(256, 256), QuickTanh())
    plain = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh())
    plain.load_state_dict(quick.state_dict())
    x = torch.randn(64, 256, requires_grad=True)
    results = [
        (net(x), *torch.autograd.grad(net(x).square().sum(), [x, *net.parameters()]))
        for net in (quick, plain)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    assert [type(layer(x).grad_fn).__name__ for layer in quick] == [
        "_LinearBackward",
        "_TanhBackward",
    ]


def test_padding_equals_rllibs_where_that_is_right():
    from ray.rllib.models.preprocessors import get_preprocessor

    player = {
        "items": Repeated(MultiDiscrete([2, 3]), 3),
        "pair": Tuple([Box(0, 1, (2, 2)), Discrete(4)]),
    }
    space, rng = Repeated(Dict(player), 4), np.random.default_rng(0)
    observations, padder = [member(space, rng) for _ in range(9)], Padder(space)
    expected = list(map(get_preprocessor(space)(space).transform, observations))
    np.testing.assert_array_equal(padder.pad(padder.layout.pack(observations)), expected)
