"""What the torch and TensorFlow ModelV2 classes share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.models import MODEL_DEFAULTS, ModelCatalog
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.spaces.space_utils import get_original_space

from rllib_ext.actions.layout import STRUCTURED, refuse_with_structured
from rllib_ext.errors import ObservationError, SettingError
from rllib_ext.ragged import Layout, RaggedBatch

from .encoder import EntityNetwork, ForwardPass, Tensor
from .encoder.last_action import coded_action, coded_width
from .encoder.observations import read_observations
from .layer_norms import add_layer_norms
from .model_keys import backbone_config, check_modelv2_config
from .options import STORED, Options, TeamOptions, read_options, stored_layouts, with_spaces
from .stock_sampler import CheckedObservations


def rows_space(layout: Layout) -> Box:
    """What a policy on the fast sampler is told that it observes: one cell for each column."""
    return Box(0, 0, (len(layout.columns),), np.int8)


def network_of(config: Mapping[str, Any]) -> EntityNetwork:
    """From a `custom_model_config` that holds its spaces."""
    surroundings = config[STORED].get("surroundings")
    return EntityNetwork(*stored_layouts(config), read_options(config), surroundings=surroundings)


class EntityModelV2(CheckedObservations):
    """The entity network around RLlib's `FullyConnectedNetwork`, for a framework to complete."""

    ops: Any
    view_requirements: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # For `use_lstm`, RLlib derives a class that puts the LSTM after the whole model. Ours
        # belongs after the backbone, before masks and `Select`, so build the plain class instead.
        if cls.__module__ == ModelCatalog.__module__:
            return cls.__bases__[-1](*args, **kwargs)
        return super().__new__(cls)

    def build(
        self,
        obs_space: Any,
        action_space: Any,
        num_outputs: int,
        model_config: dict[str, Any],
        options: Mapping[str, Any],
        framework: str,
    ) -> None:
        check_modelv2_config(model_config, on_fast_sampler=False)
        config = {**model_config.get("custom_model_config", {}), **options}
        if "observations" not in config.get(STORED, {}):
            for name in ("tables", "history", *TeamOptions.__annotations__):
                if config.get(name) and config[name] != getattr(Options, name, None):
                    raise SettingError(
                        f"The option {name!r} needs the sampler of rllib_ext.configure."
                    )
            config = with_spaces(config, get_original_space(obs_space), action_space)
            if "custom_model_config" in model_config and model_config is not MODEL_DEFAULTS:
                model_config["custom_model_config"] = config  # A checkpoint stores this.
        self.reads_rows = bool(config[STORED].get("rows"))
        #: Until this is set, RLlib is trying the model out on batches of zeros.
        self.started = False
        self.network = network_of(config)
        head, actions = self.network.head, self.network.actions
        if actions.is_structured and not self.reads_rows:
            raise SettingError(
                f"To learn {STRUCTURED}, call rllib_ext.configure, with torch or tf2."
            )
        if actions.is_structured and model_config.get("lstm_use_prev_action"):
            refuse_with_structured("lstm_use_prev_action")
        #: A custom action distribution has inputs of its own, which no mask fits.
        self.takes_masks = num_outputs == actions.outputs
        if not self.takes_masks and (head.choices.limited or self.network.scores_places):
            raise SettingError(
                "custom_action_dist cannot be combined with masks or Select, nor with boards."
            )
        self.backbone = ModelCatalog.get_model_v2(
            Box(-np.inf, np.inf, (self.network.width,)),
            # RLlib's LSTM cannot be built for a discrete last action, so it gets a coded one.
            Box(-np.inf, np.inf, (coded_width(actions.in_batches),))
            if model_config.get("use_lstm")
            else action_space,
            sum(head.inputs) if head.selects else num_outputs,
            backbone_config(MODEL_DEFAULTS | model_config, actions)
            | {"custom_model": None, "custom_model_config": {}},
            framework,
            "backbone",
        )
        if self.network.options.layer_norm:
            add_layer_norms(self.backbone)
        for name, requirement in self.backbone.view_requirements.items():
            if name == SampleBatch.PREV_ACTIONS:
                requirement.space = action_space
            self.view_requirements.setdefault(name, requirement)

    def forward(self, input_dict: Any, state: list[Tensor], seq_lens: Tensor) -> tuple[Tensor, Any]:
        given = input_dict[SampleBatch.OBS]
        is_packed = isinstance(given, RaggedBatch | ForwardPass) or self.ops.are_rows(given)
        if self.reads_rows and not is_packed:
            if self.started:
                raise ObservationError(
                    f"This policy reads packed observations, not {type(given).__name__} values. "
                    "Pass `layout.pack(observations).to_rows()`, or call rllib_ext.compute_actions."
                )
            given = self.ops.blank_rows(given)
        forward, _ = read_observations(self.ops, self.network, given)
        features = self.network.features(forward)
        self._hidden_value = self.network.hidden_value(forward, features)
        if forward.forbidden is not None and not self.takes_masks:
            raise SettingError("custom_action_dist cannot be combined with a mask in info.")
        inputs = {"obs": features, "obs_flat": features}
        for name in (SampleBatch.PREV_ACTIONS, SampleBatch.PREV_REWARDS):
            if name in self.backbone.view_requirements:
                inputs[name] = input_dict[name]
        if SampleBatch.PREV_ACTIONS in inputs and hasattr(self.backbone, "cell_size"):
            actions = self.network.actions
            last = actions.leaves(inputs[SampleBatch.PREV_ACTIONS])
            inputs[SampleBatch.PREV_ACTIONS] = coded_action(self.ops, actions, last)
        outputs, state = self.backbone.forward(inputs, state, seq_lens)
        return self.network.head.logits(forward, outputs), state

    def value_function(self) -> Tensor:
        value, hidden = self.backbone.value_function(), self._hidden_value
        return value if hidden is None else value + self.ops.reshape(hidden, (-1,))

    def get_initial_state(self) -> Any:
        return self.backbone.get_initial_state()
