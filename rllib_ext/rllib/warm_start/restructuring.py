"""Passes a plain action's logits through the head of a structured one, which has more layers.

The backbone gives them as its first outputs. Each crosses the head's ReLUs as two numbers, its
positive and its negative part.
"""

from dataclasses import replace

import numpy as np

from rllib_ext.actions.choosers import Floats
from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.axes import LOG_DEVIATIONS, as_aspect, width_of
from rllib_ext.models.encoder.structured_head import INPUTS
from rllib_ext.models.encoder.weights import Linear

from .contents import Contents
from .layers import Handle, Layer


def pass_through_head(old: Contents, new: Contents) -> None:
    """Afterwards, the last layer of the `new` backbone is written as that of a plain action."""
    assert new.backbone
    network, named, names = new.model.network, new.named(), old.named()
    kept = {own: layers for own, layers in network.head.layers.items() if own.part.name in names}
    axis = tuple(named[own.part.name] for own in kept)
    count, most = width_of(axis), min(network.options.width // 2, INPUTS)
    if count > most:
        raise SettingError(
            f"Its action has {count} choices and numbers, and the layers of a ForEach or a Chain "
            f"have room for {most}, which is half of the option 'width'. Keep the action plain."
        )

    def write(linear: Linear, columns: np.ndarray) -> None:
        weight, bias = new.layers["", *linear.label].handles
        values = weight.read()
        _write_first(weight, np.pad(columns, ((0, len(values) - len(columns)), (0, 0))))
        _write_first(bias, np.zeros(columns.shape[1]))

    write(network.head.state, np.kron(np.eye(count), [1, -1]))
    start = 0
    for layers, segment in zip(kept.values(), axis, strict=True):
        write(layers.hidden, np.eye(2 * count, 2 * segment.width, -2 * start))
        write(layers.output, np.kron(np.eye(segment.width), [[1], [-1]]))
        start += segment.width

    floats = [own for own in kept if isinstance(own, Floats)]
    labels = [network.weights.labels[kept[own].log_deviations] for own in floats]
    deviations = as_aspect(tuple(named[own.part.name] for own in floats), LOG_DEVIATIONS)
    stage, size = new.backbone.policy[-1], width_of(axis + deviations)
    weight, bias = stage.layers[0].handles

    def write_bias(values: np.ndarray) -> None:
        _write_first(bias, values[:count])
        ends = np.cumsum([own.width for own in deviations], dtype=int)
        for label, own in zip(labels, np.split(values[count:], ends), strict=False):
            new.layers["", *label].handles[0].write(own)

    plain: Layer = replace(
        stage.layers[0],
        weight=Handle(
            lambda: np.resize(weight.read(), (len(weight.read()), size)),
            lambda values: _write_first(weight, values[:, :count]),
        ),
        bias=Handle(lambda: np.zeros(size), write_bias),
        outputs=axis + deviations,
    )
    stage.layers[0], new.backbone.constants = plain, size - count


def _write_first(handle: Handle, columns: np.ndarray) -> None:
    values = handle.read()
    values[..., : columns.shape[-1]] = columns
    handle.write(values)
