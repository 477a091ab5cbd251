"""An RLModule as the collector's actor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.utils.numpy import convert_to_numpy

from rllib_ext.inference.distributions import draw_actions, epsilon_greedy, require_finite
from rllib_ext.memory import Memory
from rllib_ext.ragged import RaggedBatch
from rllib_ext.rollout.actors import Decision
from rllib_ext.rollout.records import Waiting

from ..live_graph import LiveGraph

States = list[np.ndarray]


class ModuleActor:
    """Its extras are the module's outputs. The parts of a state are under (STATE_OUT, number)."""

    def __init__(self, module: Any) -> None:
        self.module, self.actions = module, module.network.actions
        self.explore = True
        #: Gives the number of steps so far, for exploration schedules.
        self.timestep: Callable[[], int] = int
        self.initial_state = convert_to_numpy(module.get_initial_state())
        self.states = Memory(tree.flatten(self.initial_state))

    def refresh(self) -> None:
        """Before each sample."""
        self.module.eval()

    def decide(self, waiting: Waiting) -> Decision:
        states = self.states.read(waiting.slots, waiting.fresh)
        decision, states = self._compute(waiting.observations, states)
        self.states.write(waiting.slots, states)
        for index, state in enumerate(states):
            decision.extras[Columns.STATE_OUT, index] = state
        return decision

    @torch.no_grad()
    def _compute(self, observations: RaggedBatch, states: States) -> tuple[Decision, States]:
        module, batch = self.module, {Columns.OBS: observations}
        if states:
            tensors = [torch.from_numpy(state).to(module.device) for state in states]
            batch[Columns.STATE_IN] = tree.unflatten_as(self.initial_state, tensors)
        if self.explore:
            outputs = module.forward_exploration(batch, t=self.timestep())
        else:
            outputs = module.forward_inference(batch)
        if Columns.ACTIONS not in outputs:
            self._draw(outputs)

        def array(tensor: torch.Tensor) -> np.ndarray:
            # A recurrent module has a time axis of one step.
            return (tensor[:, 0] if states else tensor).numpy(force=True)

        new_states = [
            part.numpy(force=True) for part in tree.flatten(outputs.pop(Columns.STATE_OUT, ()))
        ]
        actions = list(map(array, self.actions.leaves(outputs.pop(Columns.ACTIONS))))
        return Decision(actions, {key: array(value) for key, value in outputs.items()}), new_states

    def _draw(self, outputs: dict[str, Any]) -> None:
        module, logits = self.module, outputs[Columns.ACTION_DIST_INPUTS]
        require_finite(logits.numpy(force=True))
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

    def nested(self, extras: dict[Any, Any]) -> dict[str, Any]:
        """`extras` as RLlib's episodes hold them."""
        outputs = {key: values for key, values in extras.items() if isinstance(key, str)}
        if (Columns.STATE_OUT, 0) in extras:
            states = [extras[Columns.STATE_OUT, index] for index in range(len(self.states.initial))]
            outputs[Columns.STATE_OUT] = tree.unflatten_as(self.initial_state, states)
        return outputs


class GraphModuleActor(ModuleActor):
    """For our own modules: the same steps, in onnxruntime."""

    def __init__(self, module: Any, live: LiveGraph) -> None:
        super().__init__(module)
        self.live = live

    def refresh(self) -> None:
        self.live.refresh()

    def _compute(self, observations: RaggedBatch, states: States) -> tuple[Decision, States]:
        # RLlib's states have an axis for the LSTM's one layer.
        results = self.live.run(
            observations, {f"state_in_{i}": s[:, 0] for i, s in enumerate(states)}
        )
        states = [results[f"state_out_{index}"][:, None] for index in range(len(states))]
        logits, distribution, rng = results["logits"], self.live.graph.distribution, self.live.rng
        if distribution == "greedy":
            epsilon = self.module.epsilon(self.timestep()) if self.explore else 0.0
            return Decision([epsilon_greedy(logits, epsilon, rng)], {}), states
        actions, logp = draw_actions(
            self.actions, logits, distribution, rng if self.explore else None
        )
        return Decision(
            actions, {Columns.ACTION_DIST_INPUTS: logits, Columns.ACTION_LOGP: logp}
        ), states


def make_actor(module: Any, seed: Any, in_framework: bool) -> ModuleActor:
    is_stock = type(module.catalog) is type(module).backbone_catalog
    live = LiveGraph.of(module, seed) if is_stock and not in_framework else None
    return GraphModuleActor(module, live) if live else ModuleActor(module)
