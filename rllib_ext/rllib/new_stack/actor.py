"""An RLModule as the collector's actor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import convert_to_numpy

from rllib_ext.rollout.actors import Decision, Memory
from rllib_ext.rollout.records import Waiting


class ModuleActor:
    """Its extras are the module's outputs. The parts of a state are under (STATE_OUT, number)."""

    def __init__(self, module: Any, timestep: Callable[[], int] = int) -> None:
        self.module, self.timestep = module, timestep
        self.explore = True
        self.actions = module.network.actions
        self.initial_state = convert_to_numpy(module.get_initial_state())
        self.states = Memory(tree.flatten(self.initial_state))
        module.eval()

    def decide(self, waiting: Waiting) -> Decision:
        module, batch = self.module, {Columns.OBS: waiting.observations}
        if self.initial_state:
            states = self.states.read(waiting.slots, waiting.fresh)
            tensors = [torch.from_numpy(state).to(module.entities.device) for state in states]
            batch[Columns.STATE_IN] = tree.unflatten_as(self.initial_state, tensors)
        with torch.no_grad():
            if self.explore:
                outputs = module.forward_exploration(batch, t=self.timestep())
            else:
                outputs = module.forward_inference(batch)
            if Columns.ACTIONS not in outputs:
                self._draw(outputs)
        extras = {
            (Columns.STATE_OUT, index): state.numpy(force=True)
            for index, state in enumerate(tree.flatten(outputs.pop(Columns.STATE_OUT, ())))
        }
        self.states.write(waiting.slots, list(extras.values()))
        actions = [self._array(part) for part in self.actions.leaves(outputs.pop(Columns.ACTIONS))]
        return Decision(
            actions, extras | {key: self._array(value) for key, value in outputs.items()}
        )

    def _draw(self, outputs: dict[str, Any]) -> None:
        module, logits = self.module, outputs[Columns.ACTION_DIST_INPUTS]
        if self.explore:
            distribution = module.get_exploration_action_dist_cls().from_logits(logits)
            outputs[Columns.ACTIONS] = distribution.sample()
            outputs[Columns.ACTION_LOGP] = distribution.logp(outputs[Columns.ACTIONS])
            return
        distribution = module.get_inference_action_dist_cls().from_logits(logits)
        # RLlib takes the mean of a squashed Gaussian without squashing it.
        squash = getattr(distribution, "_squash", lambda action: action)
        outputs[Columns.ACTIONS] = squash(distribution.to_deterministic().sample())
        outputs[Columns.ACTION_LOGP] = logits.new_zeros(logits.shape[:-1])

    def _array(self, tensor: torch.Tensor) -> np.ndarray:
        """Without the time axis of one step that a recurrent module has."""
        array = tensor.numpy(force=True)
        return array[:, 0] if self.initial_state and array.ndim > 1 else array

    def nested(self, extras: dict[Any, Any]) -> dict[str, Any]:
        """`extras` as RLlib's episodes hold them."""
        outputs = {key: values for key, values in extras.items() if isinstance(key, str)}
        if (Columns.STATE_OUT, 0) in extras:
            states = [extras[Columns.STATE_OUT, index] for index in range(len(self.states.initial))]
            outputs[Columns.STATE_OUT] = tree.unflatten_as(self.initial_state, states)
        return outputs
