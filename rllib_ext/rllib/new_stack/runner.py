"""RLlib's env runners, with the collector as their loop."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import ray
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.core import COMPONENT_RL_MODULE, DEFAULT_MODULE_ID
from ray.rllib.env import INPUT_ENV_SINGLE_SPACES, INPUT_ENV_SPACES
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.env_runner import NUM_ENV_STEP_FAILURES_LIFETIME
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import (
    ENV_STEP_TIMER,
    RLMODULE_INFERENCE_TIMER,
    WEIGHTS_SEQ_NO,
)

from rllib_ext.errors import SettingError
from rllib_ext.rollout.actors import Decision, RandomActor
from rllib_ext.rollout.collector import Collector, Rollout
from rllib_ext.rollout.groups import Observer
from rllib_ext.rollout.records import Waiting
from rllib_ext.rollout.samplers import PolicySampler, training_sampler

from ..collecting import Environments
from ..environments import (
    first_seed,
    is_multi_agent,
    possible_agents,
)
from ..failures import RemoteWorker
from ..graph.live import actor_seed, acts_on_gpu
from ..heuristics import ScriptedModule, scripted_sampler
from ..own_models import network_in
from ..refusals import refuse_unsupported
from .actor import ModuleActor, make_actor
from .callbacks import MultiAgentObserver, SingleAgentObserver
from .episodes import multi_agent_episodes, single_agent_episodes
from .metrics import RecentEpisodes, log_rollout
from .own_module import prepare_module


class _RunnersActor:
    """Marks each step with the weights that it was made with, and can play at random."""

    def __init__(self, own: ModuleActor, random: RandomActor, runner: "ColumnarRunner") -> None:
        self.own, self.random, self.runner = own, random, runner

    def decide(self, waiting: Waiting) -> Decision:
        decision = (self.random if self.runner.plays_at_random else self.own).decide(waiting)
        decision.extras[WEIGHTS_SEQ_NO] = np.full(len(waiting.slots), self.runner._weights_seq_no)
        return decision


class ColumnarRunner(RemoteWorker):
    """What the runners for one agent and for many share. RLlib's class follows in the MRO."""

    serves_many_agents: bool
    config: Any
    env: Any
    metrics: Any
    module: Any
    spaces: Any
    worker_index: int | None
    num_workers: int
    num_env_steps_sampled_lifetime: int
    _callbacks: list[Any]
    _seed: int | None
    _weights_seq_no: int

    def __init__(self, config: Any, **kwargs: Any) -> None:
        self.config = config
        self.samplers: dict[str, PolicySampler] = {}
        self.actors: dict[str, ModuleActor] = {}
        self._sampler_modules: dict[str, Any] = {}
        self.plays_at_random = False
        self.collector: Collector | None = None
        self._steps_before_sample = 0
        #: Whether the sample under way was asked for no number of steps or episodes.
        self._is_plain_sample = False
        with self._starting(is_remote=bool(kwargs.get("worker_index"))):
            if (
                not config.enable_env_runner_and_connector_v2
                or config.is_multi_agent != self.serves_many_agents
            ):
                raise SettingError(
                    "Call rllib_ext.configure after config.api_stack and config.multi_agent."
                )
            refuse_unsupported(config)
            super().__init__(config=config, **kwargs)  # type: ignore[call-arg]

    def make_env(self) -> None:
        if self.env is not None:
            self.env.close()
        config, self.stage = self.config, None
        context = EnvContext(
            config.env_config, self.worker_index or 0, num_workers=self.num_workers
        )
        envs = self.environments = Environments(config, context)
        if is_multi_agent(envs.first) and not self.serves_many_agents:
            raise SettingError(
                "The environment has several agents. Name their policies, and map them, with "
                "config.multi_agent(policies=..., policy_mapping_fn=...)."
            )
        self._recent = RecentEpisodes(possible_agents(envs.first))
        self.collector = envs.collector(self.samplers, self._observer(), self._first_seed())
        self.env, self.num_envs = self.collector.envs, self.collector.envs.num_envs
        spaces = envs.spaces(lambda agent: config.policy_mapping_fn(agent, MultiAgentEpisode()))
        shared = next(iter(spaces.values()))
        self.spaces = {**spaces, INPUT_ENV_SPACES: shared, INPUT_ENV_SINGLE_SPACES: shared}
        self.env.observation_space, self.env.action_space = shared
        self.env.single_observation_space, self.env.single_action_space = shared
        self.env.settings.on_replaced = lambda index, alone: self._announce(
            alone, envs.context(index)
        )
        self._announce(self.env, context)

    def switch_envs(self, env_config: Mapping[str, Any]) -> None:
        assert self.collector
        self.environments.switch(env_config, self.collector)
        self._announce(self.env, self.environments.context(0))

    def sampler_and_actor(self, module_id: str) -> tuple[PolicySampler, ModuleActor]:
        assert self.collector
        self._update_samplers(self.collector)
        return self.samplers[module_id], self.actors[module_id]

    def _announce(self, env: Any, context: EnvContext) -> None:
        make_callback(
            "on_environment_created",
            self._callbacks,
            self.config.callbacks_on_environment_created,
            kwargs={
                "env_runner": self,
                "metrics_logger": self.metrics,
                "env": env,
                "env_context": context,
            },
        )

    def _first_seed(self) -> int | None:
        return first_seed(self.config, self.worker_index or 0)

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)  # type: ignore[misc]
        if self._awaits_weights and (weights := state.get(COMPONENT_RL_MODULE)) is not None:
            weights = ray.get(weights) if isinstance(weights, ray.ObjectRef) else weights
            self._awaits_weights = self.serves_many_agents and bool(
                self._modules().keys() - weights.keys()
            )

    def get_spaces(self) -> Any:
        return self.spaces

    def timestep(self) -> int:
        """An estimate of the steps that all runners have made, for exploration schedules."""
        assert self.collector
        own = self.collector.env_steps - self._steps_before_sample
        return int(self.num_env_steps_sampled_lifetime + own * (self.config.num_env_runners or 1))

    def sample(self, **kwargs: Any) -> Any:
        self._is_plain_sample = kwargs.get("num_episodes") is None
        return super().sample(**kwargs)

    def _sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        explore: bool,
        random_actions: bool = False,
        force_reset: bool = False,
    ) -> list[Any]:
        collector = self.collector
        assert collector
        self._update_samplers(collector)
        self.plays_at_random = random_actions
        for actor in self.actors.values():
            actor.explore = explore
            actor.refresh()
        self._steps_before_sample = collector.env_steps
        collector.totals.clear()
        collector.needs_reset |= force_reset
        with self._watched():
            rollout = self._collect(collector, num_timesteps, num_episodes or 0)
        log_rollout(self.metrics, self.config, rollout, self._recent)
        if errors := self._new_errors():
            self.metrics.log_value(NUM_ENV_STEP_FAILURES_LIFETIME, errors, reduce="lifetime_sum")
        for key, stage in (
            (RLMODULE_INFERENCE_TIMER, "policies"),
            (ENV_STEP_TIMER, "environments"),
        ):
            self.metrics.log_value(
                key, collector.totals[stage] / max(collector.totals["rounds"], 1)
            )
        return self._episodes(rollout)

    def _collect(self, collector: Collector, steps: int | None, episodes: int) -> Rollout:
        if steps is not None:
            return collector.collect_steps(steps, self.config.count_steps_by == "agent_steps")
        if self.config.in_evaluation:  # As in RLlib, each evaluation meets the same episodes.
            collector.seed = self._first_seed()
        elif self._is_plain_sample:
            return collector.collect_whole(episodes, "episodes")
        return collector.collect_episodes(episodes)

    def _update_samplers(self, collector: Collector) -> None:
        """Modules can be added and removed between samples."""
        modules = self._modules()
        for module_id, known in self._sampler_modules.items():
            if modules.get(module_id) is not known:
                del self.samplers[module_id]
                self.actors.pop(module_id, None)
                collector.needs_reset = True
        self._sampler_modules = modules
        for module_id, module in modules.items():
            if module_id not in self.samplers:
                self.samplers[module_id] = self._sampler(module_id, module)

    def _sampler(self, module_id: str, module: Any) -> PolicySampler:
        config, index = self.config, self.worker_index or 0
        seed = actor_seed(config, index, module_id)
        if isinstance(module, ScriptedModule):
            spaces = (module.observation_space, module.action_space)
            return scripted_sampler(
                module_id, module.model_config["heuristic"], spaces, config, seed
            )
        prepare_module(module, config)
        network = network_in(module)
        assert network
        own = self.actors[module_id] = make_actor(module, config, seed, acts_on_gpu(config, index))
        own.timestep = self.timestep
        actor = _RunnersActor(
            own, RandomActor(network.choices, config.normalize_actions, seed), self
        )
        lookback = max(config.episode_lookback_horizon, int(module.is_stateful()))
        scaling = config.normalize_actions, config.clip_actions
        return training_sampler(network.choices, network.steps, actor, scaling, lookback=lookback)

    def _observer(self) -> Observer:
        raise NotImplementedError

    def _modules(self) -> dict[str, Any]:
        raise NotImplementedError

    def _episodes(self, rollout: Rollout) -> list[Any]:
        raise NotImplementedError


class ColumnarEnvRunner(ColumnarRunner, SingleAgentEnvRunner):
    serves_many_agents = False

    def _observer(self) -> Observer:
        return SingleAgentObserver(self)

    def _modules(self) -> dict[str, Any]:
        return {DEFAULT_MODULE_ID: self.module}

    def _episodes(self, rollout: Rollout) -> list[Any]:
        return single_agent_episodes(rollout, self.actors, self.config.clip_rewards)


class ColumnarMultiAgentEnvRunner(ColumnarRunner, MultiAgentEnvRunner):
    serves_many_agents = True

    def _observer(self) -> Observer:
        return MultiAgentObserver(self)

    def _modules(self) -> dict[str, Any]:
        return dict(self.module.items())

    def _episodes(self, rollout: Rollout) -> list[Any]:
        return multi_agent_episodes(rollout, self.actors, self.config.clip_rewards)
