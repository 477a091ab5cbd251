"""RLlib's RolloutWorker, with the collector as its sampler."""

import copy
import sys
from typing import Any

from gymnasium.spaces import Discrete
from ray.rllib.env import INPUT_ENV_SPACES
from ray.rllib.env.base_env import BaseEnv
from ray.rllib.evaluation.metrics import RolloutMetrics
from ray.rllib.evaluation.rollout_worker import RolloutWorker, _update_env_seed_if_necessary
from ray.rllib.policy.policy import PolicySpec
from ray.rllib.policy.sample_batch import MultiAgentBatch
from ray.rllib.utils.exploration import Exploration

from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.meaning import require_meaning
from rllib_ext.models.modelv2 import EntityModelV2, network_of, rows_space
from rllib_ext.models.options import STORED, stored_layouts, with_spaces
from rllib_ext.rollout.collector import Collector
from rllib_ext.rollout.groups import EnvGroup
from rllib_ext.rollout.lanes import Lane, ModelLane
from rllib_ext.rollout.log import Log

from ..environments import env_factory, first_seed, make_group, policy_spaces
from ..failures import RemoteWorker
from ..heuristics import ScriptedPolicy, scripted_lane
from ..hooks import EPISODE_HOOKS, overrides
from ..live_graph import actor_seed, acts_on_gpu
from ..optimizers import fuse
from ..refusals import refuse_unsupported
from .actor import PolicyActor, make_actor
from .batches import make_batches, postprocesses_one_by_one
from .episodes import EpisodeV2Observer, rollout_metrics
from .learning import prepare_train_batches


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
        self.lanes: dict[str, Lane] = {}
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
        make, validate = env_factory(config), kwargs.get("validate_env")
        made = []

        def note_first_env(context: Any) -> None:
            made.append(make(context))
            observer = EpisodeV2Observer(self, watches_steps=False)
            self.policy_map, self.callbacks = dict[str, Any](), config.callbacks_class()
            self.raw_spaces |= policy_spaces(
                made[0],
                config,
                lambda agent: self.policy_mapping_fn(agent, observer.new_view(), worker=self),
            )

        kwargs["env_creator"] = note_first_env
        super().__init__(config=config, worker_index=worker_index, spaces=self.raw_spaces, **kwargs)
        if not made:
            return

        def finish(env: Any, index: int) -> Any:
            context = self.env_context.copy_with_overrides(vector_index=index)
            if validate:
                validate(env, context)
            _update_env_seed_if_necessary(env, first_seed(config, worker_index), 0, index)
            self.callbacks.on_sub_environment_created(
                worker=self, sub_environment=env, env_context=context
            )
            return env

        def make_at(index: int) -> Any:
            return finish(
                make(copy.deepcopy(self.env_context.copy_with_overrides(vector_index=index))), index
            )

        self.env = finish(made[0], 0)
        group = make_group(self.env, make_at, config, worker_index > 0)
        self.async_env = SubEnvironments(group)
        observer = EpisodeV2Observer(self, self._watches_steps())
        self.collector = Collector(group, self.lanes, observer)
        self.input_reader = self.sampler = self
        if self._evaluates_episodes:  # RLlib counts each sample as one episode.
            self.total_rollout_fragment_length = 1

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
            self.lanes[policy_id] = self._lane(policy_id, self.policy_map[policy_id])

    def _reading_rows(self, policy_id: str, spec: PolicySpec) -> PolicySpec:
        """The spec of a policy that is told of packed rows, with its real spaces in its config."""
        config = spec.config
        if isinstance(config, dict):
            config = self.config.copy(copy_frozen=False).update_from_dict(config)
        config = config.copy(copy_frozen=False)
        config._disable_preprocessor_api = config.model["_disable_preprocessor_api"] = True
        config._is_atari = False  # Or RLlib makes the environment again, to find out.
        if spec.policy_class is ScriptedPolicy:  # RLlib never sees its steps, nor its spaces.
            self.raw_spaces.setdefault(policy_id, (spec.observation_space, spec.action_space))
            return PolicySpec(ScriptedPolicy, Discrete(1), Discrete(1), config)
        options = config.model["custom_model_config"]
        if not options.get(STORED, {}).get("rows"):
            spaces = self.raw_spaces.setdefault(
                policy_id, (spec.observation_space, spec.action_space)
            )
            options = config.model["custom_model_config"] = with_spaces(options, *spaces)
            options[STORED]["rows"] = True
        layout, actions = stored_layouts(options)
        return PolicySpec(spec.policy_class, rows_space(layout), actions.policy_space(), config)

    def _lane(self, policy_id: str, policy: Any) -> Lane:
        seed = actor_seed(self.config, self.worker_index, policy_id)
        if isinstance(policy, ScriptedPolicy):
            return scripted_lane(
                policy_id,
                policy.heuristic,
                self.raw_spaces[policy_id],
                self.config,
                seed,
            )
        model = getattr(policy, "model", None)
        if not isinstance(model, EntityModelV2):
            raise SettingError(
                f"The policy {policy_id!r} has a model of its own, which the fast sampler cannot "
                "feed. Set custom_model before calling rllib_ext.configure."
            )
        model.started = True
        network, settings = model.network, policy.config
        prepare_train_batches(policy, network.layout)
        fuse(policy._optimizers if policy.framework == "torch" else ())
        actor = make_actor(
            policy,
            network.actions,
            seed,
            acts_on_gpu(self.config, self.worker_index),
        )
        return ModelLane(
            network.choices,
            actor,
            settings["normalize_actions"],
            settings["clip_actions"],
            Log(network.layout, in_rows=True),
        )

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
        del self.lanes[policy_id]
        if self.collector:
            self.collector.needs_reset = True

    def get_spaces(self) -> dict[str, Any]:
        return {**self.raw_spaces, INPUT_ENV_SPACES: next(iter(self.raw_spaces.values()))}

    def next(self) -> MultiAgentBatch:
        """A whole sample. `RolloutWorker.sample` reads it from its `input_reader`, this worker."""
        collector, config = self.collector, self.config
        assert collector
        for lane in self.lanes.values():
            if isinstance(lane, ModelLane) and isinstance(lane.actor, PolicyActor):
                lane.actor.refresh()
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
        batches = make_batches(self, rollout, self.lanes)
        self._unreported += rollout_metrics(rollout, timings)
        self._unreported += [RolloutMetrics(episode_faulty=True)] * self._new_errors()
        return MultiAgentBatch(batches, rollout.env_steps)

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
