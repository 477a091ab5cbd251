"""Sees that an algorithm that is not learning says so, and that it saves nothing broken."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NoReturn

from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_runner import NUM_ENV_STEP_FAILURES_LIFETIME
from ray.rllib.utils import metrics as keys

from rllib_ext.errors import DivergenceError, NoProgressError
from rllib_ext.local_ray import start_unless_given
from rllib_ext.rollout.return_scale import ReturnScale

from .api_stack import has_fast_sampler
from .checkpoints import STATE_KEY
from .guidance import Guidance
from .new_stack.learner_state import learner_state, set_learner_state
from .new_stack.lent_modules import LentModules
from .new_stack.process_group import process_group_on_loopback
from .new_stack.replay import use_columnar_replay
from .new_stack.stack import on_learners
from .refusals import algorithm_name, defaults_of, refuse_unsupported, settle
from .stacks import stack_of
from .torch_threads import share_cores

logger = logging.getLogger(__name__)

#: The key of the errors in a result.
ERRORS_KEY = "errors"
#: How often each worker may be restarted, or a sample come back empty, with no step in between.
_MOST_TRIES = 3
_POLL_SECONDS = 0.005
#: In seconds. RLlib's timeouts have no value for "never" that all of them accept.
_A_MONTH = 30 * 24 * 3600


class Supervisor:
    """Each public method stands in for the algorithm's of that name, which it gets as `own`."""

    def __init__(self, algo: Any) -> None:
        self.algo, self.stack = algo, stack_of(algo.config)
        self.last_checkpoint: str | None = None
        self.lent, self.guidance = LentModules(algo), Guidance(algo)
        self._errors: dict[str, Any] = {"count": 0, "first_traceback": ""}
        self._failures, self._is_watching = 0, False
        self._require_learners_alive: Callable[[], None] = lambda: None
        #: At the last progress: the steps, the restarts and the time. Then the empty samples since.
        self._progress, self._empty_samples = (-1, 0, time.monotonic()), 0

    def setup(self, own: Callable[..., None], given: Any) -> None:
        config = self.algo.config
        start_unless_given()
        with _unfrozen(config):
            if has_fast_sampler(config):
                refuse_unsupported(config)
            settle(config)
            _wait_for_slow_environments(config)
        with process_group_on_loopback():
            own(given)
        self.stack.prepare_learners(self.algo)
        if has_fast_sampler(config) and self.algo.local_replay_buffer is not None:
            use_columnar_replay(algorithm=self.algo)
        self.guidance.start()

    def add_module(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        spec = own(*args, **kwargs)
        self.stack.prepare_learners(self.algo)
        return spec

    add_policy = add_module

    def get_module(self, own: Callable[[str], Any], module_id: str = DEFAULT_MODULE_ID) -> Any:
        self.lent.adopt_changes()
        self.lent.note(module_id)
        return own(module_id)

    def train(self, own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        algo = self.algo
        if not self._is_watching:  # Subclasses start their threads after `Algorithm.setup`.
            self._is_watching = True
            if hasattr(algo.config, "vtrace"):
                self._require_learners_alive = self.stack.watch_learner_threads(algo)
            guided = partial(self.guidance.training_step, algo.training_step)
            algo.training_step = partial(self._training_step, guided)
        self.lent.adopt_changes()
        try:
            result = own()
        except DivergenceError as error:
            self._raise_diverged(str(getattr(error, "cause", error)), error)
        except Exception as error:
            try:  # torch's distributions, for one, raise their own error on such weights.
                self._require_finite()
            except DivergenceError as diverged:
                raise diverged from error
            except Exception:
                logger.debug("The weights could not be checked.", exc_info=True)
            raise
        self.lent.adopt_changes()  # A callback may have made some.
        self._require_finite()
        self._add_errors(result)
        self.guidance.after_iteration(result)
        return result

    def save_checkpoint(self, own: Callable[[str], None], checkpoint_dir: str) -> None:
        self._require_finite()
        own(checkpoint_dir)
        self.last_checkpoint = str(checkpoint_dir)

    def save_to_path(self, own: Callable[..., str], *args: Any, **kwargs: Any) -> str:
        self.lent.adopt_changes()
        self._require_finite()
        self.last_checkpoint = own(*args, **kwargs)
        return self.last_checkpoint

    def get_state(
        self, own: Callable[..., dict[str, Any]], components: Any = None, **kwargs: Any
    ) -> Any:
        self.lent.adopt_changes()
        algo, state = self.algo, own(components, **kwargs)
        if components is None:
            state[STATE_KEY] = {
                "learner": on_learners(algo, learner_state),
                **self._added_state(),
            }
            if getattr(algo.config, "store_buffer_in_checkpoints", False):
                buffer = algo.local_replay_buffer
                state[STATE_KEY]["replay_buffers"] = {type(buffer).__name__: buffer.get_state()}
        return state

    def set_state(self, own: Callable[[Any], None], state: dict[str, Any]) -> None:
        own(state)
        self.lent.note_all()
        algo, added = self.algo, state.get(STATE_KEY, {})
        if "learner" in added:
            restore = partial(
                set_learner_state, state=added["learner"], steps=self.stack.steps_sampled(self.algo)
            )
            on_learners(algo, restore)
        if stored := added.get("replay_buffers", {}).get(type(algo.local_replay_buffer).__name__):
            algo.local_replay_buffer.set_state(stored)
        self._restore_added_state(state)

    def getstate(self, own: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The ModelV2 stack's `get_state`."""
        return own() | {STATE_KEY: self._added_state()}

    def setstate(self, own: Callable[[Any], None], state: dict[str, Any]) -> None:
        own(state)
        self.stack.prepare_learners(self.algo)  # The state may have brought more policies.
        self._restore_added_state(state)

    def _added_state(self) -> dict[str, Any]:
        """What both stacks' states get."""
        scales = {key: asdict(own) for key, own in self.stack.return_scales(self.algo).items()}
        return {"return_scales": scales, "guidance": self.guidance.get_state()}

    def _restore_added_state(self, state: dict[str, Any]) -> None:
        """A whole state without scales is of format 1, or else not standardised: values are raw."""
        if "training_iteration" in state:
            self.guidance.set_state(state.get(STATE_KEY, {}).get("guidance", {}))
            stored = state.get(STATE_KEY, {}).get("return_scales")
            raw = {key: {"adapts": False} for key in self.algo.config.policies}
            scales = {key: ReturnScale(**own) for key, own in (stored or raw).items()}
            self.stack.set_return_scales(self.algo, scales)

    def _require_finite(self) -> None:
        if diverged := self.stack.diverged_policies(self.algo):
            self._raise_diverged(
                f"Training has diverged: the weights of {', '.join(diverged)} are not finite. "
                "Try a lower learning rate, or set grad_clip."
            )

    def _raise_diverged(self, message: str, cause: Exception | None = None) -> NoReturn:
        if self.last_checkpoint and os.path.exists(self.last_checkpoint):
            message += f" The last good checkpoint is {self.last_checkpoint}."
        raise DivergenceError(message) from cause

    def _training_step(self, own: Callable[[], Any]) -> Any:
        config, workers = self.algo.config, self.algo.env_runner_group
        self._require_learners_alive()
        share_cores()
        if not workers.num_remote_workers():
            return own()
        if not workers.num_healthy_remote_workers():  # APPO would turn to its local one, and fail.
            self._require_progress(workers)
            time.sleep(0.1)
            return self.stack.empty_result
        limit = config.sample_timeout_s
        if has_fast_sampler(config):  # Its workers time each call, so a sample may take any time.
            vars(config)["sample_timeout_s"] = None
        try:
            result = own()
        finally:
            vars(config)["sample_timeout_s"] = limit
        self._require_progress(workers)
        return result

    def _require_progress(self, workers: Any) -> None:
        config, steps, restarts = (
            self.algo.config,
            self.stack.steps_sampled(self.algo),
            workers.num_remote_worker_restarts(),
        )
        if steps != self._progress[0]:
            self._progress, self._empty_samples = (steps, restarts, time.monotonic()), 0
            return
        # APPO and IMPALA poll without a pause, which starves their learner's thread and workers.
        time.sleep(_POLL_SECONDS)
        _, earlier_restarts, since = self._progress
        limit = f"sample_timeout_s={config.sample_timeout_s}"
        if restarts - earlier_restarts >= _MOST_TRIES * workers.num_remote_workers():
            raise NoProgressError(
                f"Training makes no steps: its workers died {restarts - earlier_restarts} times "
                f"without a sample. One call of the environment takes longer than {limit}, or it "
                "crashes the process or runs out of memory."
            )
        if not workers.num_healthy_remote_workers():
            if time.monotonic() - since > config.env_runner_restore_timeout_s:
                raise NoProgressError(
                    "Training makes no steps: no worker came back within "
                    f"env_runner_restore_timeout_s={config.env_runner_restore_timeout_s}."
                )
        elif not has_fast_sampler(config) and not hasattr(config, "vtrace"):
            self._empty_samples += 1
            if self._empty_samples >= _MOST_TRIES:
                raise NoProgressError(
                    f"Training makes no steps: on RLlib's own sampler, a sample takes longer "
                    f"than {limit}."
                )

    def _add_errors(self, result: dict[str, Any]) -> None:
        """Those that environments raised and workers survived, which would else show nowhere."""
        sampled, errors = result.get(keys.ENV_RUNNER_RESULTS, {}), self._errors
        failures = sampled.get(NUM_ENV_STEP_FAILURES_LIFETIME, 0)
        has_news = failures > self._failures or sampled.get("num_faulty_episodes")
        if has_news and has_fast_sampler(self.algo.config):
            self._failures = failures
            for count, trace in self.algo.env_runner_group.foreach_env_runner(_take_errors):
                errors["count"] += count
                if trace and not errors["first_traceback"]:
                    errors["first_traceback"] = trace
                    logger.warning("An environment failed, and its episode was dropped:\n%s", trace)
        if errors["count"]:
            result[ERRORS_KEY] = dict(errors)


def _take_errors(worker: Any) -> Any:
    return worker.take_errors()


def _wait_for_slow_environments(config: Any) -> None:
    """RLlib would end an iteration or an evaluation with no steps, or its learner thread."""
    if config.num_env_runners and not config.min_sample_timesteps_per_iteration:
        config.min_sample_timesteps_per_iteration = 1
    if (algorithm := algorithm_name(config)) and has_fast_sampler(config):
        defaults = defaults_of(algorithm, config.enable_env_runner_and_connector_v2)
        for name in defaults.keys() & {"evaluation_sample_timeout_s", "learner_queue_timeout"}:
            if getattr(config, name) == defaults[name]:
                setattr(config, name, _A_MONTH)


@contextmanager
def _unfrozen(config: Any) -> Iterator[None]:
    config._is_frozen = False
    try:
        yield
    finally:
        config._is_frozen = True
