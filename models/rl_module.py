"""The entity model for RLlib's default API stack."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from ray.rllib.algorithms.appo.torch.default_appo_torch_rl_module import DefaultAPPOTorchRLModule
from ray.rllib.algorithms.ppo.ppo_catalog import PPOCatalog
from ray.rllib.core.columns import Columns
from ray.rllib.core.learner.utils import make_target_network
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from rllib_ext.errors import SettingError

from .backends.torch_ops import TorchOps, scaling_of_format_1
from .encoder import EntityNetwork, ForwardPass
from .encoder.meaning import require_format_1_checksums, require_meaning
from .encoder.observations import read_observations
from .model_keys import MODULE_DEFAULTS, backbone_config, check_model_config
from .options import (
    FORMAT_VERSION,
    OPTIONS_KEY,
    format_version,
    read_options,
    require_format_version,
)
from .summary_distribution import SummaryDistribution

_SIGNATURE = "rllib_ext_signature"

Batch = dict[str, Any]


class EntityModuleBase(TorchRLModule):
    """Puts the entity network around one of RLlib's default modules, which follows in the MRO.

    That module is built for a flat Box of the network's features, so `model_config` holds for it.
    """

    #: Whose default module follows.
    algorithm: str
    backbone_catalog: type[Catalog]
    #: The keys of `model_config` that the algorithm adds.
    algorithm_settings: tuple[str, ...] = ()

    def __init__(
        self, *, model_config: Any = None, catalog_class: Any = None, **kwargs: Any
    ) -> None:
        if dataclasses.is_dataclass(model_config):
            model_config = dataclasses.asdict(model_config)  # type: ignore[arg-type]
        if catalog_class is not None:
            self.backbone_catalog = catalog_class
        model_config = {"max_seq_len": MODULE_DEFAULTS["max_seq_len"], **(model_config or {})}
        # Past the default module's own `__init__`, which would build a catalog for the raw space.
        TorchRLModule.__init__(self, model_config=model_config, **kwargs)
        self.train()

    def setup(self) -> None:
        if self.backbone_catalog is type(self).backbone_catalog:  # A user's may read any key.
            check_model_config(type(self), self.model_config)
        given = self.model_config.get(OPTIONS_KEY, {})
        options = read_options(given)
        if options.layer_norm:
            raise SettingError(
                "The option 'layer_norm' is for the ModelV2 API stack. Set fcnet_use_layernorm in "
                "model_config."
            )
        layout = options.layout(self.observation_space)
        actions = options.actions(self.action_space, layout)
        seen = [bool(self.model_config.get(f"lstm_use_prev_{key}")) for key in ("action", "reward")]
        self.network = EntityNetwork(
            layout, actions, options, seen[0], seen[1], options.surroundings(self.observation_space)
        )
        if options.tables:
            self.network.padded = dataclasses.replace(options, tables={}).layout(
                self.observation_space
            )
        self._sign(scales_open_boxes=format_version(given) > 1)
        self.check_spaces()
        features = spaces.Box(-np.inf, np.inf, (self.network.width,))
        self.catalog = self.backbone_catalog(
            features, self._backbone_actions(), backbone_config(self.model_config, actions)
        )
        self.action_dist_cls = (
            SummaryDistribution
            if actions.is_structured
            else self.backbone_catalog(
                features, actions.policy_space(), self.model_config
            ).get_action_dist_cls(self.framework)
        )
        super().setup()
        self.add_entities()

    def check_spaces(self) -> None:
        """Refuse what the algorithm cannot learn."""

    def add_entities(self) -> None:
        """Give the default module's networks their `TorchOps`."""
        raise NotImplementedError

    def _backbone_actions(self) -> spaces.Space[Any]:
        """An action space whose distribution has as many inputs as the head needs."""
        head = self.network.head
        if self.network.actions.is_structured:
            return spaces.Discrete(sum(head.inputs))
        return self.network.actions.policy_space(
            [
                restriction.part.policy_space()
                if restriction.target is None
                else spaces.Discrete(width)
                for restriction, width in zip(head.choices.restrictions, head.inputs, strict=True)
            ]
        )

    def train(self, mode: bool = True) -> "EntityModuleBase":
        # RLlib sets the mode around every forward pass, and walking the layers is slow.
        if mode != self.training:
            super().train(mode)
        return self

    def logits(self, forward: ForwardPass, outputs: Tensor) -> Tensor:
        if not (self.network.head.narrows(forward) or forward.place_scores):
            return outputs
        return over_time(self.network.head.logits, forward, outputs)

    def _sign(self, scales_open_boxes: bool) -> None:
        """RLlib's states hold only arrays, so the signature is the bytes of its JSON."""
        self.network.actions.scales_open_boxes = scales_open_boxes
        facts = {
            "format_version": FORMAT_VERSION,
            "meaning": self.network.meaning,
            "scales_open_boxes": scales_open_boxes,
        }
        self._signature = np.frombuffer(bytearray(json.dumps(facts).encode()), np.uint8)

    def get_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return {**super().get_state(*args, **kwargs), _SIGNATURE: self._signature}

    def set_state(self, state: dict[str, Any]) -> None:
        """Weights of the right shapes may still mean something else, so states are signed."""
        signature = np.asarray(state.get(_SIGNATURE, self._signature))
        if signature.shape == (3,):
            require_format_version(signature[0])
            require_format_1_checksums(signature[1:].tolist(), self.network)
            self._sign(scales_open_boxes=False)
            state = scaling_of_format_1(self) | state
        elif not np.array_equal(signature, self._signature):
            facts = json.loads(signature.astype(np.uint8).tobytes())
            require_format_version(facts["format_version"])
            require_meaning(facts["meaning"], self.network.meaning)
            self._sign(facts["scales_open_boxes"])
        super().set_state({key: value for key, value in state.items() if key != _SIGNATURE})

    def get_metadata(self) -> dict[str, Any]:
        return {**super().get_metadata(), "rllib_ext_format_version": FORMAT_VERSION}


def encode(entities: TorchOps, batch: Batch) -> tuple[Tensor, ForwardPass]:
    """Features, with a time axis if the module has a state."""
    network = entities.network
    forward, leading = read_observations(entities, network, batch[Columns.OBS])
    features = network.features(forward)
    if Columns.STATE_IN in batch:
        features = features.view(-1, leading[1] if len(leading) > 1 else 1, network.width)
    return features, forward


def over_time(
    function: Callable[[ForwardPass, Tensor], Tensor], forward: ForwardPass, outputs: Tensor
) -> Tensor:
    """Apply a function of the head, which knows no time axis."""
    found = function(forward, outputs.flatten(0, -2))
    # A structured action that has been drawn is a tuple of columns.
    return found if isinstance(found, tuple) else found.reshape(*outputs.shape[:-1], -1)


@torch.no_grad()
def _start_undecided(head: nn.Module) -> None:
    """A small last layer, as RLlib's ModelV2 has, starts all actions and all values level."""
    *_, last = (layer for layer in head.modules() if isinstance(layer, nn.Linear))
    last.weight *= 0.01
    last.bias.zero_()


class EntityRLModule(EntityModuleBase, DefaultAPPOTorchRLModule):
    """For PPO, APPO and IMPALA. Options go in `model_config={"entity": {...}}`."""

    algorithm = "PPO"
    backbone_catalog = PPOCatalog

    def add_entities(self) -> None:
        self.entities = TorchOps(self.network)
        if type(self.catalog) is PPOCatalog:
            for head in (self.pi, getattr(self, "vf", None)):
                if head is not None:
                    _start_undecided(head)

    def _forward(self, batch: Batch, **kwargs: Any) -> Batch:
        return self._around(super()._forward, batch)

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        return self._around(super()._forward_train, batch)

    def _around(self, backbone: Any, batch: Batch) -> Batch:
        features, forward = encode(self.entities, batch)
        outputs: Batch = backbone({**batch, Columns.OBS: features})
        outputs[Columns.ACTION_DIST_INPUTS] = self.logits(
            forward, outputs[Columns.ACTION_DIST_INPUTS]
        )
        if self.network.critic and Columns.EMBEDDINGS in outputs:
            # RLlib's losses hand nothing else on to `compute_values`.
            parts = [outputs[Columns.EMBEDDINGS], self._hidden_value(forward, features)]
            outputs[Columns.EMBEDDINGS] = torch.cat(parts, dim=-1)
        return outputs

    def _hidden_value(self, forward: ForwardPass, features: Tensor) -> Tensor:
        value = self.network.hidden_value(forward, features.flatten(0, -2))
        shape = (*features.shape[:-1], 1)
        return features.new_zeros(shape) if value is None else value.view(shape)

    def compute_values(self, batch: Batch, embeddings: Tensor | None = None) -> Any:
        hidden = None
        if embeddings is None:
            features, forward = encode(self.entities, batch)
            batch = {**batch, Columns.OBS: features}
            hidden = self._hidden_value(forward, features) if self.network.critic else None
        elif self.network.critic:
            embeddings, hidden = embeddings[..., :-1], embeddings[..., -1:]
        values = super().compute_values(batch, embeddings)
        return values if hidden is None else values + hidden[..., 0]

    def make_target_networks(self) -> None:
        super().make_target_networks()
        self._old_entities = make_target_network(self.entities)

    def get_target_network_pairs(self) -> Sequence[Any]:
        return [*super().get_target_network_pairs(), (self.entities, self._old_entities)]

    def forward_target(self, batch: Batch) -> Batch:
        features, forward = encode(self._old_entities, batch)
        outputs = super().forward_target({**batch, Columns.OBS: features})
        key = TARGET_NETWORK_ACTION_DIST_INPUTS
        return {key: self.logits(forward, outputs[key])}

    def get_non_inference_attributes(self) -> list[str]:
        return [*super().get_non_inference_attributes(), "_old_entities"]
