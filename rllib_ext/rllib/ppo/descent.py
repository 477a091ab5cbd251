"""A clipped step of torch's Adam, in a few calls that never wait for a GPU."""

from typing import Any

import torch
from torch import Tensor


def is_plain_adam(optimizers: list[Any]) -> bool:
    if len(optimizers) != 1 or type(optimizers[0]) is not torch.optim.Adam:
        return False
    group, *others = optimizers[0].param_groups
    is_float32 = {own.dtype for own in group["params"] if own.requires_grad} == {torch.float32}
    is_variant = group["amsgrad"] or group["decoupled_weight_decay"]
    return bool(group["fused"] and is_float32 and not (others or is_variant))


class Descent:
    """It works on the optimizer's own state, so checkpoints hold what they always do."""

    def __init__(self, optimizer: Any, limit: float | None, skips: bool) -> None:
        """A gradient that is not finite counts as zeros, unless it `skips` that step."""
        self.limit, self.skips, self.group = limit, skips, optimizer.param_groups[0]
        self.settings = {key: self.group[key] for key in ("eps", "weight_decay", "maximize")}
        self.settings["beta1"], self.settings["beta2"] = self.group["betas"]
        self.weights = [weight for weight in self.group["params"] if weight.requires_grad]
        sizes = [weight.numel() for weight in self.weights]
        self.flat = self.weights[0].new_zeros(sum(sizes))
        pairs = zip(self.flat.split(sizes), self.weights, strict=True)
        self.gradients = [part.view_as(weight) for part, weight in pairs]
        self.states = [_state(optimizer, weight) for weight in self.weights]

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for two that do the same to the same memory."""
        tensors = [*self.weights, *(tensor for state in self.states for tensor in state)]
        return (self.limit, self.skips, self.settings, *(tensor.data_ptr() for tensor in tensors))

    def step(self, loss: Tensor, lr: Tensor) -> Tensor:
        """Returns the gradient's norm before clipping."""
        found = torch.autograd.grad(loss, self.weights, allow_unused=True)
        used = [index for index, gradient in enumerate(found) if gradient is not None]
        gradients = [self.gradients[index] for index in used]
        with torch.no_grad():
            if len(used) < len(found):
                self.flat.zero_()
            torch._foreach_copy_(gradients, [found[index] for index in used])
            norm: Tensor = self.flat.dot(self.flat).sqrt()
            if self.limit:
                self.flat.mul_((self.limit / (norm + 1e-6)).clamp(max=1))
            self.flat.nan_to_num_(0, 0, 0)
            means, squares, steps = ([self.states[i][k] for i in used] for k in range(3))
            is_skipped = (~norm.isfinite()).float() if self.skips else None
            torch._foreach_add_(steps, 1)
            # What `optimizer.step` ends in, which torch.compile refuses to follow.
            torch._fused_adam_(
                [self.weights[index] for index in used],
                gradients,
                means,
                squares,
                [],
                steps,
                lr=lr,
                amsgrad=False,
                found_inf=is_skipped,
                **self.settings,
            )
            if is_skipped is not None:
                torch._foreach_sub_(steps, [is_skipped] * len(steps))
        return norm


def _state(optimizer: Any, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    state = optimizer.state[weight]
    if not state:
        state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
    state["step"] = torch.as_tensor(state["step"], dtype=torch.float32, device=weight.device)
    return state["exp_avg"], state["exp_avg_sq"], state["step"]
