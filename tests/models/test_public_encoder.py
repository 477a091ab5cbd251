"""`EntityEncoder`, `ActionHead` and their TensorFlow twins, with no Ray running."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence
from ray.rllib.models.repeated_values import RepeatedValues

from rllib_ext import Layout, ObservationError, Select
from rllib_ext.errors import SettingError
from rllib_ext.models import ActionHead, EntityEncoder, TFActionHead, TFEntityEncoder
from rllib_ext.models.backends.torch_ops import TorchOps
from rllib_ext.models.encoder.network import Network
from rllib_ext.models.encoder.padding import Padding
from rllib_ext.models.options import Options
from tests.spaces import member, players_space, random_space


def padded(space, observations, one_hot):
    network = Network(Layout(space), Options())
    padding = Padding(network.layout, network.weights)
    forward = TorchOps(network).read(network.layout.pack(observations))
    return padding.nested(forward, (len(observations),), one_hot, RepeatedValues)


def twins(space, **options):
    encoder, twin = EntityEncoder(space, **options), TFEntityEncoder(space, **options)
    for name, weight in encoder.ops.named_parameters():
        twin.ops.weights[name].assign(weight.detach().numpy())
    return encoder, twin


def close(actual, expected):
    actual, expected = (x.detach() if torch.is_tensor(x) else x for x in (actual, expected))
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_every_form_of_a_batch_gives_the_same_features(seed):
    rng = np.random.default_rng(seed)
    space = random_space(rng)
    seen, (encoder, twin) = [member(space, rng) for _ in range(5)], twins(space)
    batch, expected = Layout(space).pack(seen), encoder(seen).features
    assert expected.shape == (5, encoder.width)
    for given in (batch, {"obs": batch.to_rows()}):
        close(encoder(given).features, expected)
        close(twin(given).features, expected)
    for one_hot in (False, True):
        close(encoder({"obs": padded(space, seen, one_hot)}).features, expected)
        close(encoder(padded(space, seen, one_hot)).features, expected)


def test_tables_are_also_cut_from_padded_tensors():
    space = Dict(
        cars=Box(0, 1, (4, 3)),
        kinds=MultiDiscrete([2, 3, 4], start=[0, 1, 5]),
        left=MultiBinary(3),
        note=Discrete(2),
    )
    tables = {"cars": {"presence_column": 0}, "items": {"fields": ["kinds"], "mask": "left"}}
    seen = [member(space, np.random.default_rng(seed)) for seed in range(6)]
    for index, own in enumerate(seen):
        own["cars"][index % 4 :, 0] = 0
    encoder, twin = twins(space, tables=tables, ignore=["note"])
    tensors = padded(space, seen, one_hot=False)
    close(encoder({"obs": tensors}).features, encoder(seen).features)
    arrays = {key: tf.constant(value.numpy()) for key, value in tensors.items()}
    close(twin({"obs": arrays}).features, encoder(seen).features)


@pytest.mark.parametrize("make", [EntityEncoder, TFEntityEncoder])
def test_rows_come_ragged_or_padded(make):
    space = players_space()
    seen = [member(space, np.random.default_rng(seed)) for seed in range(6)]
    with torch.no_grad():
        encoded = make(space, width=8)(seen)
    lengths, players = list(map(len, seen)), [player for own in seen for player in own]
    ragged, dense = encoded.rows(), encoded.rows(padded=True)
    assert ragged.values.shape == (len(players), 8) and dense.values.shape == (6, max(lengths), 8)
    assert np.asarray([ragged.lengths, dense.lengths]).tolist() == [lengths, lengths]
    assert np.asarray(ragged.owners).tolist() == np.repeat(range(6), lengths).tolist()
    close(dense.values[dense.mask], ragged.values)
    assert not np.asarray(dense.values)[~np.asarray(dense.mask)].any()
    items = encoded.rows("items", padded=True)
    kinds = np.asarray(items.values[items.mask]).argmax(1).tolist()
    assert kinds == [item for player in players for item in player["items"]]


@pytest.mark.parametrize("kinds", [(EntityEncoder, ActionHead), (TFEntityEncoder, TFActionHead)])
def test_the_head_scores_entities_and_applies_masks(kinds):
    space = Dict(foes=Sequence(Box(-1, 1, (2,))), action_mask=Dict(move=MultiBinary(3)))
    encoder = kinds[0](space, width=4)
    head = kinds[1](encoder, Dict(move=Discrete(3), target=Select("foes", 5)))
    with torch.no_grad():
        encoded = encoder([{"foes": [[0.1, 0.2], [-0.5, 1]], "action_mask": {"move": [0, 1, 1]}}])
    assert head.inputs == 3 + 4
    (logits,) = np.asarray(head(encoder.ops.tensor(np.ones((1, 7), np.float32)), encoded))
    assert (logits > -1e8).tolist() == [0, 1, 1, 1, 1, 0, 0, 0]
    close(logits[3:5], np.asarray(encoded.rows("foes").values).sum(1) / 2)
    with pytest.raises(SettingError, match=r"head\.inputs=7"):
        head(encoder.ops.tensor(np.ones((1, 8), np.float32)), encoded)


def test_every_weight_gets_a_gradient_even_from_empty_lists():
    encoder, twin = twins(players_space(), attention_layers=1)
    encoder([[]]).features.sum().backward()
    assert all(weight.grad is not None for weight in encoder.parameters())
    assert len(twin.trainable_variables) == len(list(encoder.parameters()))


def test_mistakes_are_named():
    space = players_space()
    with pytest.raises(SettingError, match="'width'"):
        EntityEncoder(space, widht=3)
    with pytest.raises(SettingError, match="'select' is for the action head"):
        EntityEncoder(space, select="")
    with pytest.raises(ObservationError, match="expected RepeatedValues"):
        EntityEncoder(space)({"obs": torch.zeros(2, 9)})
    with pytest.raises(ObservationError, match="another space"):
        EntityEncoder(space)(Layout(Discrete(2)).pack([1]))


def test_it_needs_no_ray():
    code = "import sys; from rllib_ext.models import EntityEncoder; assert 'ray' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
