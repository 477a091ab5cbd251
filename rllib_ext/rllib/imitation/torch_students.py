"""Students in torch: an RLModule in its learner, and a ModelV2 in its policy."""

import threading
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import tree
from ray.rllib.core.columns import Columns
from torch import Tensor

from ..api_stack import set_learning_rate
from ..new_stack.actor import device_of
from ..ppo.wrapping import Mirrored
from .student import (
    GRADIENT_LIMIT,
    STATES,
    WEIGHT_DECAY,
    WEIGHTS,
    Student,
    for_modelv2,
    modelv2_logps,
)

_LOCK = "_rllib_ext_lock"


class TorchStudent(Student):
    def __init__(self, model: Any, longest: int, seed: int | None) -> None:
        super().__init__(model, longest, seed)
        self.model, self.weights = model, [own for own in model.parameters() if own.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.weights, betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
        )

    @abstractmethod
    def _logps(self, model: Any, arrays: dict[str, Any]) -> Tensor: ...

    def _loss(self, model: Any, arrays: dict[str, Any]) -> Tensor:
        logps = self._logps(model, arrays).flatten()
        return -(logps * torch.from_numpy(arrays[WEIGHTS].ravel()).to(logps.device)).sum()

    def _update(self, arrays: dict[str, Any], lr: float) -> float:
        self.optimizer.zero_grad()
        (loss := self._loss(self.model.train(), arrays)).backward()
        torch.nn.utils.clip_grad_norm_(self.weights, GRADIENT_LIMIT, foreach=True)
        set_learning_rate(self.optimizer, lr)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    @torch.no_grad()
    def _measure(self, arrays: dict[str, Any]) -> float:
        return self._loss(self.model, arrays).item()

    def penalty_loss(self, model: Any) -> Tensor | float:
        arrays = self.penalty_batch()
        return 0.0 if arrays is None else self.penalty * self._loss(model, arrays)

    def held(self, logits: Tensor) -> Tensor:
        """Their gradient is zero, and not missing: data-parallel learners need every one."""
        return (
            logits
            if self.is_free
            else logits.where(logits.new_zeros((), dtype=torch.bool), logits.detach())
        )


def _tensors(arrays: dict[str, Any], model: Any) -> dict[str, Any]:
    device = device_of(model)

    def tensor(own: Any) -> Any:
        is_numbers = isinstance(own, np.ndarray) and own.dtype != object
        return torch.from_numpy(own).to(device) if is_numbers else own

    return dict(tree.map_structure(tensor, arrays))


class ModuleStudent(TorchStudent):
    def __init__(self, learner: Any, module_id: str) -> None:
        module = learner.module[module_id].unwrapped()
        longest = module.model_config["max_seq_len"] if module.is_stateful() else 1
        super().__init__(module, longest, learner.config.seed)
        if not hasattr(learner, _LOCK):  # APPO and IMPALA learn in a thread.
            setattr(learner, _LOCK, lock := threading.RLock())
            for name in ("_update", "after_gradient_based_update"):
                setattr(learner, name, partial(_locked, lock, getattr(learner, name)))
        self.module_id, self.lock = module_id, getattr(learner, _LOCK)
        learner.compute_losses = Mirrored(self._losses, learner.compute_losses)

    def _losses(self, own: Callable[..., Any], *, fwd_out: Any, batch: Any) -> Any:
        if (outputs := fwd_out.get(self.module_id)) is None:
            return own(fwd_out=fwd_out, batch=batch)
        outputs[Columns.ACTION_DIST_INPUTS] = self.held(outputs[Columns.ACTION_DIST_INPUTS])
        losses = own(fwd_out=fwd_out, batch=batch)
        return losses | {self.module_id: losses[self.module_id] + self.penalty_loss(self.model)}

    def _logps(self, model: Any, arrays: dict[str, Any]) -> Tensor:
        batch = _tensors(arrays, model)
        if STATES in batch:
            batch[Columns.STATE_IN] = tree.unflatten_as(
                model.get_initial_state(), batch.pop(STATES)
            )
        logits = model.forward_train(batch)[Columns.ACTION_DIST_INPUTS]
        logps: Tensor = (
            model.get_train_action_dist_cls().from_logits(logits).logp(batch[Columns.ACTIONS])
        )
        return logps


def _locked(lock: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with lock:
        return method(*args, **kwargs)


class TorchPolicyStudent(TorchStudent):
    def __init__(self, policy: Any) -> None:
        settings = policy.config
        super().__init__(policy.model, settings["model"]["max_seq_len"], settings["seed"])
        self.policy, self.lock = policy, policy._lock
        policy.loss = Mirrored(self._whole_loss, policy.loss)

    def _whole_loss(self, own: Callable[..., Any], model: Any, dist_class: Any, batch: Any) -> Any:
        penalty = self.penalty_loss(model)  # First, as a model keeps the values of its last call.
        loss = own(model, lambda logits, *rest: dist_class(self.held(logits), *rest), batch)
        return [loss[0] + penalty, *loss[1:]] if isinstance(loss, list | tuple) else loss + penalty

    def _logps(self, model: Any, arrays: dict[str, Any]) -> Tensor:
        batch = _tensors(for_modelv2(arrays), model)
        logps: Tensor = modelv2_logps(model, self.policy.dist_class, batch)
        return logps
