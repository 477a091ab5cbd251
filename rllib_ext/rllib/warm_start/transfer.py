"""Writes an old model's weights into a new one."""

from collections.abc import Callable

import numpy as np

from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.axes import Axis, Label, width_of
from rllib_ext.models.encoder.statistics import Row

from .carrying import MARGIN, MASKED_MARGIN, carried_embedding, carried_inputs, carried_outputs
from .contents import Contents
from .facts import require_agreement
from .layers import Backbone, Layer, Stage
from .matching import pairs
from .renaming import moves, renamer
from .restructuring import pass_through_head
from .settings import backbone_advice, require_same_backbone_settings
from .summary import summary


def transfer(old: Contents, new: Contents) -> list[str]:
    """Returns the lines that say what was kept, added and dropped. `old` takes the new names."""
    moved = moves(old.named(), new.named())
    old.rename(renamed := renamer(moved))
    require_agreement(old, new, renamed)
    carrier = _Carrier(old, new)
    carrier.entities()
    carrier.statistics()
    if old.backbone and new.backbone:
        if new.model.network.actions.is_structured > old.model.network.actions.is_structured:
            pass_through_head(old, new)
        carrier.backbone(old.backbone, new.backbone)
    else:
        require_same_backbone_settings(old, new)
    carrier.others()
    return summary(old, new, moved) + carrier.notes


class _Carrier:
    def __init__(self, old: Contents, new: Contents) -> None:
        self.old, self.new, self.notes = old, new, list[str]()
        self.margin = MASKED_MARGIN if new.is_masked else MARGIN

    def _tables(self, place: str) -> Callable[[Label], np.ndarray]:
        return lambda label: self.old.layers[place, *label].handles[0].read()

    def entities(self) -> None:
        old, new, embeddings = self.old, self.new, set()
        if old.networks.keys() != new.networks.keys():
            raise SettingError(
                f"Its encoders and heads were {list(old.networks)}, and are {list(new.networks)}. "
                "Give them the names that they had."
            )
        before = {(place, own.name): own for place, own in old.segments()}
        for (place, name), own in {(at, own.name): own for at, own in new.segments()}.items():
            if own.embedding and (source := before.get((place, name))):
                embeddings.add(label := (place, *own.embedding[0]))
                (table,) = new.layers[label].handles
                table.write(carried_embedding(source, own, table.read(), self._tables(place)))
        for label, layer in new.layers.items():
            if label in old.layers and label not in embeddings:
                advice = "Set the option 'width' as it was."
                self._carry(old.layers[label], layer, " ".join(label).strip(), advice, label[0])
            elif layer.is_added:
                layer.clear()
        for label, layer in old.layers.items():
            if label not in new.layers and layer.added_to in new.layers:
                self._fold(layer, new.layers[layer.added_to], label[0])

    def _fold(self, gone: Layer, into: Layer, place: str) -> None:
        """Keep what a layer added when its inputs were as usual."""
        (weight, bias), kept = (own.read() for own in gone.handles), into.handles[1]
        _, gain = carried_inputs(weight, gone.inputs or (), (), weight, self._tables(place))
        kept.write(kept.read() + bias + gain)

    def _carry(self, old: Layer, new: Layer, name: str, advice: str, place: str = "") -> None:
        free = [new.inputs is not None, new.outputs is not None]
        for was, shape in zip(old.shapes, new.shapes, strict=False):
            is_free = free[-len(shape) :] if any(free) else [False] * len(shape)
            sizes = zip(was, shape, is_free, strict=False)
            fits = len(was) == len(shape) and all(a == b or any_ for a, b, any_ in sizes)
            if not fits or len(old.handles) != len(new.handles):
                raise SettingError(
                    f"The weight {name!r} was shaped {was}, and is {shape}. {advice}"
                )
        values = [own.read() for own in old.handles]
        if old.inputs is not None and new.inputs is not None:
            fresh = new.handles[0].read()
            if old.outputs is not None:  # Its columns are still the old ones.
                fresh = np.resize(fresh, (len(fresh), values[0].shape[1]))
            values[0], gain = carried_inputs(
                values[0], old.inputs, new.inputs, fresh, self._tables(place)
            )
            values[1:] = [bias + gain for bias in values[1:]]
        if old.outputs is not None and new.outputs is not None:
            # A layer without a bias has no way to make a choice unlikely.
            if not old.bias:
                raise SettingError(f"The weight {name!r} needs a bias to follow other actions.")
            affine = carried_outputs(np.vstack(values), old.outputs, new.outputs, self.margin)
            values = [affine[:-1], affine[-1]][-len(values) :]
        for handle, own in zip(new.handles, values, strict=True):
            handle.write(own)

    def statistics(self) -> None:
        """Their counts come along, so that the first batch weighs no more than any later one."""
        for label in self.new.tables.keys() & self.old.tables.keys():
            old, new = self.old.tables[label], self.new.tables[label]
            assert old.outputs and new.outputs
            before, after = pairs(old.outputs[0], new.outputs[0])
            table = new.handles[0].read()
            is_fixed = table[Row.COUNT] < 0
            table[:, after] = old.handles[0].read()[:, before]
            table[Row.COUNT, is_fixed] = -1
            new.handles[0].write(table)

    def backbone(self, old: Backbone, new: Backbone) -> None:
        if _forms(old.policy) != _forms(new.policy):
            raise SettingError(
                f"Its backbone was {_forms(old.policy)}, and is {_forms(new.policy)}. "
                + backbone_advice(self.old, self.new)
            )
        self._carry_stages(old.policy, new.policy)
        if new.constants:
            self._require_constant_deviations(old, new)
        shared = [sum(own in each.policy for own in each.value) for each in (old, new)]
        if _forms(old.value) == _forms(new.value) and shared[0] >= shared[1]:
            self._carry_stages(old.value[shared[1] :], new.value[shared[1] :])
        elif new.value:
            new.value[-1].layers[0].clear()
            self.notes.append(
                "The value starts anew: it had layers of its own, and now shares the policy's "
                "(vf_share_layers)."
            )

    def _carry_stages(self, old: list[Stage], new: list[Stage]) -> None:
        for before, after in zip(old, new, strict=True):
            for source, target in zip(before.layers, after.layers, strict=True):
                self._carry(source, target, f"backbone {after.form}", "Keep the action as it was.")

    def _require_constant_deviations(self, old: Backbone, new: Backbone) -> None:
        source, target = (
            next(own.layers[0] for own in reversed(each.policy) if own.layers)
            for each in (old, new)
        )
        weights = np.abs(source.handles[0].read()).sum(axis=0)
        if source.outputs and target.outputs:
            affine = np.stack([weights, np.zeros_like(weights)])
            weights = carried_outputs(affine, source.outputs, target.outputs)[0]
        if weights[-new.constants :].any():
            raise SettingError(
                "Its deviations depended on the observation. Set 'free_log_std' to false, and keep "
                "the action out of a ForEach or a Chain, whose deviations are always free."
            )

    def others(self) -> None:
        """By name and shape. The layers around an encoder or a head are known by their sizes."""
        old, new = self.old.others, self.new.others
        for name in sorted(old.keys() ^ new.keys()):
            state = "is gone" if name in old else "is new"
            raise SettingError(f"The weight {name!r} {state}. Give the model the layers it had.")
        places = dict.fromkeys(new, "")
        for place, axis in self.new.features.items():
            before = self.old.features[place]
            if not (self.new.backbone or self._same_inputs(before, axis, place)):
                for name in self._beside(before, axis, 0, place):
                    old[name].inputs, new[name].inputs, places[name] = before, axis, place
        before, axis = self.old.outputs, self.new.outputs
        if not (self.new.backbone or _same_outputs(before, axis)):
            for name in self._beside(before, axis, 1, ""):
                old[name].outputs, new[name].outputs = before, axis
        advice = "Give it the size that it had."
        for name, layer in new.items():
            self._carry(old[name], layer, name, advice, places[name])

    def _same_inputs(self, old: Axis, new: Axis, place: str) -> bool:
        probe = np.arange(1.0, width_of(old) + 1)[:, None]
        fresh = np.zeros((width_of(new), 1))
        carried, gain = carried_inputs(probe, old, new, fresh, self._tables(place))
        return np.array_equal(carried, probe) and not gain.any()

    def _beside(self, old: Axis, new: Axis, side: int, place: str) -> list[str]:
        """The matrices that read the features of `place`, on side 0, or give the outputs."""
        widths = width_of(old), width_of(new)
        shapes = {
            name: tuple(zip(self.old.others[name].shapes[0], own.shapes[0], strict=False))
            for name, own in self.new.others.items()
        }
        matrices = {name: own for name, own in shapes.items() if len(own) == 2}
        found = [name for name, own in matrices.items() if own[side] == widths]
        if self.new.is_built_in and (reader := place.rpartition(".")[0]):  # Of DQN or SAC.
            return [name for name in found if name.startswith(reader)][:1]
        # A width that has not changed may also be that of a hidden layer, or of another encoder.
        is_unclear = widths[0] == widths[1] and any(
            own[1 - side] == widths for own in matrices.values()
        )
        if side == 0:
            alike = [key for key, own in self.new.features.items() if width_of(own) == widths[1]]
            is_unclear |= len(alike) > 1
        if is_unclear or not found:
            what = f"reads the features of {place!r}" if side == 0 else "gives the action's inputs"
            raise SettingError(
                f"The space has changed, and the sizes of the model's weights do not tell which "
                f"{what}. Have one linear layer do so, with a size ({widths[1]}) that no other has."
            )
        return found


def _same_outputs(old: Axis, new: Axis) -> bool:
    probe = np.arange(1.0, 2 * width_of(old) + 1).reshape(2, -1)
    return np.array_equal(carried_outputs(probe, old, new), probe)


def _forms(stages: list[Stage]) -> str:
    return ", ".join(own.form for own in stages)
