"""Mends RLlib's own sampler, for policies whose model asks for it and for no others.

RLlib's preprocessors match fields by order, check one step in a hundred, take any 128 numbers for
Atari memory and ignore `start`. A model cannot see any of that, and RLlib gives it no say in its
connectors, so `install` wraps the function that creates them.
"""

from functools import cache
from typing import Any

import numpy as np
from ray.rllib.connectors.action.immutable import ImmutableActionsConnector
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.connectors.connector import ActionConnector, AgentConnector, ConnectorContext
from ray.rllib.connectors.registry import register_connector
from ray.rllib.connectors.util import create_connectors_for_policy
from ray.rllib.evaluation import rollout_worker
from ray.rllib.policy.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from ray.rllib.utils.spaces.space_utils import get_original_space
from ray.rllib.utils.typing import ActionConnectorDataType

from rllib_ext.actions import ActionLayout
from rllib_ext.actions.kinds import FloatPart
from rllib_ext.errors import SettingError, SpaceError
from rllib_ext.models.backends.torch_ops import TorchOps
from rllib_ext.models.encoder.network import Network
from rllib_ext.models.encoder.padding import Padding
from rllib_ext.models.modelv2 import network_of
from rllib_ext.models.options import STORED, Options, read_options, stored_layouts
from rllib_ext.models.stock_sampler import CheckedObservations
from rllib_ext.models.summary_distribution import refuse_sampling
from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.custom import Converted
from rllib_ext.ragged.layout import walk
from rllib_ext.ragged.leaves import Categories, Leaf, Numbers
from rllib_ext.ragged.paths import column_name
from rllib_ext.ragged.steps import StepLayout

from .tf_weights import accept_format_1


class Padder:
    """Writes what RLlib's preprocessors would, from a checked batch."""

    def __init__(self, space: Any) -> None:
        self.layout = Layout(space)
        network = Network(self.layout, Options())
        self._padding = Padding(self.layout, network.weights)
        self._ops, self.size = TorchOps(network), self._padding.size
        for path, node in walk(self.layout.root):
            is_resized = isinstance(node, Leaf) and node.shape == (210, 160, 3)
            is_lost = isinstance(node, Converted) or bool(path and _too_fine(node))
            if path == self._padding.unbounded or is_resized or is_lost:
                raise SpaceError(
                    f"RLlib's own sampler would damage {column_name(path)}. Call "
                    "rllib_ext.configure, with torch or tf2."
                )

    def pad(self, batch: RaggedBatch) -> np.ndarray:
        """One flat vector for each observation; a lone Box or MultiBinary stays as it is."""
        root = self.layout.root
        if isinstance(root, Leaf) and not isinstance(root, Categories):
            return batch.arrays[0]
        return np.asarray(self._padding.flat(self._ops.read(batch)))


def _too_fine(node: Any) -> bool:
    """Whether float32 cannot tell apart the values within a Box's bounds."""
    if not isinstance(node, Numbers) or np.can_cast(node.stored_dtype, np.float32):
        return False
    low, high = (bound[node.bounded].astype(np.float64) for bound in (node.low, node.high))
    return bool(((high > low) & (np.maximum(-low, high) > 2**16 * (high - low))).any())


class CheckedPreprocessor(ObsPreprocessorConnector):
    """Takes the place of RLlib's preprocessor, in its sampler and in `compute_single_action`."""

    def __init__(self, ctx: ConnectorContext, space: Any) -> None:
        AgentConnector.__init__(self, ctx)
        self.space = space
        config = ctx.config["model"]["custom_model_config"]
        self.padder = None if config.get(STORED, {}).get("rows") else Padder(space)
        self.layout = self.padder.layout if self.padder else stored_layouts(config)[0]
        self.steps = StepLayout(self.layout, 1 if self.padder else read_options(config).history)
        if config.get(STORED, {}).get("surroundings"):
            self.steps = network_of(config).steps
        self.choices = None
        if STORED in config:
            self.choices = read_options(config).choices(self.layout, stored_layouts(config)[1])
        #: It sees one agent at a time, so it cannot tell whether another has a choice.
        self.plays_alone = set(ctx.config["policies"]) == {DEFAULT_POLICY_ID}

    def is_identity(self) -> bool:
        return False

    def transform(self, ac_data: Any) -> Any:
        def source(_: int) -> str:
            return f"environment {ac_data.env_id}"

        if self.choices and self.choices.actions.is_structured:
            refuse_sampling()
        step = ac_data.data
        for key in step.keys() & {SampleBatch.OBS, SampleBatch.NEXT_OBS}:
            batch = self.steps.pack([step[key]], source)
            if self.choices and not (step.get("terminateds") or step.get("truncateds")):
                batch = self.choices.with_info_masks(batch, [step.get(SampleBatch.INFOS)], source)
                if self.padder and batch.forbidden is not None:
                    raise SettingError(
                        "RLlib's own sampler cannot apply an action_mask in info. Move it into the "
                        "observation, or call rllib_ext.configure, with torch or tf2."
                    )
                if self.plays_alone:
                    self.choices.check(batch, source)
            step[key] = (
                self.padder.pad(batch) if self.padder else self.steps.completed(batch).to_rows()
            )[0]
        return ac_data

    def to_state(self) -> tuple[str, Any]:
        return CheckedPreprocessor.__name__, self.space

    @staticmethod
    def from_state(ctx: ConnectorContext, params: Any) -> "CheckedPreprocessor":
        return CheckedPreprocessor(ctx, params)


class AddActionStarts(ActionConnector):
    """RLlib's distributions count from 0, whatever a space's `start` is."""

    def __init__(self, ctx: ConnectorContext, space: Any) -> None:
        super().__init__(ctx)
        self.space, self.actions = space, ActionLayout(space)

    def transform(self, ac_data: Any) -> Any:
        action, states, fetches = ac_data.output
        output = (self.shift(action), states, fetches)
        return ActionConnectorDataType(ac_data.env_id, ac_data.agent_id, ac_data.input_dict, output)

    def shift(self, action: Any) -> Any:
        pairs = zip(self.actions.parts, self.actions.leaves(action), strict=True)
        return self.actions.nest(
            [
                np.reshape(value, part.leaf.shape) + part.leaf.starts
                if isinstance(part.leaf, Categories)
                else value
                for part, value in pairs
            ]
        )

    def to_state(self) -> tuple[str, Any]:
        return AddActionStarts.__name__, self.space

    @staticmethod
    def from_state(ctx: ConnectorContext, params: Any) -> "AddActionStarts":
        return AddActionStarts(ctx, params)


def _create_connectors(policy: Any, config: Any) -> None:
    create_connectors_for_policy(policy, config)
    if not isinstance(getattr(policy, "model", None), CheckedObservations):
        return
    if config.observation_filter != "NoFilter":
        raise SettingError(
            "observation_filter would shift list lengths and categories. Leave it unset: the "
            "model scales numbers by their bounds."
        )
    ctx = ConnectorContext.from_policy(policy)
    stored = policy.config["model"]["custom_model_config"].get(STORED, {})
    space = get_original_space(policy.observation_space)
    if not stored.get("rows") and not policy.agent_connectors[ObsPreprocessorConnector]:
        raise SettingError(
            "This model needs preprocessor_pref and _disable_preprocessor_api unset."
        )
    policy.agent_connectors.remove(ObsPreprocessorConnector.__name__)
    policy.agent_connectors.prepend(CheckedPreprocessor(ctx, space))

    starts = AddActionStarts(ctx, policy.action_space)
    if stored.get("rows"):
        starts = AddActionStarts(ctx, stored_layouts({STORED: stored})[1].root)
    if config.normalize_actions and not stored.get("rows") and stored.get("format_version") != 1:
        _refuse_unscaled(starts.actions)
    if not starts.actions.is_structured and any(
        isinstance(part.leaf, Categories) and (part.starts.any() or len(part.leaf.shape) > 1)
        for part in starts.actions.parts
    ):
        policy.action_connectors.insert_before(ImmutableActionsConnector.__name__, starts)
        # `Algorithm.compute_single_action` skips the action connectors.
        compute = policy.compute_single_action

        def compute_single_action(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
            action, *rest = compute(*args, **kwargs)
            return starts.shift(action), *rest

        policy.compute_single_action = compute_single_action


def _refuse_unscaled(actions: ActionLayout) -> None:
    for part in actions.parts:
        if not (isinstance(part, FloatPart) and part.is_open_ended):
            continue
        centre, radius = part.scaling
        if centre.any() or (radius != 1).any():
            raise SettingError(
                f"RLlib's own sampler does not scale {part.name}, as it has an open bound. Give it "
                "finite bounds, or set normalize_actions=False."
            )


@cache
def install() -> None:
    accept_format_1()
    rollout_worker.create_connectors_for_policy = _create_connectors
    for connector in (CheckedPreprocessor, AddActionStarts):
        register_connector(connector.__name__, connector)
