"""Standardises observations and returns in a learner of any class."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from ray.rllib.connectors.learner import general_advantage_estimation as stock
from ray.rllib.core.columns import Columns

from ..refusals import algorithm_name
from ..units import Units, is_due, standardizes

_ATTRIBUTE = "_rllib_ext_units"


class LearnerUnits:
    def __init__(self, learner: Any) -> None:
        self.learner, self.updates = learner, 0
        self._by_module: dict[str, tuple[Any, Units]] = {}
        learner.before_gradient_based_update = partial(
            self._before, learner.before_gradient_based_update
        )
        learner.after_gradient_based_update = partial(
            self._after, learner.after_gradient_based_update
        )
        if algorithm_name(learner.config) != "PPO":
            learner._update = partial(self._update, learner._update)
            return
        for connector in getattr(learner._learner_connector, "connectors", ()):
            if type(connector) is stock.GeneralAdvantageEstimation:
                connector.__class__, connector.units = GeneralAdvantageEstimation, self

    def __getitem__(self, module_id: str) -> Units:
        module = self.learner.module[module_id].unwrapped()
        if self._by_module.get(module_id, (None,))[0] is not module:
            config = self.learner.config.get_config_for_module(module_id)
            self._by_module[module_id] = module, Units(module, config)
        return self._by_module[module_id][1]

    def items(self) -> list[tuple[str, Units]]:
        return [(key, self[key]) for key in self.learner.module.keys()]  # noqa: SIM118

    @contextmanager
    def rescaled(self, batches: dict[str, Any]) -> Iterator[None]:
        """Only meanwhile, since APPO learns from a batch more than once."""
        raw = {key: own[Columns.REWARDS] for key, own in batches.items() if Columns.REWARDS in own}
        for key in raw:
            batches[key][Columns.REWARDS] = self._rewards(key, batches[key])
        try:
            yield
        finally:
            for key, rewards in raw.items():
                batches[key][Columns.REWARDS] = rewards

    def _rewards(self, module_id: str, batch: Any) -> torch.Tensor:
        raw, config = batch[Columns.REWARDS], self.learner.config.get_config_for_module(module_id)
        defaults = {Columns.REWARDS: 0, Columns.TERMINATEDS: 0, Columns.TRUNCATEDS: 0}
        columns = [
            batch[name].to(raw.dtype).expand_as(raw) if name in batch else torch.full_like(raw, own)
            for name, own in (defaults | {Columns.LOSS_MASK: 1, "n_step": 1}).items()
        ]
        rewards, ended, cut, mask, steps = torch.stack(columns).flatten(1).numpy(force=True)
        scale, real = self[module_id].returns, mask > 0
        discounts = config.gamma ** steps.astype(np.float64) * (1 - ended)
        is_replayed = algorithm_name(config) in ("DQN", "SAC")
        is_last = None if is_replayed else (ended + cut > 0)[real]
        rewards[real] = scale.rescaled(rewards[real], discounts[real], is_last)
        return torch.from_numpy(rewards).to(raw.device).view_as(raw)

    def _update(self, own: Callable[[Any], Any], batches: dict[str, Any]) -> Any:
        with self.rescaled(batches):
            return own(batches)

    def _before(self, own: Callable[..., None], **kwargs: Any) -> None:
        own(**kwargs)
        if is_due(self.learner.config, self.updates):
            for _, units in self.items():
                units.start_recording()

    def _after(self, own: Callable[..., None], **kwargs: Any) -> None:
        own(**kwargs)
        learner, config = self.learner, self.learner.config
        self.updates += 1
        if not is_due(config, self.updates - 1):
            for _, units in self.items():  # Averaging a target network has rounded its copy.
                units.follow([], 0)
            return
        seen = {
            key: (units.returns, units.take_samples(learner.module[key].unwrapped().is_stateful()))
            for key, units in self.items()
        }
        by_learner = self._gathered(seen)
        for key, units in self.items():
            scales, samples = zip(*(theirs[key] for theirs in by_learner), strict=True)
            units.follow(samples, config.total_train_batch_size)
            units.returns.agree(scales)
            if units.returns.steps:
                scale = {"value_mean": units.returns.mean, "value_spread": units.returns.spread}
                learner.metrics.log_dict(scale, key=key, window=1)

    def _gathered(self, own: Any) -> list[Any]:
        """What each learner passes."""
        count, device = self.learner.config.num_learners, torch.device(self.learner._device)
        found = [own] * max(count, 1)
        if count > 1:
            with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
                torch.distributed.all_gather_object(found, own)
        return found


class GeneralAdvantageEstimation(stock.GeneralAdvantageEstimation):
    """It has the name of RLlib's, under which a pipeline's state is stored."""

    units: LearnerUnits | None = None

    def __call__(self, *, batch: dict[str, Any], **kwargs: Any) -> Any:
        with self.units.rescaled(batch) if self.units else nullcontext():
            return super().__call__(batch=batch, **kwargs)


def standardize_in(learner: Any) -> None:
    if standardizes(learner.config) and not units_of(learner):
        setattr(learner, _ATTRIBUTE, LearnerUnits(learner))


def units_of(learner: Any) -> LearnerUnits | None:
    return getattr(learner, _ATTRIBUTE, None)
