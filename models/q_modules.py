"""The entity model for DQN and SAC."""

from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.dqn.dqn_catalog import DQNCatalog
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.algorithms.sac.sac_catalog import SACCatalog
from ray.rllib.algorithms.sac.torch.default_sac_torch_rl_module import DefaultSACTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.models.base import ENCODER_OUT
from torch import Tensor, nn

from rllib_ext.actions.choices import FORBIDDEN
from rllib_ext.actions.drawing import epsilon_greedy
from rllib_ext.actions.kinds import FloatPart
from rllib_ext.actions.layout import STRUCTURED
from rllib_ext.errors import SettingError, SpaceError

from .backends.torch_ops import TorchOps
from .encoder import EntityNetwork
from .encoder.observations import read_observations
from .rl_module import Batch, EntityModuleBase, encode, over_time

FORWARD = "run"


class Reader(nn.Module):
    """An entity network before one of RLlib's encoders, so optimizers and targets cover both."""

    def __init__(self, network: EntityNetwork, encoder: nn.Module) -> None:
        super().__init__()
        self.entities, self.inner = TorchOps(network), encoder

    def forward(self, batch: Batch) -> Batch:
        features, forward = encode(self.entities, batch)
        return {**self.inner({**batch, Columns.OBS: features}), FORWARD: forward}

    def get_initial_state(self) -> Any:
        return getattr(self.inner, "get_initial_state", dict)()


def _read_once(reader: Any, batch: Batch) -> Batch:
    """With observations that are decoded and uploaded, for all the networks that read them."""
    if Columns.STATE_IN in batch:  # A pass has no time axis.
        return batch
    entities = reader.entities
    return dict(batch) | {
        key: read_observations(entities, entities.network, batch[key])[0]
        for key in (Columns.OBS, Columns.NEXT_OBS)
    }


def _require_one_part(module: EntityModuleBase, algorithm: str, floats: bool) -> None:
    if module.network.actions.is_structured:
        raise SpaceError(f"{algorithm} cannot learn {STRUCTURED}. PPO, APPO and IMPALA can.")
    if module.network.critic:
        raise SettingError(f"{algorithm} cannot honour the options 'critic' and 'critic_only'.")
    part, *others = module.network.actions.parts
    fits = floats if isinstance(part, FloatPart) else not part.leaf.shape
    if others or part.path or not fits:
        kinds = "Discrete, Select or Box of floats" if floats else "Discrete or Select"
        raise SpaceError(
            f"{algorithm} takes one {kinds} as its action. PPO takes {module.action_space}."
        )


class EntityDQNModule(EntityModuleBase, DefaultDQNTorchRLModule):
    """A forbidden action has the value -inf, so it is never taken and never a target."""

    algorithm = "DQN"
    backbone_catalog = DQNCatalog
    algorithm_settings = (
        "double_q",
        "dueling",
        "epsilon",
        "num_atoms",
        "std_init",
        "v_max",
        "v_min",
    )

    def check_spaces(self) -> None:
        _require_one_part(self, "DQN", floats=False)
        is_scored = self.network.head.selects or self.network.scores_places
        if is_scored and self.model_config["num_atoms"] > 1:
            raise SettingError(
                "num_atoms must be 1 with a Select action, and with the option 'boards'."
            )

    def add_entities(self) -> None:
        self.encoder: nn.Module = Reader(self.network, self.encoder)

    def _qf_forward_helper(self, batch: Batch, encoder: Any, head: Any) -> Batch:
        encoded, network = encoder(batch), self.network

        def scored(advantages: Any, hidden: Tensor) -> Tensor:
            return over_time(network.head.scores, encoded[FORWARD], advantages(hidden))

        head = (
            {**head, "af": partial(scored, head["af"])}
            if self.uses_dueling
            else partial(scored, head)
        )
        outputs: Batch = super()._qf_forward_helper(batch, lambda _: encoded, head)
        if network.head.narrows(encoded[FORWARD]):
            values = outputs["qf_preds"]
            allowed = network.head.allowed(encoded[FORWARD]).view_as(values)
            allowed[..., 0] |= ~allowed.any(-1)
            outputs["qf_preds"] = values.masked_fill(~allowed, -torch.inf)
        return outputs

    def epsilon(self, timestep: int) -> float:
        self.epsilon_schedule.update(timestep)
        return float(self.epsilon_schedule.get_current_value())

    def _forward_inference(self, batch: Batch, **kwargs: Any) -> Batch:
        return self._act(batch, 0.0)

    def _forward_exploration(self, batch: Batch, t: int = 0, **kwargs: Any) -> Batch:
        return self._act(batch, self.epsilon(t))

    @torch.no_grad()
    def _act(self, batch: Batch, epsilon: float) -> Batch:
        outputs = self.compute_q_values(batch)
        values = outputs["qf_preds"]
        flat = values.flatten(0, -2).clamp(min=FORBIDDEN).numpy(force=True)
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        actions = torch.from_numpy(epsilon_greedy(flat, epsilon, rng)).view(values.shape[:-1])
        state = {key: outputs[key] for key in (Columns.STATE_OUT,) if key in outputs}
        return {Columns.ACTIONS: actions, **state}

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        """RLlib's own joins observations with `torch.cat`, which packed rows do not allow."""
        batch = _read_once(self.encoder, batch)
        following = {Columns.OBS: batch[Columns.NEXT_OBS]}
        if Columns.NEXT_STATE_IN in batch:
            following[Columns.STATE_IN] = batch[Columns.NEXT_STATE_IN]
        outputs: Batch = self.compute_q_values(batch)
        with torch.no_grad():
            target = self.forward_target(following)
            if self.uses_double_q:
                outputs["qf_next_preds"] = self.compute_q_values(following)["qf_preds"]
        outputs["qf_target_next_preds"] = target["qf_preds"]
        if self.num_atoms > 1:
            outputs["qf_target_next_probs"] = target["qf_probs"]
        return outputs


class EntitySACModule(EntityModuleBase, DefaultSACTorchRLModule):
    """The actor and each critic have an entity network of their own, as they have an encoder."""

    algorithm = "SAC"
    backbone_catalog = SACCatalog
    algorithm_settings = ("twin_q",)

    def check_spaces(self) -> None:
        _require_one_part(self, "SAC", floats=True)
        actions = self.network.actions
        if actions.parts[0].is_open_ended and actions.scales_open_boxes:
            raise SpaceError(
                f"SAC squashes actions into their bounds, and {self.action_space} lacks some. "
                "Give it finite bounds, or use PPO."
            )

    def add_entities(self) -> None:
        for name in ("pi_encoder", "qf_encoder", "qf_twin_encoder"):
            if hasattr(self, name):
                # Each has an optimizer, so they must not share an encoder of the user's own.
                network = deepcopy(self.network) if self.network.users_encoders else self.network
                setattr(self, name, Reader(network, getattr(self, name)))

    def _policy(self, observations: Any) -> Tensor:
        encoded = self.pi_encoder({Columns.OBS: observations})
        return self.logits(encoded[FORWARD], self.pi(encoded[ENCODER_OUT]))

    @torch.no_grad()
    def _forward_inference(self, batch: Batch, **kwargs: Any) -> Batch:
        return {Columns.ACTION_DIST_INPUTS: self._policy(batch[Columns.OBS])}

    def _forward_train(self, batch: Batch, **kwargs: Any) -> Batch:
        batch = _read_once(self.pi_encoder, batch)
        if not self.network.actions.has_choices:
            return dict(self._forward_train_continuous(batch))
        now = {Columns.OBS: batch[Columns.OBS]}
        log_probs = self._policy(batch[Columns.OBS]).log_softmax(-1)
        outputs = {"action_log_probs": log_probs, "action_probs": log_probs.exp()}
        with torch.no_grad():
            log_probs = self._policy(batch[Columns.NEXT_OBS]).log_softmax(-1)
            outputs |= {"action_log_probs_next": log_probs, "action_probs_next": log_probs.exp()}
            outputs["q_target_next"] = self.forward_target(
                {Columns.OBS: batch[Columns.NEXT_OBS]}, False
            )
        outputs["qf_preds"] = outputs["qf_twin_preds"] = self._qf_forward_train_helper(
            now, self.qf_encoder, self.qf, False
        )
        if self.twin_q:
            outputs["qf_twin_preds"] = self._qf_forward_train_helper(
                now, self.qf_twin_encoder, self.qf_twin, False
            )
        return outputs

    def _qf_forward_train_helper(
        self, batch: Batch, encoder: Any, head: Any, squeeze: bool = True
    ) -> Tensor:
        encoded = encoder(batch)
        values: Tensor = self.network.head.scores(encoded[FORWARD], head(encoded[ENCODER_OUT]))
        return values.squeeze(-1) if squeeze else values
