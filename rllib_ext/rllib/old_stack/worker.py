"""RLlib's RolloutWorker, with the collector as its sampler."""

import copy
import sys
from collections.abc import Mapping
from typing import Any

from gymnasium.spaces import Discrete
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.base_env import BaseEnv
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.evaluation.rollout_worker import RolloutWorker, _update_env_seed_if_necessary
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.exploration import Exploration

from rllib_ext.actions.layout import refuse_with_structured
from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.meaning import require_meaning
from rllib_ext.models.modelv2 import EntityModelV2, network_of, rows_space
from rllib_ext.models.options import STORED, read_options, stored_layouts, with_spaces
from rllib_ext.ragged.steps import StepLayout
from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.groups import EnvGroup
from rllib_ext.rollout.samplers import ModelSampler, PolicySampler, training_sampler

from ..collecting import Environments
from ..environments import first_seed
from ..failures import RemoteWorker
from ..graph.live import actor_seed, acts_on_gpu
from ..heuristics import ScriptedPolicy, scripted_sampler
from ..hooks import EPISODE_HOOKS, overrides
from ..own_models import network_in, own_options
from ..refusals import refuse_unsupported
from ..registry import entity_class, is_own_model
from ..speedups import fuse, use_quick_kernels
from ..structured import prepare_structured_policy
from .actor import PolicyActor, make_actor
from .batches import make_batches, postprocesses_one_by_one
from .episodes import EpisodeV2Observer, rollout_metrics
from .learning import prepare_train_batches
from .own_model import wrap_model_config
from .sending import in_columns


def _unprocessed(config: Any) -> Any:
    config._disable_preprocessor_api = config.model["_disable_preprocessor_api"] = True
    return config


class SubEnvironments(BaseEnv):
    """What callbacks and `foreach_env` get as `base_env`."""

    def __init__(self, group: EnvGroup) -> None:
        self.group, self.num_envs = group, group.num_envs

    @property
    def envs(self) -> list[Any]:
        return self.group.envs

    def get_sub_environments(self, as_dict: bool = False) -> Any:
        return dict(enumerate(self.envs)) if as_dict else self.envs

    def stop(self) -> None:
        self.group.close()


class ColumnarRolloutWorker(RemoteWorker, RolloutWorker):
    def __init__(self, *, config: Any, worker_index: int = 0, **kwargs: Any) -> None:
        self.config, self.worker_index = config, worker_index
        self.samplers: dict[str, PolicySampler] = {}
        self.collector: Collector | None = None
        self._unreported: list[Any] = []
        with self._starting(is_remote=worker_index > 0):
            if config.enable_env_runner_and_connector_v2:
                raise SettingError("Call rllib_ext.configure after config.api_stack, not before.")
            refuse_unsupported(config)
            # Each policy acts at every step, so none may be stored away and made anew.
            config = copy.copy(config)
            vars(config)["policy_map_capacity"] = sys.maxsize
            self._start(config, worker_index, **kwargs)

    def _start(self, config: Any, worker_index: int, spaces: Any = None, **kwargs: Any) -> None:
        """RLlib builds the policies, for a worker that it is told has no environment."""
        self.raw_spaces = {} if spaces is None else {pid: spaces[pid] for pid in config.policies}
        validate, made = kwargs.get("validate_env"), list[Environments]()

        def note_first_env(context: Any) -> None:
            made.append(Environments(config, context))
            observer = EpisodeV2Observer(self, watches_steps=False)
            self.policy_map, self.callbacks = dict[str, Any](), config.callbacks_class()
            self.raw_spaces |= made[0].spaces(
                lambda agent: self.policy_mapping_fn(agent, observer.new_view(), worker=self),
            )

        kwargs["env_creator"] = note_first_env
        super().__init__(config=config, worker_index=worker_index, spaces=self.raw_spaces, **kwargs)
        if not made:
            return

        def finish(env: Any, index: int) -> None:
            context = made[0].context(index)
            if validate:
                validate(env, context)
            _update_env_seed_if_necessary(env, first_seed(config, worker_index), 0, index)
            self.callbacks.on_sub_environment_created(
                worker=self, sub_environment=env, env_context=context
            )

        self.environments = made[0]
        self.env, observer = made[0].first, EpisodeV2Observer(self, self._watches_steps())
        self.collector = made[0].collector(self.samplers, observer, None, finish)
        self.async_env = SubEnvironments(self.collector.envs)
        self.input_reader = self.sampler = self
        if self._evaluates_episodes:  # RLlib counts each sample as one episode.
            self.total_rollout_fragment_length = 1

    def switch_envs(self, env_config: Mapping[str, Any]) -> None:
        assert self.collector
        self.environments.switch(env_config, self.collector)
        self.env = self.environments.first

    def sampler_and_actor(self, policy_id: str) -> tuple[Any, PolicyActor]:
        sampler: Any = self.samplers[policy_id]
        return sampler, sampler.actor

    @property
    def _evaluates_episodes(self) -> bool:
        return bool(self.config.in_evaluation and self.config.batch_mode == "complete_episodes")

    def _watches_steps(self) -> bool:
        explorations = [getattr(policy, "exploration", None) for policy in self.policy_map.values()]
        return (
            overrides(self.callbacks, *EPISODE_HOOKS)
            or postprocesses_one_by_one(self)
            or any(
                e and type(e).on_episode_start is not Exploration.on_episode_start
                for e in explorations
            )
        )

    def _update_policy_map(self, *, policy_dict: dict[str, PolicySpec], **kwargs: Any) -> None:
        specs = {pid: self._reading_rows(pid, spec) for pid, spec in policy_dict.items()}
        super()._update_policy_map(policy_dict=specs, **kwargs)
        for policy_id in specs:
            self.samplers[policy_id] = self._sampler(policy_id, self.policy_map[policy_id])

    def _reading_rows(self, policy_id: str, spec: PolicySpec) -> PolicySpec:
        """The spec of a policy that is told of packed rows, with its real spaces in its config."""
        config = spec.config
        if isinstance(config, dict):
            config = self.config.copy(copy_frozen=False).update_from_dict(config)
        config = config.copy(copy_frozen=False)
        model = config.model
        model["_disable_preprocessor_api"] |= config._disable_preprocessor_api
        config._is_atari = False  # Or RLlib makes the environment again, to find out.
        if spec.policy_class is ScriptedPolicy:  # RLlib never sees its steps, nor its spaces.
            self.raw_spaces.setdefault(policy_id, (spec.observation_space, spec.action_space))
            return PolicySpec(ScriptedPolicy, Discrete(1), Discrete(1), _unprocessed(config))
        if not model["custom_model_config"].get(STORED, {}).get("rows"):
            spaces = self.raw_spaces.setdefault(
                policy_id, (spec.observation_space, spec.action_space)
            )
            if is_own_model(model["custom_model"]):
                wrap_model_config(model, own_options(config), spaces)
            else:
                model["custom_model"] = entity_class(model["custom_model"], config.framework_str)
                model["custom_model_config"] = with_spaces(model["custom_model_config"], *spaces)
            model["custom_model_config"][STORED] |= {
                "rows": True,
                "framework": config.framework_str,
            }
        stored = model["custom_model_config"][STORED]
        layout, actions = stored_layouts(model["custom_model_config"])
        # An action distribution of the user's own was written for the environment's space.
        is_raw = "own_spaces" in stored and model["custom_action_dist"]
        action_space = stored["own_spaces"][1] if is_raw else actions.policy_space()
        options, decided = read_options(model["custom_model_config"]), []
        if actions.is_structured:
            if model["custom_action_dist"]:
                refuse_with_structured("custom_action_dist")
            choices = options.choices(layout, actions)
            decided = [*choices.action_columns, *choices.logp_columns]
        around = stored.get("surroundings", {})
        more = {"critic": options.critic_layout(layout, around), "agents": around.get("agents", ())}
        steps = StepLayout(layout, options.history, actions=decided, **more)
        return PolicySpec(spec.policy_class, rows_space(steps), action_space, _unprocessed(config))

    def _sampler(self, policy_id: str, policy: Any) -> PolicySampler:
        seed = actor_seed(self.config, self.worker_index, policy_id)
        if isinstance(policy, ScriptedPolicy):
            return scripted_sampler(
                policy_id,
                policy.heuristic,
                self.raw_spaces[policy_id],
                self.config,
                seed,
            )
        model, settings = getattr(policy, "model", None), policy.config
        if model is None or (network := network_in(model)) is None:
            raise SettingError(
                f"The class of the policy {policy_id!r} makes no model from custom_model, so the "
                "fast sampler cannot feed it. To keep RLlib's, set env_runner_cls=RolloutWorker."
            )
        model.started = True
        use_quick_kernels(model)
        prepare_train_batches(policy, network.steps)
        if network.actions.is_structured:
            prepare_structured_policy(policy)
        fuse(policy._optimizers if policy.framework == "torch" else ())
        actor = make_actor(
            policy,
            network.choices,
            seed,
            acts_on_gpu(self.config, self.worker_index),
        )
        scaling = settings["normalize_actions"], settings["clip_actions"]
        return training_sampler(network.choices, network.steps, actor, scaling, in_rows=True)

    def add_policy(self, policy_id: str, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("policy") is None and self.raw_spaces:
            # Unless told otherwise, it is for agents like those of the first policy.
            defaults = zip(
                ("observation_space", "action_space"),
                next(iter(self.raw_spaces.values())),
                strict=True,
            )
            kwargs |= {name: space for name, space in defaults if kwargs.get(name) is None}
        return super().add_policy(policy_id, *args, **kwargs)

    def remove_policy(self, *, policy_id: str = "default_policy", **kwargs: Any) -> None:
        super().remove_policy(policy_id=policy_id, **kwargs)
        del self.samplers[policy_id]
        if self.collector:
            self.collector.needs_reset = True

    def get_spaces(self) -> dict[str, Any]:
        return {**self.raw_spaces, INPUT_ENV_SPACES: next(iter(self.raw_spaces.values()))}

    def next(self) -> MultiAgentBatch:
        """A whole sample. `RolloutWorker.sample` reads it from its `input_reader`, this worker."""
        collector, config = self.collector, self.config
        assert collector
        for sampler in self.samplers.values():
            if isinstance(sampler, ModelSampler) and isinstance(sampler.actor, PolicyActor):
                sampler.actor.refresh()
        steps, unit = self.total_rollout_fragment_length, config.count_steps_by
        with self._watched():
            if self._evaluates_episodes:
                rollout = collector.collect_episodes(1, go_on=True)
            elif config.batch_mode == "complete_episodes":
                rollout = collector.collect_whole(steps, unit)
            else:
                rollout = collector.collect_steps(steps, unit == "agent_steps")
        milliseconds = 1000 / max(collector.totals["rounds"], 1)
        timings = {
            "mean_inference_ms": collector.totals["policies"] * milliseconds,
            "mean_env_wait_ms": collector.totals["environments"] * milliseconds,
        }
        batches = make_batches(self, rollout, self.samplers)
        self._unreported += rollout_metrics(rollout, timings)
        self._unreported += [RolloutMetrics(episode_faulty=True)] * self._new_errors()
        return MultiAgentBatch(batches, rollout.env_steps)

    def sample(self, **kwargs: Any) -> Any:
        """Callbacks and output writers have seen packed rows by the time that it returns."""
        drawn = super().sample(**kwargs)
        if self.worker_index and not (
            self.config.compress_observations or self.config.in_evaluation
        ):
            for policy_id, batch in drawn.as_multi_agent().policy_batches.items():
                in_columns(batch, self.policy_map[policy_id])
        return drawn

    def get_metrics(self) -> list[Any]:
        metrics, self._unreported = self._unreported, []
        return metrics

    def set_weights(self, *args: Any, **kwargs: Any) -> None:
        super().set_weights(*args, **kwargs)
        if self.collector and self.config.in_evaluation:  # Earlier weights began those under way.
            self.collector.needs_reset = True

    def set_state(self, state: Any) -> None:
        for policy_id, stored in state["policy_states"].items():
            model = getattr(self.policy_map.get(policy_id), "model", None)
            if isinstance(model, EntityModelV2):
                theirs = network_of(stored["policy_spec"]["config"]["model"]["custom_model_config"])
                require_meaning(theirs.meaning, model.network.meaning)
                model.network.actions.scales_open_boxes = theirs.actions.scales_open_boxes
        super().set_state(state)
        for policy in self.policy_map.values():  # Or its schedules would start over.
            if not isinstance(policy, ScriptedPolicy):
                policy.on_global_var_update({"timestep": int(policy.global_timestep)})
        self._awaits_weights = False
