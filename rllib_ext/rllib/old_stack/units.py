"""Standardises observations and returns in the policies that learn."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import tree
from ray.rllib.evaluation.postprocessing import Postprocessing
from ray.rllib.policy.sample_batch import SampleBatch
from ray.rllib.utils.sgd import standardized

from rllib_ext.rollout.advantages import generalized_advantages

from ..ppo.update import note_obstacle
from ..units import Units, is_due, recordings_in, standardizes
from .learning import by_step, trajectory_ends
from .ppo_epochs import make_epochs, makes_epochs_itself

logger = logging.getLogger(__name__)

_ATTRIBUTE = "_rllib_ext_units"
#: How many observations TensorFlow encodes once more, since its graphs cannot note any.
_SAMPLE = 512


class PolicyUnits(Units):
    def __init__(self, policy: Any, config: Any) -> None:
        super().__init__(policy.model, config)
        self.policy, self.config, self.updates = policy, config, 0
        self.is_torch = policy.framework == "torch"
        #: The latest that APPO or IMPALA has loaded.
        self._batch = SampleBatch()
        #: In `is_learning`, whether this thread is within RLlib's learning.
        self._thread = threading.local()
        if not self.is_torch:
            # RLlib gives APPO's target network only the variables that are trained.
            targets = recordings_in(getattr(policy, "target_model", None))
            for copies, target in zip(self.encoders, targets, strict=False):
                copies.append(target)
            for own in chain.from_iterable(self.encoders):
                vars(own)["session"] = policy.get_session()
        if hasattr(config, "vtrace"):
            policy.load_batch_into_buffer = partial(self._load, policy.load_batch_into_buffer)
            policy.learn_on_loaded_batch = partial(self._learn, policy.learn_on_loaded_batch)
            policy.learn_on_batch = partial(self._load_and_learn, policy.learn_on_batch)

    def _load(self, own: Callable[..., Any], batch: SampleBatch, *args: Any, **kwargs: Any) -> Any:
        self._batch = batch
        return own(self.rescaled(batch), *args, **kwargs)

    def _learn(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._thread.is_learning = True
        try:
            with self.following(self._batch):
                return own(*args, **kwargs)
        finally:
            self._thread.is_learning = False

    def _load_and_learn(self, own: Callable[..., Any], batch: SampleBatch) -> Any:
        if getattr(self._thread, "is_learning", False):  # On a CPU, a loaded batch comes here.
            return own(batch)
        return self._load(partial(self._learn, own), batch)

    def rescaled(self, batch: SampleBatch) -> SampleBatch:
        """A copy for the loss. Workers combined raw rewards with values in the critic's units."""
        settings, scale = self.policy.config, self.returns
        if not (scale.adapts and len(batch)) or batch.zero_padded:
            return batch
        batch.decompress_if_needed()
        columns, uses_vtrace = dict(batch), settings.get("vtrace")
        if not uses_vtrace and not self._has_usual_advantages(columns):
            scale.adapts = False
            if settings.get("use_critic", True):
                logger.warning("Your code changes value targets, so values keep their raw units.")
            return batch
        discounts = settings["gamma"] * ~np.asarray(columns[SampleBatch.TERMINATEDS], bool)
        rewards = scale.rescaled(columns[SampleBatch.REWARDS], discounts, trajectory_ends(columns))
        batch = batch.copy(shallow=True)
        if uses_vtrace:
            batch[SampleBatch.REWARDS] = rewards.astype(np.float32)
            return batch
        advantages = self._advantages(columns, rewards)
        targets = advantages + columns[SampleBatch.VF_PREDS]
        if not hasattr(self.config, "vtrace"):
            advantages = (advantages - advantages.mean()) / max(
                advantages.std(), scale.least_deviation
            )
        batch[Postprocessing.ADVANTAGES] = advantages.astype(np.float32)
        batch[Postprocessing.VALUE_TARGETS] = targets.astype(np.float32)
        return batch

    def _advantages(self, columns: dict[str, Any], rewards: np.ndarray) -> np.ndarray:
        settings = self.policy.config
        return generalized_advantages(
            rewards,
            columns[SampleBatch.VF_PREDS],
            columns[SampleBatch.VALUES_BOOTSTRAPPED],
            trajectory_ends(columns),
            settings["gamma"],
            settings["lambda"] if settings["use_gae"] else 1.0,
        )

    def _has_usual_advantages(self, columns: dict[str, Any]) -> bool:
        """If not, they are the user's own, and must not be worked out again."""
        needed = (SampleBatch.VF_PREDS, SampleBatch.VALUES_BOOTSTRAPPED, SampleBatch.UNROLL_ID)
        if not columns.keys() >= {*needed, Postprocessing.VALUE_TARGETS}:
            return False
        usual = self._advantages(columns, columns[SampleBatch.REWARDS])
        pairs = (
            (usual + columns[SampleBatch.VF_PREDS], columns[Postprocessing.VALUE_TARGETS]),
            (standardized(usual), standardized(columns[Postprocessing.ADVANTAGES])),
        )
        # Advantages that hardly differ are mostly rounding once they are standardised.
        varies = usual.std() > 1e-3 * max(np.abs(pairs[0][0]).max(), 1)
        return all(
            np.allclose(ours, theirs, rtol=0, atol=1e-3 * np.abs(ours).max() + 1e-6)
            for ours, theirs in pairs[: 1 + int(varies)]
        )

    @contextmanager
    def following(self, batch: SampleBatch) -> Iterator[None]:
        """Around the learning from `batch`."""
        self.updates += 1
        if not (self.encoders and len(batch) and is_due(self.config, self.updates - 1)):
            yield
            return
        with getattr(self.policy, "_lock", nullcontext()):
            self.start_recording()
            try:
                yield
                if not self.is_torch:
                    self._encode_again(batch)
            finally:
                samples = self.take_samples(self.is_torch and self.policy.is_recurrent())
            self.follow([samples], len(batch))

    def _encode_again(self, batch: SampleBatch) -> None:
        policy, columns = self.policy, dict(batch)
        chosen = np.random.default_rng(self.updates).permutation(len(batch))[:_SAMPLE]
        if policy.get_session():
            for first, *_ in self.encoders:
                first.note_in_session({policy._obs_input: columns[SampleBatch.OBS][chosen]})
            return
        inputs = {}
        for name in policy.model.view_requirements.keys() & columns.keys():
            if name.startswith("state_in_"):
                inputs[name] = np.zeros((len(chosen), *columns[name].shape[1:]), np.float32)
                inputs[SampleBatch.SEQ_LENS] = np.ones(len(chosen), np.int32)
            else:
                inputs[name] = tree.map_structure(lambda column: column[chosen], columns[name])
        policy.model(policy._lazy_tensor_dict(SampleBatch(inputs)))


def units_by_policy(algo: Any) -> dict[str, PolicyUnits]:
    """Of the local worker's policies, which are the ones that learn."""
    found = {}
    for key, policy in algo.env_runner.policy_map.items() if standardizes(algo.config) else ():
        if getattr(policy, "model", None) is not None:
            if not hasattr(policy, _ATTRIBUTE):
                setattr(policy, _ATTRIBUTE, PolicyUnits(policy, algo.config))
            found[key] = getattr(policy, _ATTRIBUTE)
    return found


def train_one_step(own: Callable[..., Any], algo: Any, batch: Any, *args: Any) -> Any:
    """PPO's, which alone sees each policy's whole batch."""
    trains, batches = algo.env_runner.is_policy_to_train, batch.policy_batches
    with ExitStack() as stack:
        for key, units in units_by_policy(algo).items():
            if key in batches and (trains is None or trains(key, batch)):
                stack.enter_context(units.following(batches[key].copy(shallow=True)))
                batches[key] = units.rescaled(batches[key])
        for key, own_batch in batches.items():
            batches[key] = by_step(own_batch, algo.get_policy(key))
        trained = {key: own for key, own in batches.items() if trains is None or trains(key, batch)}
        if makes_epochs_itself(algo, trained):
            return make_epochs(algo, batch, trained)
        for key in trained:
            note_obstacle(getattr(algo.get_policy(key), "device", "cpu"))
        return own(algo, batch, *args)
