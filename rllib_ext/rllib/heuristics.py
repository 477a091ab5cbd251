"""Policies that are not learned, as RLlib knows them."""

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.connectors.action.pipeline import ActionConnectorPipeline
from ray.rllib.connectors.agent.obs_preproc import ObsPreprocessorConnector
from ray.rllib.connectors.agent.pipeline import AgentConnectorPipeline
from ray.rllib.connectors.agent.state_buffer import StateBufferConnector
from ray.rllib.connectors.agent.view_requirement import ViewRequirementAgentConnector
from ray.rllib.connectors.connector import AgentConnector, ConnectorContext
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModule, RLModuleSpec
from ray.rllib.policy.policy import Policy, PolicySpec
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.policy.view_requirement import ViewRequirement
from ray.rllib.utils.spaces.space_utils import get_original_space

from rllib_ext.actions import ActionLayout, Choices
from rllib_ext.errors import SettingError, SpaceError
from rllib_ext.inference.exported import ExportedPolicy
from rllib_ext.models.options import OPTIONS_KEY, STORED, Options, format_version, read_options
from rllib_ext.ragged import Layout
from rllib_ext.rollout.actors import RandomActor
from rllib_ext.rollout.heuristics import Agent, HeuristicPolicy, HeuristicSampler, checked_actions
from rllib_ext.rollout.samplers import ModelSampler, PolicySampler

from .frozen import frozen_sampler
from .own_models import OPTIONS_ATTRIBUTE

RANDOM = "random"
#: What stands for a policy that is not learned: also RANDOM, or the bytes of an exported policy.
Script = HeuristicPolicy | str | bytes


def as_script(given: Any) -> Script:
    if isinstance(given, HeuristicPolicy | bytes) or given == RANDOM:
        return given  # type: ignore[no-any-return]
    if isinstance(given, str | os.PathLike):
        ExportedPolicy.load(given)  # Refuses a bad file now.
        return Path(given).read_bytes()  # So that it reaches other machines, and checkpoints.
    return HeuristicPolicy(given)


def scripted_sampler(
    name: str, script: Script, spaces: tuple[Any, Any], config: Any, seed: Any, explore: bool = True
) -> PolicySampler:
    """It reads its spaces with the entity model's options, unless those are for other agents."""
    options, shares_with_others = shared_options(config), config.is_multi_agent
    if isinstance(script, bytes):
        return frozen_sampler(name, ExportedPolicy.load(script), spaces, seed, explore)
    try:
        # A heuristic gets the observation as it is.
        layout = replace(options, critic_only=()).layout(spaces[0])
        choices = options.choices(layout, options.actions(spaces[1], layout))
    except SpaceError:
        if not shares_with_others:
            raise
        layout, plain = Layout(spaces[0]), Options(action_mask_key=options.action_mask_key)
        choices = options.choices(layout, plain.actions(spaces[1], layout))
    if isinstance(script, HeuristicPolicy):
        return HeuristicSampler(choices, script, name)
    return ModelSampler(choices, RandomActor(choices, True, seed), True, False)


def shared_options(config: Any) -> Options:
    """The entity model's options, from the first policy that has some."""
    return read_options(_stamped_options(config))


def is_of_format_1(config: Any) -> bool:
    """Whether a run of that format stored it. What was accepted then is not refused now."""
    return bool(format_version(_stamped_options(config)) == 1)


def _stamped_options(config: Any) -> dict[str, Any]:
    spec = config._rl_module_spec
    specs = spec.rl_module_specs.values() if isinstance(spec, MultiRLModuleSpec) else [spec]
    found = [spec._get_model_config().get(OPTIONS_KEY) for spec in specs if spec]
    found += [config.model["custom_model_config"], getattr(config, OPTIONS_ATTRIBUTE, None)]
    return next((options for options in found if options and STORED in options), {})


def policy_spec(
    script: Script, observation_space: Any = None, action_space: Any = None
) -> PolicySpec:
    return PolicySpec(ScriptedPolicy, observation_space, action_space, {"heuristic": script})


def policy_specs(config: Any) -> dict[str, PolicySpec]:
    policies = config.policies
    if not isinstance(policies, dict):
        return {policy_id: PolicySpec() for policy_id in sorted(policies)}
    return {
        key: spec if isinstance(spec, PolicySpec) else PolicySpec(*spec)
        for key, spec in policies.items()
    }


def scripts(config: Any) -> dict[str, Script]:
    specs = policy_specs(config).items()
    return {
        key: spec.config["heuristic"] for key, spec in specs if spec.policy_class is ScriptedPolicy
    }


def add_heuristics(config: Any, heuristics: Mapping[str, Any]) -> None:
    """Make each a policy of `config`, and see that no heuristic is trained."""
    specs = policy_specs(config)
    for policy_id, given in heuristics.items():
        known = specs.get(policy_id, PolicySpec())
        specs[policy_id] = policy_spec(
            as_script(given), known.observation_space, known.action_space
        )
        config.policies = specs
    scripted = scripts(config)
    if not scripted:
        return
    trained = config.policies_to_train
    if callable(trained):
        config.policies_to_train = lambda key, *batch: key not in scripted and trained(key, *batch)
    else:
        config.policies_to_train = [
            key for key in (specs if trained is None else trained) if key not in scripted
        ]
        if not specs.keys() - scripted:
            raise SettingError(
                "Every policy is a heuristic. To score one, use `rllib-ext evaluate`."
            )
    if config.enable_env_runner_and_connector_v2:
        if not isinstance(config._rl_module_spec, MultiRLModuleSpec):
            shared = config._rl_module_spec or RLModuleSpec()
            config._rl_module_spec = MultiRLModuleSpec(
                rl_module_specs={key: deepcopy(shared) for key in specs}
            )
        for key, script in scripted.items():
            spec = RLModuleSpec(ScriptedModule, model_config={"heuristic": script})
            config._rl_module_spec.rl_module_specs[key] = spec


class ScriptedModule(RLModule):
    """Holds a heuristic's place among the modules. The runner asks the heuristic itself."""

    framework = "torch"

    def __init__(self, *, catalog_class: Any = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)


class _RawObservations(ObsPreprocessorConnector):
    """On RLlib's own sampler, sets raw observations aside for the policy."""

    def __init__(self, ctx: ConnectorContext) -> None:
        AgentConnector.__init__(self, ctx)
        self.layout = Layout(get_original_space(ctx.observation_space))
        self.waiting: dict[tuple[Any, Any], Any] = {}

    def transform(self, ac_data: Any) -> Any:
        step, key = ac_data.data, (ac_data.env_id, ac_data.agent_id)
        self.layout.pack([step[SampleBatch.NEXT_OBS]], lambda _: str(Agent(ac_data.agent_id)))
        if not (step.get(SampleBatch.TERMINATEDS) or step.get(SampleBatch.TRUNCATEDS)):
            self.waiting[key] = step[SampleBatch.NEXT_OBS]
        step[SampleBatch.NEXT_OBS] = np.zeros(1, np.float32)
        step[SampleBatch.INFOS] = {**step[SampleBatch.INFOS], "training_enabled": False}
        return ac_data


class ScriptedPolicy(Policy):
    """Holds a heuristic's place among ModelV2 policies, and serves RLlib's own sampler."""

    def __init__(self, observation_space: Any, action_space: Any, config: dict[str, Any]) -> None:
        super().__init__(observation_space, action_space, config)
        self.heuristic: Script = config["heuristic"]
        self.view_requirements[SampleBatch.OBS] = ViewRequirement(space=Box(0, 0, (1,)))
        del self.view_requirements[SampleBatch.NEXT_OBS]
        ctx = ConnectorContext.from_policy(self)
        self.raw = _RawObservations(ctx)
        self.choices = Choices(
            self.raw.layout, ActionLayout(action_space), config["action_mask_key"]
        )
        steps = [self.raw, StateBufferConnector(ctx), ViewRequirementAgentConnector(ctx)]
        self.agent_connectors = AgentConnectorPipeline(ctx, steps)
        self.action_connectors = ActionConnectorPipeline(ctx, [])

    def compute_actions_from_input_dict(
        self, input_dict: Any, *args: Any, episodes: Any = None, **kwargs: Any
    ) -> Any:
        if not isinstance(self.heuristic, HeuristicPolicy) or episodes is None:
            raise SettingError(
                "Outside a sampler, call the heuristic itself. "
                "On RLlib's own, it must be a function or a class."
            )
        agents, observations = [], []
        for episode, index in zip(episodes, input_dict[SampleBatch.AGENT_INDEX], strict=True):
            agent_id = episode.get_agents()[index]
            agents.append(episode.user_data.setdefault((Agent, agent_id), Agent(agent_id)))
            observations.append(self.raw.waiting.pop((episode.env_id, agent_id)))
        name, batch = self.config["__policy_id"], self.raw.layout.pack(observations)
        actions = self.heuristic.choose(observations, agents, name)
        return (
            self.choices.actions.nest(checked_actions(self.choices, batch, actions, agents, name)),
            [],
            {},
        )

    def compute_actions(self, *args: Any, **kwargs: Any) -> Any:
        return self.compute_actions_from_input_dict({})

    def get_weights(self) -> dict[str, Any]:
        return {}

    def set_weights(self, weights: Any) -> None:
        pass

    def update_target(self) -> None:
        """APPO asks every policy that it takes for trained."""

    def restore_connectors(self, state: Any) -> None:
        """It makes its own."""
