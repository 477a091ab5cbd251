"""An RLModule as the collector's actor."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchSquashedGaussian
from ray.rllib.examples.rl_modules.classes.random_rlm import RandomRLModule
from ray.rllib.utils.numpy import convert_to_numpy

from rllib_ext.actions.drawing import epsilon_greedy, require_finite
from rllib_ext.errors import SettingError
from rllib_ext.memory import Memory
from rllib_ext.models.summary_distribution import SummaryDistribution
from rllib_ext.ragged import RaggedBatch
from rllib_ext.rollout.actors import Decision, RandomActor, Recalled, decision_from
from rllib_ext.rollout.records import Waiting

from ..graph.live import LiveGraph
from ..own_models import feeder_of, network_in
from ..refusals import algorithm_name

States = list[np.ndarray]


def device_of(module: Any) -> torch.device:
    weights = module.parameters() if isinstance(module, torch.nn.Module) else ()
    return next((weight.device for weight in weights), torch.device("cpu"))


def _array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


class ModuleActor:
    """Its extras are the module's outputs. The parts of a state are under (STATE_OUT, number)."""

    def __init__(self, module: Any, seed: Any) -> None:
        network = network_in(module)
        assert network
        self.module, self.actions, self.feeder = (
            module,
            network.actions.in_batches,
            feeder_of(module),
        )
        self.choices, self.steps, self.rng = (
            network.choices,
            network.steps,
            np.random.default_rng(seed),
        )
        self.explore = True
        #: Gives the number of steps so far, for exploration schedules.
        self.timestep: Callable[[], int] = int
        self.initial_state = convert_to_numpy(module.get_initial_state())
        self.states = Memory(tree.flatten(self.initial_state))

    def refresh(self) -> None:
        """Before each sample."""
        if isinstance(self.module, torch.nn.Module):
            self.module.eval()

    def recall(self, waiting: Waiting) -> Recalled:
        return Recalled(self.states.read(waiting.slots, waiting.fresh), {})

    def overrule(self, slots: np.ndarray, actions: list[Any]) -> None:
        """A module finds its last actions among its observations."""

    def decide(self, waiting: Waiting) -> Decision:
        states = self.states.read(waiting.slots, waiting.fresh)
        rng, batch = self.rng if self.explore else None, self.steps.completed(waiting.observations)
        decision, states = self._compute(self.choices.with_noise(batch, rng), states)
        self.states.write(waiting.slots, states)
        for index, state in enumerate(states):
            decision.extras[Columns.STATE_OUT, index] = state
        return decision

    @torch.no_grad()
    def _compute(self, observations: RaggedBatch, states: States) -> tuple[Decision, States]:
        module, batch = self.module, {Columns.OBS: observations}
        if states:
            tensors = [torch.from_numpy(state).to(device_of(module)) for state in states]
            batch[Columns.STATE_IN] = tree.unflatten_as(self.initial_state, tensors)
        if self.explore:
            outputs = module.forward_exploration(batch, t=self.timestep())
        else:
            outputs = module.forward_inference(batch)
        outputs = {key: value for key, value in outputs.items() if value is not None}
        new_states = [_array(part) for part in tree.flatten(outputs.pop(Columns.STATE_OUT, ()))]

        def array(name: str, values: Any) -> np.ndarray:
            if len(getattr(values, "shape", ())) <= bool(states) or len(values) != len(
                observations
            ):
                raise SettingError(
                    f"The module's output {name!r} must be one array with a row for each "
                    "observation, since it is kept with each step."
                )
            # A recurrent module has a time axis of one step.
            return _array(values[:, 0] if states else values)

        if self.choices.actions.is_structured:
            drawn = tree.map_structure(_array, outputs.pop(Columns.ACTION_DIST_INPUTS, None))
            decision = decision_from(self.choices, observations, drawn, "plain", None)
            decision.extras.update({key: array(key, value) for key, value in outputs.items()})
            return decision, new_states
        if is_drawn := Columns.ACTIONS not in outputs:
            self._draw(outputs)
        parts = self.actions.leaves(outputs.pop(Columns.ACTIONS))
        actions = [array(Columns.ACTIONS, part) for part in parts]
        if self.feeder and not is_drawn:  # As in stock RLlib, these count from the space's start.
            actions = [
                own - part.starts.reshape(own.shape[1:]) if part.starts.any() else own
                for part, own in zip(self.actions.parts, actions, strict=True)
            ]
        extras = {key: array(key, value) for key, value in outputs.items()}
        if self.feeder and is_drawn:
            self.feeder.require_agreement(extras[Columns.ACTION_DIST_INPUTS])
        return Decision(actions, extras), new_states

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

    def __init__(self, module: Any, seed: Any, live: LiveGraph) -> None:
        super().__init__(module, seed)
        self.live = live

    def refresh(self) -> None:
        self.live.refresh()

    def _compute(self, observations: RaggedBatch, states: States) -> tuple[Decision, States]:
        # RLlib's states have an axis for the LSTM's one layer.
        results = self.live.run(
            observations, {f"state_in_{i}": s[:, 0] for i, s in enumerate(states)}
        )
        states = [results[f"state_out_{index}"][:, None] for index in range(len(states))]
        logits, distribution, rng = results["logits"], self.live.graph.distribution, self.rng
        if distribution == "greedy":
            epsilon = self.module.epsilon(self.timestep()) if self.explore else 0.0
            return Decision([epsilon_greedy(logits, epsilon, rng)], {}), states
        drawing = rng if self.explore else None
        return decision_from(self.choices, observations, logits, distribution, drawing), states


class RandomModuleActor(ModuleActor):
    """For RLlib's `RandomRLModule`, which by itself knows no masks, and is slow."""

    def __init__(self, module: Any, normalized: bool, seed: Any) -> None:
        super().__init__(module, seed)
        self.random = RandomActor(self.choices, normalized, seed)

    def decide(self, waiting: Waiting) -> Decision:
        return self.random.decide(waiting)


def distribution_of(module: Any, config: Any) -> str | None:
    """As an export names it. None for a distribution of the user's own."""
    if algorithm_name(config) == "DQN":
        return "greedy"
    classes = (module.get_inference_action_dist_cls(), module.get_exploration_action_dist_cls())
    if classes[0] is not SummaryDistribution and not all(
        own.__module__.startswith("ray.") for own in classes
    ):
        return None
    return "squashed" if issubclass(classes[0], TorchSquashedGaussian) else "plain"


def make_actor(module: Any, config: Any, seed: Any, in_framework: bool) -> ModuleActor:
    if type(module) is RandomRLModule:
        return RandomModuleActor(module, config.normalize_actions, seed)
    is_stock = not feeder_of(module) and type(module.catalog) is type(module).backbone_catalog
    is_stock = is_stock and distribution_of(module, config) is not None
    live = LiveGraph.of(module) if is_stock and not in_framework else None
    return GraphModuleActor(module, seed, live) if live else ModuleActor(module, seed)
